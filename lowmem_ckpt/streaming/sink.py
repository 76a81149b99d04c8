"""Writes at a position, from any thread."""

import contextlib
import ctypes
import errno
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from lowmem_ckpt.streaming.source import skip
from lowmem_ckpt.syncing import create_file, sync_descriptor

# The system's limit for one call.
_MAX_VIEWS = 1024
_START_WRITEBACK = 2  # SYNC_FILE_RANGE_WRITE
_sync_file_range = None
if sys.platform == "linux" and (
    _sync_file_range := getattr(ctypes.CDLL(None), "sync_file_range", None)
):
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class Destination(Protocol):
    """What a writer needs. `Sink` explains the methods."""

    def bypass_cache(self, size: int) -> bool: ...
    def write_direct(self, view: memoryview, offset: int) -> bool: ...
    def write(self, views: Sequence[memoryview], offset: int) -> None: ...
    def start_writeback(self, offset: int, size: int) -> None: ...


class Sink:
    """A new file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._descriptor = create_file(path)
        self._direct: int | None = None
        self._seek_lock = threading.Lock()

    def close(self) -> None:
        try:
            if self._direct is not None:
                os.close(self._direct)
        finally:
            os.close(self._descriptor)

    def bypass_cache(self, size: int) -> bool:
        """Prepare `write_direct` for at least `size` bytes. Return whether it can be used.

        Filling the page cache can take longer than the disk does, and counts against a job's
        memory. A network file system needs it to keep many requests under way.
        """
        device = os.fstat(self._descriptor).st_dev
        if sys.platform != "linux":
            return False
        if not os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"):
            return False
        with self._naming_file():
            try:
                self._direct = os.open(self.path, os.O_WRONLY | os.O_DIRECT)
                # Writes that extend a file have to take turns.
                os.posix_fallocate(self._descriptor, 0, size)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
        return self._direct is not None

    def write_direct(self, view: memoryview, offset: int) -> bool:
        """Return whether all was written.

        The system refuses what is not aligned, like the end (EINVAL), and may refuse memory that a
        GPU's driver has mapped (EFAULT).
        """
        assert self._direct is not None
        with self._naming_file():
            try:
                return os.pwritev(self._direct, [view], offset) == len(view)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                return False

    def write(self, views: Sequence[memoryview], offset: int) -> None:
        end = offset + sum(map(len, views))
        with self._naming_file():
            while offset < end:
                count = self._write_once(views[:_MAX_VIEWS], offset)
                offset += count
                if offset < end:
                    views = skip(views, count)

    def start_writeback(self, offset: int, size: int) -> None:
        """Let the disk work while we copy. It is a hint: `sync` reports the errors."""
        if _sync_file_range:
            _sync_file_range(self._descriptor, offset, size, _START_WRITEBACK)

    def sync(self) -> None:
        with self._naming_file():
            sync_descriptor(self._descriptor)

    @contextlib.contextmanager
    def _naming_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = str(self.path)
            raise

    def _write_once(self, views: Sequence[memoryview], offset: int) -> int:
        if hasattr(os, "pwritev"):
            return os.pwritev(self._descriptor, views, offset)
        with self._seek_lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, next(view for view in views if view))
