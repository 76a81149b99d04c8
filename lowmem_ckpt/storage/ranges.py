"""Reads a file in a bucket with few requests, and little memory.

A response is read as it arrives, so it needs no buffer. The longer reads have followed each other,
the more is asked for, and further parts are then fetched meanwhile, as far as there is room.
"""

import collections
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

from lowmem_ckpt.errors import AnyPath
from lowmem_ckpt.storage.interface import Source, Status
from lowmem_ckpt.threads import Crew

PART = 8 * 1024 * 1024
# This much is kept of each end of a file, where all formats have their index.
_END = 64 * 1024
# To pass over so many bytes takes less time than another request.
_GAP = 256 * 1024
_GROWTH = 8
_MAX_PARTS = 32

# Yields the bytes of a range, which lies within one part.
Fetch = Callable[[int, int], Iterator[memoryview]]


def parts_within(budget: int) -> int:
    return min(budget // PART, _MAX_PARTS)


class _Range:
    def __init__(self, fetch: Fetch, start: int, end: int) -> None:
        self.position, self.end = start, end
        self._response = fetch(start, end)
        self._arrived: collections.deque[memoryview] = collections.deque()
        self._crew: Crew | None = None
        self._may_go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.room: threading.Semaphore | None = None
        self._is_dropped = False

    def request_ahead(self) -> None:
        """Have the store's answer wait in the socket."""
        self._crew = Crew(self._receive)
        if not self._crew.start():
            self._crew.dismiss()

    def receive_ahead(self, room: threading.Semaphore) -> None:
        """`room` has been acquired for it."""
        self.room = room
        self._may_go_on.put(True)

    def _receive(self) -> None:
        self._arrived.extend(itertools.islice(self._response, 1))
        if self._may_go_on.get():
            self._arrived.extend(
                itertools.takewhile(lambda _: not self._is_dropped, self._response)
            )

    def take(self, limit: int) -> memoryview:
        """Return the next bytes. There are none if the object is too short."""
        if self._crew and not self._arrived:
            self._may_go_on.put(False)
            self._crew.wait()
            if self._crew.errors:
                raise self._crew.errors.pop()
        chunk = self._arrived.popleft() if self._arrived else next(self._response, memoryview(b""))
        if len(chunk) > limit:
            self._arrived.appendleft(chunk[limit:])
        self.position += min(limit, len(chunk))
        return chunk[:limit]

    def drop(self) -> None:
        self._is_dropped = True
        if self._crew:
            self._may_go_on.put(False)
            self._crew.dismiss()
            self._crew.errors.clear()
        self._arrived.clear()
        room, self.room = self.room, None
        if room:
            room.release()


class RemoteSource(Source):
    is_remote = True

    def __init__(
        self, path: AnyPath, status: Status, fetch: Fetch, room: threading.Semaphore
    ) -> None:
        """`room` counts the parts that all files together may hold."""
        super().__init__(path, status)
        self._fetch, self._room = fetch, room
        self._lock = threading.Lock()
        self._ends: dict[int, bytearray] = {}
        # Each starts where the one before it ends.
        self._ranges: collections.deque[_Range] = collections.deque()
        # The reads that have followed each other.
        self._run_start = self._run_end = 0

    def close(self) -> None:
        self._drop_ranges()
        self._ends.clear()

    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        end = min(offset + size, self.size)
        with self._lock:
            try:
                return _fill(views, self._from_ends(offset, end) or self._stream(offset, end))
            except BaseException:
                self._drop_ranges()
                raise

    def _from_ends(self, offset: int, end: int) -> Iterator[memoryview] | None:
        for start in (0, max(0, self.size - _END)):
            if start <= offset < end <= start + _END and not self._ranges:
                if start not in self._ends:
                    self._ends[start] = self._read_exactly(start, min(start + _END, self.size))
                return iter([memoryview(self._ends[start])[offset - start : end - start]])
        return None

    def _read_exactly(self, start: int, end: int) -> bytearray:
        data = bytearray()
        while start < end:
            stop = min(end, _part_end(start))
            for chunk in self._fetch(start, stop):
                data += chunk
                start += len(chunk)
            if start < stop:
                break
        return data

    def _stream(self, offset: int, end: int) -> Iterator[memoryview]:
        ranges = self._ranges
        if not self._run_end <= offset <= self._run_end + _GAP:
            self._run_start = offset
        self._run_end = end
        # As far as the reader is expected to get.
        horizon = end + _GROWTH * (offset - self._run_start)
        horizon = min(self.size, max(horizon, offset + _END))
        looked_from = None
        while offset < end:
            while ranges and ranges[0].end <= offset:
                ranges.popleft().drop()
            if not ranges or offset < ranges[0].position:
                self._drop_ranges()
                ranges.append(_Range(self._fetch, offset, min(horizon, _part_end(offset))))
            if ranges[0] is not looked_from:
                self._look_ahead(horizon)
                looked_from = ranges[0]
            current = ranges[0]
            is_gap = current.position < offset
            if not (chunk := current.take((offset if is_gap else end) - current.position)):
                break
            if not is_gap:
                offset += len(chunk)
                yield chunk
        if ranges and (offset < end or ranges[0].position == ranges[0].end):
            ranges.popleft().drop()

    def _look_ahead(self, horizon: int) -> None:
        """For each part that there is room for, one more is requested, which hides the latency."""
        ranges = self._ranges
        while True:
            for ahead in itertools.islice(ranges, 1, None):
                if not ahead.room and self._room.acquire(blocking=False):
                    ahead.receive_ahead(self._room)
            start, held = ranges[-1].end, sum(bool(ahead.room) for ahead in ranges)
            end = min(self.size, _part_end(start))
            if not start < end <= horizon or len(ranges) > max(1, 2 * held):
                return
            ranges.append(_Range(self._fetch, start, end))
            ranges[-1].request_ahead()

    def _drop_ranges(self) -> None:
        while self._ranges:
            self._ranges.pop().drop()


def _part_end(offset: int) -> int:
    return (offset // PART + 1) * PART


def _fill(views: Sequence[memoryview], chunks: Iterator[memoryview]) -> int:
    rest, view, done = iter(views), memoryview(b""), 0
    for chunk in chunks:
        done += len(chunk)
        while chunk:
            view = view or next(rest)
            if count := min(len(view), len(chunk)):
                view[:count] = chunk[:count]
                view, chunk = view[count:], chunk[count:]
    return done
