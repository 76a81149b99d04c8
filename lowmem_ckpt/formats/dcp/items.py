"""One rank's file. DCP expects each item in it to be a small file from `torch.save`."""

from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from lowmem_ckpt.formats import torch_writer
from lowmem_ckpt.formats.archive_writer import Archive
from lowmem_ckpt.formats.layout import Frozen, Written
from lowmem_ckpt.streaming.contents import segment_of
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.produced import Produced
from lowmem_ckpt.streaming.segments import Segment
from lowmem_ckpt.streaming.sink import Sink
from lowmem_ckpt.streaming.writer import combined_crc, write_segments
from lowmem_ckpt.threads import closing_surely

_ALIGNMENT = 64


class Item(NamedTuple):
    offset: int
    length: int
    # For a chunk: its bytes, whose checksum is known once they are written, and where they start.
    data: Segment | None = None
    data_offset: int = 0


class ItemFile:
    """It refers to the live tensors, and copies none of them."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._size = 0
        self._pickles: dict[object, Frozen] = {}
        # A segment does not keep its memory alive.
        self._values: list[Frozen] = []

    def add_value(self, value: Any) -> Item:
        self._values.append(frozen := torch_writer.freeze(value))
        return self._add(frozen, [segment_of(content) for content in frozen.contents])

    def add_chunk(self, tensor: torch.Tensor) -> Item:
        """Only its own elements are written, in row-major order, and not FSDP's padding."""
        kind = tensor.dtype, tuple(tensor.shape)
        if kind not in self._pickles:
            self._pickles[kind] = torch_writer.freeze(Produced(*kind, chunks=tuple))
        data = segment_of(tensor)
        first = len(self._segments)
        item = self._add(self._pickles[kind], [data])
        data_offset = item.offset
        for segment in self._segments[first:]:
            if segment is data:
                break
            data_offset += segment.size
        return Item(item.offset, item.length, data, data_offset)

    def write(self, path: Path, options: StreamOptions) -> Written:
        """Write and sync."""
        with closing_surely(lambda: Sink(path)) as sink:
            write_segments(sink, self._segments, options)
            sink.sync()
        return Written(self._size, combined_crc(self._segments))

    def _add(self, frozen: Frozen, data: list[Segment]) -> Item:
        segments = cast(Archive, frozen.lay_out(data)).segments()
        item = Item(self._size, sum(segment.size for segment in segments))
        padding = bytes(-item.length % _ALIGNMENT)
        self._segments += [*segments, segment_of(padding)]
        self._size += item.length + len(padding)
        return item
