"""Whether a user's load hook could change another recoverable.

A hook may prepare a module that comes after it, say by resizing an embedding to a vocabulary.
A mismatch in that module is then no reason to stop yet. Where the hook has no way to get at the
module, the load can be refused before anything has changed.
"""

import gc
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# Code from these knows no object of the user's unless it is handed one.
_LIBRARIES = {"lowmem_ckpt", "numpy", "speechbrain", "torch", "yaml", *sys.stdlib_module_names}
_MAX_OBJECTS = 1_000_000


def can_reach(roots: Iterable[object], target: object) -> bool:
    """Follow attributes, closures and the globals that code names. When in doubt, say yes."""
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
