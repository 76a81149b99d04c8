"""Keys saved with or without DDP's `module.` and `torch.compile`'s `_orig_mod.`."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from lowmem_ckpt import torch_private

_WRAPPERS = ("module", "_orig_mod")


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def fit_wrappers(saved: Mapping[str, Any], module: torch.nn.Module) -> OrderedDict[str, Any]:
    """Copy a state dict, with wrapper names added or removed at any depth to suit `module`."""
    renamed = _renames(saved, module)
    fitted = OrderedDict((renamed.get(key, key), value) for key, value in saved.items())
    metadata = torch_private.get_metadata(saved)
    if renamed and metadata is not None:
        # A wrapper comes before what it wraps, so the inner entry wins.
        metadata = {_follow(path.split(".") if path else [], module): metadata[path]
                    for path in metadata}  # fmt: skip
    if metadata is not None:
        torch_private.set_metadata(fitted, metadata)
    return fitted


def _renames(saved: Mapping[str, Any], module: torch.nn.Module) -> dict[str, str]:
    paths = [*saved, *(path + "." for path, _ in module.named_modules())]
    if not any(f"{wrapper}." in path for path in paths for wrapper in _WRAPPERS):
        return {}
    renamed = {}
    for key in saved:
        *path, leaf = key.split(".")
        if (fitted := _follow(path, module, leaf)) != key:
            renamed[key] = fitted
    if not renamed:
        return {}
    # A module may write such keys itself, and undo that when it loads.
    own = module.state_dict(keep_vars=True)
    uses = Counter(renamed.get(key, key) for key in saved)
    return {key: new for key, new in renamed.items() if key not in own and uses[new] == 1}


def _follow(path: list[str], module: torch.nn.Module, leaf: str | None = None) -> str:
    """Walk down the live module along a saved path, and return the path that was taken."""
    taken: list[str] = []
    while True:
        children = torch_private.children(module)
        wrapped = next((name for name in _WRAPPERS if name in children), None)
        if path and path[0] in children:
            step, path = path[0], path[1:]
        elif path and path[0] in _WRAPPERS:
            path = path[1:]
            continue
        elif wrapped and (path or leaf not in torch_private.own_tensors(module)):
            step = wrapped
        else:
            return ".".join([*taken, *path] if leaf is None else [*taken, *path, leaf])
        taken.append(step)
        module = children[step]
