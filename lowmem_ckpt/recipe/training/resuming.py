"""Decides where a run goes on, from what its checkpoint holds."""

import enum
import warnings
from typing import Any

from lowmem_ckpt.recipe import ranks
from lowmem_ckpt.recipe.training import record as records
from lowmem_ckpt.recipe.training.caveats import Caveats
from lowmem_ckpt.recipe.training.record import Loaded, Record


class Start(enum.Enum):
    NEXT_EPOCH = enum.auto()
    SAME_EPOCH_ANEW = enum.auto()
    NEXT_BATCH = enum.auto()
    VALIDATION = enum.auto()


def usable(loaded: Loaded | None, brain: Any, fits: int, caveats: Caveats) -> Record | None:
    if loaded is None:
        return None
    record = loaded.record
    if record is None:
        caveats.log(f"the checkpoint has no {records.FILE_NAME}, so random states start anew.")
    elif (record.step, record.optimizer_step) != (brain.step, brain.optimizer_step):
        caveats.log(f"the checkpoint's {records.FILE_NAME} is from another step, and is ignored.")
    elif record.fits >= fits:  # A second `fit` loads what the first has saved. That is no restart.
        return record
    return None


def choose_start(record: Record, end_of_epoch: bool, can_validate: bool) -> Start:
    """`can_validate` is whether the epoch's validation can run without its `on_stage_end`."""
    count = ranks.rank_and_count()[1]
    if record.phase == records.VALIDATING and can_validate:
        start = Start.VALIDATION
    elif end_of_epoch or record.phase == records.DONE:
        start = Start.NEXT_EPOCH
    else:
        start = Start.NEXT_BATCH if record.world_size == count else Start.SAME_EPOCH_ANEW
    if record.world_size != count:
        consequence = "Random states start anew."
        if start is Start.SAME_EPOCH_ANEW:
            consequence = f"Epoch {record.epoch} restarts, since its batches are now others."
        warnings.warn(
            f"The checkpoint was saved on {record.world_size} rank(s), and this run has {count}. "
            f"{consequence}",
            stacklevel=2,
        )
    return start
