"""Fills tensors from one file. Threads read and checksum; the caller's thread copies."""

from collections.abc import Iterable, Iterator

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.streaming.casting import cast_if_plain
from lowmem_ckpt.streaming.memory import allocate
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.pipeline import run_batches
from lowmem_ckpt.streaming.plan import Batch, Copy, Piece, blocks, plan_batches
from lowmem_ckpt.streaming.source import Inflater, Source
from lowmem_ckpt.streaming.staging import ALIGNMENT, Buffer, Staging, share_budget
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record, StoredTensor, span

# One read is this long, so that the checksum finds its bytes in the cache. Shorter slices are
# slower, since each read and each checksum hands over the GIL.
_SLICE = 1024 * 1024
_UNCHECKED_SLICE = 16 * _SLICE
# Records that only a header separates are read in one call.
_MAX_GAP = 512


class Reader:
    """Needs `options.buffer_size` of host memory during a call, and none between calls."""

    def __init__(self, source: Source, options: StreamOptions) -> None:
        self._source = source
        self._options = options
        self._verified: set[Record] = set()
        # How far each record has been read, and the checksum up to there.
        self._running_crcs: dict[Record, tuple[int, int]] = {}
        # The same for `read_run`, which goes on from call to call.
        self._run_crcs: dict[Record, tuple[int, int]] = {}
        self._inflater: Inflater | None = None

    def fill(self, copies: Iterable[Copy]) -> None:
        """Act as `target.copy_(stored)` on each pair in turn. The shapes must be equal."""
        for wave in _waves(copies):
            work: dict[Record, list[Copy]] = {}
            for copy in wave:
                work.setdefault(copy[0].record, []).append(copy)
            self._run(work, {target.device for _, target in wave})

    def load(self, stored: StoredTensor) -> torch.Tensor:
        """Read one tensor to the CPU, with the strides that it was saved with."""
        shape = (stored.span,)
        flat = allocate(shape, (1,), stored.dtype, "cpu")
        run = StoredTensor(stored.record, stored.dtype, shape, (1,), stored.offset, stored.swapped)
        self.fill([(run, flat)])
        return flat.set_(flat.untyped_storage(), 0, stored.shape, stored.stride)

    def verify(self, records: Iterable[Record]) -> None:
        """Check those of `records` that no read has checked yet."""
        self._run({record: [] for record in records if self._is_unchecked(record)}, set())

    def sweep(self, record: Record, start: int, end: int, space: memoryview) -> Iterator[int]:
        """Read a range of a record into `space`, again and again, and yield the length each time.

        A wrong checksum is raised before the last yield at the latest.
        """
        inflater = None
        if record.deflated_size is not None:
            inflater = Inflater(self._source, record)
            for position in range(0, start, len(space)):
                inflater.read_into(space[: start - position])
        for position in range(start, end, len(space)):
            view = space[: end - position]
            if inflater:
                inflater.read_into(view)
            else:
                self.read_run(record, position, view)
            if position + len(view) == end:
                self.verify([record])
            yield len(view)

    def read_run(self, record: Record, start: int, view: memoryview) -> None:
        """Read a range of a record that is not deflated, on this thread.

        Ranges that follow each other from its start are checked with the last of them. Whoever
        reads in another way has to `verify` before relying on the bytes.
        """
        if self._source.read_into([view], record.offset + start, len(view)) < len(view):
            raise DamagedRecordError(record, "is cut short")
        end, crc = self._run_crcs.pop(record, (0, 0))
        if end == start and self._is_unchecked(record):
            end, crc = end + len(view), zlib_ng.crc32(view, crc)
            if end == record.size:
                self._conclude(record, crc)
            else:
                self._run_crcs[record] = end, crc
        if self._options.on_progress:
            self._options.on_progress(len(view))

    def _run(self, work: dict[Record, list[Copy]], devices: set[torch.device]) -> None:
        if not work:
            return
        # A deflated record can only be read in order.
        threads = 1 if any(r.deflated_size is not None for r in work) else thread_count()
        count, size = share_budget(self._options.buffer_size, threads)
        size = min(size, sum(record.size + ALIGNMENT for record in work) // ALIGNMENT * ALIGNMENT)
        staging = Staging(count, size, devices)
        try:
            run_batches(
                plan_batches(work, size, self._must_read_whole),
                staging,
                threads,
                work=self._read,
                after=lambda batch, buffer: self._deliver(batch, buffer, staging),
            )
        finally:
            self._inflater = None
            self._running_crcs.clear()

    def _read(self, batch: Batch, buffer: Buffer | None) -> None:
        """Read the pieces of a batch, and note the checksum of each."""
        space = buffer.ready_bytes() if buffer else memoryview(b"")
        is_checked = self._options.verify and any(p.record.crc is not None for p in batch.pieces)
        for group in _neighbours(batch.pieces, space, _SLICE if is_checked else _UNCHECKED_SLICE):
            self._read_neighbours(group)
            if is_checked:
                for piece, _, view in group:
                    piece.crc = zlib_ng.crc32(view, piece.crc)
        if buffer:
            for piece in batch.pieces:
                cast_if_plain(piece, buffer.data)

    def _read_neighbours(self, group: list[tuple[Piece, int, memoryview]]) -> None:
        piece, start, view = group[0]
        if piece.record.deflated_size is not None:
            if start == piece.record.offset or self._inflater is None:
                self._inflater = Inflater(self._source, piece.record)
            self._inflater.read_into(view)
            return
        views, end = [view], start + len(view)
        for _, offset, view in group[1:]:
            views += (memoryview(bytearray(offset - end)), view)
            end = offset + len(view)
        if self._source.read_into(views, start, end - start) < end - start:
            raise DamagedRecordError(group[-1][0].record, "is cut short")

    def _deliver(self, batch: Batch, buffer: Buffer | None, staging: Staging) -> None:
        for piece in batch.pieces:
            self._check(piece)
            if buffer and piece.copies:
                data = buffer.data[piece.buffer_offset :]
                for copy in piece.copies:
                    for target, values in blocks(piece, data, *copy):
                        staging.copy(target, values)
        if self._options.on_progress:
            self._options.on_progress(batch.size)

    def _is_unchecked(self, record: Record) -> bool:
        return self._options.verify and record.crc is not None and record not in self._verified

    def _must_read_whole(self, record: Record) -> bool:
        return self._is_unchecked(record) or record.deflated_size is not None

    def _check(self, piece: Piece) -> None:
        record, crc = piece.record, piece.crc
        if record.crc is None or not self._options.verify:
            return
        if piece.start:
            end, crc_so_far = self._running_crcs.pop(record, (0, 0))
            if end != piece.start:  # Only a part is read again of a record that has passed.
                return
            crc = zlib_ng.crc32_combine(crc_so_far, crc, piece.size)
        if piece.start + piece.size < record.size:
            self._running_crcs[record] = (piece.start + piece.size, crc)
        else:
            self._conclude(record, crc)

    def _conclude(self, record: Record, crc: int) -> None:
        if crc != record.crc:
            raise DamagedRecordError(record, "fails its CRC32 checksum")
        self._verified.add(record)


def _neighbours(
    pieces: list[Piece], space: memoryview, length: int
) -> Iterator[list[tuple[Piece, int, memoryview]]]:
    """Cut pieces into slices with their file offsets, grouped into what one call can read."""
    group: list[tuple[Piece, int, memoryview]] = []
    limit = end = 0
    for piece in pieces:
        memory = piece.memory
        if memory is None:
            memory = space[piece.buffer_offset : piece.buffer_offset + piece.size]
        joinable = piece.record.deflated_size is None
        for start in range(0, piece.size, length):
            view = memory[start : start + length]
            offset = piece.record.offset + piece.start + start
            if group and not (joinable and 0 <= offset - end <= _MAX_GAP and offset < limit):
                yield group
                group = []
            if not group:
                limit = offset + length if joinable else 0
            group.append((piece, offset, view))
            end = offset + len(view)
    if group:
        yield group


def _waves(copies: Iterable[Copy]) -> list[list[Copy]]:
    """Split copies into groups that may run at once, as they write to separate memory."""
    # Tied weights name one tensor twice. As in torch, the last value wins.
    latest: dict[object, tuple[Copy, int, int]] = {}
    for copy in copies:
        target = copy[1]
        if not target.numel():
            continue
        stride = target.stride()
        start = target.data_ptr()
        # Some devices have no addresses.
        key = (start, target.dtype, copy[0].shape, stride, target.device) if start else id(target)
        latest.pop(key, None)
        end = start and start + span(copy[0].shape, stride) * target.itemsize
        latest[key] = (copy, start, end)

    overlapping: set[int] = set()
    reach, furthest = 0, None
    for copy, start, end in sorted(latest.values(), key=lambda entry: entry[1]):
        if start < reach:
            overlapping.update((id(copy), id(furthest)))
        if end > reach:
            reach, furthest = end, copy
    ordered = [copy for copy, _, _ in latest.values()]
    return [
        [copy for copy in ordered if id(copy) not in overlapping],
        *([copy] for copy in ordered if id(copy) in overlapping),
    ]
