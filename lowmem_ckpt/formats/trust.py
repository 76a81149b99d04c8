"""The classes and functions that a file may name. The answer is the same on every torch."""

import codecs
import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import UnsafeCheckpointError
from lowmem_ckpt.supported import torch_is_at_least

_added: dict[str, Any] = {}


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Trust these classes and functions in every later load of this process.

    A file may then call them with any arguments. An entry may also be a pair: the object, and the
    full name that files have for it. Where torch keeps such a list too, they are added there.
    """
    if isinstance(safe_globals, str) or not isinstance(safe_globals, Iterable):
        raise TypeError(f"add_safe_globals takes a list, as in [MyClass], not {safe_globals!r}.")
    entries = list(safe_globals)
    _added.update(dict(map(_named, entries)))
    if add := getattr(torch.serialization, "add_safe_globals", None):  # Since 2.4.
        takes_pairs = torch_is_at_least("2.6")
        add([entry for entry in entries if takes_pairs or not isinstance(entry, tuple)])


def _named(entry: Any) -> tuple[str, Any]:
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], str):
        return entry[1], entry[0]
    if not (hasattr(entry, "__module__") and hasattr(entry, "__qualname__")):
        raise TypeError(
            f"add_safe_globals takes classes and functions themselves, and {entry!r} is neither."
        )
    return f"{entry.__module__}.{entry.__qualname__}", entry


def trusted_globals() -> dict[str, Any]:
    """By their full names, with those that the user has added here or in torch."""
    in_torch: list[Any] = getattr(torch.serialization, "get_safe_globals", list)()
    return {**dict(map(_named, in_torch)), **_added, **default_globals()}


@functools.cache
def default_globals() -> Mapping[str, Any]:
    """What `torch.load(weights_only=True)` trusts in torch 2.6, and in the installed one.

    The formulas of two schedulers come on top, since those could not be resumed otherwise.
    """
    plain = (bytearray, complex, set, codecs.encode, collections.Counter, torch.device)
    constants = [v for v in vars(torch).values() if type(v) in (torch.dtype, torch.qscheme)]
    return {
        **dict(map(_named, plain)),
        **{str(constant): constant for constant in constants},
        **torch_private.rebuild_functions(),
        **torch_private.annealing_functions(),
        **torch_private.default_safe_globals(),
    }


def untrusted(path: str, is_by_torch: bool = False) -> UnsafeCheckpointError:
    """`is_by_torch` says that a hook's own `torch.load` has refused the name."""
    shown = path if path.isprintable() and len(path) < 200 else ascii(path[:200])
    remedy = f"allow it before the load with lowmem_ckpt.add_safe_globals([{shown}])"
    if is_by_torch and not hasattr(torch.serialization, "add_safe_globals"):
        remedy = "have the hook call torch.load without weights_only=True"
    return UnsafeCheckpointError(
        f"it refers to {shown}, and loading that could run code. If you trust the file and that "
        f"name, {remedy}."
    )
