"""Values that a file can hold without naming a class."""

from typing import Any

import numpy as np
import torch


class NotPlainError(TypeError):
    pass


def copy_of(value: Any, depth: int = 0) -> Any:
    """Return a copy on the CPU, with NumPy's scalars as Python's."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.bool_ | np.integer | np.float16 | np.float32 | np.float64):
        return value.item()
    if kind is torch.Tensor:
        return value.detach().to("cpu", copy=True)
    if depth < 16:  # It may contain itself.
        if kind in (list, tuple):
            return kind(copy_of(item, depth + 1) for item in value)
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: copy_of(item, depth + 1) for key, item in value.items()}
    raise NotPlainError(kind.__name__)


def are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and torch.equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    return bool(first == second)
