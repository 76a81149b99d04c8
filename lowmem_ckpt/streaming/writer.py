"""Writes runs of bytes, from any device, one after the other. Threads checksum and write."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.pipeline import run_batches
from lowmem_ckpt.streaming.sink import Sink
from lowmem_ckpt.streaming.staging import Buffer, Staging, share_budget

# Short enough to stay in the cache between its checksum and its write.
_BATCH = 4 * 1024 * 1024
# With their headers, the pieces of a batch stay below the system's limit for one call.
_MAX_PIECES = 256


@dataclass(slots=True)
class Run:
    """Bytes with a header before them, whose length is known and whose content needs their CRC."""

    data: memoryview | torch.Tensor  # A tensor is flat, of bytes and on a device.
    header_offset: int
    header_size: int
    header: Callable[[int], bytes]
    crc: int = 0


@dataclass(slots=True)
class _Piece:
    run: Run
    start: int
    size: int
    buffer_offset: int
    crc: int = 0


@dataclass(slots=True)
class _Batch:
    pieces: list[_Piece] = field(default_factory=list)
    size: int = 0
    buffer_size: int = 0


def write_runs(sink: Sink, runs: Sequence[Run], options: StreamOptions) -> None:
    """Write runs that leave no gaps, and set their `crc`. Host data needs no buffer."""
    threads = thread_count()
    count, size = share_budget(options.buffer_size, threads)
    devices = {run.data.device for run in runs if isinstance(run.data, torch.Tensor)}
    staging = Staging(count, size, devices)

    def download(batch: _Batch, buffer: Buffer | None) -> None:
        for piece in batch.pieces:
            if buffer and isinstance(data := piece.run.data, torch.Tensor):
                space = buffer.data[piece.buffer_offset : piece.buffer_offset + piece.size]
                staging.download(space, data[piece.start : piece.start + piece.size])
        if buffer:
            staging.note_transfers(buffer)

    def account(batch: _Batch, _: Buffer | None) -> None:
        for piece in batch.pieces:
            run = piece.run
            run.crc = zlib_ng.crc32_combine(run.crc, piece.crc, piece.size)
            if piece.start and piece.start + piece.size == len(run.data):
                # Only now is the checksum of a run in several pieces known.
                sink.write([memoryview(run.header(run.crc))], run.header_offset)
        if options.on_progress:
            options.on_progress(batch.size)

    run_batches(
        _batches(runs, size),
        staging,
        threads,
        before=download,
        work=lambda batch, buffer: _write(sink, batch, buffer),
        after=account,
    )


def _batches(runs: Sequence[Run], buffer_size: int) -> Iterator[_Batch]:
    batch = _Batch()
    for run in runs:
        on_device = isinstance(run.data, torch.Tensor)
        length, step = len(run.data), buffer_size if on_device else _BATCH
        for start in range(0, max(1, length), step):
            size = min(step, length - start)
            needed = size if on_device else 0
            if batch.pieces and (
                batch.size + size > _BATCH
                or batch.buffer_size + needed > buffer_size
                or len(batch.pieces) == _MAX_PIECES
            ):
                yield batch
                batch = _Batch()
            batch.pieces.append(_Piece(run, start, size, batch.buffer_size))
            batch.size += size
            batch.buffer_size += needed
    yield batch


def _write(sink: Sink, batch: _Batch, buffer: Buffer | None) -> None:
    space = buffer.ready_bytes() if buffer else memoryview(b"")
    views = []
    for piece in batch.pieces:
        run = piece.run
        if isinstance(run.data, torch.Tensor):
            view = space[piece.buffer_offset : piece.buffer_offset + piece.size]
        else:
            view = run.data[piece.start : piece.start + piece.size]
        piece.crc = zlib_ng.crc32(view)
        if piece.start == 0:
            views.append(memoryview(run.header(piece.crc)))
        views.append(view)
    first = batch.pieces[0]
    offset = first.run.header_offset + (first.start and first.run.header_size + first.start)
    sink.write(views, offset)
    sink.start_writeback(offset, sum(map(len, views)))
