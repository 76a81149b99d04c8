"""Lets hooks read tensors that were saved on a device that this machine lacks.

SpeechBrain's schedulers call `torch.load` without `map_location`, so one loss that was still on
the GPU would keep their files from loading anywhere else.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

_active = ContextVar("absent_devices_go_to_cpu", default=False)
# torch asks in order of priority, and its own start at 10. Ties cannot be sorted, so be odd.
_PRIORITY = -7_451


@contextlib.contextmanager
def absent_devices_go_to_cpu() -> Iterator[None]:
    _register()
    token = _active.set(True)
    try:
        yield
    finally:
        _active.reset(token)


@functools.cache
def _register() -> None:
    # There is no way to unregister, so outside the context the entry declines everything.
    torch.serialization.register_package(_PRIORITY, lambda storage: None, _restore)


def _restore(storage: Any, location: str) -> Any:
    if not _active.get() or location == "cpu":
        return None
    try:
        torch.empty(0, device=location)
    except (AssertionError, ImportError, RuntimeError):
        return storage
    return None
