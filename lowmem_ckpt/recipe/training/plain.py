"""Values that a file can hold without naming a class."""

import functools
from typing import Any

import numpy as np
import torch
from speechbrain import Stage

# Recipes keep statistics in dicts by stage.
_STAGE_KEYS = {stage: f"<{stage}>" for stage in Stage}
_STAGES = {key: stage for stage, key in _STAGE_KEYS.items()}


class NotPlainError(TypeError):
    pass


def copy_of(value: Any, depth: int = 0, *, scalars_only: bool = False) -> Any:
    """Return a copy on the CPU, with NumPy's scalars as Python's."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.bool_ | np.integer | np.float16 | np.float32 | np.float64):
        return value.item()
    if kind is torch.Tensor and not (scalars_only and value.numel() > 1):
        return value.detach().to("cpu", copy=True)
    if depth < 16:  # It may contain itself.
        copy = functools.partial(copy_of, depth=depth + 1, scalars_only=scalars_only)
        if kind in (list, tuple):
            return kind(map(copy, value))
        if kind is dict and all(type(key) in (str, int, Stage) for key in value):
            return {_STAGE_KEYS.get(key, key): copy(item) for key, item in value.items()}
    raise NotPlainError(kind.__name__)


def revived(value: Any) -> Any:
    """Return a result of `copy_of` with the keys that it had."""
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if type(value) is dict:
        return {_STAGES.get(key, key): revived(item) for key, item in value.items()}
    return value


def are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and torch.equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    return bool(first == second)
