"""Puts our classes and functions in the place of SpeechBrain's, and back."""

import contextlib
import functools
import gc
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from speechbrain import core
from speechbrain.utils import checkpoints, parameter_transfer

from lowmem_ckpt.brain.brain import Brain
from lowmem_ckpt.dropin.averaging import average_checkpoints
from lowmem_ckpt.dropin.checkpointer import Checkpointer
from lowmem_ckpt.dropin.hooks import mark_as_loader, mark_as_transfer
from lowmem_ckpt.dropin.load import torch_recovery
from lowmem_ckpt.dropin.pretrainer import Pretrainer, torch_parameter_transfer
from lowmem_ckpt.dropin.save import torch_save

# SpeechBrain's, and ours.
_CLASSES: list[tuple[Any, Any]] = [
    (checkpoints.Checkpointer, Checkpointer),
    (parameter_transfer.Pretrainer, Pretrainer),
    (core.Brain, Brain),
]
_FUNCTIONS: list[tuple[Any, Any]] = [
    (checkpoints.average_checkpoints, average_checkpoints),
    (checkpoints.mark_as_loader, mark_as_loader),
    (checkpoints.mark_as_transfer, mark_as_transfer),
    (checkpoints.torch_parameter_transfer, torch_parameter_transfer),
    (checkpoints.torch_recovery, torch_recovery),
    (checkpoints.torch_save, torch_save),
]

# While installed, this holds what takes each change back.
_undo = contextlib.ExitStack()


class Installation:
    """What `install()` returns. A `with` block leaves things as it found them."""

    def __init__(self, is_first: bool) -> None:
        self._is_first = is_first

    def undo(self) -> None:
        """Put SpeechBrain's own back. Objects and classes that were made meanwhile stay ours."""
        _undo.close()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_first:
            self.undo()


def install() -> Installation:
    """Make SpeechBrain's checkpointing names mean ours, also where they are already imported.

    >>> with install():
    ...     checkpoints.Checkpointer is Checkpointer
    True
    >>> checkpoints.Checkpointer is Checkpointer
    False
    """
    if checkpoints.Checkpointer is Checkpointer:
        return Installation(is_first=False)
    try:
        # Modules that SpeechBrain imports from now on will bind our names by themselves.
        _undo.callback(_restore_speechbrain)
        for namespace in (*_namespaces(), *_registries()):
            for key, theirs, ours in _rebind(namespace, [*_CLASSES, *_FUNCTIONS]):
                _undo.callback(_put_back, namespace, key, ours, theirs)
        # No search finds every name, such as a local one. So the originals lead to ours, too.
        for theirs, ours in _FUNCTIONS:
            _redirect_function(inspect.unwrap(theirs), ours)
        for theirs, ours in _CLASSES:
            _redirect_class(theirs, ours)
    except BaseException:
        _undo.close()
        raise
    return Installation(is_first=True)


def _namespaces(only: str | None = None) -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        is_wanted = package != "lowmem_ckpt" and only in (None, package)
        # A lazy module would import itself at any ordinary access.
        if is_wanted and issubclass(type(module), types.ModuleType):
            yield object.__getattribute__(module, "__dict__")


def _registries() -> list[dict[Any, Any]]:
    return [
        checkpoints.DEFAULT_LOAD_HOOKS,
        checkpoints.DEFAULT_SAVE_HOOKS,
        checkpoints.DEFAULT_TRANSFER_HOOKS,
    ]


def _rebind(namespace: dict[Any, Any], pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any, Any]]:
    new_for = {id(old): new for old, new in pairs}
    found = [(k, old, new_for[id(old)]) for k, old in list(namespace.items()) if id(old) in new_for]
    namespace.update({key: new for key, _, new in found})
    return found


def _put_back(namespace: dict[Any, Any], key: Any, ours: Any, theirs: Any) -> None:
    if namespace.get(key) is ours:
        namespace[key] = theirs


def _restore_speechbrain() -> None:
    for namespace in _namespaces(only="speechbrain"):
        _rebind(namespace, [(ours, theirs) for theirs, ours in (*_CLASSES, *_FUNCTIONS)])


def _set(obj: Any, name: str, value: Any) -> None:
    before = getattr(obj, name)
    setattr(obj, name, value)
    _undo.callback(setattr, obj, name, before)


def _forward(*args: Any, _replacement: Any, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


def _redirect_function(theirs: Any, ours: Any) -> None:
    _set(theirs, "__kwdefaults__", {"_replacement": ours})
    _set(theirs, "__code__", _forward.__code__)


def _redirect_class(theirs: Any, ours: Any) -> None:
    original_init = theirs.__init__

    @functools.wraps(original_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self, ours):
            return original_init(self, *args, **kwargs)
        if type(self) is theirs:
            self.__class__ = ours
        else:
            _rebase_subclasses(theirs, ours)
        return ours.__init__(self, *args, **kwargs)

    _set(theirs, "__init__", init)
    _rebase_subclasses(theirs, ours)
    for instance in gc.get_referrers(theirs):
        if type(instance) is theirs:
            _set(instance, "__class__", ours)


def _rebase_subclasses(theirs: Any, ours: Any) -> None:
    for subclass in theirs.__subclasses__():
        if not issubclass(subclass, ours):
            _set(
                subclass, "__bases__", tuple(ours if b is theirs else b for b in subclass.__bases__)
            )
