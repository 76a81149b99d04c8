"""Finds the files that hold a model, and reads them as one."""

import contextlib
import errno
import fnmatch
import json
import logging
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch

from lowmem_ckpt import storage, torch_private
from lowmem_ckpt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    UnsafeCheckpointError,
    damaged,
    printable,
    unsafe,
)
from lowmem_ckpt.formats.kinds import is_sharded_folder
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import as_stored_tensor, has_text_keys, substitute
from lowmem_ckpt.state import frozen
from lowmem_ckpt.store import meta
from lowmem_ckpt.store.checkpoint import PREFIX, Entry, StoredCheckpoint, as_far_as_readable
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.stored import StoredTensor

logger = logging.getLogger(__name__)

_INDEX_SUFFIX = ".index.json"
# In the order in which transformers and diffusers prefer them.
_HUB_NAMES = [
    name + suffix
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for suffix in ("", _INDEX_SUFFIX)
]
_SHARD = re.compile(r"-\d+-of-\d+\.")
_BLOB = re.compile(r"/blobs/([0-9a-f]{2}/)?[0-9a-f]{64}$")
_LFS_POINTER = b"version https://git-lfs"


class _NoStateDictError(CheckpointError):
    pass


class ModelFiles:
    """Open files with one state dict between them. It stands in for a `TensorFile`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index: OrderedDict[str, Any] = OrderedDict()
        # The fingerprints of the frozen parameters that were not saved.
        self.left_out: dict[str, str] = {}
        self._owners: dict[object, TensorFile] = {}

    def add(self, file: TensorFile, prefix: str = "", keys: Iterable[str] | None = None) -> None:
        for key in file.index if keys is None else keys:
            value = self.index[prefix + key] = file.index[key]
            self._note_owner(file, value)
        self.left_out |= {prefix + key: mark for key, mark in frozen.left_out(file.index).items()}
        versions = torch_private.get_metadata(file.index)
        if isinstance(versions, dict):
            merged = torch_private.get_metadata(self.index) or {}
            for path, version in versions.items():
                # No module's path starts with a dot. Those entries are about the file.
                if type(path) is str and not path.startswith("."):
                    merged[(prefix + path).removesuffix(".")] = version
            torch_private.set_metadata(self.index, merged)

    def fill(self, copies: Iterable[Copy]) -> None:
        by_file: dict[TensorFile, list[Copy]] = {}
        for copy in copies:
            by_file.setdefault(self._owner(copy[0]), []).append(copy)
        for file, own in by_file.items():
            file.fill(own)

    def load(self, node: Any) -> Any:
        return self._owner(node).load(node)

    def chunks(self, stored: StoredTensor, count: int) -> Iterator[torch.Tensor]:
        return self._owner(stored).chunks(stored, count)

    def _owner(self, node: Any) -> TensorFile:
        if _identity(node) not in self._owners:
            # It lies inside a container, which few state dicts have.
            for file in set(self._owners.values()):
                substitute(file.index, partial(self._note_owner, file), {})
        return self._owners[_identity(node)]

    def _note_owner(self, file: TensorFile, node: Any) -> None:
        self._owners[_identity(node)] = file


def _identity(node: Any) -> object:
    stored = as_stored_tensor(node)
    return stored.record if stored else id(node)


# How well a state dict suits the model: the share of the model that it has, and of it that is used.
Rating = Callable[[ModelFiles], tuple[float, float]]


def open_model_files(
    path: Path, rate: Rating, children: Collection[str], stack: contextlib.ExitStack
) -> ModelFiles:
    """Open a file, an index or a folder. `stack` closes what was opened."""
    if storage.is_folder(path) and not is_sharded_folder(path):
        named = [path / name for name in _HUB_NAMES]
        if hub_files := [file for file in named if storage.exists(file, follow_links=False)]:
            path = next(filter(storage.exists, hub_files), hub_files[0])
        elif (stored := as_far_as_readable(path, storage.listing(path))).files:
            files = _choose_recoverable(stored, rate, children, stack)
            logger.info("Loading the model from %s.", files.path)
            return files
        else:
            path = _only_weights(path, sorted(stored.names))
    if not storage.exists(path):
        cause = "No such file or folder (download a hub model first, with snapshot_download)"
        if storage.is_link(path):
            cause = "The target of this link is missing"
        raise FileNotFoundError(errno.ENOENT, cause, str(path))
    if path.suffix == ".json":
        return _open_shards(path, stack)
    return _joined(path, _open_parts(Entry.at(path), stack))


def _joined(path: Path, parts: list[TensorFile], prefix: str = "") -> ModelFiles:
    files = ModelFiles(path)
    for file in parts:
        files.add(file, prefix)
    return files


def _open_parts(entry: Entry, stack: contextlib.ExitStack) -> list[TensorFile]:
    return [_open_state_dict(part, stack) for part in entry.parts]


def _open_state_dict(entry: Entry, stack: contextlib.ExitStack) -> TensorFile:
    try:
        file = stack.enter_context(entry.open(StreamOptions()))
    except DamagedCheckpointError:
        if storage.is_file(entry.path) and _is_lfs_pointer(entry.path):
            message = f"{entry.path} is only a Git LFS pointer. Run `git lfs pull`."
            raise CheckpointError(message) from None
        raise
    if not has_text_keys(file.index):
        raise _NoStateDictError(f"{entry.path} holds no state dict of a module.")
    return file


def _is_lfs_pointer(path: Path) -> bool:
    with storage.open_source(path) as source:
        return source.read(0, len(_LFS_POINTER)) == _LFS_POINTER


def _only_weights(folder: Path, names: list[str]) -> Path:
    """Find weights under another name, such as `model.fp16.safetensors`."""
    for pattern in ("*.index*.json", "*.safetensors", "*.bin", "*.pt", "*.pth"):
        others = (".", "training_args", "tf_", "flax_")
        paths = [folder / n for n in fnmatch.filter(names, pattern) if not n.startswith(others)]
        found = list(filter(storage.exists, paths))
        if any(_SHARD.search(path.name) for path in found):
            raise CheckpointError(f"{folder} has shards, but no `*{_INDEX_SUFFIX}` to list them.")
        if len(found) > 1:
            raise CheckpointError(f"{folder} holds {_names(found)}. Pass the path of one of them.")
        if found:
            return found[0]
    inner = [folder / name for name in names if name.startswith(PREFIX)]
    if checkpoints := [path for path in inner if storage.exists(path / meta.FILE_NAME)]:
        raise CheckpointError(
            f"{folder} holds checkpoints: {_names(checkpoints)}. Pass the path of one of them."
        )
    raise CheckpointError(f"{folder} holds no weights: no `*.safetensors`, `*.bin` or `*.ckpt`.")


def _names(paths: list[Path]) -> str:
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return printable(", ".join(path.name for path in paths[:5])) + more


def _choose_recoverable(
    stored: StoredCheckpoint,
    rate: Rating,
    children: Collection[str],
    stack: contextlib.ExitStack,
) -> ModelFiles:
    """Take the file that suits the model best, or one file for each of its `children`."""
    folder, paths = stored.path, sorted(stored.files.values())
    usual = folder / "model.ckpt"
    opened = {}
    # If this one is damaged, a sound copy such as `ema.ckpt` must not quietly take its place.
    if usual in paths:
        opened[usual] = _open_parts(Entry(stored, usual), stack)
        if rate(files := _joined(usual, opened[usual])) == (1, 1):
            return files
    for entry in (Entry(stored, path) for path in paths if path not in opened):
        # A hook's own file may name any class. It is no module's state dict then.
        with contextlib.suppress(UnsafeCheckpointError, _NoStateDictError):
            # An empty file may be the one that is wanted, after a crash.
            if entry.holds_tensors(if_blank=not storage.size_of(entry.path)):
                opened[entry.path] = _open_parts(entry, stack)

    options = [_joined(path, parts) for path, parts in opened.items()]
    by_child = ModelFiles(folder)
    for path, parts in opened.items():
        # A child's file counts even if nothing in it fits, or its state would go unmissed.
        if path.stem in children or rate(_joined(path, parts, f"{path.stem}."))[0]:
            for file in parts:
                by_child.add(file, f"{path.stem}.")
    ratings = {files: rate(files) for files in [*options, by_child]}
    best = [files for files in ratings if ratings[files] == max(ratings.values())]
    if best[0].path == usual or (len(best) == 1 and ratings[best[0]][0]):
        return best[0]
    if len(options) == 1:
        return options[0]
    if ratings[best[0]][0]:
        equal = _names([files.path for files in best])
        raise CheckpointError(f"{equal} in {folder} fit the model alike. Pass the path of one.")
    raise CheckpointError(
        f"None of {_names(paths)} in {folder} fits the model. Pass the path of one to see why."
    )


def _open_shards(index_path: Path, stack: contextlib.ExitStack) -> ModelFiles:
    keys_by_shard: dict[Path, list[str]] = {}
    weight_map = _read_weight_map(index_path)
    shards = {name: _shard_path(index_path, name) for name in dict.fromkeys(weight_map.values())}
    for key, name in weight_map.items():
        keys_by_shard.setdefault(shards[name], []).append(key)
    if missing := [path for path in keys_by_shard if not storage.is_file(path)]:
        raise CheckpointError(
            f"{index_path} lists shards that are missing: {_names(missing)}. "
            "Download or copy them again."
        )
    files = ModelFiles(index_path)
    for path, keys in keys_by_shard.items():
        file = _open_state_dict(Entry.at(path), stack)
        if absent := [key for key in keys if key not in file.index]:
            raise CheckpointError(
                f"{path} lacks {absent[0]!r}, which {index_path.name} says it has. "
                "They may come from different versions of the model."
            )
        # transformers loads what the index forgets to list, too.
        files.add(file, keys=[*keys, *(key for key in file.index if key not in weight_map)])
    return files


def _read_weight_map(path: Path) -> dict[str, str]:
    try:
        content = json.loads(storage.read(path))
    except (RecursionError, ValueError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from None
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise CheckpointError(f'{path} is no index: it has no "weight_map" from keys to files.')
    return weight_map


def _shard_path(index_path: Path, name: str) -> Path:
    # Windows' rules are the stricter ones: they know drives, and both kinds of slash.
    written = PureWindowsPath(name)
    if written.anchor or ".." in written.parts or "\0" in name or not written.parts:
        raise unsafe(index_path, f"it names {name!r}, which is no file inside its folder.")
    path = index_path.parent / PurePosixPath(*written.parts)
    if storage.exists(path) and not _is_trusted_target(target := storage.resolve(path), index_path):
        raise unsafe(
            index_path,
            f"{name!r} is a link to {printable(str(target))}, outside its folder. "
            "Copy the file into the folder.",
        )
    return path


def _is_trusted_target(target: Path, index_path: Path) -> bool:
    """A link may end in the index's folder, beside the index's own target, or in the hub cache."""
    folder = storage.resolve(index_path.parent)
    trusted = [folder]
    for parent in folder.parents:
        # The cache has `blobs` beside each model's `snapshots`, and one more for all models.
        if parent.name == "snapshots":
            trusted += [storage.resolve(above / "blobs") for above in parent.parents[:2]]
    return (
        any(map(target.is_relative_to, trusted))
        or target.parent == storage.resolve(index_path).parent
        # Older clients fill `local_dir` with a copy of the index, and links to the cache.
        or bool(_BLOB.search(target.as_posix()))
    )
