"""Fills tensors from one file. Each lane reads a batch, checks it, and delivers it."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.streaming.lanes import (
    Lane,
    Lanes,
    Pair,
    device_lanes,
    host_lanes,
    prefer_one_lane,
    run_batches,
)
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate, bytes_at, raw_bytes
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.plan import Batch, Copy, Piece, Plan, blocks, in_waves
from lowmem_ckpt.streaming.stored import (
    DamagedRecordError,
    Inflater,
    Record,
    StoredTensor,
    contiguous_stride,
    row_major_blocks,
    same_layout,
)

# One read is this long, so that the checksum finds its bytes in the cache. Shorter slices are
# slower, since each read and each checksum hands over the GIL.
_SLICE = 1024 * 1024
_UNCHECKED_SLICE = 16 * _SLICE
# Records that only a header separates are read in one call, and the header goes here.
_MAX_GAP = 512
_GAP = memoryview(bytearray(_MAX_GAP))


class Reader:
    """Needs `options.buffer_size` of host memory during a call, and none between calls."""

    def __init__(self, source: Source, options: StreamOptions) -> None:
        self._source = source
        self._options = options
        self._verified: set[Record] = set()
        # How many bytes of each record have been read, and their share of its checksum.
        self._partial_crcs: dict[Record, tuple[int, int]] = {}
        # How far `read_run` has got in each record, and the checksum up to there.
        self._run_crcs: dict[Record, tuple[int, int]] = {}
        self._inflater: Inflater | None = None

    def fill(self, copies: Iterable[Copy]) -> None:
        """Act as `target.copy_(stored)` on each pair in turn. The shapes must be equal."""
        for wave in in_waves(copies):
            self._run(Plan(wave))

    def load(self, stored: StoredTensor) -> torch.Tensor:
        """Read one tensor to the CPU, with the strides that it was saved with."""
        shape = (stored.span,)
        flat = allocate(shape, (1,), stored.dtype, "cpu")
        run = StoredTensor(stored.record, stored.dtype, shape, (1,), stored.offset, stored.swapped)
        self.fill([(run, flat)])
        return flat.set_(flat.untyped_storage(), 0, stored.shape, stored.stride)

    def verify(self, records: Iterable[Record]) -> None:
        """Check those of `records` that no read has checked yet."""
        self._run(Plan((), dict.fromkeys(filter(self._is_unchecked, records))))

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

    def _run(self, plan: Plan) -> None:
        if not plan.records:
            return
        lanes = self._lanes_for(plan)
        self._partial_crcs.clear()
        plan.note_writes()
        run_batches(plan.batches(lanes.size, self._must_read_whole), lanes, self._work)
        self._inflater = None

    def _lanes_for(self, plan: Plan) -> Lanes:
        budget, total = self._options.buffer_size, sum(record.size for record in plan.records)
        # A deflated record can only be read in order.
        is_serial = any(record.deflated_size is not None for record in plan.records)
        if self._source.is_remote:  # It has threads of its own, and the rest of the budget.
            budget, is_serial = max(1, budget // 4), True
        if plan.devices:
            conversions = [(target, stored.stride) for stored, target in plan.device_conversions]
            is_serial = is_serial or prefer_one_lane(conversions, total)
            return device_lanes(budget, plan.devices, bool(conversions), 1 if is_serial else None)
        # The other half is for swapping the byte order.
        lanes = host_lanes(budget // 2, 1 if is_serial else thread_count())
        needed = (total // ALIGNMENT + len(plan.records)) * ALIGNMENT
        return dataclasses.replace(lanes, size=min(lanes.size, needed))

    def _work(self, batch: Batch, lane: Lane) -> None:
        pieces = batch.pieces
        is_checked = self._options.verify and any(p.record.crc is not None for p in pieces)
        space = lane.space if batch.buffer_size else _GAP
        reads = _join_neighbours(pieces, space, _SLICE if is_checked else _UNCHECKED_SLICE)
        with lane.turn.given_up:
            lane.wait_for_transfers()
            for read in reads:
                self._read(read)
                for piece, view in read.slices if is_checked else ():
                    piece.crc = zlib_ng.crc32(view, piece.crc)
        for piece in pieces if is_checked else ():
            self._check(piece)
        if batch.buffer_size:
            _deliver(pieces, lane)
        if self._options.on_progress:
            self._options.on_progress(batch.size)

    def _read(self, read: "_Read") -> None:
        record = read.slices[-1][0].record
        if record.deflated_size is not None:
            if read.offset == record.offset or self._inflater is None:
                self._inflater = Inflater(self._source, record)
            self._inflater.read_into(read.views[0])
        elif self._source.read_into(read.views, read.offset, read.size) < read.size:
            raise DamagedRecordError(record, "is cut short")

    def _is_unchecked(self, record: Record) -> bool:
        return self._options.verify and record.crc is not None and record not in self._verified

    def _must_read_whole(self, record: Record) -> bool:
        return self._is_unchecked(record) or record.deflated_size is not None

    def _check(self, piece: Piece) -> None:
        record, count, crc = piece.record, piece.size, piece.crc
        if record.crc is None:
            return
        if count < record.size:
            # A checksum is the XOR of its pieces' shares, so they may come in any order.
            crc = zlib_ng.crc32_combine(crc, 0, record.size - piece.start - count)
            earlier_count, earlier_crc = self._partial_crcs.pop(record, (0, 0))
            count, crc = count + earlier_count, crc ^ earlier_crc
            if count < record.size:
                self._partial_crcs[record] = count, crc
                return
        self._conclude(record, crc)

    def _conclude(self, record: Record, crc: int) -> None:
        if crc != record.crc:
            raise DamagedRecordError(record, "fails its CRC32 checksum")
        self._verified.add(record)


@dataclasses.dataclass(slots=True)
class _Read:
    """What one call can read. `slices` are the `views` that are no gaps, each with its piece."""

    offset: int
    size: int
    views: list[memoryview]
    slices: list[tuple[Piece, memoryview]]


def _join_neighbours(pieces: list[Piece], space: memoryview, length: int) -> list[_Read]:
    """Cut the pieces into slices of at most `length`, and join those that follow each other."""
    reads: list[_Read] = []
    end = limit = 0
    for piece in pieces:
        record, size = piece.record, piece.size
        if piece.address:
            memory = bytes_at(piece.address, size)
        else:
            memory = space[piece.buffer_offset : piece.buffer_offset + size]
        offset = record.offset + piece.start
        is_joinable = record.deflated_size is None
        for view in _cut(memory, length) if size > length else (memory,):
            gap = offset - end
            if not (is_joinable and 0 <= gap <= _MAX_GAP and offset < limit):
                reads.append(read := _Read(offset, 0, [], []))
                limit = offset + length if is_joinable else 0
            elif gap:
                read.views.append(_GAP[:gap])
            read.views.append(view)
            read.slices.append((piece, view))
            offset = end = offset + len(view)
            read.size = end - read.offset
    return reads


def _cut(memory: memoryview, length: int) -> list[memoryview]:
    return [memory[start : start + length] for start in range(0, len(memory), length)]


def _deliver(pieces: list[Piece], lane: Lane) -> None:
    """Copy from the buffer to the targets, while the bytes are in this thread's cache."""
    for piece in pieces:
        if not piece.is_verbatim:
            _convert(piece, lane)
        elif not piece.address:
            lane.transfers.queue.append(_verbatim_pair(piece, lane))
    lane.start_transfers()


def _convert(piece: Piece, lane: Lane) -> None:
    for copy in piece.copies:
        for target, values in blocks(piece, lane.data[piece.buffer_offset :], *copy):
            if target.is_cpu:
                lane.turn.copy(target, values)
            else:
                lane.transfers.upload(target, values)


def _verbatim_pair(piece: Piece, lane: Lane) -> Pair:
    ((stored, target),) = piece.copies
    shape, stride, itemsize = stored.shape, stored.stride, stored.dtype.itemsize
    if piece.size < piece.record.size:
        shape, stride = (piece.size // itemsize,), (1,)
        target = target.as_strided(shape, stride, target.storage_offset() + piece.start // itemsize)
    return target, lane.view(piece.buffer_offset, stored.dtype, shape, stride)


def read_chunks(reader: Reader, stored: StoredTensor, count: int) -> Iterator[torch.Tensor]:
    """Yield `count` values at a time, and then the rest. Each chunk overwrites the last."""
    numel, itemsize = stored.numel, stored.dtype.itemsize
    if not numel:
        return
    buffer = allocate((min(count, numel),), (1,), stored.dtype, "cpu")
    is_in_order = same_layout(stored.shape, stored.stride, contiguous_stride(stored.shape))
    # A sharded folder stands in for a reader, but its tensors are no runs of a file.
    if is_in_order and not stored.swapped and isinstance(reader, Reader):
        start = stored.offset * itemsize
        for size in reader.sweep(stored.record, start, start + numel * itemsize, raw_bytes(buffer)):
            yield buffer[: size // itemsize]
    else:
        for start in range(0, numel, count):
            chunk = buffer[: numel - start]
            reader.fill(_copies(stored, start, chunk))
            yield chunk


def _copies(stored: StoredTensor, start: int, chunk: torch.Tensor) -> Iterator[Copy]:
    position = 0
    for block in row_major_blocks(stored.shape, start, start + len(chunk)):
        shape = tuple(map(len, block))
        skipped = sum(part.start * step for part, step in zip(block, stored.stride, strict=True))
        end = position + math.prod(shape)
        source = replace(stored, shape=shape, offset=stored.offset + skipped)
        yield source, chunk[position:end].view(shape)
        position = end
