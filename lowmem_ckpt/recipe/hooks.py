"""Marking and registering hooks. The registry is SpeechBrain's own, so that both share it."""

import types
from collections.abc import Callable
from typing import Any

from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import (
    Checkpoint,
    ckpt_recency,
    mark_as_saver,
    register_checkpoint_hooks,
)

from lowmem_ckpt.recipe import legacy

__all__ = [
    "Checkpoint",
    "ckpt_recency",
    "mark_as_loader",
    "mark_as_saver",
    "mark_as_transfer",
    "register_checkpoint_hooks",
]


def _copy_of(function: Any) -> Callable[..., Any]:
    """`install()` makes the function itself call ours."""
    return types.FunctionType(function.__code__, function.__globals__)


_mark_as_loader = _copy_of(checkpoints.mark_as_loader)
_mark_as_transfer = _copy_of(checkpoints.mark_as_transfer)


def mark_as_loader(method: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `method(self, path, end_of_epoch)` as the load hook. An old one may require `device`."""
    return _mark_as_loader(legacy.without_device(method, arguments=3))


def mark_as_transfer(method: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `method(self, path)` as the transfer hook. An old one may require `device`."""
    return _mark_as_transfer(legacy.without_device(method, arguments=2))
