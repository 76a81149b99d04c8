"""Restores what the checkpoint of a restart holds, as often as a repeated hook calls for it."""

from typing import Any

import torch

from lowmem_ckpt.brain.attributes.changes import Changes
from lowmem_ckpt.brain.attributes.restoring import Restorer
from lowmem_ckpt.brain.record import Loaded, Record
from lowmem_ckpt.brain.resuming import Caveats
from lowmem_ckpt.brain.snapshots import Snapshots
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.dropin.checkpointer import Checkpointer
from lowmem_ckpt.dropin.resume import as_checkpoint


class Restart:
    def __init__(
        self,
        checkpointer: Any,
        loaded: Loaded,
        snapshots: Snapshots,
        restorer: Restorer,
        caveats: Caveats,
    ) -> None:
        self._checkpointer, self._stored, self._is_own = (
            checkpointer,
            loaded.checkpoint,
            loaded.is_own,
        )
        self._snapshots, self._restorer, self._caveats = snapshots, restorer, caveats

    def restore(self, record: Record, is_final: bool = True) -> None:
        """Unless `is_final`, `on_stage_start` may yet make what is missing."""
        if packed := record.now.get("attributes"):
            loaded = self._with_files().keys() - self._checkpointer.custom_load_hooks.keys()
            findings = self._restorer.restore(Changes.unpack(packed), loaded, self._is_own)
            if is_final:
                self._caveats.name(findings)
        self._snapshots.restore(record.now)

    def load_weights_again(self) -> None:
        """`on_stage_start` has changed them, and the checkpoint has that change already."""
        checkpointer, stored = self._checkpointer, self._stored
        if not (isinstance(checkpointer, Checkpointer) and stored and stored.is_same_save()):
            self._caveats.log("`on_stage_start` has changed weights a second time.")
            return
        kinds = torch.nn.Module | torch.optim.Optimizer
        names = [name for name, obj in self._with_files().items() if isinstance(obj, kinds)]
        with ranks.all_load():
            checkpointer.load_checkpoint(as_checkpoint(stored), only=names)

    def _with_files(self) -> dict[str, Any]:
        files = self._stored.files if self._stored else {}
        return {name: obj for name, obj in self._checkpointer.recoverables.items() if name in files}
