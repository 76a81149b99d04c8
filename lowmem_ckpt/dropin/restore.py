"""Loads several recoverables, in an order that changes as little as possible before a fault."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from speechbrain.utils import checkpoints

from lowmem_ckpt import background, cleanup, interrupts
from lowmem_ckpt.cleanup import collector_paused
from lowmem_ckpt.dropin import agreement, hooks
from lowmem_ckpt.dropin.hook_access import can_reach
from lowmem_ckpt.dropin.hook_steps import SpeechBrainHookStep, UserHookStep, is_speechbrains
from lowmem_ckpt.dropin.progress import progress_bar
from lowmem_ckpt.dropin.ranks import guarded
from lowmem_ckpt.dropin.steps import (
    AdaptedStep,
    Request,
    StateDictStep,
    Step,
    StreamStep,
    is_own_hook,
    log_edit,
)
from lowmem_ckpt.errors import CheckpointError, CheckpointMismatchError, DamagedCheckpointError
from lowmem_ckpt.streaming.options import StreamOptions

logger = logging.getLogger(__name__)

_SPEECHBRAIN_RECOVERY = checkpoints.torch_recovery


@guarded
def torch_recovery(
    obj: Any, path: str | os.PathLike[str], end_of_epoch: bool, device: Any = hooks.NO_DEVICE
) -> None:
    """Load a state dict from `path` into `obj`, like SpeechBrain's hook of this name.

    A module or an optimizer is filled in place, with 32 MiB of host memory.
    """
    hooks.warn_of_device(device, "torch_recovery")
    request = Request(type(obj).__name__, obj, path, torch_recovery, end_of_epoch)
    changed: list[str] = []
    with reporting_changes(changed):
        restore([request], StreamOptions(), changed)


def is_torch_recovery(hook: object) -> bool:
    return hook is torch_recovery or hook is _SPEECHBRAIN_RECOVERY


def restore(
    requests: list[Request],
    options: StreamOptions,
    changed: list[str],
    verify_first: bool = False,
    once_open: Callable[[], None] = lambda: None,
    refresh: Callable[[Request], Request] = lambda request: request,
) -> None:
    """Open all files, check all objects, and only then load.

    If this raises, the names of the recoverables that it has touched are added to `changed`.
    `refresh` returns another request where a hook has replaced the recoverable meanwhile.
    """
    background.wait()
    steps = [_step(request) for request in requests]
    early, late = _schedule(steps)
    # A hook cannot be undone, so none runs before every file has passed.
    verified_first = steps if verify_first else late

    def total() -> int:
        return _file_sizes([*(s for s in steps if s.streams), *verified_first])

    def close() -> None:
        touched[:] = dict.fromkeys([*changed, *(step.name for step in steps if step.has_changed)])
        for step in steps:
            step.close()

    def note_changes() -> None:
        changed[:] = touched

    touched = list(changed)
    interrupts.report_if_interrupted(lambda: _describe(touched) if touched else None)
    with (
        cleanup.on_failure(note_changes),
        cleanup.always(close),
        progress_bar("Loading checkpoint", total) as count,
        collector_paused(),
    ):
        options = dataclasses.replace(options, on_progress=count)
        for step in steps:
            step.open(options)
        once_open()
        for step in steps:
            if step.is_edited:
                log_edit(step.path)
        unsettled = _check(steps)
        for step in verified_first:
            step.verify()
        if verify_first:
            agreement.barrier()
        for step in (*early, *late):
            if late and step is late[0]:
                agreement.barrier()
            if (request := refresh(step.request)) is not step.request:
                steps.append(step := _step(request))
                unsettled.append(step)
                step.open(options)
            if step in unsettled:
                step.check()
            step.load()
            step.close()


@contextlib.contextmanager
def reporting_changes(changed: list[str]) -> Iterator[None]:
    """End each error of ours by saying what has changed. For other errors, log it."""
    try:
        yield
    except CheckpointError as error:
        message = str(error).partition(_MIXED)[0].removesuffix(interrupts.UNCHANGED).rstrip()
        error.args = (f"{message}\n{_describe(changed, error)}",)
        raise
    except Exception as error:
        if changed:
            logger.error("A load stopped with %r. %s", error, _describe(changed, error))
        raise


_MIXED = "The objects are now mixed:"


def _describe(changed: list[str], error: Exception | None = None) -> str:
    if not changed:
        return interrupts.UNCHANGED
    names = ", ".join(f'"{name}"' for name in changed)
    advice = ""
    if isinstance(error, DamagedCheckpointError):
        advice = ' verify="first" finds a bad checksum before anything changes.'
    return (
        f"{_MIXED} {names} had already changed, wholly or in part. "
        f"Load a checkpoint before you use them.{advice}"
    )


def _step(request: Request) -> Step:
    if request.make_step:
        return request.make_step(request)
    if is_own_hook(request.hook, request.obj):
        return AdaptedStep(request)
    if is_torch_recovery(request.hook):
        streams = isinstance(request.obj, torch.nn.Module | torch.optim.Optimizer)
        return (StreamStep if streams else StateDictStep)(request)
    return (SpeechBrainHookStep if is_speechbrains(request.hook) else UserHookStep)(request)


def _schedule(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """Stream first, but move nothing past a user's hook, which may prepare what follows it."""
    early = []
    for step in steps:
        if step.is_users:
            break
        if step.streams:
            early.append(step)
    return early, [step for step in steps if step not in early]


def _check(steps: list[Step]) -> list[Step]:
    """Raise for a certain mismatch. Return the steps that an earlier one may still affect."""
    unsettled = []
    has_users_code = has_lazy_module = False
    for position, step in enumerate(steps):
        try:
            step.check()
        except CheckpointMismatchError:
            preparing = [s for s in steps[:position] if s.is_users or s.may_reshape_itself()]
            if not can_reach([(s.request.hook, s.obj) for s in preparing], step.obj):
                raise
            unsettled.append(step)
        else:
            if step.streams and (has_users_code or has_lazy_module):
                unsettled.append(step)
        has_users_code |= step.is_users
        if isinstance(step.obj, torch.nn.Module):
            has_lazy_module |= any(map(torch.nn.parameter.is_lazy, step.obj.parameters()))
    return unsettled


def _file_sizes(steps: Iterable[Step]) -> int:
    total = 0
    for step in steps:
        with contextlib.suppress(OSError):
            total += step.size()
    return total
