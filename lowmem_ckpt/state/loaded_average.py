"""The mean of states that are in memory: from a user's loader, or of a kind that cannot stream."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lowmem_ckpt.state.alike import Place, leaves, name_of, require_alike, unlike
from lowmem_ckpt.state.mismatch import printable
from lowmem_ckpt.state.sums import sum_class

logger = logging.getLogger(__name__)

_PLAIN = (bool, int, float, str, bytes, type(None))
_SHOWN = 10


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
                printable(", ".join(map(name_of, list(self._differing)[:_SHOWN]))),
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
