"""Lets a path stand for a `Checkpoint`."""

import os
from collections.abc import Callable
from pathlib import Path

from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt import storage
from lowmem_ckpt.errors import AnyPath, CheckpointError
from lowmem_ckpt.storage.urls import absolute, is_url, path_of
from lowmem_ckpt.store import meta
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.tools import choosing

Scan = Callable[[Path], list[StoredCheckpoint]]


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def checkpoint_at(given: AnyPath) -> Checkpoint:
    """A folder of files without any meta counts too, such as an export."""
    path = _typed(given)
    if not storage.exists(path):
        raise CheckpointError(f"There is no checkpoint at {path}: it does not exist.")
    if choosing.is_one_file(path):
        raise CheckpointError(f"{path} is one file. Name the folder of a checkpoint.")
    if folder := choosing.folder_of_run(path):
        raise CheckpointError(
            f"{folder} holds checkpoints. Name one of them, such as "
            f"{choosing.checkpoints_in(folder)[-1].path}."
        )
    if not choosing.is_one_checkpoint(path):
        raise CheckpointError(choosing.none_at(path))
    return _checkpoint_of(StoredCheckpoint(path))


def checkpoint_for(given: AnyPath | Checkpoint, root: Path, scan: Scan) -> Checkpoint:
    """For a checkpointer. One of its own may go by its name alone, and be only in its mirror."""
    if not isinstance(given, str | os.PathLike):
        return given
    if is_url(given):
        raise CheckpointError(
            "A checkpointer cannot load from a URL, since hooks need real files. Give it the "
            "bucket as its `mirror=`, and then name the checkpoint alone, like CKPT+best."
        )
    path = _typed(given)
    is_own = len(path.parts) == 1 or absolute(path).parent == absolute(root)
    if is_own and not storage.exists(path):
        if storage.exists(root / path.name):
            return checkpoint_at(root / path.name)
        found = {stored.path.name: stored for stored in scan(root)}
        if path.name in found:
            return _checkpoint_of(found[path.name])
        known = f"these: {', '.join(sorted(found))}" if found else "none"
        raise CheckpointError(f"There is no checkpoint at {path}. {root} holds {known}.")
    return checkpoint_at(path)


def _typed(given: AnyPath) -> Path:
    """No shell has expanded what a YAML holds."""
    if not os.fspath(given):
        raise CheckpointError("The path of the checkpoint is empty.")
    return path_of(given) if is_url(given) else Path(os.path.expanduser(given))


def _checkpoint_of(stored: StoredCheckpoint) -> Checkpoint:
    if meta.FILE_NAME in stored.damage:
        stored.check_meta(verify=False)
    return Checkpoint(stored.path, stored.meta or {"end-of-epoch": True}, stored.files)
