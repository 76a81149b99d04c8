"""Keys saved with or without DDP's `module.` and `torch.compile`'s `_orig_mod.`.

A user's hook may look for those names itself, so it gets the keys as they were saved. They are
fitted once it has run.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.state.module_check import expected_keys

_WRAPPERS = ("module", "_orig_mod")


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def fit_wrappers(
    saved: Mapping[str, Any], module: torch.nn.Module, hooked: Collection[torch.nn.Module]
) -> OrderedDict[str, Any]:
    """Copy a state dict, with wrapper names fitted to `module`, down to those that are `hooked`."""
    metadata = torch_private.get_metadata(saved)
    renamed = {}
    if _involves_wrappers(saved, module):
        renamed = _renames(saved, module, hooked)
        if metadata is not None:
            # A wrapper comes before what it wraps, so the inner entry wins.
            paths = {
                path: _follow(path.split(".") if path else [], module, ()) for path in metadata
            }
            metadata = {**metadata, **{paths[path]: metadata[path] for path in metadata}}
    fitted = OrderedDict((renamed.get(key, key), value) for key, value in saved.items())
    if metadata is not None:
        torch_private.set_metadata(fitted, metadata)
    return fitted


@contextlib.contextmanager
def fitting_after_hooks(hooked: Collection[torch.nn.Module]) -> Iterator[None]:
    def fit(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        keys = [key[len(prefix) :] for key in state_dict if key.startswith(prefix)]
        if _involves_wrappers(keys, module):
            with torch_private.outside_modes():
                renamed = _renames(keys, module, set(hooked) - {module})
            moved = {prefix + new: state_dict.pop(prefix + key) for key, new in renamed.items()}
            state_dict.update(moved)

    with contextlib.ExitStack() as stack:
        for module in hooked:
            stack.enter_context(module.register_load_state_dict_pre_hook(fit))
        yield


def _involves_wrappers(keys: Iterable[str], module: torch.nn.Module) -> bool:
    paths = "".join([*keys, *(path + "." for path, _ in module.named_modules())])
    return any(f"{wrapper}." in paths for wrapper in _WRAPPERS)


def _renames(
    keys: Collection[str], module: torch.nn.Module, stops: Collection[torch.nn.Module]
) -> dict[str, str]:
    renamed = {}
    for key in keys:
        *path, leaf = key.split(".")
        if (fitted := _follow(path, module, stops, leaf)) != key:
            renamed[key] = fitted
    if not renamed:
        return {}
    uses = Counter(renamed.get(key, key) for key in keys)
    return {key: new for key, new in renamed.items() if uses[new] == 1}


def _follow(
    path: list[str],
    module: torch.nn.Module,
    stops: Collection[torch.nn.Module],
    leaf: str | None = None,
) -> str:
    """Walk down the live module along a saved path, and return the path that was taken."""
    taken: list[str] = []
    while module not in stops:
        children = torch_private.children(module)
        wrapped = next((name for name in _WRAPPERS if name in children), None)
        if path and path[0] in children:
            step, path = path[0], path[1:]
        elif path and path[0] in _WRAPPERS:
            path = path[1:]
            continue
        elif wrapped and (path or leaf not in expected_keys(module)):
            step = wrapped
        else:
            break
        taken.append(step)
        module = children[step]
    return ".".join([*taken, *path] if leaf is None else [*taken, *path, leaf])
