"""Writes segments of bytes, from any device, one after the other.

The caller's thread downloads and checksums in order, which is faster than any disk, and other
threads write. Each page of the file is written once, and whole: to write to a page again would
wait for its writeback, and send it to the disk a second time.
"""

from collections.abc import Sequence

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.streaming.memory import HUGE_PAGE, has_huge_pages
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.pipeline import run_batches
from lowmem_ckpt.streaming.produced import Tap
from lowmem_ckpt.streaming.segments import BATCH_SIZE, Batch, Segment, cut, devices_of, download
from lowmem_ckpt.streaming.sink import Destination
from lowmem_ckpt.streaming.staging import Buffer, Staging, share_budget

# With the default budget, each of their buffers is then as long as a batch.
_MAX_THREADS = 3


def write_segments(
    sink: Destination, segments: Sequence[Segment], options: StreamOptions, offset: int = 0
) -> None:
    """Write from `offset` on, which is the start of a page, and set each `crc`."""
    threads = min(thread_count(), _MAX_THREADS)
    count, buffer_size = share_budget(options.buffer_size, threads)
    devices = devices_of(segments)
    staging = Staging(count, buffer_size, devices)
    total = offset + sum(segment.size for segment in segments)
    # Only a buffer on huge pages reaches the disk in requests that are large enough.
    is_direct = total > buffer_size >= HUGE_PAGE and has_huge_pages() and sink.bypass_cache(total)
    needs_buffers = is_direct or bool(devices) or any(type(s.data) is Tap for s in segments)

    def write(batch: Batch, buffer: Buffer | None) -> None:
        if not (is_direct and sink.write_direct(batch.views[0], batch.offset)):
            sink.write(batch.views, batch.offset)
            sink.start_writeback(batch.offset, batch.size)

    def report(batch: Batch, _: Buffer | None) -> None:
        if options.on_progress:
            options.on_progress(batch.size)

    run_batches(
        cut(segments, offset, buffer_size if needs_buffers else BATCH_SIZE, needs_buffers),
        staging,
        threads,
        before=lambda batch, buffer: _gather(batch, buffer, staging),
        work=write,
        after=report,
    )


def combined_crc(segments: Sequence[Segment], crc: int = 0) -> int:
    """Continue a checksum over segments that have been written."""
    for segment in segments:
        crc = zlib_ng.crc32_combine(crc, segment.crc, segment.size)
    return crc


def _gather(batch: Batch, buffer: Buffer | None, staging: Staging) -> None:
    """Bring the pieces together, in the buffer if there is one, and add them to the checksums."""
    space = download(batch, buffer, staging) if buffer else None
    position = 0
    for segment, start, end in batch.pieces:
        data = segment.data() if callable(segment.data) else segment.data
        if space is None:
            view = memoryview(data)[start:end]  # type: ignore[arg-type]
            batch.views.append(view)
        else:
            view = space[position : position + end - start]
            if isinstance(data, Tap):
                data.read_into(view)
            elif not isinstance(data, torch.Tensor):
                view[:] = data[start:end]
        segment.crc = zlib_ng.crc32(view, segment.crc)
        position += end - start
    if space is not None:
        batch.views = [space[:position]]
