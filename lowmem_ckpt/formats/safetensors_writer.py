"""A state as a safetensors file: each tensor under its dotted keys, the rest in the metadata."""

import functools
import json
import sys
from collections.abc import Hashable, Mapping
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


def freeze(obj: Any) -> Frozen:
    if sys.byteorder != "little":
        raise UnwritableError("safetensors is little-endian, and this machine is not")
    found = _Tensors(obj)
    state = safetensors_state.encode(obj, found.add)
    if len(found.by_name) > limits.MAX_TENSORS:
        raise UnwritableError(f"it has more than {limits.MAX_TENSORS:,} tensors")
    # The widest first, so that each is aligned for readers that map the file.
    tensors = dict(sorted(found.by_name.items(), key=lambda item: -item[1].dtype.itemsize))
    # transformers insists on "format".
    metadata = {**found.ties, "format": "pt", safetensors_state.KEY: state}
    rest = _rest_of_header(metadata, tensors)
    length = len(safetensors_seal.sealed([0] * len(tensors), rest))
    padding = -(LENGTH.size + length) % _PAGE
    if length + padding > safetensors_header.MAX_BYTES:
        raise UnwritableError(
            f"its names and its values other than tensors take {length:,} bytes, "
            f"and safetensors allows {safetensors_header.MAX_BYTES:,}"
        )
    return Frozen(list(tensors.values()), functools.partial(_File, rest + b" " * padding))


def _rest_of_header(
    metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor | Produced]
) -> bytes:
    content: dict[str, Any] = {METADATA: metadata}
    position = 0
    for name, tensor in tensors.items():
        code, shape, end = _CODES[tensor.dtype], list(tensor.shape), position + tensor.nbytes
        if code == PAIRED:
            shape[-1] *= 2
        content[name] = {"dtype": code, "shape": shape, "data_offsets": (position, end)}
        position = end
    text = json.dumps(content, separators=(",", ":"), ensure_ascii=False, check_circular=False)
    return text.removeprefix(f'{{"{METADATA}":{{').encode()


class _Tensors:
    """Names the tensors of a state. Of tied ones the first is kept, as the library expects one."""

    def __init__(self, state: Any) -> None:
        self.by_name: dict[str, torch.Tensor | Produced] = {}
        # The names that are left out, as the library's `save_model` notes them.
        self.ties: dict[str, str] = {}
        self._names: dict[Hashable, str] = {}
        self._own_keys = state if isinstance(state, dict) else {}

    def add(self, place: Place, tensor: torch.Tensor | Produced) -> str:
        if fault := _fault(tensor):
            raise unsupported(place, fault)
        name = self._free_name(place)
        kept = self._names.setdefault(_identity(tensor) or name, name)
        if kept == name:
            self.by_name[name] = tensor
        elif not name.startswith("lowmem_ckpt."):
            self.ties[name] = kept
        return kept

    def _free_name(self, place: Place) -> str:
        name = wanted = dotted(place).encode(errors="backslashreplace").decode() or "tensor"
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


def _identity(tensor: torch.Tensor | Produced) -> Hashable:
    if isinstance(tensor, Produced):
        return tensor
    if not (address := tensor.data_ptr()):
        return id(tensor) if tensor.numel() else None
    flags = tensor.is_conj(), tensor.is_neg()
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags


def _fault(tensor: torch.Tensor | Produced) -> str | None:
    if tensor.dtype not in _CODES:
        return f"a tensor of {tensor.dtype}"
    if isinstance(tensor, torch.Tensor):
        kind = type(tensor)
        if kind is not torch.Tensor and kind is not torch.nn.Parameter and _is_special(tensor):
            return f"of type {kind.__module__}.{kind.__qualname__}"
        if tensor.is_nested or tensor.layout != torch.strided:
            return "a nested tensor" if tensor.is_nested else f"a tensor of layout {tensor.layout}"
        if tensor.is_meta:
            return "a tensor without data, on the meta device"
        if _was_freed(tensor):
            return "a tensor whose storage was freed"
    if _CODES[tensor.dtype] == PAIRED and not tensor.shape:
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
    def __init__(self, rest: bytes, data: list[Segment]) -> None:
        self._rest = rest
        self._data = data
        self._header_size = len(self._header())
        self._size = self._header_size + sum(segment.size for segment in data)

    def resembles(self, source: Source) -> bool:
        length = len(self._rest)
        return (
            source.size == self._size
            and source.read(self._header_size - length, length) == self._rest
        )

    def write(self, sink: Destination, options: StreamOptions) -> Written:
        write_segments(sink, self._data, options, self._header_size)
        header = self._header()
        sink.write([memoryview(header)], 0)
        crc = zlib_ng.crc32(header)
        return Written(
            self._size, combined_crc(self._data, crc), header_size=len(header), header_crc32=crc
        )

    def _header(self) -> bytes:
        text = safetensors_seal.sealed((segment.crc for segment in self._data), self._rest)
        return LENGTH.pack(len(text)) + text
