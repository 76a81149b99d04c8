"""Renames the keys of state dicts, and the paths in their metadata with them."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from lowmem_ckpt import torch_private
from lowmem_ckpt.cli.output import UsageError
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.state import frozen


def has_text_keys(state: Any) -> bool:
    return isinstance(state, dict) and all(type(key) is str for key in state)


def stripped(states: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    prefix = prefix.removesuffix(".") + "."
    chosen = {
        name: state
        for name, state in states.items()
        if has_text_keys(state) and any(key.startswith(prefix) for key in state)
    }
    if not chosen:
        raise UsageError(f'No key starts with "{prefix}".')
    result = dict(states)
    for name, state in chosen.items():
        result[name] = _renamed([(state, lambda key: key.removeprefix(prefix))])
    return result


def joined(states: Mapping[str, Any]) -> Any:
    """Return what a `ModuleDict` of the recoverables would save, unless there is only one."""
    if len(states) == 1:
        return next(iter(states.values()))
    return _renamed([(state, f"{name}.".__add__) for name, state in states.items()])


def merged(*parts: Any) -> OrderedDict[str, Any]:
    if not all(map(has_text_keys, parts)):
        raise CheckpointError("A .rest file, or the .ckpt file beside it, is no state dict.")
    return _renamed([(part, str) for part in parts])


def _renamed(states: list[tuple[Any, Callable[[str], str]]]) -> OrderedDict[str, Any]:
    result: OrderedDict[str, Any] = OrderedDict()
    metadata: OrderedDict[str, Any] = OrderedDict()
    absent = {}
    for state, rename in states:
        for key, value in state.items():
            if rename(key) in result:
                raise UsageError(f'Two keys would both become "{rename(key)}".')
            result[rename(key)] = value
        absent.update({rename(key): value for key, value in frozen.left_out(state).items()})
        # A wrapper comes before what it wraps, so the inner entry wins.
        for path, entry in torch_private.get_metadata(frozen.leave_out(state, {})).items():
            metadata[rename(f"{path}." if path else "")[:-1]] = entry
    torch_private.set_metadata(result, metadata)
    return frozen.leave_out(result, absent)
