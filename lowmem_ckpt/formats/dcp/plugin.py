"""Our streaming layer as DCP's `StorageReader` and `StorageWriter`. DCP decides what goes where."""

import dataclasses
import pickle
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from zlib_ng import zlib_ng

from lowmem_ckpt import storage, torch_private
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats import kinds, torch_writer
from lowmem_ckpt.formats.dcp import index
from lowmem_ckpt.formats.dcp.dtensors import is_dtensor, misplaced
from lowmem_ckpt.formats.dcp.index import ChunkRead, FlatState, Part
from lowmem_ckpt.formats.drafts import Draft, Written
from lowmem_ckpt.formats.torch_writer import ZipWriter
from lowmem_ckpt.formats.writing import write_file
from lowmem_ckpt.storage.interface import Sink
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Produced, Segment, segment_of
from lowmem_ckpt.streaming.writer import combined_crc, write_segments

ReadChunks = Callable[[Iterable[ChunkRead]], None]

_ALIGNMENT = 64


def read_parts(parts: Sequence[Part], read_chunks: ReadChunks) -> None:
    """Each rank plans for itself, so this needs no other."""
    reader = _StreamingReader(parts, read_chunks)
    try:
        torch_private.load_shards_alone(reader, _PartPlanner(parts))
        # Outside DCP, which would wrap the error in one that is no `Exception`.
        if reader.failures:
            raise reader.failures.pop()
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


def _box(corner: Sequence[int], sizes: Sequence[int]) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))


class _PartPlanner(dcp.DefaultLoadPlanner):
    """Loads boxes of tensors, each under its position in `parts`."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts = parts

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, saved in self.metadata.state_dict_metadata.items():
            assert isinstance(saved, dcp.TensorStorageMetadata)
            _, corner, target = self._parts[int(key)]
            items += create_read_items_for_chunk_list(key, saved, [_box(corner, target.shape)])
        return dcp.LoadPlan(items)

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        target = self._parts[int(read_item.dest_index.fqn)].target
        is_whole = read_item.lengths == target.shape
        return target if is_whole else self.transform_tensor(read_item, target)


class _StreamingReader(dcp.StorageReader):
    def __init__(self, parts: Sequence[Part], read_chunks: ReadChunks) -> None:
        self._parts = parts
        self._read_chunks = read_chunks
        self._rows = [saved.near(corner, target.shape) for saved, corner, target in parts]
        self.failures: list[Exception] = []

    def read_metadata(self) -> dcp.Metadata:  # type: ignore[override]
        """Describe the chunks that the parts touch."""
        described: dict[str, Any] = {}
        for position, ((saved, _, _), rows) in enumerate(zip(self._parts, self._rows, strict=True)):
            chunks = [_box(saved.corners[r].tolist(), saved.sizes[r].tolist()) for r in rows]
            described[str(position)] = dcp.TensorStorageMetadata(
                TensorProperties(saved.dtype), torch.Size(saved.shape), chunks
            )
        return dcp.Metadata(described)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        reads = []
        for item in plan.items:
            position, chunk = int(item.storage_index.fqn), item.storage_index.index
            assert chunk is not None
            saved, row = self._parts[position].saved, self._rows[position][chunk]
            reads.append(ChunkRead(saved, row, item.storage_offsets, planner.resolve_tensor(item)))
        try:
            self._read_chunks(reads)
        except Exception as error:
            self.failures.append(error)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class Item(NamedTuple):
    offset: int
    length: int
    # For a chunk: its bytes, whose checksum is known once they are written, and where they start.
    data: Segment | None = None
    data_offset: int = 0


class ItemFile:
    """One rank's file, in which DCP expects each item to be a small file from `torch.save`.

    It refers to the live tensors, and copies none of them.
    """

    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._size = 0
        self._pickles: dict[object, Draft] = {}
        # A segment does not keep its memory alive.
        self._values: list[Draft] = []

    def add_value(self, value: Any) -> Item:
        self._values.append(draft := torch_writer.draft(value))
        return self._add(draft, [segment_of(content) for content in draft.contents])

    def add_chunk(self, tensor: torch.Tensor) -> Item:
        """Only its own elements are written, in row-major order, and not FSDP's padding."""
        kind = tensor.dtype, tuple(tensor.shape)
        if kind not in self._pickles:
            self._pickles[kind] = torch_writer.draft(Produced(*kind, chunks=tuple))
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

        def fill(sink: Sink, in_order: bool) -> None:
            write_segments(sink, self._segments, dataclasses.replace(options, in_order=in_order))

        storage.write_file(path, fill)
        return Written(self._size, combined_crc(self._segments))

    def _add(self, draft: Draft, data: list[Segment]) -> Item:
        segments = cast(ZipWriter, draft.lay_out(data)).segments()
        item = Item(self._size, sum(segment.size for segment in segments))
        padding = bytes(-item.length % _ALIGNMENT)
        self._segments += [*segments, segment_of(padding)]
        self._size += item.length + len(padding)
        return item


def write_sharded(
    state: FlatState, folder: Path, options: StreamOptions, group: Any = None
) -> dict[str, Written]:
    """All ranks call this, and it raises on all or on none. Rank 0 learns what was written.

    What is no DTensor is taken from rank 0, as under DDP. Each file is synced.
    """
    rank = dist.get_rank(group) if dist.is_initialized() else 0
    items: dict[str, Any] = {k: t for k, t in state.tensors.items() if rank == 0 or is_dtensor(t)}
    if rank == 0:
        items.update(dict.fromkeys(state.values))
    writer = _StreamingWriter(state, folder, options)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            dcp.save({}, storage_writer=writer, planner=_FlatPlanner(items), process_group=group)
    except dcp.CheckpointException as error:
        # It is no `Exception`, so it would pass every handler of a recipe.
        if rank in error.failures:
            raise error.failures[rank][0] from None
        failed, (cause, _) = min(error.failures.items())
        raise CheckpointError(
            f"Rank {failed} failed with {type(cause).__name__}: {cause}"
        ) from None
    return writer.synced


class _FlatPlanner(dcp.DefaultSavePlanner):
    """Brings its own items. `dcp.save` would test each against a protocol, which is slow."""

    def __init__(self, items: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items = items

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(self._items, storage_meta, is_coordinator)


class _Report(NamedTuple):
    """What a rank tells rank 0 of an item."""

    # The name, size and checksum of its file. It is one object, so it is sent once.
    file: tuple[str, int, int]
    offset: int
    # Its row in the index, from the second column on. Only a chunk with elements has one.
    row: list[int]


class _StreamingWriter(dcp.StorageWriter):
    def __init__(self, state: FlatState, folder: Path, options: StreamOptions) -> None:
        self._state, self._folder, self._options = state, folder, options
        self.synced: dict[str, Written] = {}

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        storage.make_folders(self._folder)
        return dataclasses.replace(plan, storage_data=self._state.outline())

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        for rank, plan in enumerate(plans):
            if plan.storage_data != plans[0].storage_data:
                raise CheckpointError(
                    f"{self._folder.name} cannot be saved: ranks 0 and {rank} have other names, "
                    "shapes or ties in their state dicts. Every rank has to hold a shard of the "
                    "same tensors, so the stages of a pipeline cannot be one recoverable."
                )
        return [dataclasses.replace(plan, storage_data=rank) for rank, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        done: Future[list[WriteResult]] = Future()
        done.set_result(self._write(plan, planner) if plan.items else [])
        return done

    def _write(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> list[WriteResult]:
        file, items = ItemFile(), []
        for wanted in plan.items:
            if wanted.tensor_data is None:
                items.append(file.add_value(self._state.values[wanted.index.fqn]))
                continue
            with torch.no_grad():
                shard = cast(torch.Tensor, planner.resolve_data(wanted))
            sizes = wanted.tensor_data.chunk.sizes
            if shard.shape != sizes and (shard.numel() or sizes.numel()):
                raise misplaced(self._state.tensors[wanted.index.fqn], shard.shape, sizes)
            items.append(file.add_chunk(shard.view(sizes)))
        name = kinds.shard_file(plan.storage_data)
        written = file.write(self._folder / name, self._options)
        described, results = (name, written.size, written.crc32), []
        for wanted, item in zip(plan.items, items, strict=True):
            row = []
            if wanted.tensor_data and item.data and item.data.size:
                chunk = wanted.tensor_data.chunk
                row = [item.data_offset, item.data.crc, *chunk.offsets, *chunk.sizes]
            report = _Report(described, item.offset, row)
            results.append(WriteResult(wanted.index, item.length, report))
        return results

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        results = [of_rank for of_rank in results if of_rank]
        files = [of_rank[0].storage_data.file for of_rank in results]
        rows = defaultdict(list)
        for number, of_rank in enumerate(results):
            for result in of_rank:
                if row := result.storage_data.row:
                    rows[result.index.fqn].append([number, *row])
        stamp = self._write_metadata(metadata, results)
        content = index.content(self._state, rows, files, stamp)
        quiet = dataclasses.replace(self._options, on_progress=None)
        written = write_file(content, self._folder / kinds.SHARD_INDEX, quiet)
        self.synced = {name: Written(size, crc) for name, size, crc in files}
        self.synced[kinds.DCP_METADATA] = Written(stamp.size, stamp.crc32)
        self.synced[kinds.SHARD_INDEX] = written
        # DCP would now send every rank this description of all ranks' chunks.
        metadata.state_dict_metadata = {}

    def _write_metadata(self, plan: dcp.Metadata, results: list[list[WriteResult]]) -> index.Stamp:
        """Write what plain DCP reads. There, tied keys point at the same bytes."""
        state, save_id = self._state, str(uuid.uuid4())
        places: dict[str, list[tuple[MetadataIndex, Any]]] = defaultdict(list)
        for of_rank in results:
            for result in of_rank:
                (name, _, _), offset, _ = result.storage_data
                info = torch_private.storage_info(name, offset, result.size_in_bytes)
                places[result.index.fqn].append((result.index, info))
        firsts = {key: state.stored_as.get(key, key) for key in state.paths}
        metadata = dcp.Metadata(
            {key: plan.state_dict_metadata[first] for key, first in firsts.items()},
            planner_data=state.paths,
            storage_data={
                item if key == first else MetadataIndex(key, item.offset, item.index): info
                for key, first in firsts.items()
                for item, info in places[first]
            },
            storage_meta=dcp.metadata.StorageMeta(save_id=save_id),
        )
        data = memoryview(pickle.dumps(metadata, protocol=4))
        storage.write(self._folder / kinds.DCP_METADATA, data, sync=True)
        tail = data[-index.METADATA_TAIL :]
        return index.Stamp(save_id, len(data), zlib_ng.crc32(data), zlib_ng.crc32(tail))

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
