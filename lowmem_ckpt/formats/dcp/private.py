"""Every use of a private interface of `torch.distributed`. `tests/sharded` pins each of them."""

from collections.abc import Callable
from typing import Any

from lowmem_ckpt import torch_private

# Where the load hooks of `fully_shard` come from. They reshard, and change no key or value.
FSDP_HOOK_SOURCES = frozenset(
    f"torch.distributed.fsdp._fully_shard.{name}" for name in ("_fsdp_param", "_fsdp_param_group")
)


def post_hooks(module: Any) -> list[Any]:
    """What runs after a module's `load_state_dict`. `fully_shard` adds one for each parameter."""
    return list(module._load_state_dict_post_hooks.values())


def resharding_hooks(module: Any) -> list[Callable[..., None]]:
    """FSDP2 gives one to each module that has parameters, before it first gathers them."""
    hooks = torch_private.module_pre_hooks(module)
    return [hook for hook in hooks if getattr(hook, "__module__", None) in FSDP_HOOK_SOURCES]


def storage_info(file: str, offset: int, length: int) -> Any:
    """Where an item lies, as DCP's `FileSystemReader` expects to be told."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def shard_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets and sizes of this rank's part of a DTensor, as it reports them to DCP."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)
