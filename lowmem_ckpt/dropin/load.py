"""Loads recoverables, in an order that changes as little as possible before a fault."""

import contextlib
import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import Checkpoint
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import background, cleanup, interrupts, storage
from lowmem_ckpt.dropin import devices, ranks
from lowmem_ckpt.dropin.evaluation import is_of_training
from lowmem_ckpt.dropin.hook_steps import (
    SpeechBrainHookStep,
    UserHookStep,
    can_reach,
    is_speechbrains,
)
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.dropin.progress import progress_bar
from lowmem_ckpt.dropin.purpose import Purpose
from lowmem_ckpt.dropin.ranks import guarded
from lowmem_ckpt.dropin.steps import (
    AdaptedStep,
    OnOptimizer,
    Request,
    RestStep,
    StateDictStep,
    Step,
    StreamStep,
    is_adapter_hook,
)
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import (
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
    conclude,
    damaged,
    replaced,
)
from lowmem_ckpt.store import arrival, health
from lowmem_ckpt.store.checkpoint import STALE, SUFFIX, Entry, StoredCheckpoint, is_stale
from lowmem_ckpt.store.damage import DamageLog
from lowmem_ckpt.store.mirror.view import reading_buckets
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.tools.position import position_of

logger = logging.getLogger(__name__)

_SPEECHBRAIN_RECOVERY = checkpoints.torch_recovery


@guarded
def torch_recovery(
    obj: Any, path: str | os.PathLike[str], end_of_epoch: bool, device: Any = devices.NO_DEVICE
) -> None:
    """Load a state dict from `path` into `obj`, like SpeechBrain's hook of this name.

    A module or an optimizer is filled in place, with 32 MiB of host memory.
    """
    background.wait()
    with devices.given(device, "torch_recovery"), reading_buckets([path]):
        request = Request(type(obj).__name__, obj, Entry.at(path), torch_recovery, end_of_epoch)
        with reporting_changes(plan := LoadPlan([request], StreamOptions())):
            plan.run()


def is_torch_recovery(hook: object) -> bool:
    return hook is torch_recovery or hook is _SPEECHBRAIN_RECOVERY


class LoadPlan:
    """What one load will read, in which order, and what it has changed so far."""

    def __init__(
        self, requests: Iterable[Request], options: StreamOptions, verify_first: bool = False
    ) -> None:
        self._steps = list(map(_step, requests))
        self._options, self._verify_first = options, verify_first
        # Stream first, but move nothing past a user's hook, which may prepare what follows it.
        self._early: list[Step] = []
        for step in self._steps:
            if step.is_users:
                break
            if step.streams:
                self._early.append(step)
        self._late = [step for step in self._steps if step not in self._early]
        # A hook cannot be undone, so none runs before every file has passed.
        self._verified_first = list(self._steps) if verify_first else self._late
        # The names of the recoverables that it has touched.
        self.changed: list[str] = []

    def run(
        self,
        once_open: Callable[[], None] = lambda: None,
        refresh: Callable[[Request], Request] = lambda request: request,
    ) -> None:
        """Open all files, check all objects, and only then load.

        `refresh` returns another request where a hook has replaced the recoverable meanwhile.
        """
        changed = self.changed
        interrupts.report_if_interrupted(lambda: _describe(changed) if changed else None)
        with (
            cleanup.always(self._close),
            progress_bar("Loading checkpoint", self._bytes_to_read) as count,
            cleanup.collector_paused(),
        ):
            options = dataclasses.replace(self._options, on_progress=count)
            for step in self._steps:
                step.open(options)
            once_open()
            unsettled = self._check()
            for step in self._verified_first:
                step.verify()
            if self._verify_first:
                ranks.meet_in_attempt()
            for step in (*self._early, *self._late):
                if self._late and step is self._late[0]:
                    ranks.meet_in_attempt()
                if (request := refresh(step.request)) is not step.request:
                    self._steps.append(step := _step(request))
                    unsettled.append(step)
                    step.open(options)
                if step in unsettled:
                    step.check()
                step.load()
                step.close()

    def _close(self) -> None:
        self.changed[:] = dict.fromkeys(step.name for step in self._steps if step.has_changed)
        for step in self._steps:
            step.close()

    def _bytes_to_read(self) -> int:
        total = 0
        for step in (*(s for s in self._steps if s.streams), *self._verified_first):
            with contextlib.suppress(OSError):
                total += step.size()
        return total

    def _check(self) -> list[Step]:
        """Raise for a certain mismatch. Return the steps that an earlier one may still affect."""
        steps, unsettled = self._steps, []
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


def _step(request: Request) -> Step:
    if request.make_step:
        return request.make_step(request)
    if is_adapter_hook(request.hook, request.obj):
        return AdaptedStep(request)
    if is_torch_recovery(request.hook):
        streams = isinstance(request.obj, torch.nn.Module | torch.optim.Optimizer)
        return (StreamStep if streams else StateDictStep)(request)
    return (SpeechBrainHookStep if is_speechbrains(request.hook) else UserHookStep)(request)


@dataclasses.dataclass
class Loader:
    """Loads a checkpoint into some of a checkpointer's recoverables."""

    names: Sequence[str]
    describe: Callable[[str], Recoverable]
    allow_partial_load: bool
    options: StreamOptions
    verify_first: bool
    damage_log: DamageLog
    # Follows the advice to move a checkpoint away.
    caveat: str = ""
    purpose: Purpose = dataclasses.field(default_factory=Purpose)
    on_optimizer: OnOptimizer = lambda optimizer, index, places: None
    # The names of those that `load` has touched.
    changed: Sequence[str] = ()

    @property
    def recoverables(self) -> list[Recoverable]:
        return list(map(self.describe, self.names))

    def scan(self, root: Path, ignores_others: bool = False) -> list[StoredCheckpoint]:
        """With `ignores_others`, damage to the files of other recoverables does not count."""
        return health.scan(root, self.needs(ignores_others), self.damage_log)

    def needs(self, ignores_others: bool = False) -> health.Needs:
        recoverables = self.recoverables
        required = [r.name for r in recoverables if not (r.is_optional or self.allow_partial_load)]
        never_empty = [
            r.name
            for r in recoverables
            if is_torch_recovery(r.load_hook) or is_speechbrains(r.load_hook)
        ]
        return health.Needs(required, never_empty, self.names if ignores_others else None)

    def read(self, checkpoint: Checkpoint) -> StoredCheckpoint:
        try:
            return StoredCheckpoint(Path(checkpoint.path), self.damage_log)
        except (FileNotFoundError, NotADirectoryError):
            # It has gone, or the `Checkpoint` was put together by hand.
            return StoredCheckpoint(Path(checkpoint.path), names=())

    def load(self, checkpoint: Checkpoint, stored: StoredCheckpoint) -> None:
        """Load the files of the save that `stored` has read, and of no other."""
        try:
            stored.require_known_format()
            stored.check_meta(self.options.verify)
            for name, cause in arrival.awaited(stored).items():
                if health.owner_of(name) in (None, *self.names) or not stored.files:
                    stored.may_recover = True
                    raise damaged(stored.path / name, cause)
            requests = self._requests(checkpoint, stored)
            plan = LoadPlan(requests, self.options, self.verify_first)
            with cleanup.always(functools.partial(self._note_changes, plan)):
                # Under a reused name, the files that were opened could come from two saves.
                plan.run(stored.require_same_save, self._refresh)
        except CheckpointError as error:
            if error.damage and error.damage.is_certain:
                stored.record(error.damage)
            raise
        except OSError as error:
            place = Path(error.filename if isinstance(error.filename, str | Path) else "")
            if not (is_stale(error) and place.parent == stored.path and place.name in stored.names):
                raise
            raise _vanished(stored, place) from None
        if self.options.verify:
            stored.record_passed([Path(request.entry.path).name for request in requests])

    def _note_changes(self, plan: LoadPlan) -> None:
        self.changed = list(plan.changed)

    def _requests(self, checkpoint: Checkpoint, stored: StoredCheckpoint) -> list[Request]:
        requests, rests = [], []
        for r in [r for r in self.recoverables if self._has_file(checkpoint, stored, r)]:
            if r.load_hook is None:
                raise CheckpointError(
                    f'Don\'t know how to load "{r.name}", a {type(r.obj)}. Give it a custom load '
                    "hook, or use `register_checkpoint_hooks` on its class."
                )
            entry = Entry.at(checkpoint.paramfiles[r.name], stored)
            end_of_epoch = checkpoint.meta["end-of-epoch"]
            request = Request(
                *(r.name, r.obj, entry, r.load_hook, end_of_epoch),
                find=self._find,
                on_optimizer=self.on_optimizer,
            )
            requests.append(request)
            if is_adapter_hook(r.load_hook, r.obj) and (rest := entry.rest):
                rests.append(dataclasses.replace(request, entry=rest, make_step=RestStep))
        return requests + rests

    def _find(self, name: str) -> Any:
        """Return any recoverable of the checkpointer, also one that is not being loaded."""
        try:
            return self.describe(name).obj
        except KeyError:
            return None

    def _refresh(self, request: Request) -> Request:
        now = self.describe(request.name)
        if now.obj is request.obj and now.load_hook is request.hook:
            return request
        return dataclasses.replace(request, obj=now.obj, hook=now.load_hook)

    def _has_file(self, checkpoint: Checkpoint, stored: StoredCheckpoint, r: Recoverable) -> bool:
        folder, file_name = stored.path, f"{r.name}{SUFFIX}"
        path = checkpoint.paramfiles.get(r.name)
        # A path that the user has put there may mean anything to the user's hook.
        if path is not None and (path != folder / file_name or storage.exists(path)):
            return True
        if path is not None and not storage.exists(folder):
            raise replaced(folder)
        if path is not None and file_name in stored.names and not storage.is_link(path):
            raise _vanished(stored, path)
        missing = f'{folder} has no {file_name} for "{r.name}"'
        is_optimizer = isinstance(r.obj, torch.optim.Optimizer)
        if is_of_training(r.obj) and self.purpose.only_evaluates:
            return False
        if is_of_training(r.obj) and self._has_finished(stored):
            if if_main_process():
                logger.warning("%s. Its run has finished, so it is loaded without.", missing)
            return False
        if self.allow_partial_load:
            if is_optimizer and not self.purpose.evaluates and if_main_process():
                logger.warning("%s, so training goes on without the saved state of that.", missing)
            return False
        if r.is_optional:
            warnings.warn(f"{missing}, which is left as it is.", stacklevel=2)
            return False
        for found in self.scan(folder.parent) if storage.exists(folder) else ():
            if found.path == folder and file_name in found.damage:
                raise damaged(folder / file_name, found.damage[file_name])
        if is_optimizer:
            missing += ". `Brain.evaluate` can do without, but training would start it afresh"
        # A Brain cannot pass `only=` on.
        only = "" if self.purpose.brain else "name the others in `only=`, "
        raise CheckpointError(
            f"{missing}. To load without it, {only}add it with `optional_load=True`, or set "
            "`allow_partial_load=True`. If a copy of the checkpoint was cut off, finish it, or "
            f"pass over this checkpoint by moving its folder away.{self.caveat}"
        )

    def _has_finished(self, stored: StoredCheckpoint) -> bool:
        """Whether `fit` loads it only to find no epoch left, on the script's way to the test."""
        limits = [
            r.obj.limit
            for r in self.recoverables
            if isinstance(r.obj, EpochCounter)
            and r.name in stored.files
            and any(r.obj is counter for counter in self.purpose.counters)
        ]
        if not (limits and stored.meta.get("end-of-epoch")):
            return False
        return (position_of(stored).epoch or 0) >= max(limits)


def _vanished(stored: StoredCheckpoint, path: Path) -> CheckpointError:
    if not storage.exists(stored.path):
        return replaced(stored.path)
    stored.may_recover = True
    return damaged(path, STALE, is_certain=False)


class _Changing(Protocol):
    @property
    def changed(self) -> Sequence[str]: ...


@contextlib.contextmanager
def reporting_changes(load: _Changing) -> Iterator[None]:
    """End each error of ours by saying what has changed. For other errors, log it."""
    try:
        yield
    except CheckpointError as error:
        conclude(error, _describe(load.changed, error))
        raise
    except Exception as error:
        if load.changed:
            logger.error("A load stopped with %r. %s", error, _describe(load.changed, error))
        raise


def _describe(changed: Sequence[str], error: Exception | None = None) -> str:
    if not changed:
        return interrupts.UNCHANGED
    names = ", ".join(f'"{name}"' for name in changed)
    advice = ""
    if isinstance(error, DamagedCheckpointError):
        advice = ' verify="first" finds a bad checksum before anything changes.'
    return (
        f"The objects are now mixed: {names} had already changed, wholly or in part. "
        f"Load a checkpoint before you use them.{advice}"
    )
