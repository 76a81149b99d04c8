"""What a transformers model declares about its files and its placement.

Every use of a private name of transformers is here. `tests/models/test_hub_models.py` depends on
each of them. transformers is never imported for a model that is not its own.
"""

import re
import sys
from collections.abc import Collection, Iterable
from typing import Any

import torch

from lowmem_ckpt import torch_private


def declared_ties(model: torch.nn.Module) -> dict[str, str]:
    """Map each name that is meant to be tied to the name whose tensor it takes."""
    ties: dict[str, str] = {}
    if not any("all_tied_weights_keys" in vars(part) for part in torch_private.all_modules(model)):
        return ties
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, source in (vars(module).get("all_tied_weights_keys") or {}).items():
            ties[prefix + name] = prefix + source
    return ties


def unsplittable_classes(model: torch.nn.Module) -> set[str]:
    """Some models, such as WavLM, declare none. Their layers are known by this base class."""
    return _declared(model, "_no_split_modules") | {"GradientCheckpointingLayer"}


def unmoved_arguments(model: torch.nn.Module) -> list[str]:
    """Name the arguments of `forward`, such as a cache, that must stay where they are."""
    return sorted(_declared(model, "_skip_keys_device_placement"))


def unexcused_missing(model: torch.nn.Module, keys: list[str]) -> list[str]:
    return _unmatched(keys, model, "_keys_to_ignore_on_load_missing")


def unexcused_unexpected(model: torch.nn.Module, keys: list[str]) -> list[str]:
    """Drop the keys that older releases saved, such as GPT-2's attention masks."""
    keys = _unmatched(keys, model, "_keys_to_ignore_on_load_unexpected")
    if keys and any(name.endswith("rotary_emb.inv_freq") for name, _ in model.named_buffers()):
        # Each layer once had its own.
        return [key for key in keys if not key.endswith("rotary_emb.inv_freq")]
    return keys


def _unmatched(keys: list[str], model: torch.nn.Module, attribute: str) -> list[str]:
    patterns = _declared(model, attribute) if keys else ()
    return [key for key in keys if not any(re.search(pattern, key) for pattern in patterns)]


def _declared(model: torch.nn.Module, attribute: str) -> set[str]:
    found: set[str] = set()
    for module in model.modules():
        # A failing getattr on a module is slow, and there may be thousands.
        value = vars(module).get(attribute, getattr(type(module), attribute, None)) or ()
        found.update([value] if isinstance(value, str) else value)
    return found


def current_names(
    model: torch.nn.Module, keys: Iterable[str], live: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Map keys to the names that transformers would load them under.

    Also list those whose tensors it would first merge, split or permute.
    """
    renamings, converters = _conversions(model)
    base = getattr(model, "base_model_prefix", None)
    names, converted = {}, []
    for key in keys:
        name = key
        if renamings or converters:
            loading = sys.modules["transformers.core_model_loading"]
            name, converter = loading.rename_source_key(key, renamings, converters)
            if converter is not None:
                converted.append(key)
        options = [key, name]
        if base:
            # The file of a base model fits one with a head, and the other way round.
            options += [o for n in options for o in (f"{base}.{n}", n.removeprefix(f"{base}."))]
        names[key] = next((option for option in options if option in live), key)
    return names, converted


def _conversions(model: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    # Only transformers 5 has these, and it has imported them if the model is its own.
    mapping = sys.modules.get("transformers.conversion_mapping")
    modeling = sys.modules.get("transformers.modeling_utils")
    if not (mapping and modeling and isinstance(model, modeling.PreTrainedModel)):
        return [], []
    loading = sys.modules["transformers.core_model_loading"]
    steps = mapping.get_model_conversion_mapping(model)
    return (
        [step for step in steps if isinstance(step, loading.WeightRenaming)],
        [step for step in steps if isinstance(step, loading.WeightConverter)],
    )
