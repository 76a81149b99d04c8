"""Writes segments of bytes, from any device, one after the other.

The caller's thread downloads and checksums in order, which is faster than any disk, and other
threads write. Each page of the file is written once, and whole: to write to a page again would
wait for its writeback, and send it to the disk a second time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.streaming.memory import HUGE_PAGE, has_huge_pages
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.pipeline import run_batches
from lowmem_ckpt.streaming.sink import Sink
from lowmem_ckpt.streaming.staging import Buffer, Staging, share_budget

# With the default budget, each of their buffers is then as long as a batch.
_MAX_THREADS = 3
_BATCH = 4 * 1024 * 1024
# Below the system's limit for one call.
_MAX_PIECES = 1000


@dataclass(slots=True)
class Segment:
    """`data` is host memory, a flat tensor of bytes on a device, or a function.

    A function is called once the `crc` of every earlier segment is known.
    """

    data: bytes | memoryview | torch.Tensor | Callable[[], bytes]
    size: int
    crc: int = 0


@dataclass(slots=True)
class _Batch:
    offset: int
    # Each is a segment, with the start and the end of its part.
    pieces: list[tuple[Segment, int, int]] = field(default_factory=list)
    views: list[memoryview] = field(default_factory=list)
    size: int = 0
    buffer_size: int = 0


def write_segments(sink: Sink, segments: Sequence[Segment], options: StreamOptions) -> None:
    """Write from the start of the file, and set each `crc`."""
    threads = min(thread_count(), _MAX_THREADS)
    count, buffer_size = share_budget(options.buffer_size, threads)
    devices = {s.data.device for s in segments if isinstance(s.data, torch.Tensor)}
    staging = Staging(count, buffer_size, devices)
    total = sum(segment.size for segment in segments)
    # Only a buffer on huge pages reaches the disk in requests that are large enough.
    is_direct = total > buffer_size >= HUGE_PAGE and has_huge_pages() and sink.bypass_cache(total)
    needs_buffers = is_direct or bool(devices)

    def write(batch: _Batch, buffer: Buffer | None) -> None:
        if not (is_direct and sink.write_direct(batch.views[0], batch.offset)):
            sink.write(batch.views, batch.offset)
            sink.start_writeback(batch.offset, batch.size)

    def report(batch: _Batch, _: Buffer | None) -> None:
        if options.on_progress:
            options.on_progress(batch.size)

    run_batches(
        _batches(segments, buffer_size if needs_buffers else _BATCH, needs_buffers),
        staging,
        threads,
        before=lambda batch, buffer: _gather(batch, buffer, staging),
        work=write,
        after=report,
    )


def _batches(segments: Sequence[Segment], length: int, needs_buffers: bool) -> Iterator[_Batch]:
    """Cut the file at the multiples of `length`."""
    batch = _Batch(0)
    for segment in segments:
        start = 0
        while start < segment.size:
            room = length - (batch.offset + batch.size) % length
            size = min(room, segment.size - start)
            batch.pieces.append((segment, start, start + size))
            batch.size += size
            batch.buffer_size = batch.size if needs_buffers else 0
            start += size
            if size == room or (len(batch.pieces) == _MAX_PIECES and not needs_buffers):
                yield batch
                batch = _Batch(batch.offset + batch.size)
    if batch.pieces:
        yield batch


def _gather(batch: _Batch, buffer: Buffer | None, staging: Staging) -> None:
    """Bring the pieces together, in the buffer if there is one, and add them to the checksums."""
    space = _download(batch, buffer, staging) if buffer else None
    position = 0
    for segment, start, end in batch.pieces:
        data = segment.data() if callable(segment.data) else segment.data
        if space is None:
            view = memoryview(data)[start:end]  # type: ignore[arg-type]
            batch.views.append(view)
        else:
            view = space[position : position + end - start]
            if not isinstance(data, torch.Tensor):
                view[:] = data[start:end]
        segment.crc = zlib_ng.crc32(view, segment.crc)
        position += end - start
    if space is not None:
        batch.views = [space[:position]]


def _download(batch: _Batch, buffer: Buffer, staging: Staging) -> memoryview:
    """Put what lies on a device in its place in the buffer, and return that."""
    position = 0
    for segment, start, end in batch.pieces:
        if isinstance(segment.data, torch.Tensor):
            place = buffer.data[position : position + end - start]
            staging.download(place, segment.data[start:end])
        position += end - start
    staging.note_transfers(buffer)
    return buffer.ready_bytes()
