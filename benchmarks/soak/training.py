"""A small training run in which every value is the number of the step, so that a mixture shows."""

from pathlib import Path
from typing import Any

import torch
from speechbrain.utils.checkpoints import Checkpoint
from speechbrain.utils.epoch_loop import EpochCounter

from benchmarks.workloads import State, adamw

TIMESTAMPED, NAMED = KINDS = "timestamped", "named"
_WIDTH = 360  # 3 MiB of parameters and moments
_NOTE_COUNT = 4096


class Training:
    def __init__(self, checkpointer_class: Any, folder: Path) -> None:
        torch.set_num_threads(1)  # trials run side by side
        model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(2)))
        self._state = State(model, adamw(model, lr=0, live=True))
        self._counter = EpochCounter(limit=0)
        self._notes: list[str] = []
        self.stamp(0)
        self.checkpointer = checkpointer_class(
            folder,
            {**self._state.recoverables, "counter": self._counter, "notes": self._notes},
            custom_load_hooks={"notes": _load_notes},
            custom_save_hooks={"notes": _save_notes},
        )

    def stamp(self, step: int) -> None:
        for tensor in self._state.tensors().values():
            tensor.fill_(step)
        self._counter.current = step
        self._notes[:] = [str(step)] * _NOTE_COUNT

    def is_at(self, step: int) -> bool:
        tensors = self._state.tensors()
        # Each parameter has two moments and a step.
        is_complete = len(tensors) == 4 * len(self._state.model.state_dict())
        return (
            is_complete
            and all(tensor.min() == step == tensor.max() for tensor in tensors.values())
            and self._counter.current == step
            and self._notes == [str(step)] * _NOTE_COUNT
        )

    def save(self, step: int, kind: str) -> None:
        """Replace the checkpoint of this kind, and leave that of the other kind alone."""
        self.stamp(step)
        meta = {"step": step, "kind": kind}
        if kind == NAMED:
            self.checkpointer.save_checkpoint(meta, name="reused")
        else:
            self.checkpointer.save_and_keep_only(meta, ckpt_predicate=_is_timestamped)


def _is_timestamped(checkpoint: Checkpoint) -> bool:
    return checkpoint.meta["kind"] == TIMESTAMPED


def _save_notes(notes: list[str], path: Path) -> None:
    Path(path).write_text("\n".join(notes))


def _load_notes(notes: list[str], path: Path, end_of_epoch: bool) -> None:
    notes[:] = Path(path).read_text().split()
