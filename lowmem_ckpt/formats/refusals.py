"""Tells from the index of a file that is being saved whether a load would refuse it, and why."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats import limits, pickle_machine, torch_writer, tree
from lowmem_ckpt.formats.drafts import Draft
from lowmem_ckpt.formats.torch_reader import TorchVocabulary
from lowmem_ckpt.formats.tree import Place, name_of
from lowmem_ckpt.streaming.stored import Record

# No tensor takes less of a pickle. One too short for too many has few enough instructions too.
_LEAST_TENSOR_BYTES = 16
_HARMLESS = frozenset([str, int, float, bool, type(None), torch.Tensor])


def refusal_of(state: Any, draft: Draft) -> str | None:
    """`draft` is that of `state`. This reads no tensor data."""
    cause = _parse(state, draft)
    for place, value in () if draft.is_plain else _leaves(state, (), set()):
        if isinstance(value, torch.Tensor) and value.is_meta:
            return (
                f"{name_of(place)} is on the meta device, so the file has no data for it, and "
                "fits only a model that has none either. Save the model before you offload it, or "
                "remove the offloading hooks first"
            )
        is_suspect = cause and (type(value) not in _HARMLESS or getattr(value, "__dict__", None))
        if is_suspect and (own := _parse(value, torch_writer.draft(value))):
            return (
                f"{name_of(place)} is of type {type(value).__qualname__}: {own}. That may take "
                "several names. It is simpler to put tensors and plain values into the state dict"
            )
    return cause


def _parse(state: Any, draft: Draft) -> str | None:
    """Ask the load's own parser, unless only the nesting can be at fault, which is quicker."""
    try:
        if len(draft.contents) > limits.MAX_TENSORS:
            raise limits.beyond("tensors", limits.MAX_TENSORS)
        if len(draft.pickle) > limits.MAX_INDEX_BYTES:
            raise limits.beyond("bytes in its index", limits.MAX_INDEX_BYTES)
        if draft.is_plain and len(draft.pickle) < _LEAST_TENSOR_BYTES * limits.MAX_TENSORS:
            tree.count_values(state)
        else:
            vocabulary = TorchVocabulary(lambda key, size: Record(key, 0, size), swapped=False)
            pickle_machine.parse(draft.pickle, 0, vocabulary, vocabulary.learn)
    except CheckpointError as error:
        return str(error).rstrip(".")
    return None


def _leaves(value: Any, place: Place, seen: set[int]) -> Iterator[tuple[Place, Any]]:
    """A container of any other class is a leaf, since that class may be what is refused."""
    if type(value) not in (dict, OrderedDict, list, tuple):
        yield place, value
    elif id(value) not in seen and len(place) < limits.MAX_NESTING:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*place, key), seen)
