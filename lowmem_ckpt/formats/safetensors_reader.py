"""A safetensors file to an index: flat, or with the structure that its metadata records."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator

import torch

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats import limits, safetensors_header, safetensors_seal, safetensors_state
from lowmem_ckpt.formats.safetensors_header import LENGTH, Entry
from lowmem_ckpt.formats.tree import Contents
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import Record, StoredTensor, contiguous_stride

TORCH_DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name)
    for code, (_, name) in safetensors_header.DTYPES.items()
    if hasattr(torch, name)
}
# torch counts a pair of these as one element.
PAIRED = "F4"
# A dtype, a shape and its strides.
_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]


def is_safetensors(source: Source) -> bool:
    return safetensors_header.is_safetensors(source.read(0, safetensors_header.START_SIZE))


def read_records(source: Source, verify: bool) -> dict[str, Record]:
    _, described = _read_header(source, verify)
    return {record.name: record for record, _, _ in described}


def _read_header(
    source: Source, verify: bool
) -> tuple[dict[str, str], Iterator[tuple[Record, str, tuple[int, ...]]]]:
    """Return the metadata, and each tensor's record, dtype and shape."""
    text = safetensors_header.read_text(source.read, source.size)
    if verify:
        safetensors_seal.check(text)
    header = safetensors_header.parse(text, source.size)
    crcs = safetensors_seal.tensor_crcs(text, header) if verify else None
    return header.metadata, _drain(header.tensors, crcs, LENGTH.size + len(text))


def _drain(
    entries: dict[str, Entry], crcs: Iterable[int] | None, offset: int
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
    if safetensors_state.KEY in metadata:
        index = safetensors_state.decode(metadata.pop(safetensors_state.KEY), tensors)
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
        raise limits.UnusableError(
            f"torch {torch.__version__} has no tensor like {record.name!r}, "
            f"which is {code} of shape {list(listed)}"
        )
    shape = (*listed[:-1], listed[-1] // 2) if code == PAIRED else listed
    if len(shape) > limits.MAX_DIMENSIONS or (
        not record.size and math.prod(filter(None, shape)) > limits.MAX_INT64
    ):
        raise DamagedCheckpointError(f"{record.name!r} has an impossible shape")
    return TORCH_DTYPES[code], shape, contiguous_stride(shape)
