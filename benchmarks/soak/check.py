"""What a restart finds after a kill."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.soak.training import TIMESTAMPED, Training

NOTHING, MIXED, LOST, LEFTOVERS = FAULTS = (
    "nothing resumed",
    "mixed state",
    "finished checkpoint lost",
    "leftovers after the next save",
)


def find_fault(
    checkpointer_class: Any, folder: Path, finished: Mapping[str, int], must_tidy: bool
) -> str | None:
    """Return the first of `FAULTS` that applies. `finished` has the last reported step by kind."""
    training = Training(checkpointer_class, folder)
    try:
        # SpeechBrain's `recover_if_possible` does not return its choice.
        latest = training.checkpointer.find_checkpoint()
        resumed = training.checkpointer.recover_if_possible() or latest
    except Exception:
        return NOTHING
    if resumed is None or training.is_at(0):
        return NOTHING
    step = resumed.meta["step"]
    if not training.is_at(step):
        return MIXED
    others = {kind: last for kind, last in finished.items() if kind != resumed.meta["kind"]}
    if step < max(finished.values()) or not all(
        _still_loads(training, kind, last) for kind, last in others.items()
    ):
        return LOST
    if must_tidy:
        training.save(step + 1, TIMESTAMPED)
        if set(folder.iterdir()) != {c.path for c in training.checkpointer.list_checkpoints()}:
            return LEFTOVERS
    return None


def _still_loads(training: Training, kind: str, step: int) -> bool:
    """Whether the checkpoint of this step is whole, or a later one that replaces it."""
    for checkpoint in training.checkpointer.list_checkpoints():
        if checkpoint.meta["kind"] == kind and checkpoint.meta["step"] >= step:
            training.stamp(0)
            try:
                training.checkpointer.load_checkpoint(checkpoint)
            except Exception:
                continue
            if training.is_at(checkpoint.meta["step"]):
                return True
    return False
