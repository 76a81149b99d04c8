"""The mean of saved states, read a piece at a time.

A tensor is cut into parts. The same parts of all files are summed, and then the next ones, so
that sums which are wider than their tensors never exist for more than a window of the state.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowmem_ckpt.errors import Path
from lowmem_ckpt.formats.tree import Call
from lowmem_ckpt.state.alike import Place, leaves, name_of, require_alike, require_same_base, unlike
from lowmem_ckpt.state.frozen import left_out
from lowmem_ckpt.state.loaded_average import average_loaded, with_values
from lowmem_ckpt.state.mismatch import printable
from lowmem_ckpt.state.open_files import Opened, OpenFiles
from lowmem_ckpt.state.sums import Sum, sum_class
from lowmem_ckpt.streaming.memory import allocate
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.staging import ALIGNMENT
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride

logger = logging.getLogger(__name__)

_MIB = 1024 * 1024
# With the reader's buffers and the indexes of the open files, these stay below 64 MiB.
_WINDOW_BYTES = 16 * _MIB
_SCRATCH_BYTES = 8 * _MIB
_READ_BUFFER_BYTES = 16 * _MIB
_PLAIN = (bool, int, float, str, bytes, type(None))


@dataclass(slots=True, eq=False)
class Slot:
    """A tensor of the result. It has several places where all files tie them."""

    places: list[Place]
    dtype: torch.dtype
    shape: tuple[int, ...]
    # The dimensions from outermost to innermost, in which it is cut and laid out.
    order: tuple[int, ...]

    @property
    def stride(self) -> tuple[int, ...]:
        steps = contiguous_stride([self.shape[dim] for dim in self.order])
        return tuple(steps[self.order.index(dim)] for dim in range(len(self.shape)))


@dataclass(slots=True)
class _Part:
    """A box of a tensor, which is one run of memory in the result."""

    slot: Slot
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    kind: type[Sum]
    # What it is summed in, and its aligned size in that.
    dtype: torch.dtype
    nbytes: int

    def of_stored(self, tensors: dict[Place, StoredTensor]) -> StoredTensor:
        whole = tensors[self.slot.places[0]]
        if self.shape == whole.shape:
            return whole
        offset = whole.offset + _dot(self.corner, whole.stride)
        return StoredTensor(
            whole.record, whole.dtype, self.shape, whole.stride, offset, whole.swapped
        )

    def of_result(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.as_strided(self.shape, self.stride, _dot(self.corner, self.stride))

    def in_space(self, space: torch.Tensor, offset: int, dtype: torch.dtype) -> torch.Tensor:
        return space.view(dtype).as_strided(self.shape, self.stride, offset // dtype.itemsize)


class Average:
    """Compares the files, and then gives their mean through `load` or `pieces`. Close it after.

    Values that are no tensors are those of the first file, and so are dtypes and layouts.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        rename: Callable[[Any], Any] = lambda index: index,
        on_progress: Callable[[int], object] | None = None,
    ) -> None:
        options = StreamOptions(_READ_BUFFER_BYTES, on_progress=on_progress)
        self._files = OpenFiles(paths, options, rename)
        self._count = len(paths)
        try:
            with self._files.visit(0) as self._first:
                self.slots = self._compare()
        except BaseException:
            self.close()
            raise
        self._window = allocate((_WINDOW_BYTES,), (1,), torch.uint8, "cpu")
        self._scratch = allocate((_SCRATCH_BYTES,), (1,), torch.uint8, "cpu")

    def close(self) -> None:
        self._files.close()

    def load(self) -> Any:
        """Return the mean, on the CPU."""
        results = {s: allocate(s.shape, s.stride, s.dtype, "cpu") for s in self.slots}
        in_place, widened = [], []
        for part in _parts(self.slots):
            if part.dtype == part.slot.dtype and part.kind.PLANES == 1:
                in_place.append((part, part.kind(part.of_result(results[part.slot]))))
            else:
                widened.append(part)
        # The sums that are results too need no window, and are made along with the first.
        for window in _fitting(widened, _WINDOW_BYTES, _sum_bytes):
            sums = self._in_window(window)
            self._add_all_files(in_place + sums)
            for part, total in sums:
                part.of_result(results[part.slot]).copy_(total.mean(self._count))
            while in_place:
                in_place.pop()[1].mean(self._count)
        state = self.state_with(results.__getitem__)
        self._files.finish()
        return state

    def pieces(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        """Yield the memory of each slot in order, as flat tensors that hold until the next."""
        for window in _fitting(_parts(self.slots), _WINDOW_BYTES, _sum_bytes):
            sums = self._in_window(window)
            self._add_all_files(sums)
            for part, total in sums:
                mean = total.mean(self._count)
                if mean.dtype != part.slot.dtype:
                    mean = part.in_space(self._scratch, 0, part.slot.dtype).copy_(mean)
                yield part.slot, mean.as_strided((mean.numel(),), (1,))
        self._files.finish()

    def state_with(self, tensor_for: Callable[[Slot], Any]) -> Any:
        """Return the result, with what `tensor_for` gives in the places of each slot."""
        values = {}
        for slot in self.slots:
            values.update(dict.fromkeys(slot.places, tensor_for(slot)))
        file, index = self._first.file, self._first.index
        objects = {place: file.load(leaf) for place, leaf in _objects(self._first).items()}
        if unstreamed := [at for at, made in objects.items() if isinstance(made, torch.Tensor)]:
            logger.info("%s has sparse or quantized tensors, which are loaded whole.", file.path)
            objects.clear()
            means = average_loaded(self._load_from_each(unstreamed), self._files.paths)
            values.update(zip(unstreamed, means.values(), strict=True))
        values.update(objects)
        return with_values(file.load(with_values(index, dict.fromkeys(values))), values)

    def _load_from_each(self, places: list[Place]) -> Iterator[dict[str, Any]]:
        for number in range(self._count):
            with self._files.visit(number) as opened:
                nodes = dict(leaves(opened.index))
                yield {name_of(place): opened.file.load(nodes.get(place)) for place in places}

    def _compare(self) -> list[Slot]:
        first, paths = self._first, self._files.paths
        groups = _refine_ties([list(first.tensors)], first.tensors)
        plain = {place: leaf for place, leaf in leaves(first.index) if type(leaf) in _PLAIN}
        base = left_out(first.index)
        differing: dict[Place, None] = {}
        for number in range(1, self._count):
            with self._files.visit(number, reads_data=False) as other:
                require_same_base(base, left_out(other.index), paths[0], paths[number])
                require_alike(first.tensors, other.tensors, paths[0], paths[number])
                if odd := _top_keys(first.index) ^ _top_keys(other.index):
                    problems = sorted(f"{key} is only in one of them" for key in odd)
                    raise unlike(paths[0], paths[number], problems)
                groups = _refine_ties(groups, other.tensors)
                for place, leaf in leaves(other.index) if plain else ():
                    if place in plain and repr(leaf) != repr(plain[place]):
                        differing[place] = None
        if differing:
            logger.warning(
                "Values that are no tensors are taken from %s. These differ in other files: %s",
                paths[0],
                printable(", ".join(map(name_of, list(differing)[:10]))),
            )
        return [_slot(places, first.tensors[places[0]]) for places in groups]

    def _in_window(self, parts: list[_Part]) -> list[tuple[_Part, Sum]]:
        sums, start = [], 0
        for part in parts:
            offsets = range(start, start := start + _sum_bytes(part), part.nbytes)
            planes = [part.in_space(self._window, offset, part.dtype) for offset in offsets]
            sums.append((part, part.kind(*planes)))
        return sums

    def _add_all_files(self, sums: list[tuple[_Part, Sum]]) -> None:
        self._first.file.fill([(p.of_stored(self._first.tensors), s.total) for p, s in sums])
        for _, total in sums:
            total.start()
        loads = []
        for load in _fitting(sums, _SCRATCH_BYTES, lambda pair: pair[0].nbytes):
            offset, spaces = 0, []
            for part, total in load:
                spaces.append((part, total, part.in_space(self._scratch, offset, part.dtype)))
                offset += part.nbytes
            loads.append(spaces)
        for number in range(1, self._count):
            with self._files.visit(number) as opened:
                for spaces in loads:
                    opened.file.fill([(p.of_stored(opened.tensors), to) for p, _, to in spaces])
                    for _, total, values in spaces:
                        total.add(values)


def _objects(opened: Opened) -> dict[Place, Call]:
    found = leaves(opened.index)
    return {at: leaf for at, leaf in found if type(leaf) is Call and at not in opened.tensors}


def _top_keys(index: Any) -> set[Any]:
    return set(index) if isinstance(index, dict) else set()


def _refine_ties(
    groups: list[list[Place]], tensors: dict[Place, StoredTensor]
) -> list[list[Place]]:
    """Split groups of places, so that each is one tensor in this file too."""
    refined = []
    for places in groups:
        if len(places) == 1:
            refined.append(places)
            continue
        ties: dict[object, list[Place]] = {}
        for place in places:
            ties.setdefault(tensors[place].identity, []).append(place)
        refined += ties.values()
    return refined


def _slot(places: list[Place], stored: StoredTensor) -> Slot:
    order = list(range(len(stored.shape)))
    # In the file's own order, the parts of a transposed tensor follow each other there too.
    if stored.stride != contiguous_stride(stored.shape) and all(stored.stride):
        order.sort(key=lambda dim: -stored.stride[dim])
    return Slot(places, stored.dtype, stored.shape, tuple(order))


def _parts(slots: list[Slot]) -> Iterator[_Part]:
    for slot in slots:
        kind, stride = sum_class(slot.dtype), slot.stride
        dtype = kind.input_dtype(slot.dtype)
        limit = max(1, _SCRATCH_BYTES // kind.PLANES // dtype.itemsize)
        for corner, shape in _boxes((0,) * len(slot.shape), slot.shape, slot.order, limit):
            nbytes = math.prod(shape) * dtype.itemsize
            yield _Part(slot, corner, shape, stride, kind, dtype, nbytes + -nbytes % ALIGNMENT)


def _boxes(
    corner: tuple[int, ...], shape: tuple[int, ...], order: tuple[int, ...], limit: int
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


def _fitting(items: Iterable[Any], space: int, size: Callable[[Any], int]) -> Iterator[list[Any]]:
    """Group neighbours that fit `space` together. There is at least one group."""
    group: list[Any] = []
    used = 0
    for item in items:
        if group and used + size(item) > space:
            yield group
            group, used = [], 0
        group.append(item)
        used += size(item)
    yield group


def _sum_bytes(part: _Part) -> int:
    return part.nbytes * part.kind.PLANES


def _dot(corner: Sequence[int], stride: Sequence[int]) -> int:
    return sum(position * step for position, step in zip(corner, stride, strict=True))
