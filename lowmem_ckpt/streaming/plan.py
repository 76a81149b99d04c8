"""Turns copies into batches of reads, in a safe order. Nothing here touches a file.

A record is swept once from its start to its end, so each byte is read once and the bytes that
are checked are the bytes that are used, however many tensors are views of it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import torch

from lowmem_ckpt.streaming.memory import ALIGNMENT, require_storage
from lowmem_ckpt.streaming.stored import (
    Record,
    StoredTensor,
    is_dense,
    outermost,
    same_layout,
    span,
)
from lowmem_ckpt.torch_versions import increment_versions

Copy = tuple[StoredTensor, torch.Tensor]

# A batch that needs no buffer: long enough to hide its hand-over, short enough to share evenly.
_DIRECT_BATCH = 16 * 1024 * 1024
# With the gaps between them, the pieces of a batch stay below the system's limit for one call.
_MAX_PIECES = 256
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
# In place of a host address: the bytes go to a device as they are, or have to be converted.
_UPLOADED, _CONVERTED = 0, None


@dataclass(slots=True)
class Piece:
    """A range of a record. It goes to `address`, or else through a buffer to `copies`."""

    record: Record
    start: int
    size: int
    address: int = 0
    copies: Sequence[Copy] = ()
    # Whether the one target holds the record byte for byte.
    is_verbatim: bool = False
    buffer_offset: int = 0
    crc: int = 0


@dataclass(slots=True)
class Batch:
    """The work of one lane at one time."""

    pieces: list[Piece] = field(default_factory=list)
    size: int = 0
    buffer_size: int = 0


class Plan:
    """It takes a few words for each copy. The batches are made as they are asked for."""

    def __init__(self, copies: Iterable[Copy], checked: Iterable[Record] = ()) -> None:
        """`checked` are records to read for their checksums alone."""
        self._copies = sorted(copies, key=lambda copy: copy[0].record.offset)
        self._checked = sorted(checked, key=lambda record: record.offset)
        # All calls into torch come first. Between running threads, each would wait for the GIL.
        self._routes = [_route(*copy) for copy in self._copies]
        self.devices: set[torch.device] = set()
        self.device_conversions: list[Copy] = []
        for copy, route in zip(self._copies, self._routes, strict=True):
            if not (route or copy[1].is_cpu):
                self.devices.add(copy[1].device)
                if route is _CONVERTED:
                    self.device_conversions.append(copy)
        self.records = [*dict.fromkeys(stored.record for stored, _ in self._copies), *self._checked]

    def note_writes(self) -> None:
        """Autograd must notice what is read straight into a tensor, as it would after `copy_`."""
        routed = zip(self._copies, self._routes, strict=True)
        increment_versions([copy[1] for copy, route in routed if route])

    def batches(self, buffer_size: int, read_whole: Callable[[Record], bool]) -> Iterator[Batch]:
        """Split large records and join small ones. No batch needs more than `buffer_size`.

        `read_whole` says which records need the bytes around their tensors too.
        """
        batch = Batch()
        for piece in self._pieces(buffer_size, read_whole):
            size = piece.size
            needed = 0 if piece.address else size + -size % ALIGNMENT
            if batch.pieces and (
                batch.buffer_size + needed > buffer_size
                or batch.size + size > _DIRECT_BATCH
                or len(batch.pieces) == _MAX_PIECES
            ):
                yield batch
                batch = Batch()
            piece.buffer_offset = batch.buffer_size
            batch.pieces.append(piece)
            batch.size += size
            batch.buffer_size += needed
        if batch.pieces:
            yield batch

    def _pieces(self, buffer_size: int, read_whole: Callable[[Record], bool]) -> Iterator[Piece]:
        routed = zip(self._copies, self._routes, strict=True)
        for record, group in groupby(routed, key=lambda item: item[0][0].record):
            (copy, route), *others = group
            if others or route is _CONVERTED:
                copies = [copy, *(other for other, _ in others)]
                yield from _shared_pieces(record, copies, buffer_size, read_whole(record))
                continue
            size, step = record.size, _DIRECT_BATCH if route else buffer_size
            if size <= step:
                yield Piece(record, 0, size, route, (copy,), True)  # The commonest case, quickly.
                continue
            for start in range(0, size, step):
                address = route and route + start
                yield Piece(record, start, min(step, size - start), address, (copy,), True)
        for record in self._checked:
            yield from _shared_pieces(record, [], buffer_size, True)


def _route(stored: StoredTensor, target: torch.Tensor) -> int | None:
    """Return the host address that the record can be read to, or how else it gets there."""
    size = stored.record.size
    if not (
        type(target) in _ORDINARY
        and target.dtype == stored.dtype
        and target.nbytes == size
        and not (stored.offset or stored.swapped or target.is_conj() or target.is_neg())
        and same_layout(stored.shape, stored.stride, target.stride())
        and is_dense(target)
    ):
        return _CONVERTED
    is_cpu = target.is_cpu
    if is_cpu or target.is_cuda:
        require_storage(target, size)
    return target.data_ptr() if is_cpu else _UPLOADED


def _shared_pieces(
    record: Record, copies: list[Copy], buffer_size: int, read_whole: bool
) -> Iterator[Piece]:
    """Cut a record into buffers, each with the copies that need a part of it."""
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
    dim = outermost(shape, stride)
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


def expanded_dims(tensor: torch.Tensor) -> list[int]:
    """List the dimensions along which all elements are one in memory."""
    if tensor.is_contiguous():
        return []
    return [dim for dim, step in enumerate(tensor.stride()) if not step and tensor.shape[dim] > 1]


def without_repeats(copy: Copy) -> Copy:
    """torch refuses to write to an expanded tensor, so fill what it was expanded from."""
    stored, target = copy
    if not (dims := expanded_dims(target)):
        return copy
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(stored.shape))
    return replace(stored, shape=shape), target.detach()[tuple(map(slice, shape))]


def in_waves(copies: Iterable[Copy]) -> list[list[Copy]]:
    """Split copies into groups that may run at once, as they write to separate memory."""
    copies = [copy for copy in copies if 0 not in copy[0].shape]
    if not (shared := _overlapping(copies)):
        return [copies]
    # Tied weights name one tensor twice. As in torch, the last value wins.
    last = {_identity(copies[number][1]): number for number in sorted(shared)}
    repeats = shared - set(last.values())
    copies = [copy for number, copy in enumerate(copies) if number not in repeats]
    shared = _overlapping(copies)
    apart = [copy for number, copy in enumerate(copies) if number not in shared]
    return [apart, *([copies[number]] for number in sorted(shared))]


def _overlapping(copies: list[Copy]) -> set[int]:
    if len(copies) < 2:
        return set()
    extents = itertools.chain.from_iterable(_memory_range(target) for _, target in copies)
    starts, lengths = np.fromiter(extents, np.uint64, 2 * len(copies)).reshape(-1, 2).T
    ends = starts + lengths
    order = starts.argsort()
    clashes = np.flatnonzero(starts[order[1:]] < np.maximum.accumulate(ends[order[:-1]]))
    return {*order[clashes].tolist(), *order[clashes + 1].tolist()}


def _memory_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Return where its memory starts, and how long that is."""
    if not (address := tensor.data_ptr()):  # Some devices have no addresses.
        return id(tensor), 1
    if tensor.is_contiguous():
        return address, tensor.nbytes
    return address, span(tensor.shape, tensor.stride()) * tensor.itemsize


def _identity(tensor: torch.Tensor) -> object:
    return _memory_range(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
