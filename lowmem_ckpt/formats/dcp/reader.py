"""Our streaming layer as DCP's `StorageReader`. DCP works out which chunks go where."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from lowmem_ckpt.formats.dcp.chunks import ChunkRead, Part

ReadChunks = Callable[[Iterable[ChunkRead]], None]


def read_parts(parts: Sequence[Part], read_chunks: ReadChunks) -> None:
    """Each rank plans for itself, so this needs no other."""
    reader = _StreamingReader(parts, read_chunks)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            dcp.load({}, storage_reader=reader, planner=_PartPlanner(parts), no_dist=True)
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
