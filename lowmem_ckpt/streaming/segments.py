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


def lanes_for(segments: Sequence[Segment], options: StreamOptions, count: int) -> Lanes:
    """Divide the budget among at most `count` lanes."""
    tensors = [s.data for s in segments if isinstance(s.data, torch.Tensor) and not s.data.is_cpu]
    if not tensors:
        return host_lanes(options.buffer_size, count)
    conversions = [(t, contiguous_stride(t.shape)) for t in tensors if not _is_bytes(t)]
    if prefer_one_lane(conversions, sum(segment.size for segment in segments)):
        count = 1
    return device_lanes(options.buffer_size, devices_of(tensors), bool(conversions), count)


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

    They are valid after `lane.wait_for_transfers()`. A function gets no bytes yet.
    """
    views: list[memoryview] = []
    gathers: list[tuple[torch.Tensor, int, int, int]] = []
    position = 0
    for segment, start, end in batch.pieces:
        data, size = segment.data, end - start
        if isinstance(data, (bytes, memoryview)):
            view = memoryview(data)[start:end]
        elif callable(data):
            view = _NOTHING
        else:
            view = lane.space[position : position + size]
            if isinstance(data, Tap):
                data.read_into(view)
            elif _is_bytes(data):
                run = data if size == segment.size else data[start:end]
                lane.transfers.queue.append((lane.view(position, torch.uint8, (size,), (1,)), run))
            else:
                gathers.append((data, start, end, position))
        views.append(view)
        position += size
    # These come last since they may give up the turn, which keeps taps in order.
    for data, start, end, position in gathers:
        _gather(data, start, end, lane, position)
    lane.start_transfers()
    return views


def _is_bytes(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.uint8 and tensor.stride() == (1,) and not tensor.is_cpu


def _gather(tensor: torch.Tensor, start: int, end: int, lane: Lane, position: int) -> None:
    """Put a range of a tensor's bytes, counted in row-major order, into the buffer."""
    itemsize = tensor.itemsize
    for block in row_major_blocks(tensor.shape, start // itemsize, end // itemsize):
        values = tensor[tuple(slice(part.start, part.stop) for part in block)]
        shape = tuple(map(len, block))
        place = lane.view(position, tensor.dtype, shape, contiguous_stride(shape))
        if values.is_cpu:
            lane.turn.copy(place, values)
        else:
            lane.transfers.download(place, values)
        position += math.prod(shape) * itemsize
