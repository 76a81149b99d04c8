"""Resident memory, as Linux counts it: mapped pages of files included."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace


@contextlib.contextmanager
def count() -> Iterator[SimpleNamespace]:
    """Yield an object with the `start`, and afterwards the `peak` and `kept` bytes above it."""
    _return_freed_heap()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    used = SimpleNamespace(start=_field("/proc/self/status", "VmRSS"))
    yield used
    used.peak = _field("/proc/self/status", "VmHWM") - used.start
    _return_freed_heap()
    used.kept = _field("/proc/self/status", "VmRSS") - used.start


_MADV_HUGEPAGE = 14  # Some builds of Python lack the name.


def map_huge_pages(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        mapping.madvise(_MADV_HUGEPAGE)
    return mapping


def wake_free_pages(size: int) -> None:
    """Touch and free `size` bytes, which the kernel will then hand out first.

    A virtual machine may return idle free pages to its host. Faulting on those is several times
    slower, which would penalise, at random, every loader that allocates.
    """
    with map_huge_pages(size) as mapping:
        mapping[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def resident(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE


def total() -> int:
    return _field("/proc/meminfo", "MemTotal")


def available() -> int:
    free = _field("/proc/meminfo", "MemAvailable")
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # not in a container, or one without a limit
        return free


def _return_freed_heap() -> None:
    # A load could otherwise reuse freed pages that are still resident, and seem to need none.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _field(path: str, name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return int(fields[name].split()[0]) * 1024
