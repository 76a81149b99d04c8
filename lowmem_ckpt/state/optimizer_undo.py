"""What an optimizer goes back to when its load fails or is interrupted."""

import copy
from collections.abc import Iterator
from typing import Any

import torch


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
