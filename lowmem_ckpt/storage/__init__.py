"""Bytes and names. No other layer makes a file system call.

These functions are built on `Storage` alone, so they work in any place that `at` knows.
"""

import contextlib
import errno
import secrets
import tempfile
import time
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from lowmem_ckpt import cleanup
from lowmem_ckpt.errors import AnyPath, CheckpointError
from lowmem_ckpt.storage.interface import Listed, Sink, Source, Status, Storage, is_unsupported
from lowmem_ckpt.storage.local import LocalStorage
from lowmem_ckpt.storage.urls import is_url, url_of
from lowmem_ckpt.threads import closing_surely, uninterrupted

T = TypeVar("T")

_LOCAL = LocalStorage()
_WRITE_ATTEMPTS = 30

# The buckets that calls are reading from, by their URLs.
_mounts: list[tuple[str, Storage]] = []


def at(path: AnyPath) -> Storage:
    """Return the storage that holds `path`."""
    if not is_url(path):
        return _LOCAL
    bucket = url_of(path).bucket
    for name, place in _mounts[::-1]:
        if name == bucket:
            return place
    raise CheckpointError(
        f"{path} is in a bucket, and a local path is needed here. To keep checkpoints in a bucket, "
        "give the Checkpointer a `mirror=`."
    )


@contextlib.contextmanager
def mounted(bucket: str, place: Storage) -> Iterator[None]:
    mount = bucket, place
    with cleanup.always(lambda: _mounts.remove(mount) if mount in _mounts else None):
        _mounts.append(mount)
        yield


def status(path: AnyPath, follow_links: bool = True) -> Status | None:
    """Return None if nothing has this name."""
    try:
        return at(path).status(path, follow_links)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def exists(path: AnyPath, follow_links: bool = True) -> bool:
    return status(path, follow_links) is not None


def is_file(path: AnyPath) -> bool:
    return (found := status(path)) is not None and found.kind == "file"


def is_folder(path: AnyPath) -> bool:
    return (found := status(path)) is not None and found.kind == "folder"


def is_link(path: AnyPath) -> bool:
    return (found := status(path, follow_links=False)) is not None and found.kind == "link"


def resolve(path: AnyPath) -> Path:
    return at(path).resolve(path)


def listing(folder: AnyPath) -> dict[str, Listed]:
    return at(folder).list(folder)


def walk(folder: Path) -> Iterator[tuple[Path, Listed]]:
    """Yield all that is below `folder`, in order, a folder before its content. Follow no link."""
    for name, listed in sorted(listing(folder).items()):
        yield folder / name, listed
        if listed.is_folder and not listed.is_link:
            with contextlib.suppress(FileNotFoundError):
                yield from walk(folder / name)


def files_below(path: Path) -> list[Path]:
    """Return a file itself, or all files in a folder and its subfolders."""
    if not is_folder(path):
        return [path]
    return [file for file, listed in walk(path) if not listed.is_folder]


def size_of(path: Path) -> int:
    """The bytes of a file or below a folder. What is deleted meanwhile counts as nothing."""
    try:
        return sum(s.size for s in map(status, files_below(path)) if s and s.kind == "file")
    except FileNotFoundError:
        return 0


def open_source(path: AnyPath) -> Source:
    return at(path).open(path)


def read(path: AnyPath) -> bytes:
    with open_source(path) as source:
        return bytes(source.read(0, source.size))


def creating(path: AnyPath) -> contextlib.AbstractContextManager[Sink]:
    return closing_surely(lambda: at(path).create(path))


def write_file(path: Path, fill: Callable[[Sink, bool], T], sync: bool = True) -> T:
    """Make a file with `fill`, which learns whether to write in order, and may be called again."""
    in_order = not at(path).is_like_a_disk(path.parent)
    for attempt in range(_WRITE_ATTEMPTS):
        try:
            with creating(path) as sink:
                result = fill(sink, in_order)
                if sync:
                    sink.sync()
            break
        except OSError as error:
            needs_order = not in_order and (error.errno == errno.ESPIPE or is_unsupported(error))
            # `rclone mount` ends a file when any process closes it, as each new child does.
            was_ended = error.errno == errno.EBADF
            if not (needs_order or was_ended) or attempt == _WRITE_ATTEMPTS - 1:
                raise
        discard(path)
        in_order = True
        time.sleep(attempt / 10)
    return result


@uninterrupted
def write(path: Path, data: bytes | memoryview, sync: bool = False) -> None:
    write_file(path, lambda sink, _: _write_all(sink, [data]), sync)


def write_blocks(
    path: AnyPath, blocks: Iterable[bytes | bytearray | memoryview], sync: bool = False
) -> None:
    with creating(path) as sink:
        _write_all(sink, blocks)
        if sync:
            sink.sync()


def _write_all(sink: Sink, blocks: Iterable[bytes | bytearray | memoryview]) -> None:
    offset = 0
    for block in blocks:
        sink.write([memoryview(block)], offset)
        offset += len(block)


@contextlib.contextmanager
def if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_unsupported(error):
            raise


@uninterrupted
def replace(path: Path, data: bytes, sync: bool = False, draft_id: str = "new") -> None:
    """Give a small file new content in one step. This overwrites a draft that a kill has left."""
    draft = path.with_name(f".{path.name}.{draft_id}")
    with cleanup.on_failure(lambda: discard(draft)):
        write(draft, data, sync=sync)
        move(draft, path)
    if sync:
        sync_folder(path.parent)


def move(path: Path, target: Path) -> None:
    """Rename, in the place of any file, or else copy and delete.

    The mounts that cannot rename show a new file only once it is closed, and so whole.
    """
    with if_supported():
        return at(path).rename(path, target, replaces_file=True)
    # Some refuse only to replace, and some refuse to overwrite.
    if is_file(target):
        delete_file(target)
        with if_supported():
            return rename(path, target)
    with cleanup.on_failure(lambda: discard(target)):
        copy(path, target, sync=True)
    discard(path)


def copy(path: Path, target: Path, sync: bool = False) -> None:
    """Copy a file or a folder, with what its links point to. What is inside keeps its mode."""
    if is_folder(path):
        make_folders(target)
        for name in listing(path):
            copy(path / name, target / name, sync)
            with if_supported():
                at(target).set_mode(target / name, at(path).status(path / name).mode)
    else:
        with open_source(path) as source:
            write_file(target, lambda sink, _: _write_all(sink, source.blocks()), sync)


def duplicate(path: Path, target: Path) -> None:
    """Make a synced copy, with hard links where that is possible. A link stays a link."""
    place = at(path)
    if is_link(path):
        place.symlink(place.read_link(path), target)
    elif is_folder(path):
        make_folders(target)
        for name in listing(path):
            duplicate(path / name, target / name)
        sync_folder(target)
    else:
        try:
            place.hard_link(path, target)
        except FileExistsError:
            raise  # It may be this very file, which a copy would empty.
        except OSError:  # Mounts refuse this with all kinds of errors.
            copy(path, target, sync=True)


def rename(path: AnyPath, target: AnyPath) -> None:
    at(path).rename(path, target)


def make_folders(path: Path) -> None:
    """Make a folder and those above it, as far as they are missing."""
    try:
        at(path).make_folder(path)
    except FileNotFoundError:
        if path.parent == path or exists(path.parent):
            raise
        make_folders(path.parent)
        make_folders(path)
    except OSError:
        if not is_folder(path):
            raise


def delete_file(path: AnyPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        at(path).delete(path)


def discard(path: Path) -> None:
    """Delete as much of a file or a folder as can be deleted, and raise no error for the rest."""
    with contextlib.suppress(OSError):
        is_folder = at(path).status(path, follow_links=False).kind == "folder"
        for name in listing(path) if is_folder else ():
            discard(path / name)
        at(path).delete(path, is_folder)


def sync_folder(folder: AnyPath) -> None:
    with if_supported():
        at(folder).sync(folder, is_folder=True)


def sync_tree(folder: Path, already_synced: Container[Path] = ()) -> None:
    for name, listed in listing(folder).items():
        path = folder / name
        if listed.is_link or path in already_synced:
            continue
        if listed.is_folder:
            sync_tree(path, already_synced)
        elif is_file(path):
            at(path).sync(path)
    sync_folder(folder)


@contextlib.contextmanager
def temporary_file(name: str, blocks: Iterable[bytes | bytearray]) -> Iterator[Path]:
    """Yield a local file with this name and content, which only this user can read."""
    folder = Path(tempfile.gettempdir(), f"lowmem_ckpt-{secrets.token_hex(8)}")
    with cleanup.always(lambda: discard(folder)):
        at(folder).make_folder(folder, is_private=True)
        write_blocks(folder / name, blocks)
        yield folder / name
