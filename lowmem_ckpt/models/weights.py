"""A model's parameters and buffers, grouped by the memory that they share."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt.models.hub import declared_ties
from lowmem_ckpt.streaming.stored import span
from lowmem_ckpt.torch_private import storage_id


@dataclass(eq=False)
class Weight:
    """One piece of memory, and the tensor that each of its names has."""

    tensors: dict[str, torch.Tensor]

    @property
    def first(self) -> torch.Tensor:
        return next(iter(self.tensors.values()))

    def views(self) -> list[list[str]]:
        """Group the names by how they see the memory. A transposed tie makes two groups."""
        if len(self.tensors) == 1:
            return [list(self.tensors)]
        groups: dict[object, list[str]] = {}
        for name, tensor in self.tensors.items():
            is_plain = has_plain_storage(tensor)
            layout = is_plain and (extent(tensor), tensor.shape, tensor.stride(), tensor.dtype)
            groups.setdefault(layout, []).append(name)
        return list(groups.values())

    def extent(self) -> tuple[int, int]:
        starts, ends = zip(*map(extent, self.tensors.values()), strict=True)
        return min(starts), max(ends)

    @property
    def nbytes(self) -> int:
        if len(self.views()) == 1:
            return real_bytes(self.first)
        start, end = self.extent()
        return end - start


def named_tensors(model: torch.nn.Module, recurse: bool = True) -> dict[str, torch.Tensor]:
    """List all parameters and buffers, also those that are not saved."""
    return {
        **dict(model.named_parameters(recurse=recurse, remove_duplicate=False)),
        **dict(model.named_buffers(recurse=recurse, remove_duplicate=False)),
    }


def find_weights(
    model: torch.nn.Module, tensors: dict[str, torch.Tensor], absent: Collection[str] = ()
) -> list[Weight]:
    """Group `tensors`. Ties that the model only declares count where one side has no values.

    `init_empty_weights` makes two parameters of a tied one, but they still share a storage.
    """
    tensors = dict(tensors)
    for name, source in declared_ties(model).items():
        if name not in tensors or source not in tensors:
            continue
        lacks_values = tensors[name].is_meta or name in absent or source in absent
        if lacks_values and tensors[name].shape == tensors[source].shape:
            tensors[name] = tensors[source]
    sharing: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        owner = storage_id(tensor.untyped_storage()) if has_plain_storage(tensor) else id(tensor)
        sharing.setdefault(owner, []).append(name)
    return [
        Weight({name: tensors[name] for name in group})
        for names in sharing.values()
        for group in _overlapping(names, tensors)
    ]


def _overlapping(names: list[str], tensors: dict[str, torch.Tensor]) -> list[list[str]]:
    """Slices of one flat buffer share a storage, yet no memory."""
    if len(names) == 1 or not has_plain_storage(tensors[names[0]]):
        return [names]
    groups: list[list[str]] = []
    reach = 0
    for name in sorted(names, key=lambda name: extent(tensors[name])):
        start, end = extent(tensors[name])
        if start >= reach:
            groups.append([])
        groups[-1].append(name)
        reach = max(reach, end)
    return groups


def has_plain_storage(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or is_lazy(tensor))
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.numel() > 0
    )


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the range of bytes of its storage that a tensor lies in."""
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (start + span(tensor.shape, tensor.stride())) * tensor.itemsize


def real_bytes(value: Any) -> int:
    """Count what a tensor holds. A quantized or sparse one holds less than its shape says."""
    if isinstance(value, tuple | list):
        return sum(map(real_bytes, value))
    if isinstance(value, torch.ScriptObject):  # The packed weights of torch's quantized RNNs.
        return real_bytes(value.__getstate__()) if hasattr(value, "__getstate__") else 0
    if not isinstance(value, torch.Tensor) or is_lazy(value):
        return 0
    if hasattr(value, "__tensor_flatten__"):
        return real_bytes([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    if value.is_quantized:
        return value.untyped_storage().nbytes()
    if value.layout != torch.strided:
        return real_bytes(_sparse_parts(value.detach()))
    return value.nbytes


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        return [tensor.indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
