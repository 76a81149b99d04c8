"""Plain data: its fingerprint, and a form that is stored as JSON and bytes, with no pickle."""

import builtins
import collections
import contextlib
import enum
import itertools
import marshal
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.brain import private, snapshots
from lowmem_ckpt.brain.snapshots import NotPlainError

SCALARS = frozenset([type(None), bool, int, float, str])
_SETS = (set, frozenset)
_SEQUENCES = (list, tuple, collections.deque, torch.Size, *_SETS)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
CONTAINERS = {kind: kind.__name__ for kind in (*_SEQUENCES, *_MAPPINGS)}
_BY_NAME: dict[str, Any] = {name: kind for kind, name in CONTAINERS.items()}
_LEAVES = (bytes, complex, range, np.generic, np.ndarray, enum.Enum, torch.dtype)
_MUTABLE = frozenset([list, set, collections.deque, torch.Tensor, np.ndarray, *_MAPPINGS])
_FACTORIES = (int, float, list, dict, set, str)

_SAMPLES, _MANY_SAMPLES = 32, 32768
_MAX_DEPTH = 16
# Up to these sizes every item or byte counts for a fingerprint, and beyond them a sample.
_ALL_TYPES, _ALL_ITEMS, _ALL_BYTES = 1000, 1024 * 1024, 4 * 1024 * 1024
_ALL_BYTES_ON_DEVICE = 256 * 1024
# What is counted against a budget. A tensor takes long to store, however small.
_ITEM_SIZE, _TENSOR_SIZE = 8, 512


class Mark(NamedTuple):
    # The same for an equal value in another process.
    text: str
    # Tells more changes, within one process.
    local: int = 0
    # An estimate, in bytes.
    size: int = _ITEM_SIZE


def is_plain_type(kind: type) -> bool:
    return (
        kind in SCALARS or kind in CONTAINERS or kind is torch.Tensor or issubclass(kind, _LEAVES)
    )


def is_plain(value: Any) -> bool:
    with contextlib.suppress(NotPlainError):
        return bool(mark_of(value))
    return False


def mark_of(value: Any, samples: int = _SAMPLES, depth: int = 0) -> Mark:
    kind = type(value)
    if kind in SCALARS:
        text = ascii(value)
        return Mark(text) if len(text) < 80 else Mark(f"str {_crc(text)}", 0, len(text))
    if kind in CONTAINERS and depth < _MAX_DEPTH:
        return _mark_container(value, samples, depth) if value else Mark(kind.__name__)
    if kind is torch.Tensor:
        return mark_tensor(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        step = 1 if value.nbytes <= _ALL_BYTES else value.size // 4096 + 1
        data = value.tobytes() if step == 1 else value.flat[::step].tobytes()
        text = f"ndarray {value.dtype} {list(value.shape)} {zlib_ng.crc32(data)}"
        return Mark(text, 0, value.nbytes + _TENSOR_SIZE)
    if kind is bytes:
        return Mark(f"bytes {len(value)} {zlib_ng.crc32(value[:_ALL_BYTES])}", 0, len(value))
    if isinstance(value, _LEAVES) and not isinstance(value, np.ndarray):
        return Mark(ascii(value))
    raise NotPlainError(kind.__name__)


def mark_tensor(tensor: torch.Tensor, limit: int | None = None) -> Mark:
    """Of more than `limit` bytes, this takes a sample. It allocates next to nothing."""
    if not _is_dense(tensor):
        raise NotPlainError(type(tensor).__name__)
    limit = limit or (_ALL_BYTES if tensor.is_cpu else _ALL_BYTES_ON_DEVICE)
    part, version = tensor.detach(), 0
    if tensor.nbytes > limit:
        version, wanted = private.version_of(tensor), min(4096, limit // tensor.itemsize)
        if part.is_contiguous():
            part = part.view(-1)[:: (part.numel() // wanted) | 1]
        while part.numel() > 2 * wanted:
            longest = max(range(part.dim()), key=part.shape.__getitem__)
            part = part[(slice(None),) * longest + (slice(None, None, 2),)]
    text = f"Tensor {tensor.dtype} {list(tensor.shape)} {zlib_ng.crc32(_bytes_of(part))}"
    return Mark(text, version, tensor.nbytes + _TENSOR_SIZE)


def _is_dense(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        and not (tensor.numel() and tensor.untyped_storage().nbytes() == 0)
    )


def _bytes_of(tensor: torch.Tensor) -> Any:
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return values.view(-1).view(torch.uint8).numpy()


def _mark_container(value: Any, samples: int, depth: int) -> Mark:
    count, is_mapping = len(value), isinstance(value, dict)
    items = value.values() if is_mapping else value
    if count <= _ALL_TYPES:
        kinds = {*map(type, value), *map(type, items)}
        if odd := [kind for kind in kinds if not is_plain_type(kind)]:
            raise NotPlainError(odd[0].__name__)
        if kinds <= SCALARS:
            text = ascii(sorted(map(ascii, value)) if isinstance(value, _SETS) else value)
            return Mark(f"{type(value).__name__} [{count}] {_crc(text)}", 0, len(text))
    chosen = _sample(items, count, samples) + (_sample(value, count, 4) if is_mapping else [])
    marks = [mark_of(item, max(4, samples // len(chosen)), depth + 1) for item in chosen]
    size = sum(mark.size for mark in marks) * count // min(count, len(marks))
    local = hash(tuple(mark.local for mark in marks))
    if count > samples and depth < 2:
        with contextlib.suppress(TypeError, ValueError):
            if {*map(type, chosen)} <= SCALARS:
                local ^= hash(tuple(_sample(items, count, _MANY_SAMPLES)))
            elif size <= _ALL_ITEMS:
                local ^= zlib_ng.crc32(marshal.dumps(value, 2))
    # The order of a set differs from process to process.
    crc = 0 if isinstance(value, _SETS) else _crc(" ".join(mark.text for mark in marks))
    return Mark(f"{type(value).__name__} [{count}] {crc}", local, size)


def _sample(items: Iterable[Any], count: int, wanted: int) -> list[Any]:
    step = -(-count // wanted)
    if isinstance(items, list | tuple):
        return list(items[::-step])
    if (
        count > _MANY_SAMPLES and wanted < _MANY_SAMPLES and not isinstance(items, _SETS)
    ):  # To step through takes too long.
        ends = items, reversed(items)  # type: ignore[call-overload]
        return [item for end in ends for item in itertools.islice(end, wanted // 2)]
    return list(itertools.islice(items, 0, None, step))


def _crc(text: str) -> int:
    return zlib_ng.crc32(text.encode())


def encode(value: Any, data: bytearray, depth: int = 0) -> Any:
    """Return what JSON can hold. The bytes of arrays and tensors are added to `data`."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind in CONTAINERS and depth < _MAX_DEPTH:

        def each(items: Iterable[Any]) -> list[Any]:
            listed = list(items)
            is_flat = {*map(type, listed)} <= SCALARS
            return listed if is_flat else [encode(item, data, depth + 1) for item in listed]

        if kind is list:
            return each(value)
        encoded = {"is": CONTAINERS[kind], "items": each(value)}
        if kind in _MAPPINGS:
            encoded["values"] = each(value.values())
        if getattr(value, "default_factory", None) in _FACTORIES:
            encoded["factory"] = value.default_factory.__name__
        elif kind is collections.defaultdict and depth:
            raise NotPlainError("defaultdict")
        return {**encoded, "maxlen": value.maxlen} if kind is collections.deque else encoded
    start = len(data)
    if kind is torch.Tensor and _is_dense(value):
        data += memoryview(_bytes_of(value))
        return {
            "is": "tensor",
            "at": [start, len(data)],
            "dtype": str(value.dtype),
            "shape": list(value.shape),
            "device": None if value.is_cpu else snapshots.device_offset(value.device),
            "is_trained": value.requires_grad and value.is_leaf,
        }
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
        data += value.tobytes()
        shape = list(value.shape) if kind is np.ndarray else None
        return {"is": "numpy", "at": [start, len(data)], "dtype": value.dtype.str, "shape": shape}
    if kind is bytes:
        data += value
        return {"is": "bytes", "at": [start, len(data)]}
    if isinstance(value, enum.Enum) and _enum(kind.__module__, kind.__qualname__) is kind:
        return {"is": "enum", "items": [kind.__module__, kind.__qualname__, value.name]}
    if kind is torch.dtype:
        return {"is": "dtype", "dtype": str(value)}
    if kind in (complex, range):
        parts = (
            [value.real, value.imag] if kind is complex else [value.start, value.stop, value.step]
        )
        return {"is": kind.__name__, "items": parts}
    raise NotPlainError(kind.__name__)


def decode(encoded: Any, data: memoryview, home: torch.device | None) -> Any:
    """Tensors that were on a device go to `home` or beside it. Without one, all stay on the CPU."""
    if type(encoded) is list:
        is_flat = {*map(type, encoded)} <= SCALARS
        return encoded[:] if is_flat else [decode(item, data, home) for item in encoded]
    if type(encoded) is not dict:
        return encoded
    name, items = encoded["is"], decode(encoded.get("items"), data, home)
    raw = bytearray(data[slice(*encoded["at"])]) if "at" in encoded else bytearray()
    if name == "tensor":
        tensor = torch.empty(encoded["shape"], dtype=_dtype(encoded["dtype"]), device="cpu")
        memoryview(tensor.view(-1).view(torch.uint8).numpy())[:] = raw  # type: ignore[arg-type]
        if home and encoded["device"] is not None:
            tensor = tensor.to(snapshots.beside(home, encoded["device"]))
        return tensor.requires_grad_(encoded["is_trained"])
    if name == "numpy":
        array = np.frombuffer(raw, encoded["dtype"])
        return array[0] if encoded["shape"] is None else array.reshape(encoded["shape"])
    if name == "enum":
        return _enum(*items[:2])[items[2]]
    if name == "dtype":
        return _dtype(encoded["dtype"])
    if name in ("bytes", "complex", "range"):
        return bytes(raw) if name == "bytes" else getattr(builtins, name)(*items)
    kind = _BY_NAME[name]
    if kind not in _MAPPINGS:
        return kind(items, encoded["maxlen"]) if kind is collections.deque else kind(items)
    pairs = dict(zip(items, decode(encoded["values"], data, home), strict=True))
    factories = {factory.__name__: factory for factory in _FACTORIES}
    is_default = kind is collections.defaultdict
    return kind(factories.get(encoded.get("factory", "")), pairs) if is_default else kind(pairs)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch)[name.removeprefix("torch.")], torch.dtype):
        raise TypeError(name)
    return dtype


def _enum(module: str, name: str) -> Any:
    """A file must not make us import anything."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, enum.EnumMeta) else None


def inner_identity(value: Any, depth: int = 0) -> int:
    """It stays the same for as long as the objects inside a small container are not replaced."""
    if type(value) not in (dict, list) or len(value) > _SAMPLES * 8 or depth > 2:
        return 0
    items = value.items() if type(value) is dict else enumerate(value)
    inner = [(k, id(v), inner_identity(v, depth + 1)) for k, v in items if type(v) in _MUTABLE]
    return hash(tuple(inner)) if inner else 0


def overwrite(live: Any, value: Any, is_deep: bool = False) -> bool:
    """Change `live` in place, for all who refer to it. Return False if that is not possible."""
    kind = type(live)
    if kind is not type(value):
        return False
    if is_deep and kind in (dict, list):
        for key in (
            live.keys() & value.keys() if kind is dict else range(min(len(live), len(value)))
        ):
            if overwrite(live[key], value[key], is_deep):
                value[key] = live[key]
    if kind in (torch.Tensor, np.ndarray):
        if (live.shape, live.dtype) != (value.shape, value.dtype):
            return False
        try:
            (live.detach() if kind is torch.Tensor else live)[...] = (
                value.detach() if kind is torch.Tensor else value
            )
        except (RuntimeError, ValueError):  # It is expanded, or read-only.
            return False
    elif kind in (list, collections.deque):
        live.clear()
        live.extend(value)
    elif kind is set or kind in _MAPPINGS:
        live.clear()
        live.update(value)
    else:
        return False
    return True
