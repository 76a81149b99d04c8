"""How one recoverable is checked and loaded, where streaming takes the place of its hook."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowmem_ckpt import storage
from lowmem_ckpt.dropin import devices, ranks, versions
from lowmem_ckpt.dropin.versions import AdaptedModel
from lowmem_ckpt.errors import CheckpointError, CheckpointMismatchError
from lowmem_ckpt.formats.dcp.dtensors import has_pickled_shards
from lowmem_ckpt.formats.kinds import is_sharded_folder, shard_file
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import has_text_keys
from lowmem_ckpt.state import frozen, parameter_names
from lowmem_ckpt.state.keys import match_keys
from lowmem_ckpt.state.mismatch import mismatch
from lowmem_ckpt.state.module_check import MISSING, UNEXPECTED, Problem, load_strictly
from lowmem_ckpt.state.modules import (
    check_module,
    fill_module,
    problems_of,
    relies_on_hooks,
    standing_in,
    tied_to_saved,
)
from lowmem_ckpt.state.optimizers import check_optimizer, restore_optimizer
from lowmem_ckpt.state.sharded import is_sharded
from lowmem_ckpt.state.starting_settings import groups_of
from lowmem_ckpt.storage.urls import path_of
from lowmem_ckpt.store.checkpoint import Entry
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.torch_versions import GradScaler

_TORCH_KINDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    GradScaler,
)

# Gets an optimizer, the index of its file, and the live position of each group that is in there.
OnOptimizer = Callable[[Any, Any, list[int]], None]


@dataclass(frozen=True)
class Request:
    name: str
    obj: Any
    entry: Entry
    hook: Any
    # None for a transfer hook, which takes no such argument.
    end_of_epoch: bool | None
    # The step for a hook that is replaced by streaming, where the hook alone doesn't tell.
    make_step: "Callable[[Request], Step] | None" = None
    # Leads to the other recoverables, which hold an optimizer's parameters.
    find: parameter_names.Find = lambda name: None
    on_optimizer: OnOptimizer = lambda optimizer, index, places: None


class Step:
    """`open`, `check` and `verify` change nothing. Only `load` does."""

    streams = False
    # Whether a user's code loads it, which may prepare the recoverables that come after it.
    is_users = False

    def __init__(self, request: Request) -> None:
        self.request = request
        self.name, self.obj, self.path = request.name, request.obj, request.entry.path
        self.has_changed = False

    def size(self) -> int:
        """About how many bytes this rank will read."""
        path = path_of(self.path)
        if not is_sharded_folder(path):
            return storage.at(path).status(path).size
        # One file stands for all, which thousands of ranks should not each look at.
        names = [shard_file(0)] if is_sharded(self.obj) else storage.listing(path)
        return sum(n.endswith(".distcp") for n in names) * storage.size_of(path / shard_file(0))

    def open(self, options: StreamOptions) -> None:
        """Read the file's structure."""
        raise NotImplementedError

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
        self.file = self.request.entry.open(options)
        if ranks.are_several() and is_sharded(self.obj):
            self._require_all_shards()
        if has_text_keys(self.file.index):
            versions.rename_old_keys(self.file.index)

    def _require_all_shards(self) -> None:
        if versions.is_alone():
            raise CheckpointError(
                f'"{self.name}" is sharded, so every rank has to load its own part. Load it '
                "outside `run_on_main` and `main_process_only`."
            )
        if self.file.source and has_pickled_shards(self.file.source):
            raise CheckpointError(
                f'{self.path} holds the shards of one rank alone, and cannot fill "{self.name}". '
                "That is all that `torch.save`, and so plain SpeechBrain, keeps of DTensors."
            )

    def verify(self) -> None:
        self.file.verify()

    def load(self) -> None:
        state_dict = devices.load_as_asked(self.file)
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
    # An optimizer's parameters as they were listed at the save, if that was otherwise.
    _order: parameter_names.Order | None = None
    # A step may be checked twice.
    _is_shown = False

    def check(self) -> None:
        if not isinstance(self.obj, torch.nn.Module):
            self._order = parameter_names.saved_order(self.file, self.obj, self.request.find)
            live = {id(group): place for place, group in enumerate(groups_of(self.obj))}
            with parameter_names.listed_in(self._order, self.obj, self.file, self.name):
                places = [live.get(id(g), n) for n, g in enumerate(groups_of(self.obj))]
                if not self._is_shown:
                    self._is_shown = True
                    self.request.on_optimizer(self.obj, self.file.index, places)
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
            with parameter_names.listed_in(self._order, self.obj, self.file, self.name):
                restore_optimizer(self.file, self.obj, self.name)
            if self._order:
                parameter_names.report(self._order, self.obj, self.name)
            return
        with standing_in(self.file, self.obj):
            fill_module(self.file, self.obj, self.name, strict=True)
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


def is_adapter_hook(hook: Any, obj: object) -> bool:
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


class RestStep(StreamStep):
    """A file with some of a module's keys."""

    def check(self) -> None:
        problems = problems_of(self.file, self.obj, self.name)
        if problems := [problem for problem in problems if problem.text != MISSING]:
            raise mismatch(self.path, self.name, problems)

    def may_reshape_itself(self) -> bool:
        return False

    def _restore(self) -> None:
        fill_module(self.file, self.obj, self.name, strict=False)


class AdaptedStep(RestStep):
    """SpeechBrain's `AdaptedModel`, whose file holds its trainable parameters and nothing else."""

    def check(self) -> None:
        super().check()
        keys = [*self.file.index]
        if self.file.format == "safetensors":
            keys += tied_to_saved(self.file, self.obj)
        match = match_keys(keys, trainable_keys(self.obj))
        problems = [Problem(key, MISSING) for key in match.missing]
        problems += [Problem(key, f"{UNEXPECTED}'s trainable keys") for key in match.unused]
        if problems:
            raise mismatch(self.path, self.name, problems)
        self._check_base()
