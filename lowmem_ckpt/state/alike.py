"""Whether saved states can be averaged: where their tensors are, and how they differ."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lowmem_ckpt.errors import CheckpointMismatchError
from lowmem_ckpt.formats.tree import as_stored_tensor
from lowmem_ckpt.state.mismatch import printable
from lowmem_ckpt.streaming.stored import StoredTensor

# The keys that lead from the top of a state to one of its values.
Place = tuple[Any, ...]

_CONTAINERS = (Mapping, list, tuple)
_SHOWN = 5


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


def tensor_of(value: Any) -> Any:
    """Return something with the `shape` and `dtype` of a real or a stored tensor, or else None."""
    return as_stored_tensor(value) or (value if isinstance(value, torch.Tensor) else None)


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
