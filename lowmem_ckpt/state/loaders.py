"""Calling an object's `load_state_dict`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch


def has_own_loader(obj: Any, base: Any) -> bool:
    """Whether `obj` overrides `load_state_dict`, and so decides for itself what fits."""
    return getattr(obj.load_state_dict, "__func__", None) is not base.load_state_dict


def load_strictly(obj: Any, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
    """Pass `strict` where it is understood, as SpeechBrain does, but never load twice."""
    parameters = inspect.signature(obj.load_state_dict).parameters
    # An optimizer that forwards `**kwargs` would pass it to a method that rejects it.
    forwards = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "strict" in parameters or (forwards and isinstance(obj, torch.nn.Module)):
        return obj.load_state_dict(state_dict, strict=strict)
    return obj.load_state_dict(state_dict)
