"""Writes at a position, from any thread."""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from lowmem_ckpt.streaming.source import skip
from lowmem_ckpt.syncing import sync_descriptor

_START_WRITEBACK = 2  # SYNC_FILE_RANGE_WRITE
_sync_file_range = None
if sys.platform == "linux" and (
    _sync_file_range := getattr(ctypes.CDLL(None), "sync_file_range", None)
):
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class Sink:
    """A new file. Its mode is left to the user's umask."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
        self._descriptor = os.open(path, flags, 0o666)
        self._seek_lock = threading.Lock()

    def close(self) -> None:
        os.close(self._descriptor)

    def write(self, views: Sequence[memoryview], offset: int) -> None:
        end = offset + sum(map(len, views))
        try:
            while offset < end:
                count = self._write_once(views, offset)
                offset += count
                if offset < end:
                    views = skip(views, count)
        except OSError as error:
            error.filename = str(self.path)
            raise

    def start_writeback(self, offset: int, size: int) -> None:
        """Let the disk work while we copy. It is a hint: `sync` reports the errors."""
        if _sync_file_range:
            _sync_file_range(self._descriptor, offset, size, _START_WRITEBACK)

    def sync(self) -> None:
        sync_descriptor(self._descriptor)

    def _write_once(self, views: Sequence[memoryview], offset: int) -> int:
        if hasattr(os, "pwritev"):
            return os.pwritev(self._descriptor, views, offset)
        with self._seek_lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, next(view for view in views if view))
