"""`shards.index`: the state dict as it was, and a table of the chunks that fill its tensors.

DCP's `.metadata` has several Python objects for each chunk of each rank, no checksums, and only
flat text keys. This is an ordinary torch file in which a chunk takes one row of integers.
"""

import copy
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from lowmem_ckpt import torch_versions
from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError
from lowmem_ckpt.formats import kinds, torch_reader, tree
from lowmem_ckpt.formats.dcp.dtensors import is_dtensor, local_tensor
from lowmem_ckpt.formats.pickle_machine import expect
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.reader import Reader
from lowmem_ckpt.streaming.stored import Record, StoredTensor, contiguous_stride
from lowmem_ckpt.torch_private import storage_id

KeyPath = tuple[str | int, ...]

_MAX_DIMENSIONS = 32
_MAX_BYTES = 2**62

VERSION = 1
# The file's number, and the offset and checksum of the data. The corner and the sizes follow.
_FIXED_COLUMNS = 3
# The part of `.metadata` that is compared at each load. It ends with the id of its save.
METADATA_TAIL = 4096


class FlatState:
    """A state dict under the flat keys that DCP gives it, with each tied tensor once.

    Making one uses no collective, and raises for all that this rank cannot save.
    """

    def __init__(self, state_dict: Mapping[Any, Any]) -> None:
        if not torch_versions.HAS_SHARDS:
            raise torch_versions.no_shards()
        self._state_dict = state_dict
        self.paths: dict[str, KeyPath] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        # The key in `tensors` for each key of a tensor: its own, or the first that it is tied to.
        self.stored_as: dict[str, str] = {}
        # Whatever else there is. DCP pickles each in one piece.
        self.values: dict[str, Any] = {}
        self._first_keys: dict[object, tuple[str, object]] = {}
        self._visit((), self._state_dict)

    def outline(self) -> str:
        """Equal on ranks that hold shards of the same tensors."""
        sharded = [
            (key, first, tuple(tensor.shape), tensor.dtype)
            for key, first in sorted(self.stored_as.items())
            if is_dtensor(tensor := self.tensors[first])
        ]
        return hashlib.sha256(repr((sharded, sorted(self.stored_as))).encode()).hexdigest()

    def with_stand_ins(self, stand_ins: Mapping[str, Any]) -> Any:
        """Copy the state dict, with another value for each key of `tensors`."""
        by_path = {self.paths[key]: stand_ins[first] for key, first in self.stored_as.items()}
        return _replaced((), self._state_dict, by_path)

    def _visit(self, path: KeyPath, value: Any) -> None:
        if (children := _children(value)) is not None:
            for step, child in children:
                self._visit((*path, step), child)
            return
        key = ".".join(map(str, path))
        if self.paths.setdefault(key, path) is not path:
            raise ValueError(f"Two entries of the state dict are both {key!r} once it is flat.")
        local = local_tensor(value)
        if _is_ordinary(local):
            storage = local.untyped_storage()
            layout = (local.storage_offset(), local.shape, local.stride(), local.dtype, value.shape)
            identity = storage_id(storage), layout, local.is_conj(), local.is_neg()
            first, _ = self._first_keys.setdefault(identity, (key, storage))
            self.tensors.setdefault(first, value)
            self.stored_as[key] = first
        elif is_dtensor(value):
            kind = "on the meta device" if local.is_meta else f"a {type(local).__name__}"
            raise CheckpointError(f"{key} cannot be saved, since its shard is {kind}.")
        else:
            self.values[key] = value


def holds_dtensor(value: Any) -> bool:
    # A state can contain itself. The writer has the error for that.
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if not isinstance(value, Mapping | list | tuple):
            if is_dtensor(value):
                return True
        elif id(value) not in seen:
            seen[id(value)] = value
            pending += value.values() if isinstance(value, Mapping) else value
    return False


def _children(value: Any) -> list[tuple[str | int, Any]] | None:
    """None for what DCP keeps in one piece. That includes any tuple, but a shard has to get out."""
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list):
        nested = (item for item in value if isinstance(item, Mapping | list))
        if any(map(torch.is_tensor, value)) or any(_children(item) is not None for item in nested):
            return list(enumerate(value))
    is_sequence = isinstance(value, list | tuple)
    return list(enumerate(value)) if is_sequence and holds_dtensor(value) else None


def _replaced(path: KeyPath, value: Any, stand_ins: Mapping[KeyPath, Any]) -> Any:
    if (children := _children(value)) is None:
        return stand_ins.get(path, value)
    items = [_replaced((*path, step), child, stand_ins) for step, child in children]
    if not isinstance(value, Mapping):
        return tuple(items) if isinstance(value, tuple) else items
    # A copy keeps the versions that a module attaches to its state dict.
    result = copy.copy(value) if isinstance(value, dict) else {}
    for key, item in zip(value, items, strict=True):
        result[key] = item
    return result


def _is_ordinary(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


class PlainRecord(Record):
    """Stands for a tensor that is known to have been no DTensor when it was saved."""


@dataclass(eq=False)
class ChunkedTensor:
    """A tensor that is saved as chunks: boxes that fill it, each in a file of one rank."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    # A row for each chunk, and a column for each dimension.
    corners: np.ndarray
    sizes: np.ndarray
    # The number of each chunk's file.
    files: np.ndarray
    # Says where in its file a chunk lies, given its row and that file's `Source`.
    locate: Callable[[int, Any], StoredTensor]

    def whole(self, was_plain: bool = False) -> StoredTensor:
        """Describe it as one contiguous tensor, on a record that is in no file."""
        self._check()
        kind = PlainRecord if was_plain else Record
        record = kind(self.key, 0, math.prod(self.shape) * self.dtype.itemsize)
        return StoredTensor(record, self.dtype, self.shape, contiguous_stride(self.shape))

    def near(self, corner: Sequence[int], sizes: Sequence[int]) -> list[int]:
        """List the rows that reach into a box, so that DCP need not look at those of all ranks."""
        start = np.array(corner, np.int64)
        reaches = (self.corners < start + sizes) & (self.corners + self.sizes > start)
        return np.flatnonzero(reaches.all(axis=1)).tolist()

    def _check(self) -> None:
        """A gap between chunks would leave old values in a tensor that counts as loaded."""
        shape = self.shape
        if not (
            type(self.dtype) is torch.dtype
            and len(shape) <= _MAX_DIMENSIONS
            and all(type(size) is int and 0 <= size < _MAX_BYTES for size in shape)
            and math.prod(shape) * self.dtype.itemsize < _MAX_BYTES
        ):
            raise DamagedCheckpointError(f"{self.key!r} has an impossible shape or dtype")
        whole = np.array([shape], np.int64)
        ends = self.corners + self.sizes
        is_inside = ((self.corners >= 0) & (self.corners < ends) & (ends <= whole)).all()
        if not is_inside or _warped_volume(self.corners, ends) != _warped_volume(whole * 0, whole):
            raise DamagedCheckpointError(f"the shards of {self.key!r} overlap or leave a gap")


def _warped_volume(starts: np.ndarray, ends: np.ndarray) -> int:
    """Add up the volumes of boxes, on axes that are stretched erratically, modulo 2**64.

    Boxes that fill another add up to it under any stretching. An overlap could make up for a gap
    only by chance, and this takes linear time where comparing all pairs does not.
    """
    points = np.stack([starts, ends]).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    points ^= points >> np.uint64(29)
    return int((points[1] - points[0]).prod(axis=1).sum())


class Part(NamedTuple):
    """A box of a saved tensor, and the tensor of that box's shape that it goes to."""

    saved: ChunkedTensor
    corner: tuple[int, ...]
    target: torch.Tensor


class ChunkRead(NamedTuple):
    """A box that starts at `corner` of the chunk in `row`, and has the shape of `target`."""

    saved: ChunkedTensor
    row: int
    corner: Sequence[int]
    target: torch.Tensor


@dataclass
class Contents:
    """What a folder holds."""

    index: Any
    file_names: list[str]
    # By the record that stands for each in the index.
    tensors: dict[Record, ChunkedTensor] = field(default_factory=dict)
    # The file of each other record in the index.
    homes: dict[Record, str] = field(default_factory=dict)
    # The least size of each file.
    file_sizes: dict[str, int] = field(default_factory=dict)
    file_crcs: dict[str, int] = field(default_factory=dict)


def parts_of(saved: ChunkedTensor, view: StoredTensor, target: torch.Tensor) -> Iterator[Part]:
    """Cut a view of `saved.whole()` into boxes. A slice is one box, and a flat range a few."""
    if view.dtype != saved.dtype:
        raise TypeError(f"{saved.key!r} is saved as {saved.dtype}, and cannot be read as another")
    if view.shape == saved.shape and view.stride == contiguous_stride(saved.shape):
        return iter([Part(saved, (0,) * len(saved.shape), target)])
    return _parts(saved, view.offset, view.stride, target)


def _parts(
    saved: ChunkedTensor, offset: int, stride: Sequence[int], target: torch.Tensor
) -> Iterator[Part]:
    shape, steps = saved.shape, contiguous_stride(saved.shape)
    corner = tuple(offset // step % size for step, size in zip(steps, shape, strict=True))
    stride = [step for step, size in zip(stride, target.shape, strict=True) if size > 1]
    target = target.squeeze()
    free = {steps[axis]: axis for axis in range(len(shape)) if shape[axis] > 1}
    # For each axis of the saved tensor, the dimension of the view that runs along it.
    dims: dict[int, int] = {}
    for dim in sorted(range(len(stride)), key=stride.__getitem__):
        step, length = stride[dim], target.shape[dim]
        axis = free.pop(step, None)
        if axis is None:
            for position, row in enumerate(target.split(1, dim)):
                yield from _parts(saved, offset + position * step, stride, row)
            return
        size = shape[axis]
        if corner[axis] + length <= size:
            dims[axis] = dim
            continue
        # It runs past the end of that axis: the first row, whole rows and the last are boxes.
        cut = size - corner[axis] if corner[axis] else length - length % size
        if cut < length:
            yield from _parts(saved, offset, stride, target.narrow(dim, 0, cut))
            rest = target.narrow(dim, cut, length - cut)
            yield from _parts(saved, offset + cut * step, stride, rest)
        else:
            folded = [*stride[:dim], step * size, *stride[dim:]]
            yield from _parts(saved, offset, folded, target.unflatten(dim, (-1, size)))
        return
    target = target.permute([dims[axis] for axis in sorted(dims)])
    for axis in range(len(shape)):
        if axis not in dims:
            target = target.unsqueeze(axis)
    yield Part(saved, corner, target)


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
    found = torch_reader.read_contents(source, options.verify)
    try:
        saved = expect(found.index, dict)
        if saved["version"] > VERSION:
            raise CheckpointError(
                f"{source.path} is in version {saved['version']} of its format, and this release "
                f"of lowmem_ckpt reads up to version {VERSION}. Upgrade it."
            )
        stamp = Stamp(**saved["metadata"])
        contents = _contents(saved, Reader(source, StreamOptions(verify=options.verify)))
        contents.file_sizes[kinds.DCP_METADATA] = expect(stamp.size, int)
        contents.file_crcs[kinds.DCP_METADATA] = expect(stamp.crc32, int)
    except (LookupError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"it is not well formed ({error})") from None
    table = saved["tensors"][0][3].record if saved["tensors"] else None
    contents.homes = {record: kinds.SHARD_INDEX for record in found.records if record is not table}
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
