"""A state dict under the flat keys that DCP gives it, with each tied tensor once."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats.dcp.dtensors import is_dtensor, local_tensor

KeyPath = tuple[str | int, ...]


class FlatState:
    """Making one uses no collective, and raises for all that this rank cannot save."""

    def __init__(self, state_dict: Mapping[Any, Any]) -> None:
        self._state_dict = state_dict
        self.paths: dict[str, KeyPath] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        # The key in `tensors` for each key of a tensor: its own, or the first that it is tied to.
        self.stored_as: dict[str, str] = {}
        # Whatever else there is. DCP pickles each in one piece.
        self.values: dict[str, Any] = {}
        self._first_keys: dict[object, tuple[str, object]] = {}
        self._visit((), self._state_dict)

    def outline(self) -> str:
        """Equal on ranks that hold shards of the same tensors."""
        sharded = [
            (key, first, tuple(tensor.shape), tensor.dtype)
            for key, first in sorted(self.stored_as.items())
            if is_dtensor(tensor := self.tensors[first])
        ]
        return hashlib.sha256(repr((sharded, sorted(self.stored_as))).encode()).hexdigest()

    def with_stand_ins(self, stand_ins: Mapping[str, Any]) -> Any:
        """Copy the state dict, with another value for each key of `tensors`."""
        by_path = {self.paths[key]: stand_ins[first] for key, first in self.stored_as.items()}
        return _replaced((), self._state_dict, by_path)

    def _visit(self, path: KeyPath, value: Any) -> None:
        if (children := _children(value)) is not None:
            for step, child in children:
                self._visit((*path, step), child)
            return
        key = ".".join(map(str, path))
        if self.paths.setdefault(key, path) is not path:
            raise ValueError(f"Two entries of the state dict are both {key!r} once it is flat.")
        local = local_tensor(value)
        if _is_ordinary(local):
            storage = local.untyped_storage()
            layout = (local.storage_offset(), local.shape, local.stride(), local.dtype, value.shape)
            identity = id(storage), layout, local.is_conj(), local.is_neg()
            first, _ = self._first_keys.setdefault(identity, (key, storage))
            self.tensors.setdefault(first, value)
            self.stored_as[key] = first
        elif is_dtensor(value):
            kind = "on the meta device" if local.is_meta else f"a {type(local).__name__}"
            raise CheckpointError(f"{key} cannot be saved, since its shard is {kind}.")
        else:
            self.values[key] = value


def holds_dtensor(value: Any) -> bool:
    # A state can contain itself. The writer has the error for that.
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if not isinstance(value, Mapping | list | tuple):
            if is_dtensor(value):
                return True
        elif id(value) not in seen:
            seen[id(value)] = value
            pending += value.values() if isinstance(value, Mapping) else value
    return False


def _children(value: Any) -> list[tuple[str | int, Any]] | None:
    """None for what DCP keeps in one piece. That includes any tuple, but a shard has to get out."""
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list):
        nested = (item for item in value if isinstance(item, Mapping | list))
        if any(map(torch.is_tensor, value)) or any(_children(item) is not None for item in nested):
            return list(enumerate(value))
    is_sequence = isinstance(value, list | tuple)
    return list(enumerate(value)) if is_sequence and holds_dtensor(value) else None


def _replaced(path: KeyPath, value: Any, stand_ins: Mapping[KeyPath, Any]) -> Any:
    if (children := _children(value)) is None:
        return stand_ins.get(path, value)
    items = [_replaced((*path, step), child, stand_ins) for step, child in children]
    if not isinstance(value, Mapping):
        return tuple(items) if isinstance(value, tuple) else items
    # A copy keeps the versions that a module attaches to its state dict.
    result = copy.copy(value) if isinstance(value, dict) else {}
    for key, item in zip(value, items, strict=True):
        result[key] = item
    return result


def _is_ordinary(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )
