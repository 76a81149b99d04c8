"""Stands in for a new file, and compares what is written with one that exists."""

from collections.abc import Sequence

from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.source import Source

# What was read is still in the cache when it is compared.
_SLICE = 512 * 1024


class DiffersError(Exception):
    pass


class Comparer:
    def __init__(self, source: Source, options: StreamOptions) -> None:
        self._source = source
        self._slice = max(4096, min(_SLICE, options.buffer_size // 8 // thread_count()))

    def write(self, views: Sequence[memoryview], offset: int) -> None:
        found = bytearray()
        for view in views:
            for start in range(0, len(view), self._slice):
                expected = view[start : start + self._slice]
                if len(found) != len(expected):
                    found = bytearray(len(expected))
                count = self._source.read_into([memoryview(found)], offset, len(found))
                # With a bytearray on the left this is memcmp. Two views are compared item by item.
                if count < len(found) or found != expected:
                    raise DiffersError
                offset += count

    def bypass_cache(self, size: int) -> bool:
        return False

    def write_direct(self, view: memoryview, offset: int) -> bool:
        return False

    def start_writeback(self, offset: int, size: int) -> None:
        pass
