"""Checks an optimizer against a file, and restores it in place.

That loader only casts, which is done here as the tensors are chosen. It gets them once they are
filled, so until then a fresh optimizer has no state.
"""

import functools
import sys
from typing import Any

import torch

from lowmem_ckpt import cleanup, torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import optimizer_handles, optimizer_state
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.module_check import has_own_loader
from lowmem_ckpt.state.optimizer_state import (
    CPU,
    ORDINARY,
    Reuse,
    Wanted,
    new_tensors,
    uncast_device,
    uncast_keys,
)
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.stored import StoredTensor

_VALUES = frozenset([StoredTensor, int, float, bool, type(None)])


def _decides_for_itself(optimizer: torch.optim.Optimizer) -> bool:
    return has_own_loader(
        optimizer, torch.optim.Optimizer
    ) or torch_private.has_optimizer_pre_hooks(optimizer)


def check_optimizer(file: TensorFile, optimizer: torch.optim.Optimizer, name: str) -> None:
    """Raise if the file cannot fit. Nothing changes."""
    if _decides_for_itself(optimizer):
        return
    if problems := optimizer_state.find_problems(file, optimizer):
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
            if is_stock and _can_restore_directly(file, optimizer):
                _restore_directly(file, optimizer)
            else:
                optimizer_handles.restore(file, optimizer, name, is_checked)
    except ValueError as error:
        if not is_torch_complaint(error):
            raise
        raise as_mismatch(file.path, name, error) from None


def _can_restore_directly(file: TensorFile, optimizer: torch.optim.Optimizer) -> bool:
    """Whether all state is flat, of numbers and separate dense tensors, for ordinary parameters."""
    entries = file.index["state"]
    numbers = [number for group in file.index["param_groups"] for number in group["params"]]
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not (
        set(map(type, parameters)).issubset(ORDINARY)
        and len(set(map(id, parameters))) == len(set(numbers)) == len(numbers)
        and entries.keys() <= set(numbers)
        and set(map(type, entries.values())) <= {dict}
    ):
        return False
    values = [value for entry in entries.values() for value in entry.values()]
    records = [value.record for value in values if type(value) is StoredTensor]
    return _VALUES.issuperset(map(type, values)) and len(set(records)) == len(records)


def _restore_directly(file: TensorFile, optimizer: torch.optim.Optimizer) -> None:
    """The file has to have passed the check."""
    groups = file.load(file.index["param_groups"])
    state, copies, places, wanted = _reuse_live_state(file, optimizer, groups)
    for (entry, key), tensor in zip(places, new_tensors(wanted), strict=True):
        copies.append((entry[key], tensor))
        entry[key] = tensor
    del places, wanted
    file.fill(copies)
    before = {"state": optimizer.state, "param_groups": optimizer.param_groups}
    with cleanup.on_failure(lambda: vars(optimizer).update(before)):
        # State under any other key than a parameter's number is taken as it is.
        optimizer.load_state_dict({"state": state, "param_groups": groups})


def _reuse_live_state(
    file: TensorFile, optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]
) -> tuple[dict[torch.Tensor, Any], list[Copy], list[tuple[Any, Any]], list[Wanted]]:
    """Return the new state, the copies into its live tensors, and where it lacks which.

    Whatever is not reused leaves the optimizer here, before anything is allocated.
    """
    entries = optimizer_state.without_blanks(file.index["state"], optimizer)
    reuse, uncast = Reuse(optimizer), uncast_keys(optimizer)
    state: dict[torch.Tensor, Any] = {}
    copies: list[Copy] = []
    places: list[tuple[Any, Any]] = []
    wanted: list[Wanted] = []
    intact = set()
    for saved, group in zip(groups, optimizer.param_groups, strict=True):
        is_capturable = saved.get("capturable")
        has_step_on_device = is_capturable or saved.get("fused")
        for number, parameter in zip(saved["params"], group["params"], strict=True):
            if number not in entries:
                continue
            entry = state[parameter] = entries[number].copy()
            old = optimizer.state.get(parameter)
            old = old if isinstance(old, dict) else {}
            cast = parameter.dtype if parameter.is_floating_point() else None
            home, reused = parameter.device, 0
            for key, stored in entry.items():
                if type(stored) is not StoredTensor:
                    reused += not isinstance(old.get(key, old), torch.Tensor | dict | list)
                    continue
                if key == "step":
                    dtype = torch.float32 if has_step_on_device else stored.dtype
                    device = home if has_step_on_device else CPU
                elif key in uncast:
                    dtype, device = stored.dtype, uncast_device(key, home, is_capturable)
                else:
                    dtype, device = cast or stored.dtype, home
                if key in old and reuse.take(live := old[key], stored, dtype, device):
                    entry[key] = live
                    copies.append((stored, live))
                    reused += 1
                else:
                    places.append((entry, key))
                    wanted.append((parameter, stored.shape, dtype, device))
            if reused == len(old):
                intact.add(id(parameter))
    for owner in [owner for owner in optimizer.state if id(owner) not in intact]:
        del optimizer.state[owner]
    return state, copies, places, wanted
