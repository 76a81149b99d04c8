"""The checkpoint, the marker and the exit status of a run that is asked to stop."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from speechbrain.core import INTRA_EPOCH_CKPT_FLAG
from speechbrain.utils.distributed import if_main_process

from lowmem_ckpt.recipe import ranks

logger = logging.getLogger(__name__)

# EX_TEMPFAIL of sysexits.h: try again later.
EXIT_STATUS = 75
META_FLAG = "brain_preemption_ckpt"
MARKER_NAME = "PREEMPTED"
MARKER_VARIABLE = "LOWMEM_CKPT_MARKER"


def _is_flagged(checkpoint: Any) -> bool:
    return META_FLAG in checkpoint.meta


class Preemption:
    def __init__(self, checkpointer: Any) -> None:
        self._checkpointer = checkpointer
        default = Path(checkpointer.checkpoints_dir, MARKER_NAME)
        self._marker = Path(os.environ.get(MARKER_VARIABLE) or default).absolute()
        # Whether an earlier preemption has left a checkpoint.
        self._has_earlier = False

    @contextlib.contextmanager
    def superseding(self) -> Iterator[None]:
        """Delete an earlier preemption's checkpoint after the next save, or when training is over.

        That has to be before the recipe prunes. It would count among those to keep, and a
        predicate could look for a metric in its meta.
        """
        if self._marker.is_dir():
            raise ValueError(f"{MARKER_VARIABLE} must name a file, but {self._marker} is a folder.")
        self._marker.unlink(missing_ok=True)
        checkpointer = self._checkpointer
        (self._has_earlier,) = ranks.on_any(any(map(_is_flagged, checkpointer.list_checkpoints())))
        if not self._has_earlier:
            yield
            return
        save, was_shadowed = checkpointer.save_checkpoint, "save_checkpoint" in vars(checkpointer)

        @functools.wraps(save)
        def save_and_supersede(*args: Any, **kwargs: Any) -> Any:
            checkpoint = save(*args, **kwargs)
            self._delete_earlier()
            return checkpoint

        checkpointer.save_checkpoint = save_and_supersede
        try:
            yield
        finally:
            if was_shadowed:
                checkpointer.save_checkpoint = save
            else:
                del checkpointer.save_checkpoint
        # Or `evaluate` would take it for the latest, and load weights from the middle of the run.
        self._delete_earlier()

    def leave_for_later(self) -> None:
        """Keep the earlier checkpoint, since this `fit` has not got as far as that."""
        self._has_earlier = False

    def _delete_earlier(self) -> None:
        if self._has_earlier:
            self._checkpointer.delete_checkpoints(
                num_to_keep=0, ckpt_predicate=_is_flagged, verbosity=logging.DEBUG
            )
            # After a save by one rank alone, it must still do next time what the others do.
            self._has_earlier = ranks.are_several() and not ranks.can_talk()

    def save_and_exit(self, epoch: int, end_of_epoch: bool) -> NoReturn:
        """All ranks call this."""
        self._has_earlier = False
        self._checkpointer.save_and_keep_only(
            meta={"epoch": epoch, INTRA_EPOCH_CKPT_FLAG: True, META_FLAG: True},
            end_of_epoch=end_of_epoch,
            ckpt_predicate=_is_flagged,
            importance_keys=[],  # SpeechBrain would append to its default.
        )
        # `torchrun` ends all ranks when one exits, so none leaves before all is on disk.
        ranks.together(lambda: wait_for_save(self._checkpointer))
        ranks.together(lambda: self._write_marker(epoch))
        if if_main_process():
            logger.warning("Preempted in epoch %s. Start the same command again to resume.", epoch)
        raise SystemExit(EXIT_STATUS)

    def _write_marker(self, epoch: int) -> None:
        # On each node, since the job's script need not run on that of rank 0.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            self._marker.parent.mkdir(parents=True, exist_ok=True)
            self._marker.write_text(f"epoch {epoch}\n", encoding="utf-8")


def wait_for_save(checkpointer: Any) -> None:
    """SpeechBrain's own checkpointer has no background save to wait for."""
    if hasattr(checkpointer, "wait"):
        checkpointer.wait()
