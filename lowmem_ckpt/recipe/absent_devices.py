"""Lets hooks read tensors that were saved on a device that this machine lacks.

SpeechBrain's schedulers call `torch.load` without `map_location`, so one loss that was still on
the GPU would keep their files from loading anywhere else, and make every rank open a context on
rank 0's GPU.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from lowmem_ckpt import cleanup
from lowmem_ckpt.threads import uninterrupted

_active = ContextVar("absent_devices_go_to_cpu", default=False)
# torch asks in order of priority, and its own start at 10. Ties cannot be sorted, so be odd.
_PRIORITY = -7_451
_registered: list[bool] = []


@contextlib.contextmanager
def absent_devices_go_to_cpu() -> Iterator[None]:
    if not _registered:
        _register()
    with cleanup.always(functools.partial(_active.set, _active.get())):
        _active.set(True)
        yield


@uninterrupted
def _register() -> None:
    # There is no way to unregister, so outside the context the entry declines everything.
    torch.serialization.register_package(_PRIORITY, lambda storage: None, _restore)
    _registered.append(True)


def _restore(storage: Any, location: str) -> Any:
    if not _active.get() or location == "cpu":
        return None
    if _is_another_ranks_gpu(location):
        return storage.cuda()
    try:
        torch.empty(0, device=location)
    except (AssertionError, ImportError, RuntimeError):
        return storage
    return None


def _is_another_ranks_gpu(location: str) -> bool:
    """Whether this process has chosen a GPU for itself, and has nothing on that one."""
    if not torch.cuda.is_initialized() or torch.cuda.current_device() == 0:
        return False
    is_present = location in (f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return is_present and not torch.cuda.memory_reserved(location)
