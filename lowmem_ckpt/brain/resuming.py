"""Decides where a run goes on, and says once what keeps that from being exact."""

import dataclasses
import enum
import logging
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from speechbrain.dataio.dataloader import LoopedLoader

from lowmem_ckpt.brain import passes
from lowmem_ckpt.brain import record as records
from lowmem_ckpt.brain.attributes.reach import MAX_OBJECTS
from lowmem_ckpt.brain.attributes.saving import Cause, Findings
from lowmem_ckpt.brain.record import Loaded, Record
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import printable

logger = logging.getLogger(__name__)

_MAX_PATHS = 8
_REMEDY = "If training depends on it, give it hooks and make it a recoverable."
_CAUSES = {
    Cause.TOO_LARGE: "training has changed {}, for which 16 MiB leave no room. " + _REMEDY,
    Cause.NO_DATA: "training has changed {}, which cannot be saved as plain data. " + _REMEDY,
    Cause.NO_RECOVERABLE: "training has changed {}, which no recoverable holds.",
    Cause.DIFFERS: "{} could not be restored. " + _REMEDY,
    Cause.UNREADABLE: "{} cannot be searched for changes.",
    Cause.TOO_MANY: f"only the first {MAX_OBJECTS:,} objects are searched for changes.",
    Cause.AFTER_THE_SAVE: "`on_stage_end` changes {} after it saves. Save at its very end.",
}
# These come of the user's own edits.
_NOTES = {
    Cause.KEPT: "%s: this run starts with another value than the saved run did, and keeps it.",
    Cause.DERIVED: "The hyperparameters have changed. These are restored as training had made "
    "them, perhaps of the old ones: %s.",
}


class Caveats:
    """Says, once, what keeps a resumed run from being exact."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._named: set[str] = set()

    def log(self, cause: str) -> None:
        if cause not in self._logged and if_main_process():
            logger.warning("A resume may not be bit-exact: %s", cause)
        self._logged.add(cause)

    def name(self, findings: Findings) -> None:
        """Each path is named once, whatever the cause."""
        for cause, paths in findings.items():
            new = [path for path in paths if path not in self._named]
            self._named.update(new)
            listed = ", ".join(f"`{printable(path)}`" for path in new[:_MAX_PATHS])
            listed += f" and {len(new) - _MAX_PATHS:,} more" if len(new) > _MAX_PATHS else ""
            if cause in _NOTES:
                if new and if_main_process():
                    logger.warning(_NOTES[cause], listed)
            elif new or cause is Cause.TOO_MANY:
                self.log(_CAUSES[cause].format(listed))

    def pass_over(self, path: str) -> None:
        self._named.add(path)

    def check_setup(self, brain: Any, epoch_counter: object, loader: Any) -> None:
        source = passes.inner(loader)
        if not any(obj is epoch_counter for obj in brain.checkpointer.recoverables.values()):
            self.log("the epoch counter is no recoverable, so a restart counts epochs anew.")
        if getattr(source, "num_workers", 0) and not getattr(source, "in_order", True):
            self.log("with in_order=False, the order of batches depends on timing.")
        if isinstance(loader, LoopedLoader) and not passes.can_skip(source):
            self.log("a looped stream starts anew, unless the dataset saves its own position.")
        is_cpu = torch.device(brain.device).type == "cpu"
        if not is_cpu and not torch.are_deterministic_algorithms_enabled():
            self.log("device kernels vary, without `torch.use_deterministic_algorithms(True)`.")
        if ranks.rank_and_count()[1] > 2 and any(map(_regroups, brain.modules.values())):
            self.log(
                "DDP regroups its gradients after the first step of each start, which changes the "
                "rounding on three ranks or more. With --find_unused_parameters it does not."
            )

    def check_objects(self, objects: Iterable[tuple[str, object]]) -> None:
        for path, obj in objects:
            if _has_cudnn_dropout(obj):
                self.log(
                    f"cuDNN keeps the random state of the dropout in `{path}` where nothing can "
                    "save it. Stack RNNs of one layer with `torch.nn.Dropout` between them, or set "
                    "`torch.backends.cudnn.enabled = False`."
                )

    def check_validation(self, loader: object) -> None:
        if isinstance(loader, LoopedLoader):
            self.log("a looped validation set starts anew, so validation gets other batches.")


def _has_cudnn_dropout(obj: object) -> bool:
    if not (isinstance(obj, torch.nn.RNNBase) and obj.dropout and obj.num_layers > 1):
        return False
    return torch.backends.cudnn.enabled and any(weight.is_cuda for weight in obj.parameters())


def _regroups(module: object) -> bool:
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return is_ddp and not getattr(module, "find_unused_parameters", False)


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


def batches_done(record: Record, batching: dict[str, int | None]) -> int | None:
    """How many of today's batches the pass had covered. None if that is no whole number."""
    then = record.now.get("batching", batching)
    if then == batching:
        return record.taken
    old, new = then["batch_size"], batching["batch_size"]
    if old and new and then["examples"] == batching["examples"] and record.taken * old % new == 0:
        return record.taken * old // new
    return None


def with_other_batches(record: Record, taken: int | None, is_looped: bool) -> tuple[Start, Record]:
    if taken is None:
        warnings.warn(
            f"Epoch {record.epoch} restarts with the saved weights, since the batch size or "
            "the training set has changed, and no batch starts where the checkpoint was saved.",
            stacklevel=2,
        )
        return Start.SAME_EPOCH_ANEW, record
    logger.info("The batch size has changed. Training goes on with the next example.")
    step = record.step if is_looped else taken
    return Start.NEXT_BATCH, dataclasses.replace(record, step=step)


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
