"""Restores an optimizer in place, through its own `load_state_dict`.

The optimizer casts handles, which costs nothing and tells us where each tensor belongs. Then
each handle gives way to the live tensor that it replaced, or to a new one, and all are filled.
"""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats.dcp.chunks import PlainRecord
from lowmem_ckpt.formats.dcp.dtensors import copy_own_part, is_dtensor, local_tensor
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Call, as_stored_tensor, substitute
from lowmem_ckpt.state import optimizer_check
from lowmem_ckpt.state.handles import Content, Handle, Loading, can_stream_into
from lowmem_ckpt.state.loaders import has_own_loader, load_strictly
from lowmem_ckpt.state.mismatch import as_mismatch, is_torch_complaint, mismatch
from lowmem_ckpt.state.sharded import new_state
from lowmem_ckpt.streaming.memory import allocate
from lowmem_ckpt.streaming.stored import contiguous_stride, is_dense

logger = logging.getLogger(__name__)

# torch's loader casts these to the parameter's dtype, though `step()` made them in another.
# Training would then not go on bit for bit.
_UNCAST = {"ASGD": ("eta", "mu"), "NAdam": ("mu_product",)}


def _decides_for_itself(optimizer: torch.optim.Optimizer) -> bool:
    return has_own_loader(
        optimizer, torch.optim.Optimizer
    ) or torch_private.has_optimizer_pre_hooks(optimizer)


def _first_post_hook(optimizer: torch.optim.Optimizer, hook: Any) -> Any:
    try:
        return optimizer.register_load_state_dict_post_hook(hook, prepend=True)
    except AttributeError:  # A wrapper that never called `Optimizer.__init__`.
        return contextlib.nullcontext()


def check_optimizer(file: TensorFile, optimizer: torch.optim.Optimizer, name: str) -> None:
    """Raise if the file cannot fit. Nothing changes."""
    if _decides_for_itself(optimizer):
        return
    if problems := optimizer_check.find_problems(file, optimizer):
        raise mismatch(file.path, name, problems)


def restore_optimizer(file: TensorFile, optimizer: torch.optim.Optimizer, name: str) -> None:
    """Allocates only the state that the optimizer lacks, where it will live."""
    restore = _Restore(file, optimizer, name)
    try:
        restore.loading.run(restore.load)
    except ValueError as error:
        if not is_torch_complaint(error):
            raise
        raise as_mismatch(file.path, name, error) from None


class _Restore:
    def __init__(self, file: TensorFile, optimizer: torch.optim.Optimizer, name: str) -> None:
        self.loading = Loading(file, lazy_casts=True)
        self._file = file
        self._optimizer = optimizer
        self._name = name
        self._old_state: dict[Any, Any] = dict(getattr(optimizer, "state", {}))
        self._old_groups = optimizer.param_groups
        self._can_undo = True
        # What a hook makes of the file's state can only be checked afterwards.
        self._check_again = _decides_for_itself(optimizer)

    def load(self) -> None:
        optimizer = self._optimizer
        with torch_private.outside_modes():
            state_dict = self._with_handles()
        try:
            # Post-hooks and overrides should see the final tensors.
            with _first_post_hook(optimizer, self._settle_unless_more_is_to_come):
                load_strictly(optimizer, state_dict)
            # An override may have put further handles there, or never have reached the hook.
            if has_own_loader(optimizer, torch.optim.Optimizer):
                self._settle()
        except BaseException:
            if self._can_undo and hasattr(optimizer, "state"):
                optimizer.state.clear()
                optimizer.state.update(self._old_state)
                optimizer.param_groups = self._old_groups
            raise

    def _with_handles(self) -> Any:
        def replace(node: Any) -> Any:
            if stored := as_stored_tensor(node):
                return self.loading.handle(stored)
            if type(node) is Call and node.function is not torch.device:
                path = self._file.path
                logger.info("A value in %s cannot be streamed, so it is loaded onto the CPU.", path)
            return self._file.load(node)

        index = self._file.index
        if not optimizer_check.is_state_dict(index):
            return substitute(index, replace, {})
        groups = self._file.load(index["param_groups"])
        state_dict = substitute({**index, "param_groups": None}, replace, {})
        state_dict["param_groups"] = groups
        if optimizer_check.torch_name(self._optimizer) not in (None, "SGD"):
            # Two-stage recipes load such a file into Adam, and switch before the first step.
            state_dict["state"] = {
                number: state
                for number, state in state_dict["state"].items()
                if not (isinstance(state, dict) and state and optimizer_check.is_blank(state))
            }
        return state_dict

    def _settle_unless_more_is_to_come(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self._optimizer:
            return  # A wrapper has handed our hook on to the optimizer inside it.
        if not has_own_loader(optimizer, torch.optim.Optimizer):
            self._settle()
        elif not any(self._problems()):  # The rest of the override may put them right.
            self._settle()
            self._old_state = {
                owner: copy.copy(state) if type(state) is dict else None
                for owner, state in optimizer.state.items()
            }

    def _settle(self) -> None:
        """Put real tensors in place of the handles in the optimizer's state, and fill them."""
        with torch_private.outside_modes():
            if self._check_again and (problems := list(self._problems())):
                raise mismatch(self._file.path, self._name, problems)
            self._can_undo = False
            slots = list(self._slots())
            targets = self._reusable_tensors(slots)
            # Whatever is not reused goes before anything is allocated.
            self._old_state.clear()
            copies = []
            for slot in slots:
                content = slot.content
                if content not in targets:
                    usable = None if _lacks_sharding(slot) else content.value
                    targets[content] = _new_tensor(slot) if usable is None else usable
                target = slot.container[slot.key] = targets[content]
                if content.value is None:
                    copies.append((content.stored, target))
                elif content.value is not target:
                    copy_own_part(target.detach(), content.value)
                content.value = target
            self._file.fill(copies)

    def _problems(self) -> Iterator[str]:
        optimizer = self._optimizer
        check = optimizer_check.StateCheck(self._file, optimizer, self._old_state)
        members = [(p, group) for group in optimizer.param_groups for p in group["params"]]
        for number, (parameter, group) in enumerate(members):
            state = getattr(optimizer, "state", {}).get(parameter, {})
            yield from check.problems(number, parameter, state, group)

    def _slots(self) -> Iterator["Slot"]:
        optimizer = self._optimizer
        uncast = _UNCAST.get(optimizer_check.torch_name(optimizer) or "", ())
        capturable = {
            p
            for group in optimizer.param_groups
            if group.get("capturable")
            for p in group["params"]
        }
        for owner, state in getattr(optimizer, "state", {}).items():
            for slot in _find_handles(state, self._old_state.get(owner), owner):
                if slot.key in uncast and slot.content.value is None:
                    slot.content.dtype = slot.content.stored.dtype
                    if slot.key == "mu_product" and owner not in capturable:
                        slot.content.device = torch.device("cpu")
                yield slot

    def _reusable_tensors(self, slots: list["Slot"]) -> dict[Content, torch.Tensor]:
        """Choose the live tensors to overwrite."""
        # State may alias a parameter, a gradient or other state, which must not change with it.
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        taken = {_identity(t) for p in parameters for t in (p, p.grad) if _is_plain(t)}
        targets = {}
        for slot in slots:
            live, slot.live = slot.live, None
            if (
                _is_plain(live)
                and slot.content not in targets
                and live.shape == slot.content.stored.shape
                and live.device == slot.content.device
                and _can_hold(live.dtype, slot.content)
                and (identity := _identity(live)) not in taken
            ):
                taken.add(identity)
                targets[slot.content] = live
        return targets


class Slot:
    """A place in the optimizer's state that holds a handle, and what it held before."""

    __slots__ = ("container", "content", "key", "live", "owner")

    def __init__(self, container: Any, key: Any, live: Any, owner: Any) -> None:
        self.container = container
        self.key = key
        self.content: Content = container[key].content
        self.live = live
        self.owner = owner


def _find_handles(container: Any, old: Any, owner: Any) -> Iterator[Slot]:
    """Handles in anything but dicts and lists are left to become new tensors."""
    if isinstance(container, dict):
        items, before = list(container.items()), old if isinstance(old, dict) else {}
    elif isinstance(container, list):
        items = list(enumerate(container))
        before = dict(enumerate(old)) if type(old) is list else {}
    else:
        return
    for key, value in items:
        if type(value) is Handle:
            yield Slot(container, key, before.get(key), owner)
        else:
            yield from _find_handles(value, before.get(key), owner)


def _can_hold(live: torch.dtype, content: Content) -> bool:
    """The optimizer chose the live dtype, so it stands, unless it would lose what was saved."""
    saved = content.stored.dtype
    are_floats = live.is_floating_point and saved.is_floating_point
    return live in (content.dtype, saved) or (are_floats and live.itemsize > saved.itemsize)


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and can_stream_into(value)
        and is_dense(local_tensor(value))
    )


def _identity(tensor: torch.Tensor) -> object:
    # Some devices have no addresses.
    return local_tensor(tensor).data_ptr() or (id(tensor),)


def _lacks_sharding(slot: Slot) -> bool:
    """The state of a DTensor is made of DTensors too, but for counters such as `step`."""
    stored = slot.content.stored
    if not is_dtensor(slot.owner) or slot.key == "step" or is_dtensor(slot.content.value):
        return False
    # State of another shape than its parameter's could be either, so it becomes what it was.
    was_plain = not stored.shape or isinstance(stored.record, PlainRecord)
    return stored.shape == slot.owner.shape or not was_plain


def _new_tensor(slot: Slot) -> torch.Tensor:
    shape = slot.content.stored.shape
    if _lacks_sharding(slot):
        return new_state(slot.owner, shape, slot.content.dtype)
    # Fused kernels assume that state is laid out like its parameter.
    if _is_plain(slot.owner) and slot.owner.shape == shape:
        stride = slot.owner.stride()
    else:
        stride = contiguous_stride(shape)
    return allocate(shape, stride, slot.content.dtype, slot.content.device)
