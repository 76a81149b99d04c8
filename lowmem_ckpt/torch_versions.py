"""What torch has gained since 2.1, in a form that works on each supported version."""

from collections.abc import Sequence
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.supported import torch_is_at_least

# Before torch 2.3 there was only CUDA's, which is now a subclass.
GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler

_TAKES_MANY = torch_is_at_least("2.5")
HAS_SHARDS = torch_is_at_least("2.6")


def no_shards() -> CheckpointError:
    return CheckpointError(
        f"Sharded state needs torch 2.6 or later, and torch {torch.__version__} is installed."
    )


def accelerator() -> torch.device | None:
    """The kind of device that a bare index stands for, if this machine has one."""
    if hasattr(torch, "accelerator"):  # Since 2.6.
        return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    # Until then an index meant CUDA.
    return torch.device("cuda") if torch.cuda.is_available() else None


def device_module(device: torch.device | str) -> Any:
    """Such as `torch.cuda`. It raises a RuntimeError for a device that has none."""
    kind = torch.device(device).type
    if (module := getattr(torch, kind, None)) is None:
        raise RuntimeError(f'The device "{kind}" has no module torch.{kind}.')
    return module


def synchronize(device: torch.device) -> None:
    """Wait for an accelerator. A RuntimeError or ValueError means that it has no way to."""
    if hasattr(torch, "accelerator"):
        torch.accelerator.synchronize(device)
    elif wait := getattr(device_module(device), "synchronize", None):
        wait() if device.type == "mps" else wait(device)


def increment_versions(tensors: Sequence[torch.Tensor]) -> None:
    if _TAKES_MANY:
        torch.autograd.graph.increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def swaps_parameters_on_load() -> bool:
    ask = getattr(torch.__future__, "get_swap_module_params_on_conversion", None)  # Since 2.3.
    return ask is not None and ask()


def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    getattr(torch.utils, "swap_tensors", torch_private.swap_tensors_of_2_1)(first, second)
