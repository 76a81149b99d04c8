"""An index is the saved object with a description in place of each tensor.

It holds plain containers and values, `StoredTensor`s, and a `Call` for anything else.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats import limits
from lowmem_ckpt.streaming.stored import Record, StoredTensor

_DICTS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, set, frozenset)


@dataclass
class Contents:
    index: Any
    records: list[Record]


@dataclass(slots=True, eq=False)
class StoredStorage:
    """A whole record, as elements of one dtype."""

    record: Record
    dtype: torch.dtype
    swapped: bool

    def as_tensor(self) -> StoredTensor:
        shape = (self.record.size // self.dtype.itemsize,)
        return StoredTensor(self.record, self.dtype, shape, (1,), 0, self.swapped)


@dataclass(slots=True, eq=False)
class Call:
    """An object that a trusted callable makes, such as a sparse tensor. It is made on demand."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    # Make it with `function.__new__` alone.
    is_new: bool = False
    state: Any = None
    appended: list[Any] = field(default_factory=list)
    assigned: list[Any] = field(default_factory=list)  # keys and values in turn
    # The data, if the call only dresses a dense tensor up, as for a Parameter.
    tensor: StoredTensor | None = None


def as_stored_tensor(value: Any) -> StoredTensor | None:
    """Return where `value` can be streamed from, if it is a dense tensor."""
    if type(value) is StoredTensor:
        return value
    return value.tensor if type(value) is Call else None


def has_text_keys(index: Any) -> bool:
    return isinstance(index, dict) and set(map(type, index)) <= {str}


def is_version(value: Any) -> bool:
    """Whether this is what torch notes for each module. Equal ones may be one object in an index.

    They would otherwise be a sixth of it.
    """
    return type(value) is dict and len(value) == 1 and type(value.get("version")) is int


def share_versions(index: Any) -> None:
    metadata = torch_private.get_metadata(index)
    shared: dict[int, Any] = {}
    for path, entry in metadata.items() if type(metadata) in _DICTS else ():
        if is_version(entry):
            metadata[path] = shared.setdefault(entry["version"], entry)


def _parts(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind in _DICTS:
        return [*value, *value.values(), *getattr(value, "__dict__", {}).values()]
    if kind in _SEQUENCES:
        return list(value)
    if kind is Call:
        return [*value.args, value.state, *value.appended, *value.assigned]
    return None


_NESTED = frozenset((*_DICTS, *_SEQUENCES, Call))
_is_flat = _NESTED.isdisjoint
# A container with fewer items is counted again each time, and not remembered.
_FEW = 8


def count_values(value: Any) -> int:
    """Count what a full walk would visit, and refuse what no walk would get through.

    A few shared references can stand for billions of values. A cycle is endless nesting, unless it
    leads through what an object is given after it is made, as from a child to its parent.
    """
    return _measure(value, 0, {}, {}, 0)[0] if type(value) in _NESTED else 1


def _measure(
    value: Any, depth: int, known: dict[int, tuple[int, int]], entered: dict[int, int], made: int
) -> tuple[int, int]:
    """Return the number of values in a container, and the number of its levels.

    `made` counts the objects around it that exist by the time it is needed, and `entered` has that
    number for each container on the way here.
    """
    # What was counted inside an object may hide a cycle that a walk outside it would meet.
    key = -id(value) if made else id(value)
    count, levels = known.get(key, (0, 1))
    if not count and entered.get(id(value), made) < made:
        return 1, 1
    if not count and depth < limits.MAX_NESTING:
        parts = _parts(value) or []
        count = 1 + len(parts)
        entered[id(value)] = made
        arguments = len(value.args) if type(value) is Call else count
        for position, part in enumerate(parts):
            kind = type(part)
            if kind not in _NESTED:
                continue
            # Most containers are such, as for each module's version or each parameter's state.
            if kind is dict and len(part) < _FEW and _is_flat(map(type, [*part, *part.values()])):
                part_count, part_levels = 1 + 2 * len(part), 1
            else:
                around = made + (position >= arguments)
                part_count, part_levels = _measure(part, depth + 1, known, entered, around)
            count += part_count - 1
            if part_levels >= levels:
                levels = part_levels + 1
        known[key] = count, levels
        entered.pop(id(value), None)
    if depth + levels > limits.MAX_NESTING:
        raise limits.beyond("levels of nesting", limits.MAX_NESTING)
    if count > limits.MAX_VALUES:
        raise limits.beyond("values", limits.MAX_VALUES)
    return count, levels


def substitute(value: Any, replace: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """Copy the containers of an index, with `replace(node)` for each tensor, storage and call.

    `done` maps the ids of nodes to their results, so that what was shared stays shared.
    """
    kind = type(value)
    if kind not in _NESTED and kind is not StoredTensor and kind is not StoredStorage:
        return value
    if is_version(value):  # Each module gets its own, since its hooks may write there.
        return dict(value)
    if id(value) not in done:
        if kind in _DICTS:
            result: Any = kind()
            done[id(value)] = (value, result)  # An object inside may refer back to it.
            for key, item in value.items():
                result[substitute(key, replace, done)] = substitute(item, replace, done)
            for name, item in getattr(value, "__dict__", {}).items():
                vars(result)[name] = substitute(item, replace, done)
        elif kind is list:
            done[id(value)] = (value, result := [])
            result += [substitute(item, replace, done) for item in value]
        elif kind in _SEQUENCES:
            result = kind([substitute(item, replace, done) for item in value])
        else:
            result = replace(value)
        # Holding the node keeps its id from being reused.
        done[id(value)] = (value, result)
    return done[id(value)][1]


def keys_of(
    record: Record, value: Any, path: str = "", seen: set[int] | None = None
) -> Iterator[str]:
    """Yield the paths, like `state.3.exp_avg`, of the tensors that lie in `record`."""
    seen = set() if seen is None else seen
    if type(value) in (StoredTensor, StoredStorage):
        if value.record is record:
            yield path
        return
    if type(value) not in _NESTED or id(value) in seen:
        return
    seen.add(id(value))
    if type(value) in (*_DICTS, list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from keys_of(record, item, f"{path}.{key}" if path else str(key), seen)
    else:
        for part in _parts(value) or ():
            yield from keys_of(record, part, path, seen)


# The keys that lead from the top of a state to one of its values.
Place = tuple[Any, ...]


_CONTAINERS = (Mapping, list, tuple)


def leaves(state: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield all that is no dict, list or tuple."""
    if not isinstance(state, _CONTAINERS):
        yield place, state
        return
    for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        if type(value) is StoredTensor:  # Asking an abstract class takes many times as long.
            yield (*place, key), value
        else:
            yield from leaves(value, (*place, key))


def name_of(place: Place) -> str:
    return ".".join(map(str, place)) or "the state"
