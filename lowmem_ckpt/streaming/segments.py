"""Data that waits to be written, as runs of bytes, and its division into batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from lowmem_ckpt.streaming.lanes import Lane, Lanes, device_lanes, host_lanes, prefer_one_lane
from lowmem_ckpt.streaming.memory import copy_bytes, raw_bytes, storage_bytes
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.stored import contiguous_stride, row_major_blocks

# A chunk and its converted copy stay in the cache.
CHUNK_BYTES = 1024 * 1024

# A batch with this many ends at the next page, since each piece takes memory while it is written.
_MANY_PIECES = 800
_PAGE = 4096
_NOTHING = memoryview(b"")

# A storage is written as it is, and a tensor as its values in row-major order.
Memory = torch.UntypedStorage | torch.Tensor


@dataclass(frozen=True, eq=False)
class Produced:
    """Stands for a tensor in the state that is written. The same object twice is a tie.

    `chunks()` gives its values in row-major order, as tensors of any shape, dtype and device.
    Each is used up before the next is asked for, so all may share one buffer.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[torch.Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Tap:
    """Draws the bytes of a produced tensor, in portions of any length."""

    def __init__(self, produced: Produced) -> None:
        self._produced = produced
        self.rewind()

    def rewind(self) -> None:
        self._chunks: Iterator[torch.Tensor] | None = None
        self._chunk: torch.Tensor | None = None
        self._unread = memoryview(b"")
        self._missing = self._produced.nbytes

    def read_into(self, view: memoryview) -> None:
        self._missing -= len(view)
        while view:
            if not (self._unread or self._advance()):
                raise self._wrong_count("fewer")
            size = min(len(view), len(self._unread))
            copy_bytes(view[:size], self._unread[:size])
            view, self._unread = view[size:], self._unread[size:]
        # Running the producer to its end also lets it finish its checks, and free its buffers.
        if not self._missing and (self._unread or self._advance()):
            raise self._wrong_count("more")

    def _advance(self) -> bool:
        self._chunk, self._unread = None, memoryview(b"")
        if self._chunks is None:
            self._chunks = iter(self._produced.chunks())
        for chunk in self._chunks:
            if chunk.numel():
                values = chunk.detach().cpu().resolve_conj().resolve_neg()
                self._chunk = values.to(self._produced.dtype).contiguous()
                self._unread = raw_bytes(self._chunk)
                return True
        return False

    def _wrong_count(self, word: str) -> ValueError:
        shape = list(self._produced.shape)
        return ValueError(f"A tensor of shape {shape} was given {word} values than it holds.")


@dataclass(slots=True, eq=False)
class Alarm:
    """Is raised if a segment that has it holds a value of this dtype that is NaN or +inf."""

    dtype: torch.dtype
    is_raised: bool = False


@dataclass(slots=True)
class Segment:
    """`data` is host memory, a tensor that stands for its values, a tap or a function.

    A function is called once the `crc` of every earlier segment is known. A tensor starts at a
    multiple of its element's size.
    """

    data: bytes | memoryview | torch.Tensor | Tap | Callable[[], bytes]
    size: int
    crc: int = 0
    alarm: Alarm | None = None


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


Content = Memory | Produced | bytes | memoryview


def is_one_run(tensor: torch.Tensor) -> bool:
    """Whether its memory is what a file would hold."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def size_of(content: Content) -> int:
    if isinstance(content, torch.UntypedStorage):
        return content.nbytes()
    return len(content) if isinstance(content, bytes) else content.nbytes


def segment_of(content: Content) -> Segment:
    """The caller keeps `content` alive."""
    size = size_of(content)
    if not size:
        return Segment(b"", 0)
    if isinstance(content, torch.UntypedStorage):
        if content.device.type == "cpu":
            return Segment(storage_bytes(content), size)
        return Segment(torch.empty(0, dtype=torch.uint8, device=content.device).set_(content), size)
    if isinstance(content, torch.Tensor):
        if not is_one_run(content):
            return Segment(content.detach(), size)
        if content.is_cpu:
            return Segment(raw_bytes(content), size)
        return Segment(
            content.detach().as_strided((content.numel(),), (1,)).view(torch.uint8), size
        )
    return Segment(Tap(content) if isinstance(content, Produced) else content, size)
