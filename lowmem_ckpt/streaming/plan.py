"""Turns copies into batches of reads. Nothing here touches a file.

A record is swept once from its start to its end, so each byte is read once and the bytes that
are checked are the bytes that are used, however many tensors are views of it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from lowmem_ckpt.streaming.memory import raw_bytes
from lowmem_ckpt.streaming.staging import ALIGNMENT
from lowmem_ckpt.streaming.stored import Record, StoredTensor, is_dense, same_layout, span

Copy = tuple[StoredTensor, torch.Tensor]

# A batch that needs no buffer: long enough to hide its hand-over, short enough to share evenly.
_DIRECT_BATCH = 16 * 1024 * 1024
# With the gaps between them, the pieces of a batch stay below the system's limit for one call.
_MAX_PIECES = 256


@dataclass(slots=True)
class Piece:
    """A range of a record. It goes to `memory`, or else through a buffer to `copies`."""

    record: Record
    start: int
    size: int
    memory: memoryview | None = None
    copies: Sequence[Copy] = ()
    buffer_offset: int = 0
    crc: int = 0


@dataclass(slots=True)
class Batch:
    """The work of one thread at one time."""

    pieces: list[Piece] = field(default_factory=list)
    size: int = 0
    buffer_size: int = 0


def plan_batches(
    work: dict[Record, list[Copy]], buffer_size: int, read_whole: Callable[[Record], bool]
) -> Iterator[Batch]:
    """Split large records and join small ones. No batch needs more than `buffer_size`.

    `read_whole` says which records need the bytes around their tensors too.
    """
    # All calls into torch come first. Between running threads, each would wait for the GIL.
    direct = {
        record: copies[0][1]
        for record, copies in work.items()
        if len(copies) == 1 and _is_byte_for_byte(*copies[0])
    }
    memories = {record: raw_bytes(target) for record, target in direct.items()}
    # Autograd must notice the writes, as it would after copy_.
    torch.autograd.graph.increment_version(list(direct.values()))

    batch = Batch()
    for record in sorted(work, key=lambda record: record.offset):
        if record in memories:
            pieces = _direct_pieces(record, memories[record])
        else:
            pieces = _buffered_pieces(record, work[record], buffer_size, read_whole(record))
        for piece in pieces:
            needed = 0 if piece.memory is not None else piece.size + -piece.size % ALIGNMENT
            if batch.pieces and (
                batch.buffer_size + needed > buffer_size
                or batch.size + piece.size > _DIRECT_BATCH
                or len(batch.pieces) == _MAX_PIECES
            ):
                yield batch
                batch = Batch()
            piece.buffer_offset = batch.buffer_size
            batch.pieces.append(piece)
            batch.size += piece.size
            batch.buffer_size += needed
    if batch.pieces:
        yield batch


def _direct_pieces(record: Record, memory: memoryview) -> Iterator[Piece]:
    for start in range(0, record.size, _DIRECT_BATCH):
        part = memory[start : start + _DIRECT_BATCH]
        yield Piece(record, start, len(part), part)


def _buffered_pieces(
    record: Record, copies: list[Copy], buffer_size: int, read_whole: bool
) -> Iterator[Piece]:
    extents = [_extent(stored) for stored, _ in copies]
    first, end = 0, record.size
    if not read_whole:
        first = min(start for start, _ in extents) // ALIGNMENT * ALIGNMENT
        end = max(stop for _, stop in extents)
    windows: dict[int, list[Copy]] = {}
    for copy, (start, stop) in zip(copies, extents, strict=True):
        for window in range((start - first) // buffer_size, (stop - 1 - first) // buffer_size + 1):
            windows.setdefault(window, []).append(copy)
    for window, start in enumerate(range(first, end, buffer_size)):
        yield Piece(record, start, min(buffer_size, end - start), copies=windows.get(window, ()))


def _extent(stored: StoredTensor) -> tuple[int, int]:
    itemsize = stored.dtype.itemsize
    return stored.offset * itemsize, (stored.offset + stored.span) * itemsize


def _is_byte_for_byte(stored: StoredTensor, target: torch.Tensor) -> bool:
    return (
        type(target) in (torch.Tensor, torch.nn.Parameter)
        and target.is_cpu
        and target.dtype == stored.dtype
        and target.nbytes == stored.record.size
        and not (stored.offset or stored.swapped or target.is_conj() or target.is_neg())
        and same_layout(stored.shape, stored.stride, target.stride())
        and is_dense(target)
    )


def blocks(
    piece: Piece, data: torch.Tensor, stored: StoredTensor, target: torch.Tensor
) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Pair the parts of `target` that lie in `piece` with views of its bytes, `data`."""
    itemsize = stored.dtype.itemsize
    data = data[: piece.size - piece.size % itemsize]
    if stored.swapped:
        width = itemsize // 2 if stored.dtype.is_complex else itemsize
        data = data.view(-1, width).flip(1).view(-1)
    values = data.view(stored.dtype)
    return _inside(values, stored.offset - piece.start // itemsize, stored.stride, target.detach())


def _inside(
    values: torch.Tensor, offset: int, stride: tuple[int, ...], target: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    shape, count = target.shape, len(values)
    length = span(shape, stride)
    if offset >= count or offset + length <= 0:
        return
    if offset >= 0 and offset + length <= count:
        yield target, values.as_strided(shape, stride, values.storage_offset() + offset)
        return
    # Cut along the outermost dimension: whole rows make one block, and the edges are cut again.
    dim = max(range(len(shape)), key=lambda d: stride[d] if shape[d] > 1 else -1)
    step = stride[dim]
    row_length = length - (shape[dim] - 1) * step
    row = max(0, (-offset - row_length) // step + 1)
    end = min(shape[dim], (count - 1 - offset) // step + 1)
    while row < end:
        start = offset + row * step
        whole = min(end - row, (count - start - row_length) // step + 1) if start >= 0 else 0
        rows = max(1, whole)
        yield from _inside(values, start, stride, target.narrow(dim, row, rows))
        row += rows
