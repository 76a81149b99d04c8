"""Checks an optimizer against a file, and restores it in place."""

import functools
import sys

import torch

from lowmem_ckpt import cleanup, torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import optimizer_check, optimizer_direct, optimizer_handles
from lowmem_ckpt.state.loaders import has_own_loader
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch


def _decides_for_itself(optimizer: torch.optim.Optimizer) -> bool:
    return has_own_loader(
        optimizer, torch.optim.Optimizer
    ) or torch_private.has_optimizer_pre_hooks(optimizer)


def check_optimizer(file: TensorFile, optimizer: torch.optim.Optimizer, name: str) -> None:
    """Raise if the file cannot fit. Nothing changes."""
    if _decides_for_itself(optimizer):
        return
    if problems := optimizer_check.find_problems(file, optimizer):
        raise mismatch(file.path, name, problems)


def restore_optimizer(file: TensorFile, optimizer: torch.optim.Optimizer, name: str) -> None:
    """Allocates only the state that the optimizer lacks, where it will live.

    Call `check_optimizer` first. If this raises, none of the new state stays.
    """
    is_checked = not _decides_for_itself(optimizer)
    is_stock = is_checked and not torch_private.is_patched(torch.optim.Optimizer.load_state_dict)
    try:
        # The next load must not have to allocate beside what an error still holds.
        with cleanup.on_failure(functools.partial(cleanup.release_frames, sys.exc_info()[1])):
            if is_stock and optimizer_direct.is_possible(file, optimizer):
                optimizer_direct.restore(file, optimizer)
            else:
                optimizer_handles.restore(file, optimizer, name, is_checked)
    except ValueError as error:
        if not is_torch_complaint(error):
            raise
        raise as_mismatch(file.path, name, error) from None
