"""The libraries that are compared, each used as its documentation recommends.

Peers are imported where they are used, so that one that is absent or broken stops no other.
"""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from speechbrain.utils import checkpoints

import lowmem_ckpt
from benchmarks import floor, save_floor
from benchmarks.results import (
    FLOOR,
    FLOORS,
    OUR_FORMATS,
    OURS,
    OURS_AS_SAFETENSORS,
    PINNED_COPIES,
    SPEECHBRAIN,
)
from benchmarks.workloads import State


class Contender:
    name: str  # on the command line
    label: str  # in the report
    save_label: str | None = None  # where `label` speaks of loading
    format: str  # the contender whose files it loads
    imports: tuple[str, ...] = ()
    lazy = False  # whether the optimizer is left with pages of the file, still unread
    # What `save` syncs itself. The rest is synced for it, on the clock.
    syncs_files = False
    syncs_folders = False

    def prepare_save(self, folder: Path, state: State) -> None:
        """Work before the clock starts, which only the floor may do."""

    def save(self, folder: Path, state: State) -> None:
        raise NotImplementedError

    def read_back(self, folder: Path, state: State) -> None:
        """Load what `save` wrote, to check it."""
        self.load(folder, state)

    def prepare_load(self, folder: Path, state: State) -> None:
        """Like `prepare_save`."""

    def load(self, folder: Path, state: State) -> None:
        raise NotImplementedError


class SpeechBrain(Contender):
    name = SPEECHBRAIN
    label = "SpeechBrain"
    format = "speechbrain"
    checkpoint = "CKPT+benchmark"

    @staticmethod
    def checkpointer_class() -> Any:
        return checkpoints.Checkpointer

    def save(self, folder: Path, state: State) -> None:
        self.checkpointer_class()(folder, state.recoverables).save_checkpoint(name="benchmark")

    def load(self, folder: Path, state: State) -> None:
        self.checkpointer_class()(folder, state.recoverables).recover_if_possible()


class LowmemCkpt(SpeechBrain):
    name = label = OURS
    imports = ("lowmem_ckpt.dropin.checkpointer",)
    syncs_files = syncs_folders = True

    @staticmethod
    def checkpointer_class() -> Any:
        return lowmem_ckpt.Checkpointer


class LowmemCkptSafetensors(LowmemCkpt):
    name = format = OURS_AS_SAFETENSORS
    label = f"{OURS} (safetensors)"

    @staticmethod
    def checkpointer_class() -> Any:
        return functools.partial(lowmem_ckpt.Checkpointer, format="safetensors")


class TorchMmap(SpeechBrain):
    name = "torch-mmap"
    label = "torch.load(mmap=True)"
    lazy = True

    def load(self, folder: Path, state: State) -> None:
        for name, recoverable in state.recoverables.items():
            path = folder / self.checkpoint / f"{name}.ckpt"
            recoverable.load_state_dict(torch.load(path, mmap=True, weights_only=True))


class Floor(SpeechBrain):
    name = FLOOR
    label = "floor (preadv + CRC32)"
    save_label = "floor (pwritev + CRC32)"
    syncs_files = True

    def prepare_save(self, folder: Path, state: State) -> None:
        self._save_plan = save_floor.Plan(folder / "bytes", state)

    def save(self, folder: Path, state: State) -> None:
        self._save_plan.run()

    def read_back(self, folder: Path, state: State) -> None:
        save_floor.read_back(folder / "bytes", state)

    def prepare_load(self, folder: Path, state: State) -> None:
        self._plan = floor.Plan(folder / self.checkpoint, state)

    def load(self, folder: Path, state: State) -> None:
        self._plan.run()


class PinnedCopies(Floor):
    """The link alone: the files are in pinned memory before the clock starts."""

    name = PINNED_COPIES
    label = "floor (raw pinned copies)"

    def prepare_load(self, folder: Path, state: State) -> None:
        super().prepare_load(folder, state)
        self._plan.read(uploads=False)

    def load(self, folder: Path, state: State) -> None:
        self._plan.upload()


class Safetensors(Contender):
    """The format is flat, so optimizer state gets joined keys and its groups go in the header."""

    name = "safetensors"
    label = "safetensors (mmap)"
    save_label = "safetensors"
    format = "safetensors"
    imports = ("safetensors.torch",)
    lazy = True
    backend = "mmap"

    def save(self, folder: Path, state: State) -> None:
        from safetensors.torch import save_file

        assert state.optimizer is not None
        saved = state.optimizer.state_dict()
        flat = {
            f"{number}.{key}": tensor
            for number, tensors in saved["state"].items()
            for key, tensor in tensors.items()
        }
        header = {"param_groups": json.dumps(saved["param_groups"])}
        folder.mkdir()
        save_file(state.model.state_dict(), folder / "model.safetensors")
        save_file(flat, folder / "optimizer.safetensors", header)

    def load(self, folder: Path, state: State) -> None:
        from safetensors import safe_open
        from safetensors.torch import load_model

        assert state.optimizer is not None
        load_model(state.model, folder / "model.safetensors", backend=self.backend)
        nested: dict[int, dict[str, torch.Tensor]] = {}
        with safe_open(folder / "optimizer.safetensors", "pt", backend=self.backend) as file:
            groups = json.loads(file.metadata()["param_groups"])
            for joined, tensor in file.get_tensors().items():
                number, key = joined.split(".")
                nested.setdefault(int(number), {})[key] = tensor
        state.optimizer.load_state_dict({"state": nested, "param_groups": groups})


class SafetensorsPread(Safetensors):
    name = "safetensors-pread"
    label = "safetensors (pread)"
    lazy = False
    backend = "pread"


class DistributedCheckpoint(Contender):
    name = format = "dcp"
    label = "torch.distributed.checkpoint"
    imports = ("torch.distributed.checkpoint.state_dict",)
    syncs_files = True

    def save(self, folder: Path, state: State) -> None:
        from torch.distributed.checkpoint import save
        from torch.distributed.checkpoint.state_dict import get_state_dict

        assert state.optimizer is not None
        model, optimizer = get_state_dict(state.model, state.optimizer)
        save({"model": model, "optimizer": optimizer}, checkpoint_id=folder, no_dist=True)

    def load(self, folder: Path, state: State) -> None:
        from torch.distributed.checkpoint import load
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        assert state.optimizer is not None
        # This creates a fresh optimizer's state, by a step: DCP only fills tensors that exist.
        model, optimizer = get_state_dict(state.model, state.optimizer)
        load({"model": model, "optimizer": optimizer}, checkpoint_id=folder, no_dist=True)
        set_state_dict(
            state.model, state.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )


class TorchSnapshot(Contender):
    name = format = "torchsnapshot"
    label = "TorchSnapshot"
    imports = ("torchsnapshot",)

    def save(self, folder: Path, state: State) -> None:
        from torchsnapshot import Snapshot

        Snapshot.take(str(folder), state.recoverables)

    def load(self, folder: Path, state: State) -> None:
        from torchsnapshot import Snapshot

        Snapshot(str(folder)).restore(state.recoverables)


class TorchCheckpointing(Contender):
    name = label = format = "torch-checkpointing"
    imports = ("torch_checkpointing",)

    def save(self, folder: Path, state: State) -> None:
        manager = self._manager()
        manager.save(str(folder), {k: v.state_dict() for k, v in state.recoverables.items()})
        manager.close()

    def load(self, folder: Path, state: State) -> None:
        assert state.optimizer is not None
        # It restores only the keys that a template has; None asks for the whole item.
        optimizer = state.optimizer.state_dict() if state.optimizer.state else None
        manager = self._manager()
        loaded = manager.load(folder, {"model": state.model.state_dict(), "optimizer": optimizer})
        state.optimizer.load_state_dict(loaded["optimizer"])  # the model was filled in place
        manager.close()

    def _manager(self) -> Any:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_sync_save()
        # By default it saves with O_DIRECT but unaligned, which ext4 refuses.
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        return config.build()


CONTENDERS: dict[str, type[Contender]] = {
    contender.name: contender
    for contender in (
        LowmemCkpt,
        LowmemCkptSafetensors,
        SpeechBrain,
        TorchMmap,
        Safetensors,
        SafetensorsPread,
        DistributedCheckpoint,
        TorchSnapshot,
        TorchCheckpointing,
        Floor,
        PinnedCopies,
    )
}
PEERS = tuple(name for name in CONTENDERS if name not in (*OUR_FORMATS, *FLOORS))
# Those to beat on a GPU, where the others may not be installed.
GPU_PEERS = (SPEECHBRAIN, Safetensors.name, SafetensorsPread.name, DistributedCheckpoint.name)
_ONLY_LOADERS = (TorchMmap.name, SafetensorsPread.name, PINNED_COPIES)
SAVERS = tuple(name for name in CONTENDERS if name not in _ONLY_LOADERS)
CHECKPOINTERS: dict[str, type[SpeechBrain]] = {OURS: LowmemCkpt, SPEECHBRAIN: SpeechBrain}
