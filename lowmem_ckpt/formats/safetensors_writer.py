"""A state as a safetensors file: each tensor under its dotted keys, the rest in the metadata."""

import functools
import json
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.formats import limits, safetensors_header, safetensors_seal, safetensors_state
from lowmem_ckpt.formats.layout import Frozen, UnwritableError, Written
from lowmem_ckpt.formats.safetensors_header import LENGTH, METADATA
from lowmem_ckpt.formats.safetensors_reader import PAIRED, TORCH_DTYPES
from lowmem_ckpt.formats.safetensors_state import Place, dotted, unsupported
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.produced import Produced
from lowmem_ckpt.streaming.segments import Segment
from lowmem_ckpt.streaming.sink import Destination
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import span
from lowmem_ckpt.streaming.writer import combined_crc, write_segments

_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}
# The header is written last, when the checksums are known, so it gets pages of its own.
_PAGE = 4096
_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def freeze(obj: Any) -> Frozen:
    if sys.byteorder != "little":
        raise UnwritableError("safetensors is little-endian, and this machine is not")
    found = _Tensors(obj)
    state = safetensors_state.encode(obj, found.add)
    if len(found.by_name) > limits.MAX_TENSORS:
        raise UnwritableError(f"it has more than {limits.MAX_TENSORS:,} tensors")
    # The widest first, so that each is aligned for readers that map the file.
    tensors, ties = found.by_name, found.ties
    del found
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    # transformers insists on "format".
    metadata = {**ties, "format": "pt", safetensors_state.KEY: state}
    rest = _rest_of_header(metadata, names, tensors)
    length = safetensors_seal.sealed_size(len(names), rest)
    padding = -(LENGTH.size + length) % _PAGE
    if length + padding > safetensors_header.MAX_BYTES:
        raise UnwritableError(
            f"its names and its values other than tensors take {length:,} bytes, "
            f"and safetensors allows {safetensors_header.MAX_BYTES:,}"
        )
    rest += b" " * padding
    return Frozen([tensors[name] for name in names], functools.partial(_File, rest))


def _rest_of_header(
    metadata: Mapping[str, str], names: list[str], tensors: Mapping[str, torch.Tensor | Produced]
) -> bytearray:
    text = bytearray(_json(metadata).removeprefix("{").encode())
    described: dict[object, str] = {}
    start = 0
    for name in names:
        tensor = tensors[name]
        form, end = (tensor.dtype, tensor.shape), start + tensor.nbytes
        fields = described.get(form) or described.setdefault(form, _fields(*form))
        text += f',{_json(name)}:{{{fields},"data_offsets":[{start},{end}]}}'.encode()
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
        self._header_size = LENGTH.size + safetensors_seal.sealed_size(len(data), rest)
        self._size = self._header_size + sum(segment.size for segment in data)

    def resembles(self, source: Source) -> bool:
        length = len(self._rest)
        return (
            source.size == self._size
            and source.read(self._header_size - length, length) == self._rest
        )

    def write(self, sink: Destination, options: StreamOptions) -> Written:
        write_segments(sink, self._data, options, self._header_size)
        seal = safetensors_seal.seal([segment.crc for segment in self._data], self._rest)
        start = LENGTH.pack(self._header_size - LENGTH.size) + seal
        sink.write([memoryview(start), memoryview(self._rest)], 0)
        crc = zlib_ng.crc32(self._rest, zlib_ng.crc32(start))
        return Written(
            self._size,
            combined_crc(self._data, crc),
            header_size=self._header_size,
            header_crc32=crc,
        )
