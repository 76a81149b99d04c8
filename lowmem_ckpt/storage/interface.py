"""What a place has to do to hold checkpoints, and what it may do besides."""

import abc
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, TypeVar

from lowmem_ckpt.errors import AnyPath

S = TypeVar("S", bound="Source")

# One read tells a file's format, and gives all of a small file.
START_SIZE = 4096
BLOCK = 1024 * 1024
# How file systems say that they cannot do something at all.
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EPERM)


class Status(NamedTuple):
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mtime_ns: int = 0
    ctime_ns: int = 0
    device: int = 0
    inode: int = 0
    # How many names the file has.
    links: int = 1
    mode: int = 0o644


class Listed(NamedTuple):
    """What a listing tells of a name. A link to a folder is both."""

    is_folder: bool
    is_link: bool = False
    inode: int = 0


class Source(abc.ABC):
    """An open file, which any thread can read at any position."""

    # If so, it is best read by one thread, from its start to its end.
    is_remote = False
    # Of all its bytes, if its place keeps that.
    crc32: int | None = None

    def __init__(self, path: AnyPath, status: Status) -> None:
        self.path, self.status, self.size = path, status, status.size
        self._start: bytearray | None = None

    @abc.abstractmethod
    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        """Fill `views`, of `size` bytes in all. Return less than that only at the file's end."""

    def prefetch(self, offset: int, size: int) -> None:  # noqa: B027
        """Hint that a range will be read, so that many small reads wait together."""

    def forget(self, offset: int, size: int) -> None:  # noqa: B027
        """Hint that a range will not be read again, and need not stay in a cache."""

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, offset: int, size: int) -> bytearray:
        """Return the bytes of this range that the file has."""
        if min(offset + size, self.size) > START_SIZE:
            return self._read(offset, size)
        if self._start is None:
            self._start = self._read(0, START_SIZE)
        return self._start[offset : offset + size]

    def blocks(self, start: int = 0, end: int | None = None) -> Iterator[bytearray]:
        end = self.size if end is None else end
        return (self.read(at, min(BLOCK, end - at)) for at in range(start, end, BLOCK))

    def _read(self, offset: int, size: int) -> bytearray:
        data = bytearray(max(0, min(size, self.size - offset)))
        count = self.read_into([memoryview(data)], offset, len(data))
        return data if count == len(data) else data[:count]


class BytesSource(Source):
    def __init__(self, data: bytes, path: AnyPath = "", status: Status | None = None) -> None:
        super().__init__(path, status or Status("file", len(data)))
        self._data = data

    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        rest = wanted = memoryview(self._data)[offset : offset + size]
        for view in views:
            part, rest = rest[: len(view)], rest[len(view) :]
            view[: len(part)] = part
        return len(wanted)


class Sink(abc.ABC):
    """A new file. Only `write` is required: the rest makes it faster, or durable."""

    @abc.abstractmethod
    def write(self, views: Sequence[memoryview], offset: int) -> None: ...

    def bypass_cache(self, size: int) -> bool:
        """Prepare `write_direct` for at least `size` bytes. Return whether it can be used."""
        return False

    def write_direct(self, view: memoryview, offset: int) -> bool:
        """Return whether all was written."""
        return False

    def start_writeback(self, offset: int, size: int) -> None:  # noqa: B027
        """Let the disk work while we copy. It is a hint: `sync` reports the errors."""

    def sync(self) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        pass


class LockFile(abc.ABC):
    """A small open file, whose lock the system drops when its process dies."""

    @abc.abstractmethod
    def acquire(self) -> bool | None:
        """Return whether the lock was free, or None where there are no locks."""

    @abc.abstractmethod
    def read(self) -> bytes: ...

    @abc.abstractmethod
    def write(self, data: bytes) -> None:
        """Other hosts can read it at once. This drops the lock, so call it before `acquire`."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Storage(abc.ABC):
    """Five methods are required. What a place cannot do besides raises `OSError(ENOTSUP)`."""

    @abc.abstractmethod
    def list(self, folder: AnyPath) -> dict[str, Listed]: ...

    @abc.abstractmethod
    def status(self, path: AnyPath, follow_links: bool = True) -> Status:
        """Raise `FileNotFoundError` if nothing has this name."""

    @abc.abstractmethod
    def open(self, path: AnyPath) -> Source: ...

    @abc.abstractmethod
    def create(self, path: AnyPath) -> Sink: ...

    @abc.abstractmethod
    def delete(self, path: AnyPath, is_folder: bool = False) -> None:
        """Delete a file, a link or an empty folder. A bucket deletes a checkpoint as a whole."""

    # A place with no folders, links or cache has nothing to do for these.

    def make_folder(self, path: AnyPath, is_private: bool = False) -> None:  # noqa: B027
        """Raise `FileExistsError` if the name is taken."""

    def sync(self, path: AnyPath, is_folder: bool = False) -> None:  # noqa: B027
        """Make a file's bytes, or the names in a folder, outlast a power cut."""

    def resolve(self, path: AnyPath) -> Path:
        """Return the path with no link in it."""
        return Path(path)

    def refresh(self, folder: AnyPath) -> None:  # noqa: B027
        """Forget what was listed."""

    def reclaim(self, folder: AnyPath) -> None:  # noqa: B027
        """Free the space of what was deleted."""

    def can_write(self, path: AnyPath) -> bool:
        return True

    # These are optional.

    def is_like_a_disk(self, path: AnyPath) -> bool:
        """Whether a folder is renamed in one step, and a file can be written in any order."""
        return False

    def rename(self, path: AnyPath, target: AnyPath, replaces_file: bool = False) -> None:
        """In one step. A folder does not replace another that has files in it."""
        _unsupported(path)

    def hard_link(self, path: AnyPath, new_name: AnyPath) -> None:
        _unsupported(new_name)

    def symlink(self, target: AnyPath, new_name: AnyPath) -> None:
        _unsupported(new_name)

    def read_link(self, path: AnyPath) -> Path:
        _unsupported(path)

    def set_mtime(self, path: AnyPath, mtime_ns: int) -> None:
        _unsupported(path)

    def set_mode(self, path: AnyPath, mode: int) -> None:
        _unsupported(path)

    def open_lock(self, path: AnyPath, is_new: bool) -> LockFile:
        """With `is_new`, make the file, and raise `FileExistsError` if it is there."""
        _unsupported(path)


def is_unsupported(error: OSError) -> bool:
    # A union of disks answers a rename from one to another with EXDEV.
    return error.errno in (*_UNSUPPORTED, errno.EXDEV)


def _unsupported(path: AnyPath) -> NoReturn:
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP), os.fspath(path))
