"""Writes segments of bytes, from any device, one after the other.

Each lane fetches a batch, checksums it and writes it. Each page of the file is written once, and
whole: to write to a page again would wait for its writeback, and send it to the disk a second time.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.streaming.lanes import BUFFER_SIZE, Lane, run_batches
from lowmem_ckpt.streaming.memory import HUGE_PAGE, copy_bytes, has_huge_pages
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.produced import Tap
from lowmem_ckpt.streaming.segments import Batch, Segment, cut, fetch, lanes_for
from lowmem_ckpt.streaming.sink import Destination

# They mostly wait for the disk, which needs several requests under way, whatever the cores.
_LANES = 4


@dataclass(slots=True)
class _Turn:
    """A batch completes its checksums after the one before it. Each lock is held until then."""

    batch: Batch
    earlier: threading.Lock
    own: threading.Lock


def write_segments(
    sink: Destination, segments: Sequence[Segment], options: StreamOptions, offset: int = 0
) -> None:
    """Write from `offset` on, which is the start of a page, and set each `crc`."""
    lanes = lanes_for(segments, options, _LANES)
    total = offset + sum(segment.size for segment in segments)
    # Only a buffer on huge pages reaches the disk in requests that are large enough.
    is_direct = total > lanes.size >= HUGE_PAGE and has_huge_pages() and sink.bypass_cache(total)
    kinds = {type(segment.data) for segment in segments}
    has_taps = Tap in kinds
    is_packed = is_direct or has_taps or any(issubclass(kind, torch.Tensor) for kind in kinds)
    counting = threading.Lock()

    def write(turn: _Turn, lane: Lane) -> None:
        batch = turn.batch
        try:
            views = fetch(batch, lane)
            crcs = [zlib_ng.crc32(view) for view in views]
            with turn.earlier:
                _complete(batch, views, crcs)
        finally:
            turn.own.release()
        if is_packed:
            views = [_pack(batch, views, lane.space)]
        if not (is_direct and sink.write_direct(views[0], batch.offset)):
            sink.write(views, batch.offset)
            sink.start_writeback(batch.offset, batch.size)
        if options.on_progress:
            with counting:
                options.on_progress(batch.size)

    turns = _in_turns(cut(segments, offset, lanes.size if is_packed else BUFFER_SIZE))
    run_batches(turns, lanes, write, _draw_from_taps if has_taps else None)


def combined_crc(segments: Sequence[Segment], crc: int = 0) -> int:
    """Continue a checksum over segments that have been written."""
    for segment in segments:
        crc = zlib_ng.crc32_combine(crc, segment.crc, segment.size)
    return crc


def _in_turns(batches: Iterator[Batch]) -> Iterator[_Turn]:
    earlier = threading.Lock()
    for batch in batches:
        own = threading.Lock()
        own.acquire()
        yield _Turn(batch, earlier, own)
        earlier = own


def _draw_from_taps(turn: _Turn, lane: Lane) -> None:
    position = 0
    for segment, start, end in turn.batch.pieces:
        if isinstance(segment.data, Tap):
            segment.data.read_into(lane.space[position : position + end - start])
        position += end - start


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
