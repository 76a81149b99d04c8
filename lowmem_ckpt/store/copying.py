"""Reads all of a checkpoint, to copy it to another place. Damage is never passed on."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from zlib_ng import zlib_ng

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError, DamagedDataError, damaged
from lowmem_ckpt.storage.interface import Sink, Source
from lowmem_ckpt.store import damage, manifest, meta, publishing
from lowmem_ckpt.store.checkpoint import StoredCheckpoint

_WRITEBACK = 8 * 1024 * 1024


def contents(folder: Path) -> tuple[list[str], list[str]]:
    """Return the files and the folders inside. A link stands for what it points to."""
    files: list[str] = []
    folders: list[str] = []

    def add(path: Path, above: list[Path]) -> None:
        for name in sorted(storage.listing(path)):
            inner, status = (
                (path / name).relative_to(folder).as_posix(),
                storage.status(path / name),
            )
            if status and status.kind == "file":
                files.append(inner)
            elif status and status.kind == "folder":
                target = storage.resolve(path / name)
                if not any(other.is_relative_to(target) for other in above):
                    folders.append(inner)
                    add(path / name, [*above, target])

    add(folder, [storage.resolve(folder)])
    # A note of damage is about one copy.
    return [name for name in files if not name.lstrip(".").startswith(damage.FILE_NAME)], folders


def check(stored: StoredCheckpoint, name: str, source: Source, size: int, crc32: int) -> None:
    """Raise if what was read of a file is neither as it was saved nor an edit."""
    info, expected, cause = stored.described.get(name), source.crc32, None
    if expected is None and info and (size, crc32) != (info.size, info.crc32):
        change = manifest.compare(source, info)
        expected, cause = (info.crc32 if change is manifest.Change.NONE else None), change.value
    if size < source.size:
        cause = manifest.Change.CUT.value
    if cause or expected not in (None, crc32):
        raise damaged(stored.path / name, DamagedDataError(cause or "it fails its checksum"))


@contextlib.contextmanager
def noting_damage(stored: StoredCheckpoint) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if error.damage:
            stored.record(error.damage)
        raise


def copy(
    stored: StoredCheckpoint, staged: publishing.Staged, on_progress: Callable[[int], object]
) -> Path:
    """Fill `staged` with the files as they are, and publish it."""

    def copy_file(name: str, source: Source, sink: Sink, in_order: bool) -> None:
        size = crc32 = 0
        for block in source.blocks():
            sink.write([memoryview(block)], size)
            size, crc32 = size + len(block), zlib_ng.crc32(block, crc32)
            if size % _WRITEBACK == 0:
                sink.start_writeback(size - _WRITEBACK, _WRITEBACK)
            on_progress(len(block))
        check(stored, name, source, size, crc32)

    files, folders = contents(stored.path)
    for name in folders:
        storage.make_folders(staged.folder / name)
    with noting_damage(stored):
        for name in (name for name in files if name != meta.FILE_NAME):
            with storage.open_source(stored.path / name) as source:
                storage.write_file(staged.folder / name, functools.partial(copy_file, name, source))
    staged.write_meta(storage.read(stored.path / meta.FILE_NAME))
    stored.require_same_save()
    storage.sync_tree(staged.folder, {staged.folder / n for n in files if n != meta.FILE_NAME})
    return staged.publish()
