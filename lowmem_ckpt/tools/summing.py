"""Sums the same parts of tensors over many files, in a fixed amount of memory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from lowmem_ckpt.formats.tree import Place
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate, raw_bytes
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, same_layout
from lowmem_ckpt.tools.open_files import OpenFiles, Readable

_LOW_BITS = 32
_SIGN_BIT = -(2**63)

T = TypeVar("T")
_MIB = 1024 * 1024
# A part stays in the cache from its read to its addition.
_PART_BYTES = 2 * _MIB
# For sums that have no room in the result. Each window costs a visit to every file.
_WINDOW_BYTES = 24 * _MIB
# What is kept about a tensor meanwhile. The window gives way to that.
_BYTES_PER_TENSOR = 2048
# A sum of 64-bit integers takes the room of three parts.
_LEAST_WINDOW_PARTS = 3
# A read of a transposed or deflated tensor passes over all of it, so it fetches many parts.
_GATHER_BYTES = 8 * _MIB
_contiguous_stride = functools.lru_cache(maxsize=256)(contiguous_stride)


class Sum:
    """The sum of tensors of one shape. They come in `input_dtype`, and may be overwritten.

    `space` is where the sum is kept: `PLANES` tensors of that shape, in `input_dtype`.
    """

    PLANES = 1

    def __init__(self, *space: torch.Tensor) -> None:
        self.total = space[0]

    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        raise NotImplementedError

    def start(self, values: torch.Tensor) -> None:
        self.total.copy_(values)

    def add(self, values: torch.Tensor) -> None:
        self.total.add_(values)

    def mean(self, count: int) -> torch.Tensor:
        """Return the mean in `input_dtype`. This uses the sum up."""
        raise NotImplementedError


class _FloatSum(Sum):
    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        least = torch.complex64 if dtype.is_complex else torch.float32
        return dtype if dtype.itemsize >= least.itemsize else least

    def mean(self, count: int) -> torch.Tensor:
        return self.total.div_(float(count))


class _BoolSum(Sum):
    """True wherever any is, which is what SpeechBrain's average becomes in a model."""

    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        return dtype

    def mean(self, count: int) -> torch.Tensor:
        return self.total


class _IntegerSum(Sum):
    """Exact, and rounded toward zero, as SpeechBrain's average is on its way into a model."""

    @staticmethod
    def input_dtype(dtype: torch.dtype) -> torch.dtype:
        return torch.int64

    def mean(self, count: int) -> torch.Tensor:
        return self.total.div_(count, rounding_mode="trunc")


class _LongSum(_IntegerSum):
    """A sum of 64-bit integers needs more bits, so their halves are summed apart."""

    PLANES = 3

    def __init__(self, *space: torch.Tensor) -> None:
        self.total, self._low, self._spare = space

    def start(self, values: torch.Tensor) -> None:
        self.total.zero_()
        self._low.zero_()
        self.add(values)

    def add(self, values: torch.Tensor) -> None:
        self._low += torch.bitwise_and(values, 2**_LOW_BITS - 1, out=self._spare)
        self.total += self._to_high_half(values)

    def mean(self, count: int) -> torch.Tensor:
        # Long division, with each half as a digit.
        torch.remainder(self.total, count, out=self._spare)
        self._low += self._spare.mul_(2**_LOW_BITS)
        self.total.floor_divide_(count).mul_(2**_LOW_BITS)
        torch.remainder(self._low, count, out=self._spare)
        self.total += self._low.floor_divide_(count)
        return self._round(self.total, remainder=self._spare)

    def _to_high_half(self, values: torch.Tensor) -> torch.Tensor:
        return values.bitwise_right_shift_(_LOW_BITS)

    def _round(self, floor: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
        is_negative = torch.clamp(floor, -1, 0, out=self._low).neg_()
        return floor.add_(remainder.sign_().mul_(is_negative))


class _UnsignedLongSum(_LongSum):
    """torch has no arithmetic for uint64. As int64 with the top bit flipped, the order holds."""

    def _to_high_half(self, values: torch.Tensor) -> torch.Tensor:
        return super()._to_high_half(values.bitwise_xor_(_SIGN_BIT))

    def _round(self, floor: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
        return floor.bitwise_xor_(_SIGN_BIT)


def sum_class(dtype: torch.dtype) -> type[Sum]:
    if dtype.is_floating_point or dtype.is_complex:
        return _FloatSum
    # By name, since torch has uint64 only from 2.3 on.
    special = {"torch.bool": _BoolSum, "torch.int64": _LongSum, "torch.uint64": _UnsignedLongSum}
    return special.get(str(dtype), _IntegerSum)


@dataclass(slots=True, eq=False)
class Slot:
    """A tensor of the result. It has several places where all files tie them."""

    places: list[Place]
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def like(cls, stored: StoredTensor, places: list[Place], keep_layout: bool) -> "Slot":
        shape, stride = stored.shape, _contiguous_stride(stored.shape)
        if keep_layout and stored.stride != stride and all(stored.stride):
            order = _outermost_first(stored.stride)
            steps = contiguous_stride([shape[dim] for dim in order])
            stride = tuple(steps[order.index(dim)] for dim in range(len(shape)))
        return cls(places, stored.dtype, shape, stride)

    @property
    def can_hold_its_sum(self) -> bool:
        kind = sum_class(self.dtype)
        return kind.PLANES == 1 and kind.input_dtype(self.dtype) == self.dtype


@dataclass(slots=True)
class Part:
    """A box of a slot, which is the run of its memory from `start` on."""

    slot: Slot
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    start: int
    numel: int
    kind: type[Sum]
    # What it is summed in.
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """Its room in `dtype`, up to where another part may start."""
        return math.ceil(self.numel * self.dtype.itemsize / ALIGNMENT) * ALIGNMENT

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        if whole.shape == (self.numel,):
            return whole
        return whole.as_strided((self.numel,), (1,), self.start)

    def inside(self, space: torch.Tensor, offset: int) -> torch.Tensor:
        return space[offset : offset + self.numel * self.dtype.itemsize].view(self.dtype)


def parts_of(slots: Iterable[Slot]) -> Iterator[Part]:
    for slot in slots:
        kind = sum_class(slot.dtype)
        dtype = kind.input_dtype(slot.dtype)
        origin, order = (0,) * len(slot.shape), _outermost_first(slot.stride)
        for corner, shape in _boxes(origin, slot.shape, order, _PART_BYTES // dtype.itemsize):
            start = _dot(corner, slot.stride)
            yield Part(slot, corner, shape, start, math.prod(shape), kind, dtype)


class Summer:
    def __init__(self, files: OpenFiles, tensors: int) -> None:
        self._files = files
        largest = _PART_BYTES + -_PART_BYTES % ALIGNMENT
        window = max(_WINDOW_BYTES - tensors * _BYTES_PER_TENSOR, _LEAST_WINDOW_PARTS * largest)
        # Pages that are never touched take no memory.
        self._window, self._gathered, self._raw, self._wide = (
            allocate((size,), (1,), torch.uint8, "cpu")
            for size in (window, _GATHER_BYTES, _PART_BYTES, _PART_BYTES)
        )
        self._raw_bytes = raw_bytes(self._raw)
        self._views: dict[tuple[torch.dtype, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def means(
        self, parts: Iterable[Part], in_place: Sequence[tuple[Part, Sum]] = ()
    ) -> Iterator[tuple[Part, torch.Tensor]]:
        """Yield the mean of each part, flat and in its `dtype`. It holds until the next.

        The sums of `in_place` have memory of their own, and become means with the first window.
        """
        count = len(self._files.entries)
        room = len(self._window)
        for window in _fitting(parts, room, lambda part: part.nbytes * part.kind.PLANES):
            sums, offset = [], 0
            for part in window:
                end = offset + part.nbytes * part.kind.PLANES
                planes = [part.inside(self._window, at) for at in range(offset, end, part.nbytes)]
                sums.append((part, part.kind(*planes)))
                offset = end
            for number in range(count):
                with self._files.read(number) as opened:
                    for total, values in self._read(opened, itertools.chain(in_place, sums)):
                        if number:
                            total.add(values)
                        else:
                            total.start(values)
            for _, total in in_place:
                total.mean(count)
            in_place = ()
            for part, total in sums:
                yield part, total.mean(count)

    def _read(
        self, opened: Readable, sums: Iterable[tuple[Part, Sum]]
    ) -> Iterator[tuple[Sum, torch.Tensor]]:
        """Threads would only compete with torch's own, which convert and add."""
        scattered = []
        for part, total in sums:
            slot = part.slot
            stored = opened.tensor_at(slot.places[0])
            skipped = _dot(part.corner, stored.stride) if part.start else 0
            space = self._raw_bytes[: part.numel * slot.dtype.itemsize]
            if (
                stored.dtype == slot.dtype
                and same_layout(part.shape, stored.stride, slot.stride)
                and opened.file.read_run(stored, skipped, space)
            ):
                raw, wide = self._views_for(part)
                yield total, raw if wide is raw else wide.copy_(raw)
            else:
                box = replace(stored, shape=part.shape, offset=stored.offset + skipped)
                scattered.append((part, total, box))
        for batch in _fitting(scattered, _GATHER_BYTES, lambda entry: entry[0].nbytes):
            copies, results, offset = [], [], 0
            for part, total, box in batch:
                values = part.inside(self._gathered, offset)
                copies.append((box, values.as_strided(part.shape, part.slot.stride)))
                results.append((total, values))
                offset += part.nbytes
            opened.file.fill(copies)
            yield from results

    def _views_for(self, part: Part) -> tuple[torch.Tensor, torch.Tensor]:
        """Making a view takes longer than adding a small tensor."""
        dtype, numel = key = part.slot.dtype, part.numel
        if key not in self._views:
            raw = self._raw[: numel * dtype.itemsize].view(dtype)
            self._views[key] = raw, raw if part.dtype == dtype else part.inside(self._wide, 0)
        return self._views[key]


def _outermost_first(stride: Sequence[int]) -> list[int]:
    return sorted(range(len(stride)), key=lambda dim: -stride[dim])


def _boxes(
    corner: tuple[int, ...], shape: tuple[int, ...], order: list[int], limit: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a box into boxes of at most `limit` elements, from the outermost dimension inward."""
    numel = math.prod(shape)
    if numel <= limit:
        yield from [(corner, shape)] if numel else []
        return
    dim = order[0]
    rows = max(1, limit // (numel // shape[dim]))
    for row in range(0, shape[dim], rows):
        yield from _boxes(
            (*corner[:dim], row, *corner[dim + 1 :]),
            (*shape[:dim], min(rows, shape[dim] - row), *shape[dim + 1 :]),
            order[1:],
            limit,
        )


def _fitting(items: Iterable[T], space: int, size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group neighbours that fit `space` together. There is at least one group."""
    group: list[T] = []
    used = 0
    for item in items:
        if group and used + size(item) > space:
            yield group
            group, used = [], 0
        group.append(item)
        used += size(item)
    yield group


def _dot(corner: Sequence[int], stride: Sequence[int]) -> int:
    return sum(position * step for position, step in zip(corner, stride, strict=True))
