"""Looks for NaN and +inf on the host, so that a device only has to send its bytes.

-inf passes. It is the logarithm of 0, which masks and the transitions of a CRF hold on purpose.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lowmem_ckpt.streaming.lanes import Lane, run_batches
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.segments import (
    Alarm,
    Batch,
    Content,
    Segment,
    cut,
    fetch,
    lanes_for,
    segment_of,
)
from lowmem_ckpt.streaming.stored import is_dense, span
from lowmem_ckpt.torch_private import storage_id

_AS_NUMPY = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.complex64: np.float32,
    torch.complex128: np.float64,
}
# The bits of +inf. NumPy is slow with the first of these dtypes, and lacks the second.
_INFINITY_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}
_SIGN_BIT = 0x8000
# Narrower floats are quantized weights, which no training changes.
_DTYPES = {*_AS_NUMPY, *_INFINITY_BITS}
PLAIN_TYPES = (torch.nn.Parameter, torch.Tensor)

# Smaller pieces are joined, since a call into NumPy takes as long as to copy this much.
_SMALL = 32 * 1024
_JOINED = 32


class Watch:
    """Looks at the storages of some tensors as a save passes them, while they are in the cache."""

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._alarms = {dtype: Alarm(dtype) for dtype in _DTYPES}
        self._tensors = [(tensor, _storage_of(tensor)) for tensor in tensors]
        self._wanted = {storage: self._alarms.get(t.dtype) for t, storage in self._tensors}
        self._seen: dict[int | None, torch.dtype] = {}

    def attach(self, segment: Segment, content: Content) -> Segment:
        """`segment` holds all that the save takes of `content`."""
        if (storage := _storage_of(content)) and (alarm := self._wanted.get(storage)):
            is_alike = getattr(content, "dtype", alarm.dtype) is alarm.dtype
            if is_alike and not segment.size % alarm.dtype.itemsize:
                segment.alarm, self._seen[storage] = alarm, alarm.dtype
        return segment

    def in_doubt(self) -> list[torch.Tensor]:
        """Those that it has not seen to be finite. An alarm may be about a gap in a storage."""
        alarms, seen = self._alarms, self._seen
        return [
            tensor
            for tensor, storage in self._tensors
            if (alarm := alarms.get(tensor.dtype))
            and (alarm.is_raised or seen.get(storage) is not alarm.dtype)
        ]


def _storage_of(content: Any) -> int | None:
    if type(content) in PLAIN_TYPES and content.layout is torch.strided:
        return storage_id(content.untyped_storage()) if content.is_cpu or content.is_cuda else None
    return storage_id(content) if isinstance(content, torch.UntypedStorage) else None


def look(batch: Batch, views: Sequence[memoryview]) -> None:
    """Raise the alarms of a batch that has been fetched."""
    small: dict[Alarm, list[memoryview]] = {}
    for (segment, start, end), view in zip(batch.pieces, views, strict=True):
        if alarm := segment.alarm:
            if end - start < _SMALL:
                small.setdefault(alarm, []).append(view)
            elif not _is_sound(view, alarm.dtype):
                alarm.is_raised = True
    for alarm, parts in small.items():
        for first in range(0, len(parts), _JOINED):
            if not _is_sound(b"".join(parts[first : first + _JOINED]), alarm.dtype):
                alarm.is_raised = True


def non_finite(tensors: Iterable[torch.Tensor], options: StreamOptions) -> list[torch.Tensor]:
    """Return those that hold such a value, in a pass of its own. One without data holds none."""
    by_dtype: dict[torch.dtype, list[tuple[torch.Tensor, Segment]]] = {}
    for tensor in (tensor for tensor in tensors if tensor.dtype in _DTYPES):
        segment = _segment(tensor)
        segment.alarm = Alarm(tensor.dtype)
        by_dtype.setdefault(tensor.dtype, []).append((tensor, segment))

    def fetch_and_look(batch: Batch, lane: Lane) -> None:
        views = fetch(batch, lane)
        with lane.turn.given_up:
            lane.wait_for_transfers()
            look(batch, views)

    found = []
    # One dtype at a time, so that each tensor starts at a multiple of its element's size.
    for pairs in by_dtype.values():
        segments = [segment for _, segment in pairs]
        lanes = lanes_for(segments, options, thread_count())
        run_batches(cut(segments, 0, lanes.size), lanes, fetch_and_look)
        found += [tensor for tensor, segment in pairs if segment.alarm and segment.alarm.is_raised]
    return found


def _segment(tensor: torch.Tensor) -> Segment:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return Segment(b"", 0)
    if tensor.is_cpu or tensor.is_cuda:
        count = span(tensor.shape, tensor.stride())
        # Offloading code frees a storage and keeps the tensor.
        room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        if not 0 < count <= room:
            return Segment(b"", 0)
    if not tensor.is_contiguous() and is_dense(tensor):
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
