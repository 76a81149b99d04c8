"""What a save notes about an optimizer, beside its state dict.

The notes are an attribute of the dict, as a module's versions are. So every format keeps them, and
no loader meets a key that it does not know.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lowmem_ckpt.formats.tree import Place

_ATTRIBUTE = "lowmem_ckpt"


class Notes(NamedTuple):
    # A line "recoverable/path" for each parameter. One text is read sooner than thousands.
    names: str = ""
    # The number of parameters in each group.
    sizes: tuple[int, ...] = ()
    # The rest is only for optimizers that are not torch's. First, the dtype of each parameter.
    dtypes: str = ""
    # Those of the tensors that are not contiguous, by place, since not all formats have strides.
    strides: dict[str, tuple[int, ...]] = {}  # noqa: RUF012


def with_notes(state_dict: dict[Any, Any], notes: Notes) -> dict[Any, Any]:
    noted = OrderedDict(state_dict)
    vars(noted).update(getattr(state_dict, "__dict__", {}))
    setattr(noted, _ATTRIBUTE, {name: value for name, value in notes._asdict().items() if value})
    return noted


def notes_of(index: Any) -> Notes:
    """Whatever is not well formed counts as absent."""
    found = getattr(index, _ATTRIBUTE, None)
    if type(found) is not dict:
        return Notes()
    blanks = Notes()._asdict()
    notes = Notes(**{k: found[k] for k in blanks if type(found.get(k)) is type(blanks[k])})
    rows = [notes.sizes, *notes.strides.values()]
    is_sound = all(type(r) is tuple and all(type(n) is int and n >= 0 for n in r) for r in rows)
    return notes if is_sound else Notes()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def dtypes_of(optimizer: torch.optim.Optimizer) -> str:
    return " ".join(str(p.dtype).removeprefix("torch.") for p in parameters_of(optimizer))


def strides_of(state_dict: Any) -> dict[str, tuple[int, ...]]:
    return {
        repr(place): tensor.stride()
        for place, tensor in places_of(torch.Tensor, state_dict)
        if tensor.layout is torch.strided and not tensor.is_contiguous()
    }


def places_of(kind: type, value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield the values of exactly this class. No object is entered, as it may refer to itself."""
    if type(value) is kind:
        yield place, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places_of(kind, item, (*place, key))
