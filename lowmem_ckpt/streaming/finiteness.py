"""Looks for NaN and +inf on the host, so that a device only has to send its bytes.

-inf passes. It is the logarithm of 0, which masks and the transitions of a CRF hold on purpose.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from lowmem_ckpt.streaming.lanes import Lane, run_batches
from lowmem_ckpt.streaming.memory import bytes_at
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.segments import Batch, Segment, cut, fetch, lanes_for, segment_of
from lowmem_ckpt.streaming.stored import is_dense, span

_AS_NUMPY = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.complex64: np.float32,
    torch.complex128: np.float64,
}
# The bits of +inf. NumPy is slow with the first of these dtypes, and lacks the second.
_INFINITY_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}
_SIGN_BIT = 0x8000

# Smaller pieces are joined, since a call into NumPy takes as long as to copy this much.
_SMALL = 32 * 1024
# A second pass over so many bytes finds them in the cache.
_HOST_BATCH = 1024 * 1024


def non_finite(tensors: Iterable[torch.Tensor], options: StreamOptions) -> list[torch.Tensor]:
    """Return those that hold such a value. Quantized ones and those without data pass."""
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    return [
        tensor
        for dtype, alike in by_dtype.items()
        if dtype in _AS_NUMPY or dtype in _INFINITY_BITS
        for tensor in _search(alike, dtype, options)
    ]


def _search(
    tensors: Sequence[torch.Tensor], dtype: torch.dtype, options: StreamOptions
) -> list[torch.Tensor]:
    segments = list(map(_segment, tensors))
    lanes = lanes_for(segments, options, thread_count())
    found: set[int] = set()

    def look(batch: Batch, lane: Lane) -> None:
        views = fetch(batch, lane)
        with lane.turn.given_up:
            lane.wait_for_transfers()
            runs: list[bytes | memoryview] = [view for view in views if len(view) >= _SMALL]
            runs.append(b"".join([view for view in views if len(view) < _SMALL]))
            if not all(_is_sound(run, dtype) for run in runs if run):
                pieces = zip(batch.pieces, views, strict=True)
                found.update([id(piece[0]) for piece, view in pieces if not _is_sound(view, dtype)])

    length = lanes.size if lanes.devices else min(lanes.size, _HOST_BATCH)
    run_batches(cut(segments, 0, length), lanes, look)
    return [t for t, segment in zip(tensors, segments, strict=True) if id(segment) in found]


def _segment(tensor: torch.Tensor) -> Segment:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return Segment(b"", 0)
    is_on_host, is_contiguous = tensor.is_cpu, tensor.is_contiguous()
    if is_on_host or tensor.is_cuda:
        count = tensor.numel() if is_contiguous else span(tensor.shape, tensor.stride())
        # Offloading code frees a storage and keeps the tensor.
        room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        if not 0 < count <= room:
            return Segment(b"", 0)
    if is_on_host and is_contiguous:
        return Segment(bytes_at(tensor.data_ptr(), size := tensor.nbytes), size)
    if not is_contiguous and is_dense(tensor):
        tensor = tensor.detach().as_strided((tensor.numel(),), (1,))  # The order does not matter.
    return segment_of(tensor)


def _is_sound(data: bytes | memoryview, dtype: torch.dtype) -> bool:
    if infinity := _INFINITY_BITS.get(dtype):
        # With either sign, a NaN's bits lie above those of infinity.
        return bool(
            np.frombuffer(data, np.int16).max() < infinity
            and np.frombuffer(data, np.uint16).max() <= _SIGN_BIT | infinity
        )
    return float(np.frombuffer(data, _AS_NUMPY[dtype]).max()) < math.inf
