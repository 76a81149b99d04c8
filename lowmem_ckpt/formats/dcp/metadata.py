"""Reads the `.metadata` of plain DCP, a pickle, without importing or calling anything in it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError, UnsafeCheckpointError
from lowmem_ckpt.formats import limits, pickle_machine, torch_reader, tree
from lowmem_ckpt.formats.dcp.index import ChunkedTensor, Contents
from lowmem_ckpt.formats.pickle_machine import expect
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.streaming.stored import StoredTensor

if TYPE_CHECKING:
    from lowmem_ckpt.formats.dcp.folder import Files

_DCP = "torch.distributed.checkpoint"
_SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.metadata"
# All that DCP itself puts there. None of them is made: each stays a `Call` of its name.
_KNOWN = {
    *(f"{_DCP}.metadata.{kind}StorageMetadata" for kind in ("Bytes", "Chunk", "Tensor")),
    *(f"{_DCP}.metadata.{name}" for name in ("Metadata", "MetadataIndex", "StorageMeta")),
    *(f"{_DCP}.metadata.{name}" for name in ("TensorProperties", "_MEM_FORMAT_ENCODING")),
    # Where torch 2.1 has those two.
    *(f"{_SHARDED_TENSOR}.{name}" for name in ("TensorProperties", "MEM_FORMAT_ENCODING")),
    *(f"pathlib.{m}{system}Path" for m in ("", "_local.") for system in ("Posix", "Windows")),
    f"{_DCP}.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
}
_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


@dataclass(frozen=True)
class _Name:
    path: str


class _Vocabulary:
    def __init__(self) -> None:
        self._spent = 0

    def find(self, module: str, name: str) -> Any:
        # Not `getattr`, with which torch would import a submodule of that name.
        if module == "torch" and type(dtype := vars(torch).get(name)) is torch.dtype:
            return dtype
        path = f"{module}.{name}"
        if path not in _KNOWN:
            raise UnsafeCheckpointError(
                f"it refers to {path[:200]!a}, which DCP does not write, and loading that could "
                "run code. If you trust it, convert it with DCP's own dcp_to_torch_save."
            )
        return _Name(path)

    def call(self, function: Any, args: tuple[Any, ...], is_new: bool) -> Any:
        if expect(function, _Name).path == "torch.Size":
            return expect(args[0], tuple)
        return tree.Call(function, expect(args, tuple), is_new)

    def storage(self, persistent_id: Any) -> Any:
        raise ValueError("it refers to a storage")

    def spend(self, value: Any) -> None:
        self._spent += tree.count_values(value)
        if self._spent > limits.MAX_VALUES:
            raise limits.beyond("values", limits.MAX_VALUES)

    def finish(self) -> None:
        pass


def parse(source: Source) -> dict[str, Any]:
    """Return the fields of the `Metadata`."""
    if source.size > limits.MAX_INDEX_BYTES:
        raise limits.beyond("bytes", limits.MAX_INDEX_BYTES)
    value, _ = pickle_machine.parse(bytes(source.read(0, source.size)), 0, _Vocabulary())
    if type(value) is not tree.Call or type(value.state) is not dict:
        raise DamagedCheckpointError("it holds no metadata of DCP")
    return value.state


def save_id(fields: dict[str, Any]) -> object:
    state = getattr(fields.get("storage_meta"), "state", None)
    return state.get("save_id") if type(state) is dict else None


def read(fields: dict[str, Any], files: "Files", verify: bool) -> Contents:
    try:
        return _Reading(fields, files, verify).contents()
    except _MALFORMED as error:
        raise DamagedCheckpointError(f"it is not well formed ({error!r})") from None


class _Reading:
    def __init__(self, fields: dict[str, Any], files: "Files", verify: bool) -> None:
        self._fields, self._files, self._verify = fields, files, verify
        self._contents = Contents({}, [])
        self._numbers: dict[str, int] = {}
        # The file, offset and length of each item, by its key and corner.
        self._places: dict[tuple[str, Any], tuple[str, int, int]] = {}

    def contents(self) -> Contents:
        contents = self._contents
        for index, info in self._fields["storage_data"].items():
            self._places[index.state["fqn"], index.state.get("offset")] = self._place(info.state)
        contents.file_names = list(self._numbers)
        paths = self._fields.get("planner_data") or {}
        root = _Branch()
        for key, item in self._fields["state_dict_metadata"].items():
            is_tensor = item.function.path.endswith("TensorStorageMetadata")
            value = self._tensor(expect(key, str), item.state) if is_tensor else self._value(key)
            root.put(paths.get(key, (key,)), value)
        contents.index = _with_numbered_state(root.containers())
        tree.count_values(contents.index)
        return contents

    def _place(self, info: dict[str, Any]) -> tuple[str, int, int]:
        name = expect(info["relative_path"], str)
        offset, length = expect(info["offset"], int), expect(info["length"], int)
        if min(offset, length) < 0:
            raise ValueError("an item lies outside its file")
        if info.get("transform_descriptors"):
            raise CheckpointError(
                f"{self._files.folder} was compressed or otherwise transformed by DCP, and cannot "
                "be streamed. Convert it with DCP's own dcp_to_torch_save."
            )
        self._numbers.setdefault(name, len(self._numbers))
        sizes = self._contents.file_sizes
        sizes[name] = max(sizes.get(name, 0), offset + length)
        return name, offset, length

    def _tensor(self, key: str, item: dict[str, Any]) -> StoredTensor:
        dtype, shape = item["properties"].state[0], expect(item["size"], tuple)
        chunks = [chunk.state for chunk in item["chunks"] if 0 not in chunk.state["sizes"]]
        places = [self._places[key, chunk["offsets"]] for chunk in chunks]
        corners, sizes = (
            np.array([chunk[name] for chunk in chunks], np.int64).reshape(len(chunks), len(shape))
            for name in ("offsets", "sizes")
        )
        files = np.array([self._numbers[name] for name, _, _ in places], np.int64)
        locate = functools.partial(_locate, key, dtype, sizes, places, self._verify)
        tensor = ChunkedTensor(key, dtype, shape, corners, sizes, files, locate)
        whole = tensor.whole()
        self._contents.tensors[whole.record] = tensor
        return whole

    def _value(self, key: str) -> Any:
        name, offset, length = self._places[key, None]
        with self._files.reading(name) as source:
            found = _read_item(key, source, offset, length, self._verify)
        self._contents.homes.update(dict.fromkeys(found.records, name))
        return found.index


def _read_item(key: str, source: Source, offset: int, length: int, verify: bool) -> Any:
    """Each item is a small file from `torch.save` of its own."""
    try:
        found = torch_reader.read_contents(Window(source, offset, length), verify)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"the item for {key!r} cannot be read: {error}") from None
    for record in found.records:
        record.name = key
        record.offset += offset
    return found


def _locate(
    key: str,
    dtype: torch.dtype,
    sizes: np.ndarray,
    places: list[tuple[str, int, int]],
    verify: bool,
    row: int,
    source: Source,
) -> StoredTensor:
    stored = tree.as_stored_tensor(_read_item(key, source, *places[row][1:], verify).index)
    if not stored or (stored.dtype, list(stored.shape)) != (dtype, sizes[row].tolist()):
        raise DamagedCheckpointError(f"a shard of {key!r} is not what .metadata says it is")
    return stored


class _Branch(dict[Any, Any]):
    """DCP flattens a state dict, and keeps each item's path: text for a key, a number in a list."""

    def put(self, path: tuple[Any, ...], value: Any) -> None:
        if len(path) > limits.MAX_NESTING:
            raise limits.beyond("levels of nesting", limits.MAX_NESTING)
        branch = self
        for step in path[:-1]:
            branch = expect(branch.setdefault(step, _Branch()), _Branch)
        branch[path[-1]] = value

    def containers(self) -> Any:
        items = {k: v.containers() if type(v) is _Branch else v for k, v in self.items()}
        if not items or any(type(step) is not int for step in items):
            return items
        # Only empty dicts leave no trace.
        if max(items) > 2 * len(items) + 1000:
            raise ValueError("a list has too many gaps")
        return [items.get(position, {}) for position in range(max(items) + 1)]


def _with_numbered_state(index: Any) -> Any:
    """DCP turns the numbers of an optimizer's parameters into text, and drops an empty `state`."""
    groups = index.get("param_groups") if type(index) is dict else None
    if type(groups) is list and index.keys() <= {"state", "param_groups"}:
        numbers = {str(number): number for group in groups for number in group.get("params", ())}
        index["state"] = {numbers.get(k, k): v for k, v in index.get("state", {}).items()}
    return index


class Window(Source):
    """A range of an open file, as a file of its own."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        size = max(0, min(size, source.size - start))
        super().__init__(source.path, source.status._replace(size=size))
        self._source, self._offset = source, start

    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        return self._source.read_into(views, self._offset + offset, size)
