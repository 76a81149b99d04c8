"""A state as a safetensors file, and back: each tensor under its dotted keys, the rest as JSON.

JSON's own values stand for themselves. Any other is an object whose first key names its kind.
"""

import base64
import functools
import itertools
import json
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.errors import DamagedCheckpointError, UnusableError, UnwritableError
from lowmem_ckpt.formats import limits, safetensors_header, tree
from lowmem_ckpt.formats.drafts import Draft, IsInFront, Written
from lowmem_ckpt.formats.safetensors_header import LENGTH, METADATA, Described
from lowmem_ckpt.formats.tree import Contents
from lowmem_ckpt.storage.interface import Sink, Source
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Produced, Segment
from lowmem_ckpt.streaming.stored import Record, StoredTensor, contiguous_stride, span
from lowmem_ckpt.streaming.writer import checksum_segments, combined_crc, write_segments

KEY = "lowmem_ckpt.state"

_json = json.JSONEncoder(separators=(",", ":")).encode
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_BYTES = {kind.__name__: kind for kind in (bytes, bytearray)}
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}

# The keys that lead to a value.
Place = tuple[Any, ...]

TORCH_DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name)
    for code, (_, name) in safetensors_header.DTYPES.items()
    if hasattr(torch, name)
}
# torch counts a pair of these as one element.
PAIRED = "F4"
# A dtype, a shape and its strides.
_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]

_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}
# The header is written last, when the checksums are known, so it gets pages of its own.
_PAGE = 4096
_utf8_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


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
        raise UnusableError(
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


def read_records(source: Source, verify: bool) -> dict[str, Record]:
    _, described = _read_header(source, verify)
    return {record.name: record for record, _, _ in described}


def _read_header(
    source: Source, verify: bool
) -> tuple[dict[str, str], Iterator[tuple[Record, str, tuple[int, ...]]]]:
    """Return the metadata, and each tensor's record, dtype and shape."""
    text = safetensors_header.read_unparsed(source)
    if verify:
        safetensors_header.check_seal(text)
    header = safetensors_header.parse(text, source.size)
    crcs = safetensors_header.tensor_crcs(text, header) if verify else None
    return header.metadata, _drain(header.tensors, crcs, LENGTH.size + len(text))


def _drain(
    entries: dict[str, Described], crcs: Iterable[int] | None, offset: int
) -> Iterator[tuple[Record, str, tuple[int, ...]]]:
    """Each entry is freed as its record is made, so that the two don't add up."""
    sizes: dict[int, int] = {}  # Equal ones share one object.
    for name, crc in itertools.zip_longest(list(entries), crcs or ()):
        dtype, shape, start, end = entries.pop(name)
        size = sizes.setdefault(end - start, end - start)
        yield Record(name, offset + start, size, crc), dtype, shape


def read_contents(source: Source, verify: bool) -> Contents:
    """Read a file's structure, and none of its tensor data."""
    metadata, described = _read_header(source, verify)
    tensors: dict[str, StoredTensor] = {}
    layouts: dict[tuple[str, tuple[int, ...]], _Layout] = {}
    swapped = sys.byteorder != "little"
    for record, code, listed in described:
        if (layout := layouts.get((code, listed))) is None:
            layout = layouts[code, listed] = _layout(record, code, listed)
        dtype, shape, stride = layout
        tensors[record.name] = StoredTensor(record, dtype, shape, stride, 0, swapped)
    if len(tensors) > limits.MAX_TENSORS:
        raise limits.beyond("tensors", limits.MAX_TENSORS)
    records = [stored.record for stored in tensors.values() if stored.record.size]
    if KEY in metadata:
        index = decode(metadata.pop(KEY), tensors)
    else:
        # This is how the library's `save_model` notes the tied names that it leaves out.
        index = tensors | {
            name: tensors[kept]
            for name, kept in metadata.items()
            if kept in tensors and name not in tensors and name != "format"
        }
    return Contents(index, records)


def _layout(record: Record, code: str, listed: tuple[int, ...]) -> _Layout:
    if code not in TORCH_DTYPES or (code == PAIRED and listed[-1] % 2):
        raise UnusableError(
            f"torch {torch.__version__} has no tensor like {record.name!r}, "
            f"which is {code} of shape {list(listed)}"
        )
    shape = (*listed[:-1], listed[-1] // 2) if code == PAIRED else listed
    if len(shape) > limits.MAX_DIMENSIONS or (
        not record.size and math.prod(filter(None, shape)) > limits.MAX_INT64
    ):
        raise DamagedCheckpointError(f"{record.name!r} has an impossible shape")
    return TORCH_DTYPES[code], shape, contiguous_stride(shape)


def draft(obj: Any, is_in_front: IsInFront | None = None) -> Draft:
    if sys.byteorder != "little":
        raise UnwritableError("safetensors is little-endian, and this machine is not")
    found = _Tensors(obj)
    state = encode(obj, found.add)
    if len(found.by_name) > limits.MAX_TENSORS:
        raise UnwritableError(f"it has more than {limits.MAX_TENSORS:,} tensors")
    # The widest first, so that each is aligned for readers that map the file.
    tensors, ties = found.by_name, found.ties
    del found
    names = list(tensors)
    if is_in_front:
        names.sort(key=lambda name: not is_in_front(tensors[name]))
    names.sort(key=lambda name: -tensors[name].dtype.itemsize)
    # transformers insists on "format".
    metadata = {**ties, "format": "pt", KEY: state}
    rest = _rest_of_header(metadata, names, tensors)
    length = safetensors_header.sealed_size(len(names), rest)
    padding = -(LENGTH.size + length) % _PAGE
    if length + padding > safetensors_header.MAX_BYTES:
        raise UnwritableError(
            f"its names and its values other than tensors take {length:,} bytes, "
            f"and safetensors allows {safetensors_header.MAX_BYTES:,}"
        )
    rest += b" " * padding
    return Draft([tensors[name] for name in names], functools.partial(_File, rest))


def _rest_of_header(
    metadata: Mapping[str, str], names: list[str], tensors: Mapping[str, torch.Tensor | Produced]
) -> bytearray:
    text = bytearray(_utf8_json(metadata).removeprefix("{").encode())
    described: dict[object, str] = {}
    start = 0
    for name in names:
        tensor = tensors[name]
        form, end = (tensor.dtype, tensor.shape), start + tensor.nbytes
        fields = described.get(form) or described.setdefault(form, _fields(*form))
        text += f',{_utf8_json(name)}:{{{fields},"data_offsets":[{start},{end}]}}'.encode()
        start = end
    text += b"}"
    return text


def _fields(dtype: torch.dtype, shape: Sequence[int]) -> str:
    code, sizes = _CODES[dtype], list(shape)
    if code == PAIRED:
        sizes[-1] *= 2
    return f'"dtype":"{code}","shape":[{",".join(map(str, sizes))}]'


class _Tensors:
    """Names the tensors of a state. Of tied ones the first is kept, as the library expects one."""

    def __init__(self, state: Any) -> None:
        self.by_name: dict[str, torch.Tensor | Produced] = {}
        # The names that are left out, as the library's `save_model` notes them.
        self.ties: dict[str, str] = {}
        # The first name at each address, and the later ones by all that tells tensors apart.
        self._names: dict[Hashable, str] = {}
        self._own_keys = state if isinstance(state, dict) else {}

    def add(self, place: Place, tensor: torch.Tensor | Produced) -> str:
        if fault := _fault(tensor):
            raise unsupported(place, fault)
        name = self._free_name(place)
        kept = self._names.setdefault(_address(tensor) or name, name)
        if kept != name and (identity := _identity(tensor)) != _identity(self.by_name[kept]):
            kept = self._names.setdefault(identity, name)
        if kept == name:
            self.by_name[name] = tensor
        elif not name.startswith("lowmem_ckpt."):
            self.ties[name] = kept
        return kept

    def _free_name(self, place: Place) -> str:
        wanted = dotted(place) or "tensor"
        if not wanted.isascii():
            wanted = wanted.encode(errors="backslashreplace").decode()
        name = wanted
        number = 1
        # `{"a": {"b": x}}` must not take the name of `{"a.b": y}`.
        while (
            name in self.by_name
            or name in self.ties
            or name == METADATA
            or (name in self._own_keys and place != (name,))
        ):
            number += 1
            name = f"{wanted}#{number}"
        return name


def _address(tensor: torch.Tensor | Produced) -> Hashable:
    if isinstance(tensor, Produced):
        return tensor
    return tensor.data_ptr() or (tensor.numel() and (id(tensor),))


def _identity(tensor: torch.Tensor | Produced) -> Hashable:
    if isinstance(tensor, Produced):
        return tensor
    flags = tensor.is_conj(), tensor.is_neg()
    return _address(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags


def _fault(tensor: torch.Tensor | Produced) -> str | None:
    if (code := _CODES.get(tensor.dtype)) is None:
        return f"a tensor of {tensor.dtype}"
    if not isinstance(tensor, Produced):
        kind = type(tensor)
        if kind is not torch.Tensor and kind is not torch.nn.Parameter and _is_special(tensor):
            return f"of type {kind.__module__}.{kind.__qualname__}"
        if tensor.is_nested or tensor.layout != torch.strided:
            return "a nested tensor" if tensor.is_nested else f"a tensor of layout {tensor.layout}"
        if tensor.is_meta:
            return "a tensor without data, on the meta device"
        if _was_freed(tensor):
            return "a tensor whose storage was freed"
    if code == PAIRED and not tensor.shape:
        return f"a scalar of {tensor.dtype}"
    return None


def _is_special(tensor: torch.Tensor) -> bool:
    """Some devices have a class for their plain tensors. Any other class would be lost."""
    return tensor.is_cpu or tensor.is_cuda or hasattr(tensor, "__tensor_flatten__")


def _was_freed(tensor: torch.Tensor) -> bool:
    if not (tensor.is_cpu or tensor.is_cuda):
        return False
    count = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    needed = (tensor.storage_offset() + count) * tensor.itemsize
    return bool(count and tensor.untyped_storage().nbytes() < needed)


class _File:
    def __init__(self, rest: bytearray, data: list[Segment]) -> None:
        self._rest = rest
        self._data = data
        self._header_size = LENGTH.size + safetensors_header.sealed_size(len(data), rest)
        self._size = self._header_size + sum(segment.size for segment in data)

    def resembles(self, source: Source) -> bool:
        length = len(self._rest)
        return (
            source.size == self._size
            and source.read(self._header_size - length, length) == self._rest
        )

    def write(self, sink: Sink, options: StreamOptions) -> Written:
        # The header holds the checksums. To write it first takes a second pass over the data.
        if options.in_order:
            checksum_segments(self._data, options)
        else:
            write_segments(sink, self._data, options, self._header_size)
        seal = safetensors_header.seal([segment.crc for segment in self._data], self._rest)
        start = LENGTH.pack(self._header_size - LENGTH.size) + seal
        sink.write([memoryview(start), memoryview(self._rest)], 0)
        if options.in_order:
            write_segments(sink, self._data, options, self._header_size)
        crc = zlib_ng.crc32(self._rest, zlib_ng.crc32(start))
        return Written(
            self._size,
            combined_crc(self._data, crc),
            header_size=self._header_size,
            header_crc32=crc,
        )
