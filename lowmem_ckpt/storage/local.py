"""Local disks and mounts. Each Linux call has a portable fallback."""

import contextlib
import ctypes
import errno
import os
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lowmem_ckpt.errors import AnyPath
from lowmem_ckpt.storage.interface import Listed, LockFile, Sink, Source, Status, Storage
from lowmem_ckpt.threads import uninterrupted

_KINDS: dict[int, Any] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_BINARY = getattr(os, "O_BINARY", 0)
# The system's limit for one call.
_MAX_VIEWS = 1024
_START_WRITEBACK = 2  # SYNC_FILE_RANGE_WRITE
_sync_file_range = None
if sys.platform == "linux" and (
    _sync_file_range := getattr(ctypes.CDLL(None), "sync_file_range", None)
):
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class LocalStorage(Storage):
    def list(self, folder: AnyPath) -> dict[str, Listed]:
        with os.scandir(folder) as entries:
            return {
                entry.name: Listed(os.path.isdir(entry), True, entry.inode())
                if entry.is_symlink()
                else Listed(entry.is_dir(), False, entry.inode())
                for entry in entries
            }

    def status(self, path: AnyPath, follow_links: bool = True) -> Status:
        return _status(os.stat(path, follow_symlinks=follow_links))

    def open(self, path: AnyPath) -> Source:
        return _LocalSource(path)

    def create(self, path: AnyPath) -> Sink:
        return _LocalSink(path)

    def delete(self, path: AnyPath, is_folder: bool = False) -> None:
        (os.rmdir if is_folder else os.unlink)(path)

    def make_folder(self, path: AnyPath, is_private: bool = False) -> None:
        os.mkdir(path, 0o700 if is_private else 0o777)

    @uninterrupted
    def sync(self, path: AnyPath, is_folder: bool = False) -> None:
        if is_folder and sys.platform == "win32":
            return
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        except OSError as error:
            # Not every file system has a way to sync a folder.
            if not (is_folder and error.errno in (errno.EINVAL, errno.ENOTSUP)):
                raise
        finally:
            os.close(descriptor)

    def resolve(self, path: AnyPath) -> Path:
        return Path(os.path.realpath(path))

    def can_write(self, path: AnyPath) -> bool:
        return os.access(path, os.W_OK)

    def rename(self, path: AnyPath, target: AnyPath, replaces_file: bool = False) -> None:
        (os.replace if replaces_file else os.rename)(path, target)

    def hard_link(self, path: AnyPath, new_name: AnyPath) -> None:
        os.link(path, new_name)

    def symlink(self, target: AnyPath, new_name: AnyPath) -> None:
        os.symlink(target, new_name)

    def read_link(self, path: AnyPath) -> Path:
        return Path(os.readlink(path))

    def set_mtime(self, path: AnyPath, mtime_ns: int) -> None:
        os.utime(path, ns=(mtime_ns, mtime_ns))

    def set_mode(self, path: AnyPath, mode: int) -> None:
        os.chmod(path, mode)

    def open_lock(self, path: AnyPath, is_new: bool) -> LockFile:
        return _LocalLockFile(path, is_new)


class _LocalSource(Source):
    """A checkpoint that is deleted during a load stays readable through this."""

    def __init__(self, path: AnyPath) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._descriptor = self._file.fileno()
        self._seek_lock = threading.Lock()
        super().__init__(path, _status(os.fstat(self._descriptor)))

    def close(self) -> None:
        self._file.close()

    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        done = 0
        # Network file systems may return less than was asked for.
        while done < size and (count := self._read_once(views, offset + done)):
            done += count
            if done < size:
                views = _skip(views, count)
        return done

    def prefetch(self, offset: int, size: int) -> None:
        if hasattr(os, "posix_fadvise"):
            try:  # noqa: SIM105 (this runs once per tensor, and suppress() is slow)
                os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            except OSError:
                pass

    def _read_once(self, views: Sequence[memoryview], offset: int) -> int:
        try:
            if hasattr(os, "preadv"):
                return os.preadv(self._descriptor, views, offset)
            with self._seek_lock:
                self._file.seek(offset)
                return self._file.readinto(next(view for view in views if view)) or 0
        except OSError as error:
            error.filename = str(self.path)
            raise


class _LocalSink(Sink):
    def __init__(self, path: AnyPath) -> None:
        self._path = path
        # Its mode is left to the user's umask.
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _BINARY, 0o666)
        self._direct: int | None = None
        self._seek_lock = threading.Lock()

    def close(self) -> None:
        try:
            if self._direct is not None:
                os.close(self._direct)
        finally:
            os.close(self._descriptor)

    def bypass_cache(self, size: int) -> bool:
        # Filling the page cache can take longer than a disk does, and counts against a job's
        # memory. A network file system needs the cache, to keep many requests under way.
        device = os.fstat(self._descriptor).st_dev
        if sys.platform != "linux":
            return False
        if not os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"):
            return False
        with self._naming_file():
            try:
                self._direct = os.open(self._path, os.O_WRONLY | os.O_DIRECT)
                # Writes that extend a file have to take turns.
                os.posix_fallocate(self._descriptor, 0, size)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
        return self._direct is not None

    def write_direct(self, view: memoryview, offset: int) -> bool:
        assert self._direct is not None
        with self._naming_file():
            try:
                return os.pwritev(self._direct, [view], offset) == len(view)
            except OSError as error:
                # The system refuses what is not aligned, like the end, and may refuse memory that
                # a GPU's driver has mapped.
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                return False

    def write(self, views: Sequence[memoryview], offset: int) -> None:
        end = offset + sum(map(len, views))
        with self._naming_file():
            while offset < end:
                count = self._write_once(views[:_MAX_VIEWS], offset)
                offset += count
                if offset < end:
                    views = _skip(views, count)

    def start_writeback(self, offset: int, size: int) -> None:
        if _sync_file_range:
            _sync_file_range(self._descriptor, offset, size, _START_WRITEBACK)

    def sync(self) -> None:
        with self._naming_file():
            sync_descriptor(self._descriptor)

    @contextlib.contextmanager
    def _naming_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = str(self._path)
            raise

    def _write_once(self, views: Sequence[memoryview], offset: int) -> int:
        if hasattr(os, "pwritev"):
            return os.pwritev(self._descriptor, views, offset)
        with self._seek_lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, next(view for view in views if view))


class _LocalLockFile(LockFile):
    """A POSIX lock. A loader worker that is forked would inherit a `flock`, but not this."""

    def __init__(self, path: AnyPath, is_new: bool) -> None:
        flags = os.O_RDWR | (os.O_CREAT | os.O_EXCL if is_new else 0)
        self._descriptor = os.open(path, flags, 0o666)

    def acquire(self) -> bool | None:
        if sys.platform == "win32":
            return None
        import fcntl

        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
        return True

    def read(self) -> bytes:
        return os.read(self._descriptor, 1024)

    def write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]

    def close(self) -> None:
        os.close(self._descriptor)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Not every file system can go further.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def ask_kernel(path: str) -> bytes:
    """Read a file of `/proc` or `/sys`. Return nothing where there is none."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def _status(found: os.stat_result) -> Status:
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), "other")
    times, mode = (found.st_mtime_ns, found.st_ctime_ns), stat.S_IMODE(found.st_mode)
    return Status(kind, found.st_size, *times, found.st_dev, found.st_ino, found.st_nlink, mode)


def _skip(views: Sequence[memoryview], count: int) -> list[memoryview]:
    """Drop the first `count` bytes."""
    for position, view in enumerate(views):
        if count < len(view):
            return [view[count:], *views[position + 1 :]]
        count -= len(view)
    return []
