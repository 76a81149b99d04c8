"""The mean of states that are in memory: from a user's loader, or of a kind that cannot stream."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lowmem_ckpt.state.alike import Place, leaves, name_of, require_alike, unlike
from lowmem_ckpt.state.sums import sum_class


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
        else:
            require_alike(means, tensors, first_name, name)
            if differing := [place for place in means if not means[place].add(tensors[place])]:
                problems = [f"{name_of(place)} is quantized, and differs" for place in differing]
                raise unlike(first_name, name, problems)
        count += 1
        del state, tensors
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
