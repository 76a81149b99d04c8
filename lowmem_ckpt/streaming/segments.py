"""Runs of bytes that follow each other, wherever each lies, and their division into batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from lowmem_ckpt.streaming.produced import Tap
from lowmem_ckpt.streaming.staging import Buffer, Staging

BATCH_SIZE = 4 * 1024 * 1024
# Below the system's limit for one call.
_MAX_PIECES = 1000


@dataclass(slots=True)
class Segment:
    """`data` is host memory, a flat tensor of bytes on a device, a tap or a function.

    A function is called once the `crc` of every earlier segment is known.
    """

    data: bytes | memoryview | torch.Tensor | Tap | Callable[[], bytes]
    size: int
    crc: int = 0


@dataclass(slots=True)
class Batch:
    offset: int
    # Each is a segment, with the start and the end of its part.
    pieces: list[tuple[Segment, int, int]] = field(default_factory=list)
    views: list[memoryview] = field(default_factory=list)
    size: int = 0
    buffer_size: int = 0


def devices_of(segments: Sequence[Segment]) -> set[torch.device]:
    return {s.data.device for s in segments if isinstance(s.data, torch.Tensor)}


def cut(
    segments: Sequence[Segment], offset: int, length: int, needs_buffers: bool
) -> Iterator[Batch]:
    """Lay the segments out from `offset` on, and cut at the multiples of `length`."""
    batch = Batch(offset)
    for segment in segments:
        start = 0
        while start < segment.size:
            room = length - (batch.offset + batch.size) % length
            size = min(room, segment.size - start)
            batch.pieces.append((segment, start, start + size))
            batch.size += size
            batch.buffer_size = batch.size if needs_buffers else 0
            start += size
            if size == room or (len(batch.pieces) == _MAX_PIECES and not needs_buffers):
                yield batch
                batch = Batch(batch.offset + batch.size)
    if batch.pieces:
        yield batch


def download(batch: Batch, buffer: Buffer, staging: Staging) -> memoryview:
    """Put what lies on a device in its place in the buffer, and return that."""
    position = 0
    for segment, start, end in batch.pieces:
        if isinstance(segment.data, torch.Tensor):
            place = buffer.data[position : position + end - start]
            staging.download(place, segment.data[start:end])
        position += end - start
    staging.note_transfers(buffer)
    return buffer.ready_bytes()
