"""Checks an optimizer against a file, and restores it in place."""

import contextlib
import copy
import functools
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lowmem_ckpt import cleanup, torch_private
from lowmem_ckpt.formats.dcp.dtensors import copy_own_part, is_dtensor
from lowmem_ckpt.formats.dcp.index import PlainRecord
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Call, as_stored_tensor, substitute
from lowmem_ckpt.state import optimizer_state
from lowmem_ckpt.state.handles import Content, Handle, Loading
from lowmem_ckpt.state.mismatch import (
    OTHER_OPTIMIZER,
    REBUILD,
    as_mismatch,
    is_torch_complaint,
    mismatch,
)
from lowmem_ckpt.state.module_check import has_own_loader, load_strictly
from lowmem_ckpt.state.optimizer_state import (
    CPU,
    ORDINARY,
    Forms,
    Reuse,
    Wanted,
    new_tensors,
    uncast_device,
    uncast_keys,
)
from lowmem_ckpt.state.sharded import new_state, require_support
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.stored import StoredTensor

_VALUES = frozenset([StoredTensor, int, float, bool, type(None)])
_NO_STATE: Mapping[Any, Any] = {}

logger = logging.getLogger(__name__)


def _decides_for_itself(optimizer: torch.optim.Optimizer) -> bool:
    return has_own_loader(
        optimizer, torch.optim.Optimizer
    ) or torch_private.has_optimizer_pre_hooks(optimizer)


def check_optimizer(file: TensorFile, optimizer: torch.optim.Optimizer, name: str) -> None:
    """Raise if the file cannot fit. Nothing changes."""
    require_support(optimizer)
    if _decides_for_itself(optimizer):
        return
    if problems := optimizer_state.find_problems(file, optimizer):
        raise mismatch(file.path, name, problems, f"{REBUILD} {OTHER_OPTIMIZER}")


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
                _restore_through_handles(file, optimizer, name, is_checked)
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
    """The file has to have passed the check.

    That loader only casts, which is done here as the tensors are chosen. It gets them once they are
    filled, so until then a fresh optimizer has no state.
    """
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
    forms = Forms(file, optimizer)
    reuse, uncast = Reuse([optimizer], forms), uncast_keys(optimizer)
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
            is_cast = parameter.is_floating_point() and not forms.keeps_dtypes
            cast = parameter.dtype if is_cast else None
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
                live = reuse.take(old[key], stored, dtype, device) if key in old else None
                if live is not None:
                    entry[key] = live
                    copies.append((stored, live))
                    reused += 1
                else:
                    places.append((entry, key))
                    wanted.append((forms.stride(parameter, stored), stored.shape, dtype, device))
            if reused == len(old):
                intact.add(id(parameter))
    for owner in [owner for owner in optimizer.state if id(owner) not in intact]:
        del optimizer.state[owner]
    return state, copies, places, wanted


class Undo:
    """The groups and the state that some optimizers had. A fresh one goes back to none.

    Tensors are not copied, so those that a load has overwritten stay as they then are.
    """

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        # torch's loader replaces both. Through `vars`, since a wrapper's may be properties.
        self._attributes: list[tuple[torch.optim.Optimizer, dict[str, Any]]] = [
            (o, {name: vars(o)[name] for name in ("state", "param_groups") if name in vars(o)})
            for o in optimizers
        ]
        # A loader of the user's may write into the old containers instead.
        states = [found["state"] for _, found in self._attributes if "state" in found]
        self._states = [(state, copy_of(state)) for state in states]

    def keep_only(self, ids: set[int]) -> None:
        """Give up the state of each parameter that has a tensor other than those of `ids`."""
        in_use = {id(vars(optimizer).get("state")) for optimizer, _ in self._attributes}
        for state, entries in self._states:
            for owner, entry in list(entries.items()):
                if not ids.issuperset(map(id, tensors_in(entry))):
                    del entries[owner]
            if id(state) not in in_use:
                state.clear()

    def apply(self) -> None:
        for state, entries in self._states:
            state.clear()
            state.update(entries)
        for optimizer, attributes in self._attributes:
            vars(optimizer).update(attributes)


def copy_of(state: Any) -> dict[Any, Any]:
    return {o: copy.copy(entry) if isinstance(entry, dict) else entry for o, entry in state.items()}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def with_inner(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """The optimizer, and those that it wraps: as attributes, or in a list or a dict of them."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, dict | list | tuple) else [value]:
                if isinstance(item, torch.optim.Optimizer) and item not in found:
                    found.append(item)
    return found


def _restore_through_handles(
    file: TensorFile, optimizer: torch.optim.Optimizer, name: str, is_checked: bool
) -> None:
    """Unless `is_checked`, what the optimizer makes of the file's state is checked on the way.

    The optimizer casts handles, which costs nothing and tells us where each tensor belongs. Then
    each handle gives way to the live tensor that it replaced, or to a new one, and all are filled.
    """
    load = _Restore(file, optimizer, name, is_checked)
    load.loading.run(load.load, load.undo.apply)


def _first_post_hook(optimizer: torch.optim.Optimizer, hook: Any) -> Any:
    try:
        return optimizer.register_load_state_dict_post_hook(hook, prepend=True)
    except AttributeError:  # A wrapper that never called `Optimizer.__init__`.
        return contextlib.nullcontext()


class _Restore:
    def __init__(
        self, file: TensorFile, optimizer: torch.optim.Optimizer, name: str, is_checked: bool
    ) -> None:
        self._forms = Forms(file, optimizer)
        self.loading = Loading(file, lazy_casts=True, keeps_dtypes=self._forms.keeps_dtypes)
        self._file = file
        self._optimizer = optimizer
        self._name = name
        self._is_checked = is_checked
        self._optimizers = with_inner(optimizer)
        self._old_states = self._copy_states()
        self.undo = Undo(self._optimizers)

    def _copy_states(self) -> list[dict[Any, Any]]:
        return [copy_of(_state_of(optimizer)) for optimizer in self._optimizers]

    def load(self) -> None:
        optimizer = self._optimizer
        with torch_private.outside_modes():
            state_dict = self._with_handles()
        # Post-hooks and overrides should see the final tensors.
        hook = self._settle_unless_more_is_to_come
        with (
            cleanup.on_failure(lambda: torch_private.drop_post_hook(self._optimizers, hook)),
            _first_post_hook(optimizer, hook),
        ):
            load_strictly(optimizer, state_dict)
        # An override may have put further handles there, or never have reached the hook.
        if has_own_loader(optimizer, torch.optim.Optimizer):
            self._settle()

    def _with_handles(self) -> Any:
        def replace(node: Any) -> Any:
            if stored := as_stored_tensor(node):
                return self.loading.handle(stored, self._forms.layouts.get(stored))
            if type(node) is Call and node.function is not torch.device:
                path = self._file.path
                logger.info("A value in %s cannot be streamed, so it is loaded onto the CPU.", path)
            return self._file.load(node)

        index = self._file.index
        if not optimizer_state.is_state_dict(index):
            return substitute(index, replace, {})
        groups = self._file.load(index["param_groups"])
        state_dict = substitute({**index, "param_groups": None}, replace, {})
        state_dict["param_groups"] = groups
        state_dict["state"] = optimizer_state.without_blanks(state_dict["state"], self._optimizer)
        return state_dict

    def _settle_unless_more_is_to_come(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self._optimizer:
            return  # A wrapper has handed our hook on to the optimizer inside it.
        if not has_own_loader(optimizer, torch.optim.Optimizer):
            self._settle()
        elif not any(self._problems()):  # The rest of the override may put them right.
            self._settle()
            self._old_states = self._copy_states()

    def _settle(self) -> None:
        """Put real tensors in place of the handles in the optimizer's state, and fill them."""
        with torch_private.outside_modes():
            if not self._is_checked and (problems := list(self._problems())):
                raise mismatch(self._file.path, self._name, problems)
            slots = list(self._slots())
            targets = self._reusable_tensors(slots)
            # Whatever is not reused goes before anything is allocated.
            self._old_states = [{} for _ in self._optimizers]
            in_use = [*targets.values(), *tensors_in(list(map(_state_of, self._optimizers)))]
            self.undo.keep_only(set(map(id, in_use)))
            del in_use
            copies = []
            for slot in slots:
                content = slot.content
                if content not in targets:
                    usable = None if _lacks_sharding(slot) else content.value
                    targets[content] = _new_tensor(slot, self._forms) if usable is None else usable
                target = slot.container[slot.key] = targets[content]
                if content.value is None:
                    copies.append((content.stored, target))
                elif content.value is not target:
                    copy_own_part(target.detach(), content.value)
                content.value = target
            self._file.fill(copies)

    def _problems(self) -> Iterator[str]:
        optimizer = self._optimizer
        check = optimizer_state.StateCheck(self._file, optimizer, self._old_states[0])
        groups = getattr(optimizer, "param_groups", ())
        members = [(p, group) for group in groups for p in group["params"]]
        for number, (parameter, group) in enumerate(members):
            state = _state_of(optimizer).get(parameter, {})
            yield from check.problems(number, parameter, state, group)

    def _slots(self) -> Iterator["Slot"]:
        # A wrapper's state may be that of the optimizer inside it, which knows more about it.
        pairs = zip(self._optimizers, self._old_states, strict=True)
        for optimizer, old_state in {id(_state_of(o)): (o, old) for o, old in pairs}.values():
            yield from _slots_of(optimizer, old_state)

    def _reusable_tensors(self, slots: list["Slot"]) -> dict[Content, torch.Tensor]:
        """Choose the live tensors to overwrite."""
        reuse = Reuse(self._optimizers, self._forms)
        targets = {}
        for slot in slots:
            content, live, slot.live = slot.content, slot.live, None
            if content not in targets:
                kind = content.dtype, content.device, content.has_default_dtype
                if (target := reuse.take(live, content.stored, *kind)) is not None:
                    targets[content] = target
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


def _state_of(optimizer: torch.optim.Optimizer) -> Mapping[Any, Any]:
    """A wrapper may have none."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, Mapping) else _NO_STATE


def _slots_of(optimizer: torch.optim.Optimizer, old_state: Mapping[Any, Any]) -> Iterator[Slot]:
    uncast, groups = uncast_keys(optimizer), getattr(optimizer, "param_groups", ())
    capturable = {p for group in groups if group.get("capturable") for p in group["params"]}
    for owner, state in _state_of(optimizer).items():
        for slot in _find_handles(state, old_state.get(owner), owner):
            content = slot.content
            if slot.key in uncast and content.value is None:
                content.dtype = content.stored.dtype
                content.device = uncast_device(slot.key, content.device, owner in capturable)
            yield slot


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


def _lacks_sharding(slot: Slot) -> bool:
    """The state of a DTensor is made of DTensors too, but for counters such as `step`."""
    stored = slot.content.stored
    if not is_dtensor(slot.owner) or slot.key == "step" or is_dtensor(slot.content.value):
        return False
    # State of another shape than its parameter's could be either, so it becomes what it was.
    was_plain = not stored.shape or isinstance(stored.record, PlainRecord)
    return stored.shape == slot.owner.shape or not was_plain


def _new_tensor(slot: Slot, forms: Forms) -> torch.Tensor:
    shape, stride = slot.content.stored.shape, forms.stride(slot.owner, slot.content.stored)
    if _lacks_sharding(slot):
        return new_state(slot.owner, shape, slot.content.dtype)
    return new_tensors([(stride, shape, slot.content.dtype, slot.content.device)])[0]
