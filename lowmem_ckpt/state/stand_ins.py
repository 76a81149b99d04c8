"""Where a file rightly lacks a tensor, the live one stands in, so that a strict load passes."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.handles import can_stream_into
from lowmem_ckpt.state.keys import without_wrappers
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
    saved = {without_wrappers(str(key)) for key in index}
    live = dict(live_tensors(module))
    lacking = {key: tensor for key, tensor in live.items() if without_wrappers(key) not in saved}
    filled = {_identity(live[key]) for key in live.keys() - lacking.keys()} if lacking else set()
    return {key: tensor for key, tensor in lacking.items() if _identity(tensor) in filled}


def _identity(tensor: torch.Tensor) -> object:
    if torch.nn.parameter.is_lazy(tensor) or not (can_stream_into(tensor) and tensor.data_ptr()):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
