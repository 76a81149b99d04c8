"""The mean of saved states, read a piece at a time."""

import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import torch

from lowmem_ckpt import interrupts
from lowmem_ckpt.errors import Path
from lowmem_ckpt.formats.tree import Call
from lowmem_ckpt.state.alike import Place, leaves, name_of, require_alike, require_same_base, unlike
from lowmem_ckpt.state.frozen import left_out
from lowmem_ckpt.state.loaded_average import OtherValues, average_loaded, with_values
from lowmem_ckpt.state.open_files import Opened, OpenFiles
from lowmem_ckpt.state.summing import Part, Slot, Summer, parts_of
from lowmem_ckpt.streaming.memory import allocate
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.produced import Produced
from lowmem_ckpt.streaming.stored import StoredTensor

logger = logging.getLogger(__name__)

# With the summer's memory and the indexes of the open files, this stays below 64 MiB.
_READ_OPTIONS = StreamOptions(buffer_size=5 * 1024 * 1024)

Rename = Callable[[Any], Any]


def load_average(paths: Sequence[Path], rename: Rename) -> Any:
    """Return the mean on the CPU. This needs the result and at most 64 MiB."""
    with _Inputs(paths, rename) as inputs:
        return inputs.state_with(_means(inputs.slots(keep_layout=True), inputs.files))


def _means(slots: list[Slot], files: OpenFiles) -> dict[Slot, torch.Tensor]:
    results = {slot: allocate(slot.shape, slot.stride, slot.dtype, "cpu") for slot in slots}
    in_place = [
        (part, part.kind(part.of(results[part.slot])))
        for part in parts_of(slot for slot in slots if slot.can_hold_its_sum)
    ]
    widened = parts_of(slot for slot in slots if not slot.can_hold_its_sum)
    for part, mean in Summer(files, len(slots)).means(widened, in_place):
        part.of(results[part.slot]).copy_(mean)
    return results


@contextlib.contextmanager
def produced_average(paths: Sequence[Path], rename: Rename, widest_first: bool) -> Iterator[Any]:
    """Yield the mean with a `Produced` for each tensor. It is sound only if the block ends well.

    `widest_first` says that the tensors will be drained by the size of their elements.
    """
    with _Inputs(paths, rename) as inputs:
        slots = inputs.slots(keep_layout=False)
        if widest_first:
            slots.sort(key=lambda slot: -slot.dtype.itemsize)
        stream = _Stream(Summer(inputs.files, len(slots)), slots)
        yield inputs.state_with(
            {s: Produced(s.dtype, s.shape, functools.partial(stream.chunks, s)) for s in slots}
        )


class _Stream:
    """Works ahead in the order of the slots, so that one visit to each file serves many."""

    def __init__(self, summer: Summer, slots: list[Slot]) -> None:
        self._summer = summer
        self._slots = slots
        self._means: Iterator[tuple[Part, torch.Tensor]] = summer.means(parts_of(slots))

    def chunks(self, slot: Slot) -> Iterator[torch.Tensor]:
        done = 0
        while done < math.prod(slot.shape):
            part, mean = next(self._means, (None, None))
            if part and mean is not None and part.slot is slot and part.start == done:
                done += part.numel
                yield mean
            else:
                self._means = self._summer.means(parts_of(self._slots[self._slots.index(slot) :]))


class _Inputs:
    """Files that are alike. Dtypes, layouts and all that is no tensor are the first one's.

    Leaving the block checks the data that no read has checked.
    """

    def __init__(self, paths: Sequence[Path], rename: Rename) -> None:
        self._paths = paths
        self.files = OpenFiles(paths, _READ_OPTIONS, rename, on_first_visit=self._compare)
        interrupts.end_if_interrupted(self.files.close)

    def __enter__(self) -> "_Inputs":
        try:
            with self.files.visit(0) as self._first:
                self._others = OtherValues(self._first.index, self._paths[0])
        except BaseException:
            self.files.close()
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with contextlib.closing(self.files):
            if kind is None:
                self.files.finish()
                self._others.warn()

    def slots(self, keep_layout: bool) -> list[Slot]:
        tensors = self._first.tensors
        # Only tensors that share a record can be tied.
        uses = Counter(stored.record for stored in tensors.values())
        sharing = [at for at, stored in tensors.items() if uses[stored.record] > 1]
        groups = _split_untied([sharing], tensors)
        for number in range(1, len(self._paths)):
            # Without ties to confirm, a file can be compared when its data is read.
            if len(groups) < len(sharing):
                with self.files.visit(number, reads_data=False) as other:
                    groups = _split_untied(groups, other.tensors)
        by_first = {places[0]: places for places in groups}
        return [
            Slot.like(stored, by_first.get(at) or [at], keep_layout)
            for at, stored in tensors.items()
            if uses[stored.record] == 1 or at in by_first
        ]

    def state_with(self, tensors: dict[Slot, Any]) -> Any:
        values = {place: tensor for slot, tensor in tensors.items() for place in slot.places}
        file, index = self._first.file, self._first.index
        unstreamed = [
            place
            for place, leaf in leaves(index)
            if type(leaf) is Call and place not in values and torch.is_tensor(file.load(leaf))
        ]
        if unstreamed:
            logger.info("%s has sparse or quantized tensors, which are loaded whole.", file.path)
            means = average_loaded(self._load_from_each(unstreamed), self._paths)
            values.update(zip(unstreamed, means.values(), strict=True))
        return with_values(file.load(with_values(index, dict.fromkeys(values))), values)

    def _load_from_each(self, places: list[Place]) -> Iterator[dict[str, Any]]:
        for number in range(len(self._paths)):
            with self.files.visit(number) as opened:
                nodes = dict(leaves(opened.index))
                yield {name_of(place): opened.file.load(nodes.get(place)) for place in places}

    def _compare(self, number: int, other: Opened) -> None:
        if number == 0:
            return
        first, names = self._first, (self._paths[0], self._paths[number])
        require_same_base(left_out(first.index), left_out(other.index), *names)
        require_alike(first.tensors, other.tensors, *names)
        if (ours := _top_keys(first.index)) != (theirs := _top_keys(other.index)):
            odd = ours ^ theirs
            raise unlike(*names, sorted(f"{key} is only in one of them" for key in odd))
        self._others.compare(other.index)


def _top_keys(index: Any) -> Set[Any]:
    return index.keys() if isinstance(index, dict) else set()


def _split_untied(
    groups: list[list[Place]], tensors: dict[Place, StoredTensor]
) -> list[list[Place]]:
    """Split groups of places, so that each is one tensor in this file too."""
    ties: dict[object, list[Place]] = {}
    for number, places in enumerate(groups):
        for place in places:
            ties.setdefault((number, tensors[place].identity), []).append(place)
    return list(ties.values())
