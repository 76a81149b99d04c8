"""Sends segments of bytes from any device into a file, a comparison, a hash or a host copy.

Each lane fetches a batch, checksums it and writes it. Each page of the file is written once, and
whole: to write to a page again would wait for its writeback, and send it to the disk a second time.
"""

import contextlib
import hashlib
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.storage.interface import Sink, Source
from lowmem_ckpt.streaming.finiteness import Watch, look
from lowmem_ckpt.streaming.lanes import BUFFER_SIZE, Lane, Lanes, run_batches
from lowmem_ckpt.streaming.memory import (
    ALIGNMENT,
    HUGE_PAGE,
    allocate_unforked,
    copy_bytes,
    has_huge_pages,
    raw_bytes,
)
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.segments import (
    Batch,
    Content,
    Memory,
    Segment,
    Tap,
    cut,
    devices_of,
    fetch,
    is_one_run,
    lanes_for,
    segment_of,
)
from lowmem_ckpt.streaming.stored import span
from lowmem_ckpt.torch_private import storage_id

# They mostly wait for the disk, which needs several requests under way, whatever the cores.
_LANES = 4

# What was read is still in the cache when it is compared.
_SLICE = 512 * 1024


def write_segments(
    sink: Sink, segments: Sequence[Segment], options: StreamOptions, offset: int = 0
) -> None:
    """Write from `offset` on, which is the start of a page, and set each `crc`."""
    kinds = {type(segment.data) for segment in segments}
    # Taps compute one at a time, so each may use all cores.
    lanes = replace(lanes_for(segments, options, _LANES), has_teams=Tap in kinds)
    total = offset + sum(segment.size for segment in segments)
    # Only a buffer on huge pages reaches the disk in requests that are large enough.
    is_large = total > lanes.size >= HUGE_PAGE and has_huge_pages()
    is_direct = is_large and not options.in_order and sink.bypass_cache(total)
    is_packed = is_direct or any(issubclass(kind, (torch.Tensor, Tap)) for kind in kinds)
    # The lock of a batch is held until its checksums are complete, which the next one waits for.
    # To write in order, it is held until the batch is written.
    latest = threading.Lock()

    def write(batch: Batch, lane: Lane) -> None:
        nonlocal latest
        earlier, latest = latest, threading.Lock()
        with contextlib.ExitStack() as incomplete:
            incomplete.enter_context(latest)
            views = fetch(batch, lane)
            with lane.turn.given_up:
                lane.wait_for_transfers()
                crcs = [zlib_ng.crc32(view) for view in views]
                look(batch, views)
                with earlier:
                    _complete(batch, views, crcs)
                if not options.in_order:
                    incomplete.close()
                if is_packed:
                    views = [_pack(batch, views, lane.space)]
                if not (is_direct and sink.write_direct(views[0], batch.offset)):
                    sink.write(views, batch.offset)
                    sink.start_writeback(batch.offset, batch.size)
                incomplete.close()
        if options.on_progress:
            options.on_progress(batch.size)

    run_batches(cut(segments, offset, lanes.size if is_packed else BUFFER_SIZE), lanes, write)


def checksum_segments(segments: Sequence[Segment], options: StreamOptions) -> None:
    """Set each `crc`, for a file that has to start with the checksums of what follows."""
    write_segments(_Nowhere(), segments, replace(options, on_progress=None, in_order=False))
    for segment in segments:
        if isinstance(segment.data, Tap):
            segment.data.rewind()


class _Nowhere(Sink):
    def write(self, views: Sequence[memoryview], offset: int) -> None:
        pass


def combined_crc(segments: Sequence[Segment], crc: int = 0) -> int:
    """Continue a checksum over segments that have been written."""
    for segment in segments:
        crc = zlib_ng.crc32_combine(crc, segment.crc, segment.size)
    return crc


def _complete(batch: Batch, views: list[memoryview], crcs: list[int]) -> None:
    """Add the pieces to their segments' checksums, and call the functions that need those."""
    for number, (segment, start, end) in enumerate(batch.pieces):
        crc = crcs[number]
        if callable(segment.data):
            views[number] = memoryview(segment.data())[start:end]
            crc = zlib_ng.crc32(views[number])
        segment.crc = zlib_ng.crc32_combine(segment.crc, crc, end - start) if start else crc


def _pack(batch: Batch, views: list[memoryview], space: memoryview) -> memoryview:
    """Bring all pieces into the buffer, where those of tensors and taps are already."""
    position = 0
    for (segment, _, _), view in zip(batch.pieces, views, strict=True):
        if not isinstance(segment.data, (torch.Tensor, Tap)):
            copy_bytes(space[position : position + len(view)], view)
        position += len(view)
    return space[:position]


class DiffersError(Exception):
    pass


class Comparer(Sink):
    """Stands in for a new file, and compares what is written with one that exists."""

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


def hash_each(tensors: Sequence[torch.Tensor], limit: int) -> list[bytes]:
    """Return the SHA-256 of each, in row-major order. None may have more than `limit` bytes."""
    digests = [b""] * len(tensors)

    def hash_one(number: int, lane: Lane) -> None:
        segment = segment_of(tensors[number])
        (view,) = fetch(Batch(0, [(segment, 0, segment.size)], segment.size), lane)
        with lane.turn.given_up:
            lane.wait_for_transfers()
            digests[number] = hashlib.sha256(view).digest()

    # Hashing is slower than any transfer, so nothing is pinned.
    lanes = Lanes(thread_count(), limit, limit, devices_of(tensors))
    run_batches(iter(range(len(tensors))), lanes, hash_one)
    return digests


@dataclass(slots=True)
class _Extent:
    """The bytes of a storage that one of the contents covers."""

    number: int
    storage: torch.UntypedStorage
    start: int
    end: int


@dataclass(slots=True)
class Copied:
    """Where a range of a storage went. Holding the storage keeps its id from being reused."""

    storage: torch.UntypedStorage
    start: int
    end: int
    offset: int
    copy: torch.Tensor | None = None


# By the id of the storage.
Shared = dict[int, list[Copied]]


def take_snapshot(
    contents: Sequence[Content], options: StreamOptions, shared: Shared, watch: Watch
) -> tuple[list[Content], list[torch.Tensor]]:
    """Return the contents as views of copies, and those copies, which the caller keeps alive.

    Memory is copied once, however many contents, or earlier calls with `shared`, cover it.
    """
    result = list(contents)
    places: list[tuple[_Extent, Copied]] = []
    missing: dict[int, list[_Extent]] = {}
    for number, content in enumerate(contents):
        if isinstance(content, torch.Tensor) and not content.data_ptr():
            result[number] = content.detach().cpu()  # It is empty, or its device has no addresses.
        elif isinstance(content, Memory):
            extent = _extent(number, content)
            for copied in shared.get(storage_id(extent.storage), ()):
                if copied.start <= extent.start and extent.end <= copied.end:
                    places.append((extent, copied))
                    break
            else:
                missing.setdefault(storage_id(extent.storage), []).append(extent)
    places += _copy(missing.values(), options, shared, watch)

    copies: dict[int, tuple[torch.Tensor, memoryview]] = {}
    for extent, copied in places:
        assert copied.copy is not None
        if id(copied.copy) not in copies:
            copies[id(copied.copy)] = copied.copy, raw_bytes(copied.copy)
        start = copied.offset + extent.start - copied.start
        part = slice(start, start + extent.end - extent.start)
        content = contents[extent.number]
        if isinstance(content, torch.Tensor) and not is_one_run(content):
            result[extent.number] = _same_view(content, copied.copy[part])
        else:
            result[extent.number] = copies[id(copied.copy)][1][part]
    return result, [copy for copy, _ in copies.values()]


def _copy(
    by_storage: Iterable[list[_Extent]], options: StreamOptions, shared: Shared, watch: Watch
) -> list[tuple[_Extent, Copied]]:
    segments: list[Segment] = []
    ranges: list[tuple[Copied, list[_Extent]]] = []
    size = 0
    for extents in by_storage:
        storage = extents[0].storage
        whole = segment_of(storage).data
        for start, end, members in _merged(extents):
            ranges.append((Copied(storage, start, end, size), members))
            segment = Segment(whole[start:end], end - start)  # type: ignore[index]
            segments.append(watch.attach(segment, storage))
            if padding := -(end - start) % ALIGNMENT:
                segments.append(Segment(bytes(padding), padding))
            size += end - start + padding
    copy = allocate_unforked(size)
    _fill(copy, segments, options)
    for copied, _ in ranges:
        copied.copy = copy
        shared.setdefault(storage_id(copied.storage), []).append(copied)
    return [(extent, copied) for copied, members in ranges for extent in members]


def _extent(number: int, memory: Memory) -> _Extent:
    if isinstance(memory, torch.UntypedStorage):
        return _Extent(number, memory, 0, memory.nbytes())
    start = int(memory.storage_offset()) * memory.itemsize
    count = memory.numel() if memory.is_contiguous() else span(memory.shape, memory.stride())
    return _Extent(number, memory.untyped_storage(), start, start + count * memory.itemsize)


def _merged(extents: list[_Extent]) -> list[tuple[int, int, list[_Extent]]]:
    """Join the extents that overlap. Each range starts where any dtype can."""
    ranges: list[tuple[int, int, list[_Extent]]] = []
    for extent in sorted(extents, key=lambda extent: extent.start):
        if ranges and extent.start < ranges[-1][1]:
            start, end, members = ranges.pop()
        else:
            start, end, members = extent.start - extent.start % ALIGNMENT, 0, []
        members.append(extent)
        ranges.append((start, max(end, extent.end), members))
    return ranges


def _same_view(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    view = data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    if tensor.is_neg():
        view = view.neg()
    return view.conj() if tensor.is_conj() else view


def _fill(copy: torch.Tensor, segments: list[Segment], options: StreamOptions) -> None:
    """Most of the time goes into page faults, which the lanes share. NumPy releases the GIL."""
    lanes = lanes_for(segments, options, thread_count())
    target = np.frombuffer(raw_bytes(copy), np.uint8)

    def place(batch: Batch, lane: Lane) -> None:
        views = fetch(batch, lane)
        parts = [np.frombuffer(view, np.uint8) for view in views]
        with lane.turn.given_up:
            lane.wait_for_transfers()
            np.concatenate(parts, out=target[batch.offset : batch.offset + batch.size])
            look(batch, views)

    run_batches(cut(segments, 0, lanes.size if lanes.devices else BUFFER_SIZE), lanes, place)
