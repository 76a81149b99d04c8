"""Makes equal state give an equal pickle, and one that `torch.load` accepts.

A pickle shows which equal strings and tuples are one object, and in which order a set iterates.
"""

import copy
import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_PLAIN = frozenset([torch.Tensor, int, float, bool, type(None)])


@dataclass(eq=False)
class _Set:
    items: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (self.items,)


def canonical(value: Any, done: dict[int, Any]) -> Any:
    """Copy the containers of `value`. `done` keeps those that are shared shared."""
    kind = type(value)
    if kind is str:
        return sys.intern(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, np.number | np.bool_):  # `torch.load` would refuse such a learning rate.
        return value.item()
    if kind is tuple:
        return tuple([canonical(item, done) for item in value])
    if kind not in (list, set) and not isinstance(value, dict):
        return value
    if id(value) not in done:
        result: Any
        if kind is list:
            result = [canonical(item, done) for item in value]
        elif kind is set:
            result = _Set(sorted((canonical(item, done) for item in value), key=repr))
        else:
            items = [(canonical(k, done), canonical(v, done)) for k, v in value.items()]
            result = _refilled(value, items, done)
        # Holding the original keeps its id from being reused.
        done[id(value)] = (value, result)
    return done[id(value)][1]


def _refilled(original: dict[Any, Any], items: list[tuple[Any, Any]], done: dict[int, Any]) -> Any:
    if type(original) is dict:
        return dict(items)
    if type(original) is OrderedDict:
        result = OrderedDict(items)
        vars(result).update(canonical(vars(original), done))
        return result
    # Another class may not allow changes, so it is left alone unless it needs one.
    if not _has_numpy_numbers(original):
        return original
    other = copy.copy(original)
    other.clear()
    for key, item in items:
        other[key] = item
    return other


def _has_numpy_numbers(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set):
        return any(map(_has_numpy_numbers, value))
    return isinstance(value, np.number | np.bool_)
