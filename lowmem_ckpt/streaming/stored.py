"""Where a tensor lies in a file, as plain data. Listing needs this, so it imports no torch."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import DamagedDataError
from lowmem_ckpt.storage.interface import Source

if TYPE_CHECKING:
    import torch

_INFLATE_STEP = 256 * 1024


@dataclass(slots=True, eq=False)
class Record:
    """A run of bytes with one checksum. Several tensors may be views of it."""

    name: str
    offset: int
    size: int
    crc: int | None = None
    # The length in the file, if the bytes are deflated.
    deflated_size: int | None = None
    # Where it was when it was saved, if the file says so.
    device: str = "cpu"


class DamagedRecordError(DamagedDataError):
    """Raised without context; the layer that knows the file and the key words it for users."""

    def __init__(self, record: Record, cause: str) -> None:
        super().__init__(f"record {record.name!r} {cause}")
        self.record = record
        self.cause = cause


@dataclass(slots=True, eq=False)
class StoredTensor:
    """A strided view of a record. `offset` and `stride` count elements."""

    record: Record
    dtype: "torch.dtype"
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    # The byte order is not this machine's.
    swapped: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        return span(self.shape, self.stride)

    @property
    def identity(self) -> Hashable:
        """Equal for tied tensors."""
        return self.record, self.offset, self.shape, self.stride, self.dtype


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """Count the elements from a view's first to its last, gaps included."""
    total = 1
    for size, step in zip(shape, stride, strict=True):
        if size == 0:
            return 0
        total += (size - 1) * step
    return total


def contiguous_stride(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(1, math.prod(shape[dim + 1 :])) for dim in range(len(shape)))


def dense_run(shape: Sequence[int], stride: Sequence[int]) -> int:
    """Count the elements that a view's innermost dimensions cover without gap or overlap."""
    run = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size != 1:
            if step != run:
                break
            run *= size
    return run


def outermost(shape: Sequence[int], stride: Sequence[int]) -> int:
    """Return the dimension with the longest steps."""
    return max(range(len(shape)), key=lambda dim: stride[dim] if shape[dim] > 1 else -1)


def is_dense(tensor: "torch.Tensor") -> bool:
    """Whether the elements fill one run of memory, in whichever order of dimensions."""
    return tensor.is_contiguous() or dense_run(tensor.shape, tensor.stride()) == tensor.numel()


def same_layout(shape: Sequence[int], stride: Sequence[int], other: Sequence[int]) -> bool:
    return stride == other or all(
        size == 1 or a == b for size, a, b in zip(shape, stride, other, strict=True)
    )


def row_major_blocks(shape: Sequence[int], start: int, end: int) -> Iterator[list[range]]:
    """Cover the elements from `start` to `end` with blocks, each a range per dimension."""
    if not shape:
        yield []
        return
    row_size = math.prod(shape[1:])
    while start < end:
        row, inside = divmod(start, row_size)
        if rows := 0 if inside else (end - start) // row_size:
            yield [range(row, row + rows), *map(range, shape[1:])]
            start += rows * row_size
        else:
            size = min(end - start, row_size - inside)
            for block in row_major_blocks(shape[1:], inside, inside + size):
                yield [range(row, row + 1), *block]
            start += size


class Inflater:
    """Reads a deflated record from its start to its end."""

    def __init__(self, source: Source, record: Record) -> None:
        self._source = source
        self._record = record
        self._stream = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        self._position = record.offset
        self._end = record.offset + (record.deflated_size or 0)

    def read_into(self, view: memoryview) -> None:
        while view:
            packed = self._stream.unconsumed_tail or self._next_input()
            try:
                data = self._stream.decompress(packed, min(len(view), _INFLATE_STEP))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise DamagedRecordError(self._record, f"cannot be inflated ({error})") from None
            if not data and (self._stream.eof or not packed):
                raise DamagedRecordError(self._record, "is cut short")
            view[: len(data)] = data
            view = view[len(data) :]

    def _next_input(self) -> bytes:
        packed = self._source.read(self._position, min(_INFLATE_STEP, self._end - self._position))
        self._position += len(packed)
        return bytes(packed)
