"""Loads several recoverables, in an order that changes as little as possible before a fault."""

import contextlib
import functools
import gc
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from speechbrain.utils import checkpoints

from lowmem_ckpt.errors import CheckpointError, CheckpointMismatchError, DamagedCheckpointError
from lowmem_ckpt.formats.tensor_file import Path
from lowmem_ckpt.recipe.progress import progress_bar
from lowmem_ckpt.recipe.reach import can_reach
from lowmem_ckpt.recipe.steps import (
    LoadHook,
    SpeechBrainHookStep,
    StateDictStep,
    Step,
    StreamStep,
    UserHookStep,
)
from lowmem_ckpt.streaming.options import StreamOptions

logger = logging.getLogger(__name__)

_SPEECHBRAIN_RECOVERY = checkpoints.torch_recovery


@dataclass(frozen=True)
class Request:
    name: str
    obj: Any
    path: Path
    hook: LoadHook


def torch_recovery(obj: Any, path: Path, end_of_epoch: bool) -> None:
    """Load a state dict from `path` into `obj`, like SpeechBrain's hook of this name.

    A module or an optimizer is filled in place, with 32 MiB of host memory.
    """
    restore([Request(type(obj).__name__, obj, path, torch_recovery)], end_of_epoch, StreamOptions())


def restore(
    requests: list[Request], end_of_epoch: bool, options: StreamOptions, verify_first: bool = False
) -> None:
    """Index all files, check all objects, and only then load."""
    done = 0

    def count(nbytes: int) -> None:
        nonlocal done
        done += nbytes

    options = StreamOptions(options.buffer_size, options.verify, count)
    steps = [_step(request, end_of_epoch, options) for request in requests]
    early, late = _schedule(steps)
    # A hook cannot be undone, so none runs before every file has passed.
    verified_first = steps if verify_first else late

    def total() -> int:
        return _file_sizes([*(s for s in steps if s.streams), *verified_first])

    try:
        with progress_bar("Loading checkpoint", total, lambda: done), _collector_paused():
            for step in steps:
                step.open()
            unsettled = _check(steps)
            for step in verified_first:
                step.verify()
            for step in (*early, *late):
                if step in unsettled:
                    step.check()
                step.load()
                step.close()
    except CheckpointError as error:
        error.args = (f"{error}\n{_what_changed(steps, error)}",)
        raise
    except Exception as error:
        if any(step.has_changed for step in steps):
            logger.error("A load stopped with %r. %s", error, _what_changed(steps, error))
        raise
    finally:
        for step in steps:
            step.close()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    # An index is many objects and no cycle. With thousands of tensors, the full collections that
    # they set off would take a third of the load.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _step(request: Request, end_of_epoch: bool, options: StreamOptions) -> Step:
    name, obj, path, hook = request.name, request.obj, request.path, request.hook
    if hook is torch_recovery or hook is _SPEECHBRAIN_RECOVERY:
        streams = isinstance(obj, torch.nn.Module | torch.optim.Optimizer)
        return (StreamStep if streams else StateDictStep)(name, obj, path, options)
    is_builtin = str(getattr(hook, "__module__", "")).startswith("speechbrain.")
    call = functools.partial(hook, obj, path, end_of_epoch)
    return (SpeechBrainHookStep if is_builtin else UserHookStep)(name, obj, path, options, call)


def _schedule(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """Stream first, but move nothing past a user's hook, which may prepare what follows it."""
    early = []
    for step in steps:
        if type(step) is UserHookStep:
            break
        if step.streams:
            early.append(step)
    return early, [step for step in steps if step not in early]


def _check(steps: list[Step]) -> list[Step]:
    """Raise for a certain mismatch. Return the steps that an earlier one may still affect."""
    unsettled = []
    hooks: list[object] = []
    has_lazy_module = False
    for step in steps:
        try:
            step.check()
        except CheckpointMismatchError:
            if not can_reach(hooks, step.obj):
                raise
        if hooks or has_lazy_module:
            unsettled.append(step)
        if type(step) is UserHookStep:
            hooks.append(step.hook)
        if isinstance(step.obj, torch.nn.Module):
            has_lazy_module |= any(map(torch.nn.parameter.is_lazy, step.obj.parameters()))
    return unsettled


def _file_sizes(steps: Iterable[Step]) -> int:
    total = 0
    for step in steps:
        with contextlib.suppress(OSError):
            total += os.path.getsize(step.path)
    return total


def _what_changed(steps: list[Step], error: Exception) -> str:
    changed = ", ".join(f'"{step.name}"' for step in steps if step.has_changed)
    if not changed:
        return "Nothing was changed."
    advice = ""
    if isinstance(error, DamagedCheckpointError):
        advice = ' verify="first" finds a bad checksum before anything changes.'
    return (
        f"The objects are now mixed: {changed} had already changed, wholly or in part. "
        f"Load a checkpoint before you use them.{advice}"
    )
