"""The part of a DTensor that this rank holds. Nothing here imports `torch.distributed`."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats import zip_reader
from lowmem_ckpt.formats.kinds import TORCH_INDEX
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.stored import StoredTensor


def dtensor_class() -> Any:
    """None in a process that has never imported it, and so can hold no DTensor."""
    return getattr(sys.modules.get(torch_private.DTENSOR_MODULE), "DTensor", None)


def is_dtensor(value: object) -> bool:
    kind = dtensor_class()
    return kind is not None and isinstance(value, kind)


def has_pickled_shards(source: Source) -> bool:
    """Whether `torch.save` was given sharded DTensors. It writes only its own rank's part."""
    with contextlib.suppress(CheckpointError):
        for name, record in zip_reader.read_records(source, derive=True).items():
            if name.endswith(f"/{TORCH_INDEX}"):
                pickled = zip_reader.read_whole(source, record, verify=False)
                return b"DTensorSpec" in pickled and b"Shard" in pickled
    return False


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's shard of a DTensor, in its own memory. Any other tensor is its own shard."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_part(tensor: Any) -> tuple[tuple[int, ...], torch.Tensor] | None:
    """Return where a DTensor's shard starts, and the shard. None if this rank holds nothing."""
    local = local_tensor(tensor)
    if not local.numel() or tensor.device_mesh.get_coordinate() is None:
        return None
    corner, sizes = torch_private.shard_box(tensor)
    if sizes != local.shape:
        raise misplaced(tensor, local.shape, sizes)
    return corner, local


def refuse_pending_sums(tensors: Mapping[str, Any]) -> None:
    """DCP of torch 2.6 would save one rank's summand as the value."""
    for key, tensor in tensors.items():
        if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f'"{key}" is a DTensor with partial placements. Reduce it first.')


def misplaced(tensor: Any, found: Sequence[int], expected: Sequence[int]) -> CheckpointError:
    return CheckpointError(
        f"A DTensor of shape {list(tensor.shape)} has a shard of {list(found)} where its "
        f"placements {tensor.placements} call for {list(expected)}."
    )


def copy_own_part(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """`copy_`, which also takes a whole tensor for a DTensor."""
    if is_dtensor(whole) or not is_dtensor(tensor):
        return tensor.copy_(whole)
    if part := local_part(tensor):
        corner, local = part
        box = tuple(slice(at, at + size) for at, size in zip(corner, local.shape, strict=True))
        local.copy_(whole.expand(tensor.shape)[box])
    return tensor


def box_of(stored: StoredTensor, corner: Sequence[int], sizes: Sequence[int]) -> StoredTensor:
    """Narrow a stored tensor in all dimensions at once."""
    skipped = sum(start * step for start, step in zip(corner, stored.stride, strict=True))
    return dataclasses.replace(stored, shape=tuple(sizes), offset=stored.offset + skipped)


def into_shards(copies: Iterable[Copy]) -> Iterator[Copy]:
    """Turn each copy into a DTensor into one of this rank's part alone."""
    for stored, target in copies:
        if not is_dtensor(target):
            yield stored, target
        elif part := local_part(target):
            corner, local = part
            yield box_of(stored, corner, local.shape), local
