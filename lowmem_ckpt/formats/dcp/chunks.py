"""A tensor that is saved as chunks: boxes that fill it, each in a file of one rank."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.streaming.stored import Record, StoredTensor, contiguous_stride

_MAX_DIMENSIONS = 32
_MAX_BYTES = 2**62


class PlainRecord(Record):
    """Stands for a tensor that is known to have been no DTensor when it was saved."""


@dataclass(eq=False)
class ChunkedTensor:
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    # A row for each chunk, and a column for each dimension.
    corners: np.ndarray
    sizes: np.ndarray
    # The number of each chunk's file.
    files: np.ndarray
    # Says where in its file a chunk lies, given its row and that file's `Source`.
    locate: Callable[[int, Any], StoredTensor]

    def whole(self, was_plain: bool = False) -> StoredTensor:
        """Describe it as one contiguous tensor, on a record that is in no file."""
        self._check()
        kind = PlainRecord if was_plain else Record
        record = kind(self.key, 0, math.prod(self.shape) * self.dtype.itemsize)
        return StoredTensor(record, self.dtype, self.shape, contiguous_stride(self.shape))

    def near(self, corner: Sequence[int], sizes: Sequence[int]) -> list[int]:
        """List the rows that reach into a box, so that DCP need not look at those of all ranks."""
        start = np.array(corner, np.int64)
        reaches = (self.corners < start + sizes) & (self.corners + self.sizes > start)
        return np.flatnonzero(reaches.all(axis=1)).tolist()

    def _check(self) -> None:
        """A gap between chunks would leave old values in a tensor that counts as loaded."""
        shape = self.shape
        if not (
            type(self.dtype) is torch.dtype
            and len(shape) <= _MAX_DIMENSIONS
            and all(type(size) is int and 0 <= size < _MAX_BYTES for size in shape)
            and math.prod(shape) * self.dtype.itemsize < _MAX_BYTES
        ):
            raise DamagedCheckpointError(f"{self.key!r} has an impossible shape or dtype")
        whole = np.array([shape], np.int64)
        ends = self.corners + self.sizes
        is_inside = ((self.corners >= 0) & (self.corners < ends) & (ends <= whole)).all()
        if not is_inside or _warped_volume(self.corners, ends) != _warped_volume(whole * 0, whole):
            raise DamagedCheckpointError(f"the shards of {self.key!r} overlap or leave a gap")


def _warped_volume(starts: np.ndarray, ends: np.ndarray) -> int:
    """Add up the volumes of boxes, on axes that are stretched erratically, modulo 2**64.

    Boxes that fill another add up to it under any stretching. An overlap could make up for a gap
    only by chance, and this takes linear time where comparing all pairs does not.
    """
    points = np.stack([starts, ends]).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    points ^= points >> np.uint64(29)
    return int((points[1] - points[0]).prod(axis=1).sum())


class Part(NamedTuple):
    """A box of a saved tensor, and the tensor of that box's shape that it goes to."""

    saved: ChunkedTensor
    corner: tuple[int, ...]
    target: torch.Tensor


class ChunkRead(NamedTuple):
    """A box that starts at `corner` of the chunk in `row`, and has the shape of `target`."""

    saved: ChunkedTensor
    row: int
    corner: Sequence[int]
    target: torch.Tensor


@dataclass
class Contents:
    """What a folder holds."""

    index: Any
    file_names: list[str]
    # By the record that stands for each in the index.
    tensors: dict[Record, ChunkedTensor] = field(default_factory=dict)
    # The file of each other record in the index.
    homes: dict[Record, str] = field(default_factory=dict)
    # The least size of each file.
    file_sizes: dict[str, int] = field(default_factory=dict)
    file_crcs: dict[str, int] = field(default_factory=dict)


def parts_of(saved: ChunkedTensor, view: StoredTensor, target: torch.Tensor) -> Iterator[Part]:
    """Cut a view of `saved.whole()` into boxes. A slice is one box, and a flat range a few."""
    if view.dtype != saved.dtype:
        raise TypeError(f"{saved.key!r} is saved as {saved.dtype}, and cannot be read as another")
    if view.shape == saved.shape and view.stride == contiguous_stride(saved.shape):
        return iter([Part(saved, (0,) * len(saved.shape), target)])
    return _parts(saved, view.offset, view.stride, target)


def _parts(
    saved: ChunkedTensor, offset: int, stride: Sequence[int], target: torch.Tensor
) -> Iterator[Part]:
    shape, steps = saved.shape, contiguous_stride(saved.shape)
    corner = tuple(offset // step % size for step, size in zip(steps, shape, strict=True))
    stride = [step for step, size in zip(stride, target.shape, strict=True) if size > 1]
    target = target.squeeze()
    free = {steps[axis]: axis for axis in range(len(shape)) if shape[axis] > 1}
    # For each axis of the saved tensor, the dimension of the view that runs along it.
    dims: dict[int, int] = {}
    for dim in sorted(range(len(stride)), key=stride.__getitem__):
        step, length = stride[dim], target.shape[dim]
        axis = free.pop(step, None)
        if axis is None:
            for position, row in enumerate(target.split(1, dim)):
                yield from _parts(saved, offset + position * step, stride, row)
            return
        size = shape[axis]
        if corner[axis] + length <= size:
            dims[axis] = dim
            continue
        # It runs past the end of that axis: the first row, whole rows and the last are boxes.
        cut = size - corner[axis] if corner[axis] else length - length % size
        if cut < length:
            yield from _parts(saved, offset, stride, target.narrow(dim, 0, cut))
            rest = target.narrow(dim, cut, length - cut)
            yield from _parts(saved, offset + cut * step, stride, rest)
        else:
            folded = [*stride[:dim], step * size, *stride[dim:]]
            yield from _parts(saved, offset, folded, target.unflatten(dim, (-1, size)))
        return
    target = target.permute([dims[axis] for axis in sorted(dims)])
    for axis in range(len(shape)):
        if axis not in dims:
            target = target.unsqueeze(axis)
    yield Part(saved, corner, target)
