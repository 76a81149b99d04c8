"""Tells a save that is still going on from one that was killed, by a lock on a file of its own."""

import contextlib
import os
import secrets
import socket
import sys
import time
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.storage.interface import LockFile
from lowmem_ckpt.storage.local import ask_kernel

# Some mounts of Lustre and NFS keep locks on one node. So a save from another host also has to
# be idle this long before it counts as dead.
IDLE_SECONDS = 15 * 60

# Opening and closing its own lock file would cost this process the lock.
_held_here: set[str] = set()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_held_here.clear)


def staging_folder(root: Path, token: str) -> Path:
    return root / f".saving-{token}"


def lock_file(root: Path, token: str) -> Path:
    return root / f".saving-{token}.lock"


class Claim:
    """The right to the names that contain `token`."""

    def __init__(self, root: Path, token: str | None = None) -> None:
        """A given `token` that another process has is a `FileExistsError`."""
        self._root = root
        while not self._try(token or secrets.token_hex(8)):
            pass

    def _try(self, token: str) -> bool:
        self.token = token
        path = lock_file(self._root, self.token)
        self._lock: LockFile | None = None
        _held_here.add(self.token)
        try:
            self._lock = storage.at(path).open_lock(path, is_new=True)
            # Until it is locked, another save may take the file for a leftover.
            if self._lock.acquire() is not False and storage.exists(path):
                pid = str(os.getpid())
                self._lock.write(f"{socket.gethostname()} {pid} {_birth(pid)}".encode())
                return True
        except FileExistsError:
            _held_here.discard(self.token)
            raise
        except BaseException:
            self.release()
            raise
        self.release()
        return False

    def release(self) -> None:
        # First of all, so that a later save clears up if this is interrupted.
        _held_here.discard(self.token)
        # Close before removing, or NFS would keep the file under another name.
        with contextlib.suppress(OSError):
            lock, self._lock = self._lock, None
            if lock:
                lock.close()
        with contextlib.suppress(OSError):
            storage.delete_file(lock_file(self._root, self.token))


def revoke_if_dead(root: Path, token: str) -> bool:
    """Return whether nobody works under `token` any more. If so, its lock file is removed."""
    if token in _held_here:
        return False
    path = lock_file(root, token)
    try:
        lock = storage.at(path).open_lock(path, is_new=False)
    except FileNotFoundError:
        return True
    try:
        is_free = lock.acquire()
        if is_free is False:
            return False
        host, _, process = lock.read().decode(errors="replace").partition(" ")
        pid, _, birth = process.partition(" ")
        if is_free:
            is_dead = host in ("", socket.gethostname())
        elif host == socket.gethostname():
            is_dead = _has_ended(pid)
            if not is_dead and birth and birth == _birth(pid):
                return False  # However long it has been idle: it may be suspended.
        else:
            is_dead = False
        if not (is_dead or _is_idle(root, token)):
            return False
        if is_free:  # Under the lock, so that a save that is just starting notices.
            storage.delete_file(path)
    finally:
        lock.close()
    storage.delete_file(path)
    return True


def _has_ended(pid: str) -> bool:
    if sys.platform == "win32" or not pid.isdigit():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    # A restarted container gives out the same numbers again.
    return int(pid) == os.getpid()


def _birth(pid: str) -> str:
    """When a process started, which tells it from a later one of its number. Empty if unknown."""
    try:
        state, *fields = ask_kernel(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        return "" if state == b"Z" else fields[18].decode()
    except (IndexError, ValueError):
        return ""


def _is_idle(root: Path, token: str) -> bool:
    paths = [lock_file(root, token)]
    with contextlib.suppress(FileNotFoundError):
        paths += [path for path, _ in storage.walk(staging_folder(root, token))]
    latest = max(storage.at(path).status(path, follow_links=False).mtime_ns for path in paths)
    return time.time() - latest / 1e9 > IDLE_SECONDS
