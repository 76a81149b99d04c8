"""`shards.index`: the state dict as it was, and a table of all chunks.

DCP's `.metadata` has several Python objects for each chunk of each rank, no checksums, and only
flat text keys. This is an ordinary torch file in which a chunk takes one row of integers.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError
from lowmem_ckpt.formats import torch_layouts, tree
from lowmem_ckpt.formats.dcp import layout
from lowmem_ckpt.formats.dcp.chunks import ChunkedTensor, Contents
from lowmem_ckpt.formats.dcp.dtensors import is_dtensor
from lowmem_ckpt.formats.dcp.flat import FlatState
from lowmem_ckpt.formats.pickle_machine import expect
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.reader import Reader
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import Record, StoredTensor, contiguous_stride

VERSION = 1
# The file's number, and the offset and checksum of the data. The corner and the sizes follow.
_FIXED_COLUMNS = 3
# The part of `.metadata` that is compared at each load. It ends with the id of its save.
METADATA_TAIL = 4096


@dataclass(frozen=True)
class Stamp:
    """Tells the `.metadata` that belongs to an index from one that has replaced it."""

    save_id: str
    size: int
    crc32: int
    tail_crc32: int


def content(
    state: FlatState,
    rows: Mapping[str, list[list[int]]],
    files: list[tuple[str, int, int]],
    stamp: Stamp,
) -> dict[str, Any]:
    """In the state, each tensor gives way to its rows, which are a view of one table."""
    blocks = [
        np.array(rows.get(key, ()), np.int64).reshape(-1, _FIXED_COLUMNS + 2 * tensor.dim())
        for key, tensor in state.tensors.items()
    ]
    table = torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *blocks], axis=None))
    views, start = {}, 0
    for key, block in zip(state.tensors, blocks, strict=True):
        views[key] = table.as_strided(block.shape, (block.shape[1], 1), start)
        start += block.size
    return {
        "version": VERSION,
        "state": state.with_stand_ins(views),
        "tensors": [(k, t.dtype, tuple(t.shape), views[k]) for k, t in state.tensors.items()],
        "plain": [key for key, tensor in state.tensors.items() if not is_dtensor(tensor)],
        "files": files,
        "metadata": dict(vars(stamp)),
    }


def read(source: Source, options: StreamOptions) -> tuple[Contents, Stamp]:
    found = torch_layouts.read_contents(source, options.verify)
    try:
        saved = expect(found.index, dict)
        if saved["version"] > VERSION:
            raise CheckpointError(
                f"{source.path} is in version {saved['version']} of its format, and this release "
                f"of lowmem_ckpt reads up to version {VERSION}. Upgrade it."
            )
        stamp = Stamp(**saved["metadata"])
        contents = _contents(saved, Reader(source, StreamOptions(verify=options.verify)))
        contents.file_sizes[layout.METADATA] = expect(stamp.size, int)
        contents.file_crcs[layout.METADATA] = expect(stamp.crc32, int)
    except (LookupError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"it is not well formed ({error})") from None
    table = saved["tensors"][0][3].record if saved["tensors"] else None
    contents.homes = {record: layout.INDEX for record in found.records if record is not table}
    return contents, stamp


def _contents(saved: dict[str, Any], reader: Reader) -> Contents:
    contents = Contents(saved["state"], [])
    for name, size, crc in saved["files"]:
        contents.file_names.append(expect(name, str))
        contents.file_sizes[name], contents.file_crcs[name] = expect(size, int), expect(crc, int)
    if not saved["tensors"]:
        return contents
    first = expect(saved["tensors"][0][3], StoredTensor)
    if first.record.deflated_size is not None:  # It could ask for any amount of memory.
        raise ValueError("its table is compressed")
    stored = tree.StoredStorage(first.record, torch.int64, first.swapped).as_tensor()
    table = reader.load(stored).numpy()
    replacements: dict[int, Any] = {}
    plain = set(saved.get("plain", ()))
    for key, dtype, shape, view in saved["tensors"]:
        rank = len(shape)
        if expect(view, StoredTensor).record is not first.record:
            raise ValueError(f"the rows of {key!r} are not in the table")
        rows = table[view.offset : view.offset + view.numel].reshape(-1, _FIXED_COLUMNS + 2 * rank)
        files = rows[:, 0]
        if rows.min(initial=0) < 0 or files.max(initial=-1) >= len(contents.file_names):
            raise ValueError(f"a shard of {key!r} lies nowhere")
        corners = rows[:, _FIXED_COLUMNS : _FIXED_COLUMNS + rank]
        sizes = rows[:, _FIXED_COLUMNS + rank :]
        locate = functools.partial(_locate, key, dtype, first.swapped, rows)
        tensor = ChunkedTensor(expect(key, str), dtype, tuple(shape), corners, sizes, files, locate)
        whole = tensor.whole(key in plain)
        contents.tensors[whole.record] = tensor
        replacements[id(view)] = (view, whole)
    contents.index = tree.substitute(saved["state"], lambda node: node, replacements)
    return contents


def _locate(
    key: str, dtype: torch.dtype, swapped: bool, rows: np.ndarray, row: int, source: Source
) -> StoredTensor:
    _, offset, crc, *box = rows[row].tolist()
    shape = tuple(box[len(box) // 2 :])
    record = Record(key, offset, math.prod(shape) * dtype.itemsize, crc)
    return StoredTensor(record, dtype, shape, contiguous_stride(shape), 0, swapped)
