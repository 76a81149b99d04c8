"""How one recoverable is checked and loaded, where streaming takes the place of its hook."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from speechbrain.nnet.adapters import AdaptedModel
from speechbrain.utils import checkpoints
from speechbrain.utils.distributed import ddp_prevent_block

from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.errors import CheckpointError, CheckpointMismatchError, damaged
from lowmem_ckpt.formats.dcp.dtensors import has_pickled_shards
from lowmem_ckpt.formats.kinds import is_sharded_folder, shard_file
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import has_text_keys
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.keys import without_wrappers
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.module_check import MISSING, UNEXPECTED, Problem, load_strictly
from lowmem_ckpt.state.modules import (
    check_module,
    problems_of,
    relies_on_hooks,
    restore_module,
    stream_into,
)
from lowmem_ckpt.state.optimizers import check_optimizer, restore_optimizer
from lowmem_ckpt.state.sharded import is_sharded
from lowmem_ckpt.state.stand_ins import standing_in, tied_to_saved
from lowmem_ckpt.store import manifest
from lowmem_ckpt.streaming.options import StreamOptions

logger = logging.getLogger(__name__)

_TORCH_KINDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)


@dataclass(frozen=True)
class Request:
    name: str
    obj: Any
    path: Any
    hook: Any
    # None for a transfer hook, which takes no such argument.
    end_of_epoch: bool | None
    # What the manifest says of the file.
    entry: manifest.FileInfo | None = None
    # The step for a hook that is replaced by streaming, where the hook alone doesn't tell.
    make_step: "Callable[[Request], Step] | None" = None


def was_edited(path: Path, entry: manifest.FileInfo | None) -> bool:
    """Compare a file with the manifest. Damage is raised."""
    change = manifest.compare(path, entry) if entry else manifest.Change.NONE
    if change in manifest.CAUSES:
        raise damaged(path, manifest.CAUSES[change])
    return change is manifest.Change.EDITED


def log_edit(path: Path) -> None:
    logger.warning("%s was edited or replaced after it was saved. It is loaded as it is.", path)


class Step:
    """`open`, `check` and `verify` change nothing. Only `load` does."""

    streams = False
    # Whether a user's code loads it, which may prepare the recoverables that come after it.
    is_users = False

    def __init__(self, request: Request) -> None:
        self.request = request
        self.name, self.obj, self.path = request.name, request.obj, request.path
        self.has_changed = False

    def size(self) -> int:
        """About how many bytes this rank will read."""
        path = Path(self.path)
        if not is_sharded_folder(path):
            return path.stat().st_size
        # One file stands for all, which thousands of ranks should not each look at.
        files = 1 if is_sharded(self.obj) else len(list(path.glob("*.distcp")))
        return files * (path / shard_file(0)).stat().st_size

    def open(self, options: StreamOptions) -> None:
        """Read the file's structure."""
        self.options = options
        self.is_edited = options.verify and was_edited(Path(self.path), self.request.entry)

    def check(self) -> None:
        """Compare that with the object."""

    def verify(self) -> None:
        """Compare the file's bytes with their checksums."""

    def may_reshape_itself(self) -> bool:
        return False

    def load(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass

    def rejected(self, error: Exception) -> CheckpointMismatchError:
        problem = f"{type(self.obj).__name__} fails on it with {error!r}"
        return mismatch(self.path, self.name, [problem])


class StateDictStep(Step):
    """A small object, such as a scheduler or a scaler. Its state is loaded onto the CPU."""

    file: TensorFile

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.is_users = not isinstance(self.obj, _TORCH_KINDS)

    def open(self, options: StreamOptions) -> None:
        if os.path.isdir(self.path) and not os.listdir(self.path):
            raise damaged(self.path, "it is an empty folder")
        self.file = TensorFile(self.path, options)
        if ranks.are_several() and is_sharded(self.obj):
            self._require_all_shards()
        super().open(options)
        if has_text_keys(self.file.index):
            checkpoints.map_old_state_dict_weights(self.file.index, checkpoints.KEYS_MAPPING)

    def _require_all_shards(self) -> None:
        if ddp_prevent_block():
            raise CheckpointError(
                f'"{self.name}" is sharded, so every rank has to load its own part. Load it '
                "outside `run_on_main` and `main_process_only`."
            )
        if self.file.format == "torch" and has_pickled_shards(self.path):
            raise CheckpointError(
                f'{self.path} holds the shards of one rank alone, and cannot fill "{self.name}". '
                "That is all that `torch.save`, and so plain SpeechBrain, keeps of DTensors."
            )

    def verify(self) -> None:
        self.file.verify()

    def load(self) -> None:
        state_dict = self.file.load(self.file.index)
        self.has_changed = True
        try:
            load_strictly(self.obj, state_dict)
        except KeyError as error:
            raise self.rejected(error) from error

    def close(self) -> None:
        if hasattr(self, "file"):
            self.file.close()
            del self.file


class StreamStep(StateDictStep):
    """A module or an optimizer, filled in place."""

    streams = True

    def check(self) -> None:
        if not isinstance(self.obj, torch.nn.Module):
            check_optimizer(self.file, self.obj, self.name)
            return
        with standing_in(self.file, self.obj):
            check_module(self.file, self.obj, self.name)
        self._check_base()

    def may_reshape_itself(self) -> bool:
        if not isinstance(self.obj, torch.nn.Module):
            return False
        with standing_in(self.file, self.obj):
            return relies_on_hooks(self.file, self.obj)

    def load(self) -> None:
        self.has_changed = True
        self._restore()
        self.verify_unread()

    def verify(self) -> None:
        if self._reads_own_shards() and self.request.end_of_epoch is not None and ranks.can_talk():
            # All ranks of a resume get here, and hear of each other's findings.
            rank, count = ranks.rank_and_count()
            self.file.verify(slice(rank, None, count))
        else:
            self.file.verify()

    def verify_unread(self) -> None:
        """Check what the object left, like the first of two tied tensors, but no other shards."""
        if not self._reads_own_shards():
            self.file.verify()

    def _reads_own_shards(self) -> bool:
        return self.file.format == "dcp" and is_sharded(self.obj)

    def _restore(self) -> None:
        if not isinstance(self.obj, torch.nn.Module):
            restore_optimizer(self.file, self.obj, self.name)
            return
        with standing_in(self.file, self.obj):
            restore_module(self.file, self.obj, self.name)
        if frozen.left_out(self.file.index):
            frozen.remember(self.obj)

    def _check_base(self) -> None:
        if problems := frozen.differences(self.obj, frozen.left_out(self.file.index)):
            advice = (
                'It was saved with frozen="skip". Load the base weights that it was trained on '
                "first."
            )
            raise mismatch(self.path, self.name, problems, advice)


def is_adapted(obj: object) -> bool:
    return isinstance(obj, AdaptedModel)


def is_own_hook(hook: Any, obj: object) -> bool:
    """Whether streaming can take the place of `hook`."""
    if not is_adapted(obj):
        return False
    if hook is AdaptedModel.parameter_transfer:
        # It calls `loader`, which a subclass may have overridden.
        return type(obj).loader is AdaptedModel.loader  # type: ignore[attr-defined]
    # Registering wraps the saver, to run it on the main process only.
    return hook is AdaptedModel.loader or getattr(hook, "__wrapped__", None) is AdaptedModel.saver


def trainable_keys(module: torch.nn.Module) -> list[str]:
    state_dict = module.state_dict(keep_vars=True)
    return [key for key, value in state_dict.items() if getattr(value, "requires_grad", False)]


def rest_of(path: Path) -> Path:
    """Where `frozen="skip"` keeps what is neither trainable nor left out, such as buffers."""
    return Path(path).with_suffix(".rest")


class RestStep(StreamStep):
    """A file with some of a module's keys."""

    def check(self) -> None:
        problems = problems_of(self.file, self.obj, self.name)
        if problems := [problem for problem in problems if problem.text != MISSING]:
            raise mismatch(self.path, self.name, problems)

    def may_reshape_itself(self) -> bool:
        return False

    def _restore(self) -> None:
        try:
            stream_into(self.file, self.obj, strict=False)
        except RuntimeError as error:
            if not is_torch_complaint(error):
                raise
            raise as_mismatch(self.path, self.name, error) from None


class AdaptedStep(RestStep):
    def check(self) -> None:
        super().check()
        keys = [*self.file.index]
        if self.file.format == "safetensors":
            keys += tied_to_saved(self.file, self.obj)
        saved = {without_wrappers(key): key for key in keys}
        wanted = {without_wrappers(key): key for key in trainable_keys(self.obj)}
        problems = [
            *(Problem(wanted[key], MISSING) for key in wanted if key not in saved),
            *(
                Problem(saved[k], f"{UNEXPECTED}'s trainable keys")
                for k in saved
                if k not in wanted
            ),
        ]
        if problems:
            raise mismatch(self.path, self.name, problems)
        self._check_base()
