"""Tells a save that is still going on from one that was killed.

A save holds a POSIX lock on a file of its own. The system drops it when the process dies, and a
loader worker that is forked meanwhile does not inherit it, as it would inherit a `flock`.
"""

import contextlib
import errno
import os
import secrets
import socket
import sys
import time
from pathlib import Path

from lowmem_ckpt.store.durable import write_all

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
        self._descriptor: int | None = None
        _held_here.add(self.token)
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            # Until it is locked, another save may take the file for a leftover.
            if _try_lock(self._descriptor) is not False and path.exists():
                pid = str(os.getpid())
                write_all(self._descriptor, f"{socket.gethostname()} {pid} {_birth(pid)}".encode())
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
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                os.close(descriptor)
        with contextlib.suppress(OSError):
            lock_file(self._root, self.token).unlink()


def revoke_if_dead(root: Path, token: str) -> bool:
    """Return whether nobody works under `token` any more. If so, its lock file is removed."""
    if token in _held_here:
        return False
    path = lock_file(root, token)
    try:
        descriptor = os.open(path, os.O_RDWR)
    except FileNotFoundError:
        return True
    try:
        is_free = _try_lock(descriptor)
        if is_free is False:
            return False
        host, _, process = os.read(descriptor, 1024).decode(errors="replace").partition(" ")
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
            path.unlink(missing_ok=True)
    finally:
        os.close(descriptor)
    path.unlink(missing_ok=True)
    return True


def _try_lock(descriptor: int) -> bool | None:
    """Return None where there are no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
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
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if state == b"Z" else fields[18].decode()
    except (OSError, IndexError, ValueError):
        return ""


def _is_idle(root: Path, token: str) -> bool:
    paths = [lock_file(root, token), *staging_folder(root, token).rglob("*")]
    return time.time() - max(path.lstat().st_mtime for path in paths) > IDLE_SECONDS
