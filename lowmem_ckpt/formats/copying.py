"""Turns the index of one file into the state for another, with no tensor read until it is due."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from lowmem_ckpt.formats import tree
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.streaming.produced import CHUNK_BYTES, Produced
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, same_layout

# Each read of a transposed tensor takes a pass over all of it, so it fetches this many chunks.
_STRIDED_CHUNKS = 16
EXTRA_STATE = "_extra_state"


def weights_of(index: Any) -> list[StoredTensor]:
    """The tensors that `Module.to` would reach. An optimizer keeps its own further down."""
    items = index.items() if isinstance(index, dict) else ()
    found = (tree.as_stored_tensor(v) for key, v in items if not str(key).endswith(EXTRA_STATE))
    return [stored for stored in found if stored]


def produced_from(
    file: TensorFile,
    dtype: torch.dtype | None = None,
    on_overflow: Callable[[str], object] | None = None,
) -> Any:
    """Return the file's state with a `Produced` for each dense tensor. Ties are kept.

    Floating-point weights are cast to `dtype`. Those below 16 bits are quantized, and stay.
    `on_overflow` gets the key of each tensor in which the cast makes a finite value infinite.
    """
    made: dict[Hashable, Produced] = {}
    cast = {
        stored.identity
        for stored in weights_of(file.index)
        if stored.dtype.is_floating_point and stored.dtype.itemsize > 1
    }

    def replace(value: Any) -> Any:
        stored = tree.as_stored_tensor(value)
        if stored is None:
            return file.load(value)
        if stored.identity not in made:
            target = dtype if dtype and stored.identity in cast else stored.dtype
            made[stored.identity] = _produced(file, stored, target, on_overflow)
        return made[stored.identity]

    return tree.substitute(file.index, replace, {})


def _produced(
    file: TensorFile,
    stored: StoredTensor,
    dtype: torch.dtype,
    on_overflow: Callable[[str], object] | None,
) -> Produced:
    def chunks() -> Iterator[torch.Tensor]:
        is_in_order = same_layout(stored.shape, stored.stride, contiguous_stride(stored.shape))
        count = CHUNK_BYTES // max(stored.dtype.itemsize, dtype.itemsize)
        report = on_overflow if dtype != stored.dtype else None
        for chunk in file.chunks(stored, count if is_in_order else count * _STRIDED_CHUNKS):
            for part in chunk.split(count):
                if report and _overflows(part, dtype):
                    report(next(tree.keys_of(stored.record, file.index)))
                    report = None
                yield part

    return Produced(dtype, stored.shape, chunks)


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> bool:
    limit = torch.finfo(dtype).max
    if limit >= torch.finfo(values.dtype).max:
        return False
    lowest, highest = torch.aminmax(values)
    if -limit <= lowest.item() and highest.item() <= limit:
        return False
    return bool((values.to(dtype).isinf() & values.isfinite()).any())
