"""Where a file rightly lacks a tensor, the live one stands in, so that a strict load passes."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.handles import can_stream_into
from lowmem_ckpt.state.keys import match_keys
from lowmem_ckpt.state.modules import live_tensors


@contextlib.contextmanager
def standing_in(
    file: TensorFile, module: torch.nn.Module, for_frozen: bool = True
) -> Iterator[None]:
    """Add the frozen tensors that were left out, and the ties that safetensors stores once."""
    index = file.index
    absent = frozen.left_out(index) if for_frozen else {}
    added = frozen.counterparts(module, absent) if absent else {}
    if file.format == "safetensors":
        added = {**tied_to_saved(file, module), **added}
    if added:
        file.index = OrderedDict({**index, **added})
        torch_private.set_metadata(file.index, torch_private.get_metadata(index))
    try:
        yield
    finally:
        file.index = index


def tied_to_saved(file: TensorFile, module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The live tensors that the file lacks, but fills under another name."""
    index = file.index
    if not isinstance(index, dict) or all(key in index for key, _ in live_tensors(module)):
        return {}
    live = dict(live_tensors(module))
    tied = match_keys(index, live, tensor_of=lambda key: _identity(live[key])).tied
    return {key: live[key] for key in tied}


def _identity(tensor: torch.Tensor) -> object:
    if torch.nn.parameter.is_lazy(tensor) or not (can_stream_into(tensor) and tensor.data_ptr()):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
