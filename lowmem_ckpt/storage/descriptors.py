"""Keeps the open files of this process few, and out of the processes that it forks.

A mount of a bucket uploads a file when its last descriptor is closed, and a deleted file keeps its
space until then. A loader worker that had inherited one would put that off for as long as it lives.
"""

import contextlib
import io
import os
import sys
import threading
import weakref

from lowmem_ckpt.errors import AnyPath
from lowmem_ckpt.threads import uninterrupted

# No system allows so few that these would matter.
_FEW = 16

_no_fork = threading.RLock()
# A number is given out again as soon as it is closed, so each comes with its device and inode.
_written: set[tuple[int, int, int]] = set()
_read: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()


class Writable:
    @uninterrupted
    def __init__(self, path: AnyPath, flags: int) -> None:
        with _no_fork:
            # Its mode is left to the user's umask.
            self.number = os.open(path, flags, 0o666)
            try:
                self._identity = _identity(self.number)
            except OSError:
                os.close(self.number)
                raise
            _written.add(self._identity)

    def close(self) -> None:
        try:
            os.close(self.number)
        finally:
            _written.discard(self._identity)


def keep_open(file: io.FileIO) -> bool:
    """Whether there is room for it. Readers take at most a quarter of what a process may open."""
    if len(_read) >= _FEW and sys.platform != "win32":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit != resource.RLIM_INFINITY and len(_read) >= limit // 4:
            return False
    _read.add(file)
    return True


def close(file: io.FileIO) -> None:
    file.close()
    _read.discard(file)


def _identity(number: int) -> tuple[int, int, int]:
    status = os.fstat(number)
    return number, status.st_dev, status.st_ino


def _let_go_in_child() -> None:
    _no_fork.release()
    for file in list(_read):
        with contextlib.suppress(OSError):
            close(file)
    while _written:
        identity = _written.pop()
        with contextlib.suppress(OSError):
            if _identity(identity[0]) == identity:
                # The number stays taken, in case that its owner closes it.
                with open(os.devnull, "rb") as nothing:
                    os.dup2(nothing.fileno(), identity[0], inheritable=False)


if sys.platform != "win32":
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_let_go_in_child
    )
