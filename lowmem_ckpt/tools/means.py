"""The mean of saved states: read a piece at a time, or loaded whole where that is impossible."""

import contextlib
import copy
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from lowmem_ckpt import interrupts
from lowmem_ckpt.errors import CheckpointMismatchError, printable
from lowmem_ckpt.formats.tree import Call, Place, has_text_keys, leaves, name_of
from lowmem_ckpt.state.frozen import left_out, renamed
from lowmem_ckpt.state.keys import match_keys
from lowmem_ckpt.store.checkpoint import Entry
from lowmem_ckpt.streaming.memory import allocate
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Produced
from lowmem_ckpt.streaming.stored import StoredTensor
from lowmem_ckpt.tools.open_files import Opened, OpenFiles
from lowmem_ckpt.tools.summing import Part, Slot, Summer, parts_of, sum_class

logger = logging.getLogger(__name__)

# With the summer's memory and the indexes of the open files, this stays below 64 MiB.
_READ_OPTIONS = StreamOptions(buffer_size=5 * 1024 * 1024)

Rename = Callable[[Any], Any]

_PLAIN = (bool, int, float, str, bytes, type(None))
_SHOWN_NAMES = 10
_SHOWN = 5


def load_average(entries: Sequence[Entry], rename: Rename) -> Any:
    """Return the mean on the CPU. This needs the result and at most 64 MiB."""
    with _Inputs(entries, rename) as inputs:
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
def produced_average(entries: Sequence[Entry], rename: Rename, widest_first: bool) -> Iterator[Any]:
    """Yield the mean with a `Produced` for each tensor. It is sound only if the block ends well.

    `widest_first` says that the tensors will be drained by the size of their elements.
    """
    with _Inputs(entries, rename) as inputs:
        slots = inputs.slots(keep_layout=False)
        if widest_first:
            slots.sort(key=lambda slot: -slot.dtype.itemsize)
        stream = _Stream(Summer(inputs.files, len(slots)), slots)
        yield inputs.state_with(
            {s: Produced(s.dtype, s.shape, functools.partial(stream.chunks, s)) for s in slots}
        )


def rests_of(entries: Sequence[Entry]) -> list[Entry]:
    """The files with the buffers of an `AdaptedModel`, if all checkpoints have one."""
    rests = [rest for entry in entries if (rest := entry.rest)]
    return rests if len(rests) == len(entries) else []


class KeyAligner:
    """Gives each state the keys of the first, where a load would take one for the other."""

    def __init__(self, rename: Rename) -> None:
        self._rename = rename
        self._first_keys: list[str] | None = None

    def __call__(self, state: Any) -> Any:
        if not has_text_keys(state):
            return state
        state = self._rename(state)
        absent = left_out(state)
        keys = [*state, *absent]
        self._first_keys = self._first_keys or keys
        pairs = match_keys(keys, self._first_keys).pairs if keys != self._first_keys else {}
        if all(key == name for key, name in pairs.items()):
            return state
        return renamed([(state, lambda key: pairs.get(key, key))])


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

    def __init__(self, entries: Sequence[Entry], rename: Rename) -> None:
        self._paths = [entry.path for entry in entries]
        self.files = OpenFiles(entries, _READ_OPTIONS, KeyAligner(rename), self._compare)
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


class _RunningMean:
    def __init__(self, first: torch.Tensor) -> None:
        self.shape, self.dtype = first.shape, first.dtype
        kind = sum_class(first.dtype)
        # Integers on different scales have no mean on any of them.
        self._quantized = first if first.is_quantized else None
        if self._quantized is None:
            values = first.detach().to(kind.input_dtype(first.dtype), copy=True)
            self._sum = kind(*(torch.empty_like(values) for _ in range(kind.PLANES)))
            self._sum.start(values)

    def add(self, tensor: torch.Tensor) -> bool:
        """Return whether that was possible."""
        if self._quantized is not None:
            return torch.equal(self._quantized, tensor)
        total = self._sum.total
        self._sum.add(tensor.detach().to(total.device, total.dtype, copy=True))
        return True

    def result(self, count: int) -> torch.Tensor:
        return self._sum.mean(count).to(self.dtype) if self._quantized is None else self._quantized


class OtherValues:
    """Values that are no tensors are not averaged, which matters only where they differ."""

    def __init__(self, first: Any, name: object) -> None:
        self._name = name
        self._first = {at: leaf for at, leaf in leaves(first) if _is_value(leaf)}
        self._differing: dict[Place, None] = {}

    def compare(self, state: Any) -> None:
        for place, leaf in leaves(state) if self._first else ():
            if place in self._first and _differ(leaf, self._first[place]):
                self._differing[place] = None

    def warn(self) -> None:
        if self._differing:
            logger.warning(
                "Values that are no tensors are taken from %s. These differ in other files: %s",
                self._name,
                printable(", ".join(map(name_of, list(self._differing)[:_SHOWN_NAMES]))),
            )


def _is_value(leaf: Any) -> bool:
    return type(leaf) in _PLAIN or isinstance(leaf, np.ndarray | np.generic)


def _differ(one: Any, other: Any) -> bool:
    # By their text, so that NaN equals NaN.
    return (
        not np.array_equal(one, other) if isinstance(one, np.ndarray) else repr(one) != repr(other)
    )


def average_loaded(states: Iterable[Any], names: Iterable[object]) -> Any:
    """Hold one state at a time beside the sums, and change none. `names` are for errors."""
    count = 0
    # zip would keep each state alive while the next is loaded.
    remaining_names = iter(names)
    for state in states:
        name = next(remaining_names)
        tensors = {at: leaf for at, leaf in leaves(state) if isinstance(leaf, torch.Tensor)}
        if not count:
            first_name = name
            means = {place: _RunningMean(tensor) for place, tensor in tensors.items()}
            outline = with_values(state, dict.fromkeys(tensors))
            others = OtherValues(state, name)
            if not tensors and (unknown := [v for _, v in leaves(state) if type(v) not in _PLAIN]):
                raise TypeError(
                    f"There is no tensor to average in {name} as it was loaded, but a "
                    f"{type(unknown[0]).__name__}. The loader has to return a state dict."
                )
        else:
            require_alike(means, tensors, first_name, name)
            others.compare(state)
            if differing := [place for place in means if not means[place].add(tensors[place])]:
                problems = [f"{name_of(place)} is quantized, and differs" for place in differing]
                raise unlike(first_name, name, problems)
        count += 1
        del state, tensors
    others.warn()
    return with_values(outline, {place: means.pop(place).result(count) for place in list(means)})


def with_values(state: Any, values: Mapping[Place, Any], place: Place = ()) -> Any:
    """Copy the containers of a state, with other values at some places."""
    if place in values:
        return values[place]
    if isinstance(state, Mapping):
        # A copy keeps the class, and the versions that `state_dict()` attaches.
        result = copy.copy(state) if isinstance(state, dict) else dict(state)
        for key, value in state.items():
            result[key] = with_values(value, values, (*place, key))
        return result
    if isinstance(state, list | tuple):
        items = [with_values(item, values, (*place, n)) for n, item in enumerate(state)]
        return type(state)(*items) if hasattr(state, "_fields") else type(state)(items)
    return state


def require_alike(
    first: Mapping[Place, Any], other: Mapping[Place, Any], first_name: object, other_name: object
) -> None:
    """Both map places to tensors, real or stored."""
    problems = [f"{name_of(place)} is only in the former" for place in first if place not in other]
    for place, tensor in other.items():
        if place not in first:
            problems.append(f"{name_of(place)} is only in the latter")
        elif problem := _difference(first[place], tensor):
            problems.append(f"{name_of(place)} is {problem}")
    if problems:
        raise unlike(first_name, other_name, problems)


def require_same_base(
    first: Mapping[str, str], other: Mapping[str, str], first_name: object, other_name: object
) -> None:
    """Both are the fingerprints of the frozen weights that a state was saved without."""
    if odd := [key for key in {**first, **other} if (key in first) != (key in other)]:
        problems = [
            f"{key} was left out of the {'former' if key in first else 'latter'} only, as frozen"
            for key in odd
        ]
        advice = 'With frozen="skip", choose checkpoints in which the same parameters were frozen.'
        raise unlike(first_name, other_name, problems, advice)
    if odd := [key for key in {**first, **other} if first.get(key) != other.get(key)]:
        problems = [f"the frozen {key} is not the same in both" for key in odd]
        raise unlike(first_name, other_name, problems)


def unlike(
    first_name: object,
    other_name: object,
    problems: list[str],
    advice: str = "Choose checkpoints of one model.",
) -> CheckpointMismatchError:
    lines = [f"  {printable(problem)}." for problem in problems[:_SHOWN]]
    if len(problems) > _SHOWN:
        lines.append(f"  (and {len(problems) - _SHOWN} more)")
    heading = f"{first_name} and {other_name} cannot be averaged:"
    return CheckpointMismatchError("\n".join([heading, *lines, advice]))


def _difference(first: Any, other: Any) -> str | None:
    if first.shape != other.shape:
        return f"{list(first.shape)} in the former and {list(other.shape)} in the latter"
    # A run may have changed its precision on the way.
    are_floats = first.dtype.is_floating_point and other.dtype.is_floating_point
    if first.dtype != other.dtype and not are_floats:
        return f"{first.dtype} in the former and {other.dtype} in the latter"
    return None
