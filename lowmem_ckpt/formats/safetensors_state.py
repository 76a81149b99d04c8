"""A state dict as JSON, with a name in each tensor's place.

JSON's own values stand for themselves. Any other is an object whose first key names its kind.
"""

import base64
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats import limits, tree
from lowmem_ckpt.formats.layout import UnwritableError
from lowmem_ckpt.streaming.produced import Produced
from lowmem_ckpt.streaming.stored import StoredTensor

KEY = "lowmem_ckpt.state"

_json = json.JSONEncoder(separators=(",", ":")).encode
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_BYTES = {kind.__name__: kind for kind in (bytes, bytearray)}
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}

# The keys that lead to a value.
Place = tuple[Any, ...]


def dotted(place: Place) -> str:
    return str(place[0]) if len(place) == 1 else ".".join(map(str, place))


def unsupported(place: Place, what: str) -> UnwritableError:
    return UnwritableError(
        f"{repr(dotted(place)) if place else 'it'} is {what}, which safetensors cannot hold"
    )


def encode(value: Any, add_tensor: Callable[[Place, Any], str], place: Place = ()) -> str:
    """`add_tensor` returns the name under which the file will hold a tensor."""
    # Text at once: objects for `json.dumps` would take several hundred bytes for each tensor.
    kind = type(value)
    if kind is str:
        return _json(value)
    if kind is int:
        return str(value)
    if kind is Produced:
        return f'{{"tensor":{_json(add_tensor(place, value))}}}'
    if isinstance(value, torch.Tensor):
        tag = "Parameter" if kind is torch.nn.Parameter else "tensor"
        flags = ',"requires_grad":true' if value.requires_grad else ""
        return f'{{"{tag}":{_json(add_tensor(place, value))}{flags}}}'
    if value is None or kind is bool:
        return _json(value)
    if len(place) >= limits.MAX_NESTING:
        raise RecursionError
    if kind in _DICTS.values():
        pairs = []
        for key, item in value.items():
            inner = (*place, key)
            pairs.append(f"{encode(key, add_tensor, inner)},{encode(item, add_tensor, inner)}")
        listed = ",".join(pairs)
        del pairs
        attributes = getattr(value, "__dict__", None)
        extra = f',"attributes":{encode(attributes, add_tensor, place)}' if attributes else ""
        return f'{{"{kind.__name__}":[{listed}]{extra}}}'
    if kind is list or kind in _SEQUENCES.values():
        # The order of a set changes from one process to the next.
        ordered = sorted(value, key=repr) if kind in (set, frozenset) else value
        listed = ",".join(
            [encode(item, add_tensor, (*place, number)) for number, item in enumerate(ordered)]
        )
        return f"[{listed}]" if kind is list else f'{{"{kind.__name__}":[{listed}]}}'
    if isinstance(value, np.number | np.bool_) and type(value.item()) is not kind:
        return encode(value.item(), add_tensor, place)
    return _json(_encode_value(value, place))


def _encode_value(value: Any, place: Place) -> Any:
    kind = type(value)
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is complex:
        return {"complex": repr(value)}
    if kind in _BYTES.values():
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is torch.dtype or kind is torch.device:
        return {kind.__name__: str(value)}
    raise unsupported(place, f"of type {kind.__module__}.{kind.__qualname__}")


def decode(text: str, tensors: Mapping[str, StoredTensor]) -> Any:
    """Return the index. After an edit, the file's tensors count, and not those that are listed."""
    decoder = _Decoder(tensors)
    try:
        index = json.loads(text, object_hook=decoder.decode)
    except (ArithmeticError, LookupError, RuntimeError, StopIteration, TypeError, ValueError) as e:
        raise DamagedCheckpointError(f"{KEY} in its metadata is not well formed ({e!r})") from None
    if decoder.unused:
        index = index if isinstance(index, dict) else {}
        for name, stored in decoder.unused.items():
            index[name] = stored
    tree.count_values(index)
    if decoder.holes:
        raise limits.UnusableError(
            f"it lacks {next(iter(decoder.holes.values()))!r}, which {KEY} in its metadata needs"
        )
    return index


class _Hole:
    pass


class _Decoder:
    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors
        self.unused = dict(tensors)
        self._keys: dict[str, str] = {}
        self._versions: dict[int, Any] = {}
        # A stand-in for each tensor that was removed, until a dict drops it with its key.
        self.holes: dict[_Hole, str] = {}

    def decode(self, fields: dict[str, Any]) -> Any:
        kind = next(iter(fields))
        content = fields[kind]
        if kind == "tensor" and len(fields) == 1 and content in self.unused:
            return self.unused.pop(content)
        if kind in ("tensor", "Parameter"):
            return self._tensor(content, kind, bool(fields.get("requires_grad")))
        if kind in _DICTS:
            made: dict[Any, Any] = _DICTS[kind]()
            for key, value in zip(content[::2], content[1::2], strict=True):
                if type(value) is _Hole:
                    del self.holes[value]
                elif type(key) is str:
                    # A key is often a tensor's name too, or occurs in many dicts. One copy will do.
                    is_name = type(value) is StoredTensor and value.record.name == key
                    made[value.record.name if is_name else self._keys.setdefault(key, key)] = value
                else:
                    made[key] = value
            if "attributes" in fields:
                vars(made).update(fields["attributes"])
            if tree.is_version(made):
                return self._versions.setdefault(made["version"], made)
            return made
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](content)
        if kind in _BYTES:
            return _BYTES[kind](base64.b64decode(content, validate=True))
        return _VALUES[kind](content)

    def _tensor(self, name: str, kind: str, requires_grad: bool) -> Any:
        self.unused.pop(name, None)
        stored = self._tensors.get(name)
        if stored is None:
            hole = _Hole()
            self.holes[hole] = name
            return hole
        if kind == "Parameter":
            return tree.Call(torch.nn.Parameter, (stored, requires_grad), tensor=stored)
        if requires_grad:
            return tree.Call(torch.Tensor.requires_grad_, (stored,), tensor=stored)
        return stored


_VALUES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "dtype": _DTYPES.__getitem__,
    "device": torch.device,
}
