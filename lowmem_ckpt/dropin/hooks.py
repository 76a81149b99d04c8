"""SpeechBrain's hooks and their registry, with or without the `device` argument of version 0.5."""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import (
    Checkpoint,
    ckpt_recency,
    mark_as_saver,
    register_checkpoint_hooks,
)

from lowmem_ckpt.dropin import devices

__all__ = [
    "Checkpoint",
    "ckpt_recency",
    "mark_as_loader",
    "mark_as_saver",
    "mark_as_transfer",
    "register_checkpoint_hooks",
]


@dataclass(frozen=True)
class Recoverable:
    """What a checkpointer has been told about one of its recoverables."""

    name: str
    obj: Any
    # None where the object has no such hook.
    load_hook: Any
    save_hook: Any
    # Whether a load may go without its file, and then warns.
    is_optional: bool


def _copy_of(function: Any) -> Callable[..., Any]:
    """`install()` makes the function itself call ours."""
    return types.FunctionType(function.__code__, function.__globals__)


_mark_as_loader = _copy_of(checkpoints.mark_as_loader)
_mark_as_transfer = _copy_of(checkpoints.mark_as_transfer)


def mark_as_loader(method: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `method(self, path, end_of_epoch)` as the load hook. It may take `device` too."""
    return _mark_as_loader(devices.for_speechbrain(method, arguments=3))


def mark_as_transfer(method: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `method(self, path)` as the transfer hook. It may take `device` too."""
    return _mark_as_transfer(devices.for_speechbrain(method, arguments=2))
