"""The ways in which one recoverable is checked and loaded."""

import contextlib
import os
import pickle
import re
from collections.abc import Callable
from typing import Any

import torch
import yaml
from speechbrain.utils import checkpoints

from lowmem_ckpt.errors import CheckpointMismatchError
from lowmem_ckpt.formats import torch_layouts
from lowmem_ckpt.formats.tensor_file import Path, TensorFile, damaged, unsafe, verify_if_zip
from lowmem_ckpt.formats.torch_pickle import untrusted
from lowmem_ckpt.recipe.absent_devices import absent_devices_go_to_cpu
from lowmem_ckpt.state.loaders import load_strictly
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.modules import check_module, restore_module
from lowmem_ckpt.state.optimizers import check_optimizer, restore_optimizer
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.source import Source

LoadHook = Callable[[Any, Any, bool], object]


class Step:
    """`open`, `check` and `verify` change nothing. Only `load` does."""

    streams = False

    def __init__(self, name: str, obj: Any, path: Path, options: StreamOptions) -> None:
        self.name = name
        self.obj = obj
        self.path = path
        self.options = options
        self.has_changed = False

    def open(self) -> None:
        """Read the file's structure."""

    def check(self) -> None:
        """Compare that with the object."""

    def verify(self) -> None:
        """Compare the file's bytes with their checksums."""

    def load(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class StateDictStep(Step):
    """What `torch_recovery` does for a small object, such as a scheduler or a scaler."""

    file: TensorFile

    def open(self) -> None:
        self.file = TensorFile(self.path, self.options)
        index = self.file.index
        if isinstance(index, dict) and all(type(key) is str for key in index):
            checkpoints.map_old_state_dict_weights(index, checkpoints.KEYS_MAPPING)

    def verify(self) -> None:
        self.file.verify()

    def load(self) -> None:
        state_dict = self.file.load(self.file.index)
        self.has_changed = True
        try:
            load_strictly(self.obj, state_dict)
        except KeyError as error:
            raise _rejected(self, error) from error

    def close(self) -> None:
        if hasattr(self, "file"):
            self.file.close()
            del self.file


class StreamStep(StateDictStep):
    """A module or an optimizer, filled in place."""

    streams = True

    def check(self) -> None:
        check = check_module if isinstance(self.obj, torch.nn.Module) else check_optimizer
        check(self.file, self.obj, self.name)

    def load(self) -> None:
        restore = restore_module if isinstance(self.obj, torch.nn.Module) else restore_optimizer
        self.has_changed = True
        restore(self.file, self.obj, self.name)
        # What the object left unread, like the first of two tied tensors, is checked too.
        self.file.verify()


class UserHookStep(Step):
    """A hook that may do anything, with a file of any format."""

    def __init__(
        self, name: str, obj: Any, path: Path, options: StreamOptions, hook: Callable[[], object]
    ) -> None:
        super().__init__(name, obj, path, options)
        self.hook = hook

    def verify(self) -> None:
        # A hook may have written a folder, or nothing.
        if self.options.verify and os.path.isfile(self.path):
            verify_if_zip(self.path, self.options)

    def load(self) -> None:
        self.has_changed = True
        try:
            with absent_devices_go_to_cpu():
                self.hook()
        except pickle.UnpicklingError as error:
            if refused := re.search(r"GLOBAL (\S+)", str(error)):
                raise unsafe(self.path, untrusted(refused[1])) from None
            raise


class SpeechBrainHookStep(UserHookStep):
    """One of SpeechBrain's hooks. It touches only its own object, and reads text or torch."""

    _is_torch_file = False

    def open(self) -> None:
        with contextlib.closing(Source(self.path)) as source:
            if source.size == 0:
                raise damaged(self.path, "it is empty")
            self._is_torch_file = torch_layouts.is_torch_file(source)
        if self._is_torch_file:
            TensorFile(self.path, self.options).close()

    def load(self) -> None:
        try:
            super().load()
        except RuntimeError as error:
            if not is_torch_complaint(error):
                raise
            raise as_mismatch(self.path, self.name, error) from None
        except (
            EOFError, LookupError, SyntaxError, TypeError, ValueError,
            pickle.UnpicklingError, yaml.YAMLError,
        ) as error:  # fmt: skip
            if self._is_torch_file:
                raise _rejected(self, error) from error
            raise damaged(self.path, f'"{self.name}" cannot read it ({error!r})') from error


def _rejected(step: Step, error: Exception) -> CheckpointMismatchError:
    return mismatch(step.path, step.name, [f"{type(step.obj).__name__} fails on it with {error!r}"])
