"""Copies live memory, from any device, into one allocation on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lowmem_ckpt.streaming.lanes import BUFFER_SIZE, Lane, run_batches
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate_unforked, raw_bytes
from lowmem_ckpt.streaming.options import StreamOptions, thread_count
from lowmem_ckpt.streaming.segments import (
    Batch,
    Content,
    Memory,
    Segment,
    cut,
    fetch,
    is_one_run,
    lanes_for,
    segment_of,
)
from lowmem_ckpt.streaming.stored import span


@dataclass(slots=True)
class _Extent:
    """The bytes of a storage that one of the contents covers."""

    number: int
    storage: torch.UntypedStorage
    start: int
    end: int


@dataclass(slots=True)
class Copied:
    """Where a range of a storage went. Holding the storage keeps its id from being reused."""

    storage: torch.UntypedStorage
    start: int
    end: int
    offset: int
    copy: torch.Tensor | None = None


# By the id of the storage.
Shared = dict[int, list[Copied]]


def take_snapshot(
    contents: Sequence[Content], options: StreamOptions, shared: Shared
) -> tuple[list[Content], list[torch.Tensor]]:
    """Return the contents as views of copies, and those copies, which the caller keeps alive.

    Memory is copied once, however many contents, or earlier calls with `shared`, cover it.
    """
    result = list(contents)
    places: list[tuple[_Extent, Copied]] = []
    missing: dict[int, list[_Extent]] = {}
    for number, content in enumerate(contents):
        if isinstance(content, torch.Tensor) and not content.data_ptr():
            result[number] = content.detach().cpu()  # It is empty, or its device has no addresses.
        elif isinstance(content, Memory):
            extent = _extent(number, content)
            for copied in shared.get(id(extent.storage), ()):
                if copied.start <= extent.start and extent.end <= copied.end:
                    places.append((extent, copied))
                    break
            else:
                missing.setdefault(id(extent.storage), []).append(extent)
    places += _copy(missing.values(), options, shared)

    copies: dict[int, tuple[torch.Tensor, memoryview]] = {}
    for extent, copied in places:
        assert copied.copy is not None
        if id(copied.copy) not in copies:
            copies[id(copied.copy)] = copied.copy, raw_bytes(copied.copy)
        start = copied.offset + extent.start - copied.start
        part = slice(start, start + extent.end - extent.start)
        content = contents[extent.number]
        if isinstance(content, torch.Tensor) and not is_one_run(content):
            result[extent.number] = _same_view(content, copied.copy[part])
        else:
            result[extent.number] = copies[id(copied.copy)][1][part]
    return result, [copy for copy, _ in copies.values()]


def _copy(
    by_storage: Iterable[list[_Extent]], options: StreamOptions, shared: Shared
) -> list[tuple[_Extent, Copied]]:
    segments: list[Segment] = []
    ranges: list[tuple[Copied, list[_Extent]]] = []
    size = 0
    for extents in by_storage:
        storage = extents[0].storage
        whole = segment_of(storage).data
        for start, end, members in _merged(extents):
            ranges.append((Copied(storage, start, end, size), members))
            segments.append(Segment(whole[start:end], end - start))  # type: ignore[index]
            if padding := -(end - start) % ALIGNMENT:
                segments.append(Segment(bytes(padding), padding))
            size += end - start + padding
    copy = allocate_unforked(size)
    _fill(copy, segments, options)
    for copied, _ in ranges:
        copied.copy = copy
        shared.setdefault(id(copied.storage), []).append(copied)
    return [(extent, copied) for copied, members in ranges for extent in members]


def _extent(number: int, memory: Memory) -> _Extent:
    if isinstance(memory, torch.UntypedStorage):
        return _Extent(number, memory, 0, memory.nbytes())
    start = int(memory.storage_offset()) * memory.itemsize
    count = memory.numel() if memory.is_contiguous() else span(memory.shape, memory.stride())
    return _Extent(number, memory.untyped_storage(), start, start + count * memory.itemsize)


def _merged(extents: list[_Extent]) -> list[tuple[int, int, list[_Extent]]]:
    """Join the extents that overlap. Each range starts where any dtype can."""
    ranges: list[tuple[int, int, list[_Extent]]] = []
    for extent in sorted(extents, key=lambda extent: extent.start):
        if ranges and extent.start < ranges[-1][1]:
            start, end, members = ranges.pop()
        else:
            start, end, members = extent.start - extent.start % ALIGNMENT, 0, []
        members.append(extent)
        ranges.append((start, max(end, extent.end), members))
    return ranges


def _same_view(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    view = data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    if tensor.is_neg():
        view = view.neg()
    return view.conj() if tensor.is_conj() else view


def _fill(copy: torch.Tensor, segments: list[Segment], options: StreamOptions) -> None:
    """Most of the time goes into page faults, which the lanes share. NumPy releases the GIL."""
    lanes = lanes_for(segments, options, thread_count())
    target = np.frombuffer(raw_bytes(copy), np.uint8)

    def place(batch: Batch, lane: Lane) -> None:
        parts = [np.frombuffer(view, np.uint8) for view in fetch(batch, lane)]
        with lane.turn.given_up:
            lane.wait_for_transfers()
            np.concatenate(parts, out=target[batch.offset : batch.offset + batch.size])

    run_batches(cut(segments, 0, lanes.size if lanes.devices else BUFFER_SIZE), lanes, place)
