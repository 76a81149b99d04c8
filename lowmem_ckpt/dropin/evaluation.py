"""Tests a chosen checkpoint, and says what a test can do without."""

import atexit
import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from speechbrain import core
from speechbrain.utils.checkpoints import Checkpoint
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import background
from lowmem_ckpt.dropin.paths import Scan, checkpoint_for, is_path
from lowmem_ckpt.dropin.purpose import purpose_of
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import AnyPath, CheckpointError
from lowmem_ckpt.state.optimizer_state import has_torchs_step
from lowmem_ckpt.state.schedulers import is_scheduler
from lowmem_ckpt.torch_versions import GradScaler

logger = logging.getLogger(__name__)

_OF_TRAINING = (
    torch.optim.Optimizer,
    GradScaler,
    EpochCounter,
    core.Brain,
)


@dataclass
class Choice:
    checkpoint: AnyPath | Checkpoint
    # How the user has made it.
    option: str
    uses: int = 0
    _found: Any = None

    def find(self, root: Path, scan: Scan) -> Checkpoint:
        background.wait()
        self.uses += 1
        try:
            found = checkpoint_for(self.checkpoint, root, scan)
        except CheckpointError as error:
            raise CheckpointError(f"{self.option} cannot be used. {error}") from None
        self._found = found.path
        return found

    def reason_for(self, checkpoint: Checkpoint) -> str:
        return f"named by {self.option}" if checkpoint.path == self._found else ""

    def warn_of_no_use(self) -> None:
        if if_main_process():
            logger.warning(
                "%s was not tested, though %s names it: the recipe has asked its checkpointer for "
                "no checkpoint inside `evaluate` or `on_evaluate_start`.",
                getattr(self.checkpoint, "path", self.checkpoint),
                self.option,
            )


# That of `lowmem-ckpt run --evaluate`, which holds for the whole process.
_of_command: Choice | None = None


def evaluate_only(path: str) -> None:
    global _of_command
    _of_command = Choice(path, "--evaluate")


def is_all_to_do() -> bool:
    """Whether this process was started to test a checkpoint, and so must not train."""
    return _of_command is not None


def _check_at_exit() -> None:
    if _of_command and not _of_command.uses:
        _of_command.warn_of_no_use()


class Evaluation:
    """The `evaluate_from=` of a `Checkpointer`."""

    def __init__(self, given: Any = None) -> None:
        if not (given is None or is_path(given) or isinstance(given, Checkpoint)):
            raise ValueError(f"evaluate_from must be the path of a checkpoint, not {given!r}")
        is_given = os.fspath(given) != "" if is_path(given) else given is not None
        self.own = Choice(given, "evaluate_from") if is_given else None
        self._has_said = False
        if _of_command:
            # Only now, since the script's workers get the option too, and have no checkpointer.
            atexit.unregister(_check_at_exit)
            atexit.register(_check_at_exit)

    def choice(self, checkpointer: object) -> Choice | None:
        """Return what takes the place of all checkpoints in this call."""
        choice = _of_command or self.own
        return choice if choice and purpose_of(checkpointer).only_evaluates else None

    def forbids_changes(self, checkpointer: object) -> bool:
        """Recipes save the tested weights as their best and latest, and delete all others."""
        choice = _of_command or self.choice(checkpointer)
        if choice and not self._has_said and if_main_process():
            self._has_said = True
            logger.warning("No checkpoint is saved or deleted in a test with %s.", choice.option)
        return choice is not None


@contextlib.contextmanager
def expecting_load(checkpointer: object) -> Iterator[None]:
    """Surrounds `evaluate`. A recipe's own `on_evaluate_start` may load nothing."""
    evaluation = getattr(checkpointer, "_evaluation", None)
    is_checked = isinstance(evaluation, Evaluation) and not _of_command
    choice = evaluation.choice(checkpointer) if evaluation and is_checked else None
    uses = choice.uses if choice else 0
    yield
    if choice and choice.uses == uses:
        choice.warn_of_no_use()


def may_steer_test(obj: object) -> bool:
    """A chosen checkpoint may be of a run with another optimizer, which should not get in the way.

    One that is not torch's may hold the weights to test, as those without a schedule do.
    """
    return not (isinstance(obj, torch.optim.Optimizer) and has_torchs_step(obj))


def is_of_training(obj: object) -> bool:
    """Whether a test gives the same result without its state."""
    return isinstance(obj, _OF_TRAINING) or is_scheduler(obj)
