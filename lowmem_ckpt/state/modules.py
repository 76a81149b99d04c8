"""Restores a module in place, through its own `load_state_dict`."""

import logging
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Call, as_stored_tensor
from lowmem_ckpt.state.handles import Loading
from lowmem_ckpt.state.loaders import has_own_loader, load_strictly
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.module_check import EXTRA_STATE, find_problems
from lowmem_ckpt.state.wrappers import fit_wrappers

logger = logging.getLogger(__name__)


def check_module(file: TensorFile, module: torch.nn.Module, name: str) -> None:
    """Raise if the file cannot fit. Nothing changes."""
    if has_own_loader(module, torch.nn.Module):
        return
    if not _is_state_dict(file.index):
        raise mismatch(file.path, name, ["the file holds no state dict of a module"])
    if problems := find_problems(file, module, fit_wrappers(file.index, module)):
        raise mismatch(file.path, name, problems)


def restore_module(file: TensorFile, module: torch.nn.Module, name: str) -> None:
    """Needs the buffer size, and whatever is no dense tensor, on the host."""
    if not _is_state_dict(file.index):
        load_strictly(module, file.load(file.index))
        return
    saved = fit_wrappers(file.index, module)
    loading = Loading(file)

    def load() -> None:
        with torch_private.outside_modes():
            state_dict = _with_handles(saved, loading)
        load_strictly(module, state_dict)

    try:
        loading.run(load)
    except RuntimeError as error:
        if not is_torch_complaint(error):
            raise
        raise as_mismatch(file.path, name, error) from None


def _is_state_dict(index: Any) -> bool:
    if not isinstance(index, dict) or not all(type(key) is str for key in index):
        return False
    metadata = torch_private.get_metadata(index)
    return metadata is None or (
        isinstance(metadata, dict)
        and all(type(key) is str and isinstance(item, dict) for key, item in metadata.items())
    )


def _with_handles(saved: Mapping[str, Any], loading: Loading) -> OrderedDict[str, Any]:
    state_dict: OrderedDict[str, Any] = OrderedDict()
    for key, value in saved.items():
        stored = as_stored_tensor(value)
        if stored and not key.endswith(EXTRA_STATE):
            state_dict[key] = loading.handle(stored)
            continue
        if type(value) is Call:
            logger.info(
                "%r in %s cannot be streamed, so it is loaded onto the CPU first.",
                key,
                loading.file.path,
            )
        state_dict[key] = loading.file.load(value)
    if (metadata := torch_private.get_metadata(saved)) is not None:
        torch_private.set_metadata(state_dict, loading.file.load(metadata))
    return state_dict
