"""Local disks and mounts. Each Linux call has a portable fallback."""

import contextlib
import ctypes
import errno
import io
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lowmem_ckpt.errors import AnyPath, replaced
from lowmem_ckpt.storage import descriptors, mounts
from lowmem_ckpt.storage.interface import (
    Listed,
    LockFile,
    Sink,
    Source,
    Status,
    Storage,
    is_unsupported,
)
from lowmem_ckpt.threads import uninterrupted

_KINDS: dict[int, Any] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_BINARY = getattr(os, "O_BINARY", 0)
# The system's limit for one call.
_MAX_VIEWS = 1024
_BLOCKED_RENAME_SECONDS = 30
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
        finally:
            os.close(descriptor)

    def resolve(self, path: AnyPath) -> Path:
        return Path(os.path.realpath(path))

    def can_write(self, path: AnyPath) -> bool:
        return os.access(path, os.W_OK)

    def rename(self, path: AnyPath, target: AnyPath, replaces_file: bool = False) -> None:
        deadline, pause = time.monotonic() + _BLOCKED_RENAME_SECONDS, 0.01
        while True:
            try:
                return (os.replace if replaces_file else os.rename)(path, target)
            except PermissionError:
                # Windows refuses while a reader, or a virus scanner, has one of the files open.
                if sys.platform != "win32" or time.monotonic() > deadline:
                    raise
            time.sleep(pause := min(2 * pause, 1))

    def is_like_a_disk(self, path: AnyPath) -> bool:
        return mounts.is_like_a_disk(os.stat(path).st_dev)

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
    """A checkpoint that is deleted during a load stays readable through this.

    That is so unless too many files are open. Then this one is opened anew for each read.
    """

    def __init__(self, path: AnyPath) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._seek_lock = threading.Lock()
        self._is_closed = False
        super().__init__(path, _status(os.fstat(self._file.fileno())))
        if not descriptors.keep_open(self._file):
            self._file.close()

    def close(self) -> None:
        self._is_closed = True
        descriptors.close(self._file)

    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        if self._is_closed or not self._file.closed:
            return self._fill(self._file, views, offset, size)
        with open(self.path, "rb", buffering=0) as file:
            # A new name for it changes neither of these.
            now, then = _status(os.fstat(file.fileno())), self.status
            if (now.inode, now.size, now.mtime_ns) != (then.inode, then.size, then.mtime_ns):
                raise replaced(self.path)
            return self._fill(file, views, offset, size)

    def prefetch(self, offset: int, size: int) -> None:
        self._advise(offset, size, "POSIX_FADV_WILLNEED")

    def forget(self, offset: int, size: int) -> None:
        self._advise(offset, size, "POSIX_FADV_DONTNEED")

    def _advise(self, offset: int, size: int, advice: str) -> None:
        if hasattr(os, "posix_fadvise") and not self._file.closed:
            try:  # noqa: SIM105 (this runs once per tensor, and suppress() is slow)
                os.posix_fadvise(self._file.fileno(), offset, size, getattr(os, advice))
            except OSError:
                pass

    def _fill(self, file: io.FileIO, views: Sequence[memoryview], offset: int, size: int) -> int:
        done = 0
        # Network file systems may return less than was asked for.
        while done < size and (count := self._read_once(file, views, offset + done)):
            done += count
            if done < size:
                views = _skip(views, count)
        return done

    def _read_once(self, file: io.FileIO, views: Sequence[memoryview], offset: int) -> int:
        try:
            if hasattr(os, "preadv"):
                return os.preadv(file.fileno(), views, offset)
            with self._seek_lock:
                file.seek(offset)
                return file.readinto(next(view for view in views if view)) or 0
        except OSError as error:
            error.filename = str(self.path)
            raise


class _LocalSink(Sink):
    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._file = descriptors.Writable(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _BINARY)
        self._descriptor = self._file.number
        self._direct: descriptors.Writable | None = None
        self._seek_lock = threading.Lock()
        # How much has been written to a file that takes no position.
        self._appended = 0

    def close(self) -> None:
        with self._naming_file():
            try:
                if self._direct is not None:
                    self._direct.close()
            finally:
                self._file.close()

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
                self._direct = descriptors.Writable(self._path, os.O_WRONLY | os.O_DIRECT)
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
                return os.pwritev(self._direct.number, [view], offset) == len(view)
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
            try:
                return os.pwritev(self._descriptor, views, offset)
            except OSError as error:
                if error.errno != errno.ESPIPE or offset != self._appended:
                    raise
            self._appended += (count := os.writev(self._descriptor, views))
            return count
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
        # NFS shows it to other hosts after a close, which costs a disk less than a sync does.
        os.close(os.dup(self._descriptor))

    def close(self) -> None:
        os.close(self._descriptor)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Not every file system can go further.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Not every file system has a way to sync a folder, or even a file.
        if not is_unsupported(error):
            raise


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
