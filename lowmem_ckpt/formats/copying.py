"""Turns the index of one file into the state for another, with no tensor read until it is due."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from lowmem_ckpt.formats import tree
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.streaming.produced import CHUNK_BYTES, Produced
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, same_layout

# Each chunk of a transposed tensor takes a pass over all of it.
_STRIDED_CHUNK_BYTES = 8 * 1024 * 1024


def produced_from(file: TensorFile, node: Any, dtype: torch.dtype | None = None) -> Any:
    """Return `node` with a `Produced` for each dense tensor. Ties are kept.

    Floats of 16 bits or more are cast to `dtype`. Narrower ones are quantized, and stay.
    """
    made: dict[Hashable, Produced] = {}

    def replace(value: Any) -> Any:
        stored = tree.as_stored_tensor(value)
        if stored is None:
            return file.load(value)
        if stored.identity not in made:
            made[stored.identity] = _produced(file, stored, dtype)
        return made[stored.identity]

    return tree.substitute(node, replace, {})


def _produced(file: TensorFile, stored: StoredTensor, dtype: torch.dtype | None) -> Produced:
    itemsize = stored.dtype.itemsize
    if not (dtype and stored.dtype.is_floating_point and itemsize > 1):
        dtype = stored.dtype
    is_in_order = same_layout(stored.shape, stored.stride, contiguous_stride(stored.shape))
    count = (CHUNK_BYTES if is_in_order else _STRIDED_CHUNK_BYTES) // max(itemsize, dtype.itemsize)
    return Produced(dtype, stored.shape, functools.partial(file.chunks, stored, count))
