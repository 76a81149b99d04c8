"""How one recoverable is checked and loaded, where a hook reads the file itself."""

import contextlib
import copy
import dataclasses
import gc
import inspect
import pickle
import re
import sys
import types
import warnings
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from lowmem_ckpt import storage, text_files
from lowmem_ckpt.dropin import devices, ranks, torch_load
from lowmem_ckpt.dropin.steps import Step
from lowmem_ckpt.errors import CheckpointError, damaged, naming, replaced, unsafe
from lowmem_ckpt.formats import limits, torch_reader
from lowmem_ckpt.formats.kinds import Kind, is_sharded_folder, kind_of
from lowmem_ckpt.formats.tensor_file import verify_own_checksums
from lowmem_ckpt.formats.trust import untrusted
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.streaming.options import StreamOptions

_ALIGNER = "speechbrain.alignment.aligner"
# What a parser raises for content that it cannot make sense of.
_PARSE_ERRORS = (
    EOFError, LookupError, SyntaxError, TypeError, ValueError,
    pickle.UnpicklingError, yaml.YAMLError,
)  # fmt: skip
# The hooks of these read a few lines and set attributes, so they can be tried on a copy.
_SIMPLE_HOOKS = {
    "speechbrain.core",
    "speechbrain.dataio.dataloader",
    "speechbrain.utils.epoch_loop",
}

# Code from these knows no object of the user's unless it is handed one.
_LIBRARIES = {"lowmem_ckpt", "numpy", "speechbrain", "torch", "yaml", *sys.stdlib_module_names}
_MAX_OBJECTS = 1_000_000


def is_speechbrains(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("speechbrain.")


def limits_for(hook: object) -> contextlib.AbstractContextManager[None]:
    """The aligner keeps a tensor for each utterance of a corpus, which is beyond our limits."""
    is_aligners = getattr(hook, "__module__", None) == _ALIGNER
    return limits.lifted() if is_aligners else contextlib.nullcontext()


def _calls_torch_load(hook: Any) -> bool:
    code = getattr(inspect.unwrap(hook), "__code__", None)
    return code is not None and {"torch", "load"} <= set(_names(code))


class UserHookStep(Step):
    """A hook that may do anything, with a file of any format, or a folder."""

    is_users = True
    source: Source | None = None

    def open(self, options: StreamOptions) -> None:
        self.options = options
        self.request.entry.may_lack_rest = True  # No hook reads it.
        # Held open, since a trainer may delete the checkpoint before the hook's turn.
        self.source = self.request.entry.open_bytes(options)
        # The files in a folder are often shards, and each rank would read those of all.
        if not (self.source or ranks.are_several() or is_sharded_folder(self.path)):
            for entry in self.request.entry.inner_files():
                with entry.open_bytes(options) or contextlib.nullcontext() as source:
                    if source and entry.is_edited:
                        verify_own_checksums(source, options)

    def verify(self) -> None:
        if self.source and self.options.verify:
            try:
                verify_own_checksums(self.source, self.options)
            except CheckpointError as error:
                if error.damage:
                    self.request.entry.record(error.damage)
                raise

    def load(self) -> None:
        self.has_changed = True
        with self._readable_path() as path:
            self._call(self.obj, path)

    def close(self) -> None:
        if self.source:
            self.source.close()

    def _call(self, obj: Any, path: Any) -> None:
        end_of_epoch = self.request.end_of_epoch
        arguments = (obj, path) if end_of_epoch is None else (obj, path, end_of_epoch)
        # `verify` has seen the checksums.
        options = dataclasses.replace(self.options, verify=False, on_progress=None)
        try:
            with torch_load.without_code(options, for_all=not self.is_users):
                devices.for_call(self.request.hook, len(arguments))(*arguments)
        except CheckpointError:
            raise
        except Exception as error:
            if explained := self._explain(error):
                raise explained from error
            raise

    def _explain(self, error: Exception) -> CheckpointError | None:
        refused = re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            return unsafe(self.path, untrusted(refused[1], is_by_torch=True))
        is_torch_file = self.source and _is_for_torch(self.source)
        if self.request.entry.is_edited and not is_torch_file and isinstance(error, _PARSE_ERRORS):
            return self._unreadable(error)
        return None

    def _unreadable(self, error: Exception) -> CheckpointError:
        return damaged(
            self.path, f'"{self.name}" cannot read it ({error!r})', self.request.entry.is_edited
        )

    @contextlib.contextmanager
    def _readable_path(self) -> Iterator[Any]:
        checkpoint = self.request.entry.checkpoint
        if self.source is None:
            yield self.path
        elif checkpoint.is_same_save() and not is_url(self.path):
            yield self.path
            if checkpoint.unixtime_now() not in (checkpoint.unixtime, None):
                raise replaced(checkpoint.path)
        else:
            with storage.temporary_file(Path(self.path).name, self.source.blocks()) as path:
                yield path


class SpeechBrainHookStep(UserHookStep):
    """One of SpeechBrain's hooks. It touches only its own object."""

    is_users = False
    _is_torch_file = False
    # The content as the hook expects it, where an editor has left it otherwise.
    _tidy_text: bytes | None = None

    def open(self, options: StreamOptions) -> None:
        super().open(options)
        if self.source is None:
            return
        if self.source.size == 0:
            raise damaged(self.path, "it is empty")
        self._is_torch_file = _is_for_torch(self.source)
        if self._is_torch_file:
            with limits_for(self.request.hook):
                self.request.entry.open(options).close()
            return
        if _calls_torch_load(self.request.hook):
            # The call would refuse it too, but only after others have changed.
            with naming(self.path):
                torch_reader.refuse_code(self.source)
        self._tidy_text = _tidy(self.source, self._is_simple())

    def check(self) -> None:
        if self._is_simple():
            with self._readable_path() as path, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._call(copy.copy(self.obj), path)

    def _is_simple(self) -> bool:
        return self.request.hook.__module__ in _SIMPLE_HOOKS

    def _explain(self, error: Exception) -> CheckpointError | None:
        if is_torch_complaint(error):
            return as_mismatch(self.path, self.name, error)
        explained = super()._explain(error)
        if explained or not isinstance(error, _PARSE_ERRORS):
            return explained
        is_as_saved = self._is_torch_file or (self.request.entry.info and self.options.verify)
        return self.rejected(error) if is_as_saved else self._unreadable(error)

    def _readable_path(self) -> Any:
        if self._tidy_text is None:
            return super()._readable_path()
        return storage.temporary_file(Path(self.path).name, [self._tidy_text])


def _tidy(source: Source, is_simple: bool) -> bytes | None:
    """Undo a byte-order mark, and a line end after the `None` of a loader without a position."""
    start = source.read(0, 8)
    if is_simple and start.rstrip() == b"None" and len(start) > len(b"None"):
        return b"None"
    if not text_files.has_mark(start):
        return None
    try:
        text = text_files.decode(source.read(0, source.size))
    except UnicodeError as error:
        raise damaged(source.path, f"it is not valid text ({error})") from None
    return (text.rstrip() if is_simple else text).encode()


def _is_for_torch(source: Source) -> bool:
    return kind_of(source) not in (Kind.OTHER, Kind.SAFETENSORS)


def can_reach(roots: Iterable[object], target: object) -> bool:
    """Follow attributes, closures and the globals that code names. When in doubt, say yes.

    A hook may prepare a module that comes after it, say by resizing an embedding to a vocabulary. A
    mismatch in that module is then no reason to stop yet. Where the hook has no way to get at the
    module, the load can be refused before anything has changed.
    """
    wanted = {id(part) for part in _parts(target)}
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        obj = pending.pop()
        if id(obj) in wanted or len(seen) > _MAX_OBJECTS:
            return True
        if id(obj) not in seen:
            seen[id(obj)] = obj
            pending += _references(obj)
    return False


def _parts(target: object) -> list[object]:
    if isinstance(target, torch.nn.Module):
        return [*target.modules(), *target.parameters(), *target.buffers()]
    groups = getattr(target, "param_groups", [])
    return [target, *(parameter for group in groups for parameter in group["params"])]


def _is_library(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _LIBRARIES


def _references(obj: Any) -> list[object]:
    kind = type(obj)
    if issubclass(kind, types.ModuleType | types.FrameType):
        return []
    if issubclass(kind, type) and _is_library(obj.__module__):
        return []
    if issubclass(kind, weakref.ref):
        return [obj()]
    if kind is not types.FunctionType:
        return gc.get_referents(obj)
    found = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)]
    if not _is_library(obj.__globals__.get("__name__")):
        names = set(_names(obj.__code__))
        found += _named(obj.__globals__, names)
        # `import settings` and then `settings.model`.
        modules = [*found, *(sys.modules.get(name) for name in names)]
        for module in modules:
            if isinstance(module, types.ModuleType) and not _is_library(module.__name__):
                attributes = _named(vars(module), names)
                found += attributes
                modules += [a for a in attributes if not any(a is known for known in modules)]
    return found


def _named(namespace: dict[str, Any], names: set[str]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
