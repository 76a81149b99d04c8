"""What a hook gets when it calls `torch.load`.

Before torch 2.6 that function can run code from a file, even with `weights_only=True`, and since
then it can when it is told to. Looking at the file first is not enough, as torch may see something
else in it than we do: a tar, say, or another record of the same name. So for SpeechBrain's code
our own reader takes its place.
"""

import contextlib
import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from lowmem_ckpt import cleanup, storage, torch_private
from lowmem_ckpt.errors import naming
from lowmem_ckpt.formats import limits
from lowmem_ckpt.formats.kinds import kind_of
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.torch_reader import refuse_code
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.stored import Record
from lowmem_ckpt.threads import uninterrupted

# How to read, and whether for all code, while this thread is inside `without_code`.
_reading: ContextVar[tuple[StreamOptions, bool] | None] = ContextVar("reading", default=None)
# One for each such block, on any thread. The last to end puts torch's function back.
_blocks: set[object] = set()
_lock = threading.Lock()

# torch asks in order of priority, and its own start at 10. Ties cannot be sorted, so be odd.
_PRIORITY = -7_451
_registered: list[bool] = []


@contextlib.contextmanager
def without_code(options: StreamOptions, for_all: bool = False) -> Iterator[None]:
    """Answer the calls of SpeechBrain's code on this thread, or with `for_all` those of any code.

    For any code, a tensor from a device that this machine lacks arrives on the CPU. SpeechBrain's
    schedulers pass no `map_location`, so one loss that was still on the GPU would keep their files
    from loading anywhere else, and make every rank open a context on rank 0's GPU.
    """
    if not _registered:
        _register()
    block = object()
    with cleanup.always(functools.partial(_leave, block, _reading.get())):
        _reading.set((options, for_all))
        with _lock:
            _blocks.add(block)
            if type(current := vars(torch)["load"]) is not _StandIn:
                vars(torch)["load"] = _StandIn(current)
        yield


def _leave(block: object, outer: tuple[StreamOptions, bool] | None) -> None:
    _reading.set(outer)
    with _lock:
        _blocks.discard(block)
        if not _blocks and type(current := vars(torch)["load"]) is _StandIn:
            vars(torch)["load"] = current.original


class _StandIn:
    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if (reading := _reading.get()) and (reading[1] or caller.startswith("speechbrain.")):
            return _load(reading[0], *args, **kwargs)
        return self.original(*args, **kwargs)


def _load(options: StreamOptions, f: Any, map_location: Any = None, *_: Any, **__: Any) -> Any:
    """The names of the parameters are torch's. Its others only say how to unpickle."""
    if not isinstance(f, str | os.PathLike):
        with storage.temporary_file("buffer", [f.read()]) as path:
            return _load(options, path, map_location)
    with storage.open_source(f) as source, naming(f):
        if not kind_of(source, expects_tensors=True).holds_tensors:
            refuse_code(source)
            raise pickle.UnpicklingError("this is no file from torch.save")
    # A hook holds its whole file anyway, and the aligner has a tensor for each utterance.
    with limits.lifted(), TensorFile(f, options) as file:
        return load_onto(file, map_location)


def load_onto(file: TensorFile, map_location: Any) -> Any:
    """Place the tensors as `torch.load` does. Call it inside `without_code`, for absent devices."""
    restore = torch_private.location_restorer(map_location)
    return file.load(file.index, functools.partial(_placed, restore))


def _placed(restore: Callable[..., Any], tensor: torch.Tensor, record: Record) -> torch.Tensor:
    memory = tensor.untyped_storage()
    if (moved := restore(memory, record.device)) is memory:
        return tensor
    empty = torch.empty(0, dtype=tensor.dtype, device=moved.device)
    return empty.set_(moved, 0, tensor.shape, tensor.stride())


@uninterrupted
def _register() -> None:
    # There is no way to unregister, so outside the context the entry declines everything.
    torch.serialization.register_package(_PRIORITY, lambda storage: None, _restore)
    _registered.append(True)


def _restore(storage: Any, location: str) -> Any:
    if not _reading.get() or location == "cpu":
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
