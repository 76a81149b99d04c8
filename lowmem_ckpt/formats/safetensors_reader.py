"""A safetensors file to an index: flat, or with the structure that its metadata records."""

import functools
import math
import sys

import torch

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats import limits, safetensors_header, safetensors_seal, safetensors_state
from lowmem_ckpt.formats.safetensors_header import LENGTH, Entry, Header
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


def is_safetensors(source: Source) -> bool:
    return safetensors_header.is_safetensors(source.read(0, safetensors_header.START_SIZE))


def read_records(source: Source, verify: bool) -> tuple[Header, dict[str, Record]]:
    text = safetensors_header.read_text(source.read, source.size)
    if verify:
        safetensors_seal.check(text)
    header = safetensors_header.parse(text, source.size)
    crcs = safetensors_seal.tensor_crcs(text, header) if verify else None
    start = LENGTH.size + len(text)
    return header, {
        name: Record(name, start + entry.start, entry.end - entry.start, crcs[n] if crcs else None)
        for n, (name, entry) in enumerate(header.tensors.items())
    }


def read_contents(source: Source, verify: bool) -> Contents:
    """Read a file's structure, and none of its tensor data."""
    header, records = read_records(source, verify)
    if len(records) > limits.MAX_TENSORS:
        raise limits.beyond("tensors", limits.MAX_TENSORS)
    tensors = {name: _describe(records[name], entry) for name, entry in header.tensors.items()}
    if safetensors_state.KEY in header.metadata:
        index = safetensors_state.decode(header.metadata[safetensors_state.KEY], tensors)
    else:
        # This is how the library's `save_model` notes the tied names that it leaves out.
        index = tensors | {
            name: tensors[kept]
            for name, kept in header.metadata.items()
            if kept in tensors and name not in tensors and name != "format"
        }
    return Contents(index, [record for record in records.values() if record.size])


def _describe(record: Record, entry: Entry) -> StoredTensor:
    shape = entry.shape
    if entry.dtype not in TORCH_DTYPES or (entry.dtype == PAIRED and shape[-1] % 2):
        raise limits.UnusableError(
            f"torch {torch.__version__} has no tensor like {record.name!r}, "
            f"which is {entry.dtype} of shape {list(shape)}"
        )
    if entry.dtype == PAIRED:
        shape = (*shape[:-1], shape[-1] // 2)
    if len(shape) > limits.MAX_DIMENSIONS or (
        not record.size and math.prod(filter(None, shape)) > limits.MAX_INT64
    ):
        raise DamagedCheckpointError(f"{record.name!r} has an impossible shape")
    return StoredTensor(
        record, TORCH_DTYPES[entry.dtype], shape, _stride(shape), 0, sys.byteorder != "little"
    )


_stride = functools.lru_cache(maxsize=256)(contiguous_stride)
