"""Measure how far this process's resident memory rises above its present level."""

import ctypes
import re
import resource
import sys
from pathlib import Path


class PeakMemory:
    """Watches the peak from its construction on.

    Only Linux can reset a process's peak. Elsewhere an earlier, higher peak hides part of the
    rise: `exact` is then False, and `extra_bytes` is a lower bound.
    """

    def __init__(self) -> None:
        _release_free_heap()
        self.exact = _reset_peak()
        self._start = self._peak_bytes()

    def extra_bytes(self) -> int:
        return max(0, self._peak_bytes() - self._start)

    def _peak_bytes(self) -> int:
        if self.exact:
            status = Path("/proc/self/status").read_text()
            return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _release_free_heap() -> None:
    # glibc keeps freed memory resident, and reusing that would look like needing none.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _reset_peak() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True
