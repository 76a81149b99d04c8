"""Writing and syncing, so that a power cut cannot take back what was reported as saved."""

import errno
import os
import sys
from collections.abc import Container
from pathlib import Path

from lowmem_ckpt.syncing import create_file, sync_descriptor
from lowmem_ckpt.threads import uninterrupted


@uninterrupted
def write_file(path: Path, data: bytes) -> None:
    """Write without syncing."""
    descriptor = create_file(path)
    try:
        write_all(descriptor, data)
    finally:
        os.close(descriptor)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def sync_tree(folder: Path, already_synced: Container[Path] = ()) -> None:
    for path in folder.iterdir():
        if path.is_symlink() or path in already_synced:
            continue
        if path.is_dir():
            sync_tree(path, already_synced)
        elif path.is_file():
            sync_file(path)
    sync_folder(folder)


def sync_file(path: Path) -> None:
    _sync(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable, where the system has a way to."""
    if sys.platform == "win32":
        return
    try:
        _sync(folder, os.O_RDONLY)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


@uninterrupted
def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
