"""Live tensors that have less memory than the file has values: tied ones, and expanded ones."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lowmem_ckpt.formats.dcp.dtensors import is_dtensor
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import as_stored_tensor
from lowmem_ckpt.state.handles import can_stream_into
from lowmem_ckpt.streaming.plan import expanded_dims
from lowmem_ckpt.streaming.stored import StoredTensor

logger = logging.getLogger(__name__)

_COMPARED_AT_ONCE = 256 * 1024


def are_equal(file: TensorFile, first: StoredTensor, second: StoredTensor) -> bool:
    """Compare the values of two stored tensors of one shape, a piece at a time."""
    if first.identity == second.identity:
        return True
    pairs = zip(*(file.chunks(s, _COMPARED_AT_ONCE) for s in (first, second)), strict=True)
    return all(torch.equal(a.view(torch.uint8), b.to(a.dtype).view(torch.uint8)) for a, b in pairs)


def is_expanded(tensor: torch.Tensor) -> bool:
    """`tensor` may be of any kind."""
    return not is_lazy(tensor) and can_stream_into(tensor) and bool(expanded_dims(tensor))


def fits_expanded(file: TensorFile, stored: StoredTensor, live: torch.Tensor) -> bool:
    """Whether the saved values repeat wherever the live ones have to."""
    dims = expanded_dims(live)
    stride = tuple(0 if dim in dims else step for dim, step in enumerate(stored.stride))
    return are_equal(file, stored, dataclasses.replace(stored, stride=stride))


def identity(tensor: torch.Tensor) -> object:
    """Equal for tied tensors."""
    if is_lazy(tensor) or is_dtensor(tensor) or not (can_stream_into(tensor) and tensor.data_ptr()):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def may_have_ties(tensors: Sequence[torch.Tensor]) -> bool:
    """A quick look at tensors that can be streamed into."""
    return len({tensor.data_ptr() or id(tensor) for tensor in tensors}) < len(tensors)


def warn_of_untied(
    file: TensorFile, saved: Mapping[str, Any], live: Iterable[tuple[str, torch.Tensor]]
) -> None:
    earlier: dict[object, tuple[str, StoredTensor]] = {}
    differing = []
    for key, tensor in live:
        if stored := as_stored_tensor(saved.get(key)):
            other_key, other = earlier.get(place := identity(tensor), (key, stored))
            if other.shape == stored.shape and not are_equal(file, other, stored):
                differing.append((other_key, key))
            earlier[place] = key, stored
    if differing:
        (first, second), more = differing[0], len(differing) - 1
        logger.warning(
            "%s and %s are one tensor in the model, but differ in %s%s. As in torch, the later "
            "one is loaded. Untie them in the model to keep both.",
            *(first, second, file.path, f" (and {more} more)" if more else ""),
        )
