"""Live modules and optimizers that hold DTensors, as under FSDP2 or tensor parallelism."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowmem_ckpt import torch_private, torch_versions
from lowmem_ckpt.formats.dcp.dtensors import dtensor_class, local_tensor
from lowmem_ckpt.streaming.memory import allocate
from lowmem_ckpt.streaming.stored import contiguous_stride, is_dense
from lowmem_ckpt.torch_private import resharding_hooks


def is_sharded(obj: object) -> bool:
    """Ranks answer alike, without a collective. Who has imported no DTensor pays nothing."""
    if (dtensor := dtensor_class()) is None:
        return False
    if isinstance(obj, torch.nn.Module):
        kinds = torch_private.tensor_types(obj)
        return any(issubclass(kind, dtensor) for kind in kinds) or bool(_resharders(obj))
    if isinstance(obj, torch.optim.Optimizer):
        groups = getattr(obj, "param_groups", ())
        kinds = {type(parameter) for group in groups for parameter in group["params"]}
        return any(issubclass(kind, dtensor) for kind in kinds)
    return False


def require_support(obj: object) -> None:
    if not torch_versions.HAS_SHARDS and is_sharded(obj):
        raise torch_versions.no_shards()


def reshard(module: torch.nn.Module) -> None:
    """After a forward without a backward, FSDP2 leaves gathered copies in its shards' place.

    What is loaded into those is lost. This frees them, and uses no collective.
    """
    for resharder in _resharders(module):
        resharder()


def _resharders(module: torch.nn.Module) -> list[Callable[[], None]]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    parts: list[Any] = torch_private.all_modules(module) if kind else []
    # `fully_shard` may have been given a parent of `module`, which only its hooks lead to.
    hooked = itertools.filterfalse(torch_private.has_stock_loading, parts)
    hooks = [hook for part in hooked for hook in resharding_hooks(part)]
    return [*(part.reshard for part in parts if kind and isinstance(part, kind)), *hooks]


def new_state(parameter: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Make optimizer state for a DTensor as `step()` would, about to be filled."""
    local, mesh = local_tensor(parameter), parameter.device_mesh
    if parameter.shape != shape:
        return parameter.detach().new_empty(shape, dtype=dtype)
    # `from_local` would move a shard that is offloaded to the CPU.
    if not (local.is_cpu and mesh.device_type == "cpu" and local.numel()):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    stride = local.stride() if is_dense(local) else contiguous_stride(local.shape)
    return dtensor_class().from_local(
        allocate(local.shape, stride, dtype, "cpu"),
        mesh,
        parameter.placements,
        run_check=False,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
