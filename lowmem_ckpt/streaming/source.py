"""Reads at a position, from any thread."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from zlib_ng import zlib_ng

from lowmem_ckpt.streaming.stored import DamagedRecordError, Record

_INFLATE_STEP = 256 * 1024


class Source:
    """An open file. A checkpoint that is deleted during a load stays readable through it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._descriptor = self._file.fileno()
        self._seek_lock = threading.Lock()
        self.size = os.fstat(self._descriptor).st_size

    def close(self) -> None:
        self._file.close()

    def read(self, offset: int, size: int) -> bytearray:
        """Return the bytes of this range that the file has."""
        data = bytearray(max(0, min(size, self.size - offset)))
        count = self.read_into([memoryview(data)], offset, len(data))
        return data if count == len(data) else data[:count]

    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        """Fill `views`, of `size` bytes in all. Return less than that only at the file's end."""
        done = 0
        # Network file systems may return less than was asked for.
        while done < size and (count := self._read_once(views, offset + done)):
            done += count
            if done < size:
                views = skip(views, count)
        return done

    def prefetch(self, offset: int, size: int) -> None:
        """Ask the system to start reading a range, so that many small reads wait together."""
        if hasattr(os, "posix_fadvise"):
            try:  # noqa: SIM105 (this runs once per tensor, and suppress() is slow)
                os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            except OSError:
                pass

    def _read_once(self, views: Sequence[memoryview], offset: int) -> int:
        try:
            if hasattr(os, "preadv"):
                return os.preadv(self._descriptor, views, offset)
            with self._seek_lock:
                self._file.seek(offset)
                return self._file.readinto(next(view for view in views if view)) or 0
        except OSError as error:
            error.filename = str(self.path)
            raise


def skip(views: Sequence[memoryview], count: int) -> list[memoryview]:
    """Drop the first `count` bytes."""
    for position, view in enumerate(views):
        if count < len(view):
            return [view[count:], *views[position + 1 :]]
        count -= len(view)
    return []


class Inflater:
    """Reads a deflated record from its start to its end."""

    def __init__(self, source: Source, record: Record) -> None:
        self._source = source
        self._record = record
        self._stream = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        self._position = record.offset
        self._end = record.offset + (record.deflated_size or 0)

    def read_into(self, view: memoryview) -> None:
        while view:
            packed = self._stream.unconsumed_tail or self._next_input()
            try:
                data = self._stream.decompress(packed, min(len(view), _INFLATE_STEP))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise DamagedRecordError(self._record, f"cannot be inflated ({error})") from None
            if not data and (self._stream.eof or not packed):
                raise DamagedRecordError(self._record, "is cut short")
            view[: len(data)] = data
            view = view[len(data) :]

    def _next_input(self) -> bytes:
        packed = self._source.read(self._position, min(_INFLATE_STEP, self._end - self._position))
        self._position += len(packed)
        return bytes(packed)
