"""Gives the keys of a file the names that a model has for them."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.tree import as_stored_tensor
from lowmem_ckpt.state import hub_models
from lowmem_ckpt.state.loaders import has_own_loader
from lowmem_ckpt.state.model_files import ModelFiles
from lowmem_ckpt.state.module_check import expected_keys, has_unknown_hooks
from lowmem_ckpt.state.weights import named_tensors, walk
from lowmem_ckpt.state.wrappers import fit_wrappers

# SpeechBrain's own renames. This layer cannot import them, so a test compares the two.
_MISSPELT = {".mutihead_attn": ".multihead_attn", ".convs_intermedite": ".convs_intermediate"}
_OLD_LAYER_NORM = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_WEIGHT_NORM = {"original0": "_g", "original1": "_v"}


class Names:
    """The names that a model has, and those that files may have for them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.tensors = named_tensors(model)
        modules = dict(walk(model))
        self.expected = {at + key: None for at in modules for key in expected_keys(modules[at])}
        hooked = {prefix: module for prefix, module in modules.items() if has_unknown_hooks(module)}
        if has_own_loader(model, torch.nn.Module):
            hooked[""] = model
        self._hooked = set(hooked.values())
        self._hooked_prefixes = tuple(hooked)

    def is_up_to_hooks(self, key: str) -> bool:
        """Whether a user's code sees this key first, and may rename or resize it."""
        return key.startswith(self._hooked_prefixes)

    def fit(self, saved: Any) -> tuple[OrderedDict[str, Any], list[str]]:
        """Rename a state dict's keys. Also list those that transformers would have to convert."""
        fitted = fit_wrappers(saved, self.model, self._hooked)
        metadata = torch_private.get_metadata(fitted)
        live = self.expected | self.tensors
        names, converted = hub_models.current_names(self.model, fitted, live)
        for key, name in names.items():
            if name not in live and not self.is_up_to_hooks(key):
                names[key] = next((other for other in _spellings(key) if other in live), key)
        uses = Counter(names.values())
        renamed = OrderedDict((n if uses[n] == 1 else k, fitted[k]) for k, n in names.items())
        if metadata is not None:
            torch_private.set_metadata(renamed, metadata)
            # `state_dict()` made this file, so what has the model's name has its layout too.
            converted = [key for key in converted if key not in live]
        return renamed, converted

    def rate(self, files: ModelFiles) -> tuple[float, float]:
        saved, _ = self.fit(files.index)
        found = len(self.expected.keys() & files.left_out.keys())
        for key in self.expected.keys() & saved.keys():
            stored, tensor = as_stored_tensor(saved[key]), self.tensors.get(key)
            found += not stored or tensor is None or is_lazy(tensor) or stored.shape == tensor.shape
        return found / max(1, len(self.expected)), found / max(1, len(saved) + len(files.left_out))


def _spellings(key: str) -> Iterator[str]:
    """Yield what SpeechBrain, transformers 4 and torch's two `weight_norm`s may call a key."""
    for old, new in (_MISSPELT | _OLD_LAYER_NORM).items():
        key = key.replace(old, new)
    yield key
    *path, leaf = key.split(".")
    for original, suffix in _WEIGHT_NORM.items():
        if leaf.endswith(suffix):
            yield ".".join([*path, "parametrizations", leaf.removesuffix(suffix), original])
        if leaf == original and path[-2:-1] == ["parametrizations"]:
            yield ".".join([*path[:-2], path[-1] + suffix])
