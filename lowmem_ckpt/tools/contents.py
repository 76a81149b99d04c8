"""What a recoverable's files hold, under flat keys, so that any two can be compared."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from lowmem_ckpt import storage, text_files
from lowmem_ckpt.errors import UnsafeCheckpointError, damaged
from lowmem_ckpt.formats import tree
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Place, name_of
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.keys import corrected
from lowmem_ckpt.storage.interface import START_SIZE
from lowmem_ckpt.store import manifest
from lowmem_ckpt.store.checkpoint import Entry
from lowmem_ckpt.streaming.stored import StoredTensor
from lowmem_ckpt.tools.distances import READING, Located

# The key of a file that is no state dict.
WHOLE = ""

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
# torch cannot compute with these, so they are compared as the integers that are stored.
_AS_INTEGERS = {"qint8": torch.int8, "qint32": torch.int32, "bits16": torch.int16}
_OPAQUE = ("qint", "quint", "bits", "float4")


@dataclass
class Contents:
    tensors: dict[str, Located] = field(default_factory=dict)
    # Those of an optimizer's groups.
    settings: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    # The fingerprints of the tensors that `frozen="skip"` has left out.
    frozen: dict[str, str] = field(default_factory=dict)
    # Whether an optimizer's state was passed over.
    lacks_state: bool = False


def read(entries: list[Entry], with_state: bool, stack: contextlib.ExitStack) -> Contents:
    """`stack` closes the files."""
    contents = Contents()
    for entry in entries:
        entry.may_lack_rest = True
        # A hook's own file may name any class. Its bytes can still be compared.
        with contextlib.suppress(UnsafeCheckpointError):
            if entry.holds_tensors(if_blank=storage.size_of(entry.path) > START_SIZE):
                file = stack.enter_context(entry.open(READING))
                _Flattener(file, contents, with_state).add(file.index, (), contents.values)
                contents.frozen |= {corrected(k): v for k, v in frozen.left_out(file.index).items()}
                continue
        entry.check(READING)
        contents.values[WHOLE] = _text_or_checksum(entry.path)
    return contents


def weights_at(path: Path) -> list[Entry] | None:
    """Return the files of a model in the hub's layout, given its folder or its index."""
    if storage.is_folder(path):
        names = sorted(storage.listing(path))
        endings = (".safetensors.index.json", ".safetensors", ".bin.index.json", "model.bin")
        matches = ([name for name in names if name.endswith(ending)] for ending in endings)
        if len(found := next(filter(None, matches), [])) != 1:
            return None
        path = path / found[0]
    elif path.suffix != ".json":
        return None
    if path.suffix != ".json":
        return [Entry.at(path)]
    try:
        shards = json.loads(storage.read(path))["weight_map"].values()
        return [Entry.at(path.with_name(PurePosixPath(n).name)) for n in dict.fromkeys(shards)]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(path, "it is no index of shards, with a weight_map") from None


class _Flattener:
    def __init__(self, file: TensorFile, contents: Contents, with_state: bool) -> None:
        self._file, self._contents, self._with_state = file, contents, with_state
        # An object may refer to itself.
        self._entered: set[int] = set()

    def add(self, node: Any, place: Place, values: dict[str, Any]) -> None:
        stored = (
            node.as_tensor() if type(node) is tree.StoredStorage else tree.as_stored_tensor(node)
        )
        if stored:
            self._add_tensor(stored, place, values)
        elif isinstance(node, Mapping):
            self._add_mapping(node, place, values)
        elif isinstance(node, list | tuple) and not _is_plain(node):
            for number, item in enumerate(node):
                self.add(item, (*place, number), values)
        elif type(node) is not tree.Call:
            values[self._key(place)] = _as_value(node)
        elif id(node) not in self._entered:
            # A sparse or quantized tensor, say, is compared as the parts that are stored.
            self._entered.add(id(node))
            for number, part in enumerate([*node.args, node.state, node.appended, node.assigned]):
                self.add(part, (*place, f"<part {number}>"), values)
            self._entered.remove(id(node))

    def _add_mapping(self, node: Mapping[Any, Any], place: Place, values: dict[str, Any]) -> None:
        is_optimizer = "param_groups" in node
        for key, item in node.items():
            if is_optimizer and key == "state" and not self._with_state:
                self._contents.lacks_state |= isinstance(item, Mapping) and bool(item)
            elif values is self._contents.settings and key == "params" and type(item) is list:
                values[self._key((*place, key))] = len(item)
            else:
                is_groups = is_optimizer and key == "param_groups"
                self.add(item, (*place, key), self._contents.settings if is_groups else values)

    def _add_tensor(self, stored: StoredTensor, place: Place, values: dict[str, Any]) -> None:
        name = str(stored.dtype).removeprefix("torch.")
        if name.startswith(_OPAQUE):
            stored = replace(stored, dtype=_AS_INTEGERS.get(name, torch.uint8))
        # A count, such as BatchNorm's, is no weight that has moved.
        is_count = not (stored.shape or stored.dtype.is_floating_point or stored.dtype.is_complex)
        if is_count or (values is self._contents.settings and stored.numel == 1):
            values[self._key(place)] = self._file.load(stored).item()
        else:
            self._contents.tensors[self._key(place)] = Located(self._file, stored)

    def _key(self, place: Place) -> str:
        key, contents = corrected(name_of(place)) if place else WHOLE, self._contents
        is_taken = key in contents.tensors or key in contents.values or key in contents.settings
        return repr(place) if is_taken else key


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)
    )


def _as_value(node: Any) -> Any:
    """As JSON has it, so that the format and the library that wrote it make no difference."""
    if isinstance(node, list | tuple):
        return list(map(_as_value, node))
    if isinstance(node, set | frozenset):
        return sorted(map(_as_value, node), key=repr)
    if isinstance(node, np.generic):
        return node.item()
    return node if isinstance(node, _PLAIN) else getattr(node, "__qualname__", None) or str(node)


def _text_or_checksum(path: Path) -> str:
    if storage.is_file(path) and storage.size_of(path) <= START_SIZE:
        with contextlib.suppress(UnicodeError):
            if (text := " ".join(text_files.decode(storage.read(path)).split())).isprintable():
                return text
    crc = 0
    for file in filter(storage.is_file, storage.files_below(path)):
        with storage.open_source(file) as source:
            crc = manifest.crc32_of(source, crc=crc)
    return f"{storage.size_of(path):,} bytes with CRC32 {crc:08x}"
