"""Runs of bytes that follow each other, wherever each lies, and their division into batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from lowmem_ckpt.streaming.lanes import Lane, Lanes, device_lanes, host_lanes
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.produced import Tap
from lowmem_ckpt.streaming.stored import contiguous_stride, row_major_blocks
from lowmem_ckpt.streaming.transfers import prefer_one_lane

# A batch with this many ends at the next page, since each piece takes memory while it is written.
_MANY_PIECES = 800
_PAGE = 4096
_NOTHING = memoryview(b"")


@dataclass(slots=True)
class Segment:
    """`data` is host memory, a tensor that stands for its values, a tap or a function.

    A function is called once the `crc` of every earlier segment is known. A tensor starts at a
    multiple of its element's size.
    """

    data: bytes | memoryview | torch.Tensor | Tap | Callable[[], bytes]
    size: int
    crc: int = 0


@dataclass(slots=True)
class Batch:
    offset: int
    # Each is a segment, with the start and the end of its part.
    pieces: list[tuple[Segment, int, int]] = field(default_factory=list)
    size: int = 0


def devices_of(values: Iterable[object]) -> set[torch.device]:
    return {v.device for v in values if isinstance(v, torch.Tensor) and not v.is_cpu}


def lanes_for(segments: Sequence[Segment], options: StreamOptions, host_count: int) -> Lanes:
    """`host_count` is the number of lanes if no segment lies on a device."""
    tensors = [s.data for s in segments if isinstance(s.data, torch.Tensor) and not s.data.is_cpu]
    if not tensors:
        return host_lanes(options.buffer_size, host_count)
    conversions = [(t, contiguous_stride(t.shape)) for t in tensors if not _is_bytes(t)]
    is_serial = prefer_one_lane(conversions, sum(segment.size for segment in segments))
    limit = 1 if is_serial else None
    return device_lanes(options.buffer_size, devices_of(tensors), bool(conversions), limit)


def cut(segments: Sequence[Segment], offset: int, length: int) -> Iterator[Batch]:
    """Lay the segments out from `offset` on, and cut at the multiples of `length`."""
    batch, room = Batch(offset), length - offset % length
    for segment in segments:
        start, rest = 0, segment.size
        while rest >= room:
            batch.pieces.append((segment, start, start + room))
            batch.size += room
            yield batch
            start, rest = start + room, rest - room
            batch = Batch(batch.offset + batch.size)
            room = length - batch.offset % length
        if rest:
            batch.pieces.append((segment, start, start + rest))
            batch.size += rest
            room -= rest
            if len(batch.pieces) == _MANY_PIECES:
                room = min(room, _PAGE - (batch.offset + batch.size) % _PAGE)
    if batch.pieces:
        yield batch


def fetch(batch: Batch, lane: Lane) -> list[memoryview]:
    """Return the bytes of each piece: where it lies, or else its place in the lane's buffer.

    A tap's place is left as it is, and a function gets no bytes.
    """
    views: list[memoryview] = []
    runs: list[tuple[torch.Tensor, int, int, int]] = []
    position, has_transfers = 0, False
    for segment, start, end in batch.pieces:
        data = segment.data
        if isinstance(data, (bytes, memoryview)):
            views.append(memoryview(data)[start:end])
        elif callable(data):
            views.append(_NOTHING)
        else:
            views.append(lane.space[position : position + end - start])
            if isinstance(data, torch.Tensor):
                has_transfers = has_transfers or not data.is_cpu
                if _is_bytes(data):
                    runs.append((data, start, end, position))
                else:
                    _gather(data, start, end, lane, position)
        position += end - start
    if has_transfers:
        lane.transfers.finish(
            (lane.view(at, torch.uint8, (end - start,), (1,)), _part(data, start, end))
            for data, start, end, at in runs
        )
    return views


def _is_bytes(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.uint8 and tensor.stride() == (1,) and not tensor.is_cpu


def _part(data: torch.Tensor, start: int, end: int) -> torch.Tensor:
    return data if end - start == data.nbytes else data[start:end]


def _gather(tensor: torch.Tensor, start: int, end: int, lane: Lane, position: int) -> None:
    """Put a range of a tensor's bytes, counted in row-major order, into the buffer."""
    itemsize = tensor.itemsize
    for block in row_major_blocks(tensor.shape, start // itemsize, end // itemsize):
        values = tensor[tuple(slice(part.start, part.stop) for part in block)]
        shape = tuple(map(len, block))
        place = lane.view(position, tensor.dtype, shape, contiguous_stride(shape))
        if values.is_cpu:
            place.copy_(values)
        else:
            lane.transfers.download(place, values)
        position += math.prod(shape) * itemsize
