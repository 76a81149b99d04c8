"""Reads one stored tensor piece by piece, in row-major order."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from lowmem_ckpt.streaming.memory import allocate, raw_bytes
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.reader import Reader
from lowmem_ckpt.streaming.stored import (
    StoredTensor,
    contiguous_stride,
    row_major_blocks,
    same_layout,
)


def read_chunks(reader: Reader, stored: StoredTensor, count: int) -> Iterator[torch.Tensor]:
    """Yield `count` values at a time, and then the rest. Each chunk overwrites the last."""
    numel, itemsize = stored.numel, stored.dtype.itemsize
    if not numel:
        return
    buffer = allocate((min(count, numel),), (1,), stored.dtype, "cpu")
    is_in_order = same_layout(stored.shape, stored.stride, contiguous_stride(stored.shape))
    # A sharded folder stands in for a reader, but its tensors are no runs of a file.
    if is_in_order and not stored.swapped and isinstance(reader, Reader):
        start = stored.offset * itemsize
        for size in reader.sweep(stored.record, start, start + numel * itemsize, raw_bytes(buffer)):
            yield buffer[: size // itemsize]
    else:
        for start in range(0, numel, count):
            chunk = buffer[: numel - start]
            reader.fill(_copies(stored, start, chunk))
            yield chunk


def _copies(stored: StoredTensor, start: int, chunk: torch.Tensor) -> Iterator[Copy]:
    position = 0
    for block in row_major_blocks(stored.shape, start, start + len(chunk)):
        shape = tuple(map(len, block))
        skipped = sum(part.start * step for part, step in zip(block, stored.stride, strict=True))
        end = position + math.prod(shape)
        source = replace(stored, shape=shape, offset=stored.offset + skipped)
        yield source, chunk[position:end].view(shape)
        position = end
