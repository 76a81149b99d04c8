"""Tells the unfinished work of a live process from that of a killed one.

Each save has a random token, and claims the names that contain it with a small file. On a disk it
holds a lock on that file. A mount of a bucket shows no file that is open, so there it is a note.
"""

import contextlib
import errno
import os
import re
import secrets
import sys
import time
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.storage.interface import LockFile, is_unsupported
from lowmem_ckpt.store import owners

# A hidden folder, or the claim on it.
NAME = re.compile(r"\.saving-([0-9a-f]{16})(\.lock|\.note)?")

# Some mounts of Lustre and NFS keep locks on one node. So a save from another host also has to
# be idle this long before it counts as dead.
IDLE_SECONDS = 15 * 60

# Opening and closing its own lock file would cost this process the lock.
_held_here: set[str] = set()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_held_here.clear)


def new_token() -> str:
    return secrets.token_hex(8)


def hidden_folder(root: Path, token: str) -> Path:
    return root / f".saving-{token}"


def _lock_file(root: Path, token: str) -> Path:
    return root / f".saving-{token}.lock"


def _note_file(root: Path, token: str) -> Path:
    return root / f".saving-{token}.note"


def is_visible(root: Path, token: str) -> bool:
    return any(storage.exists(file(root, token)) for file in (_lock_file, _note_file))


class Claim:
    """Call `release` whatever happens. A `token` that another has is a `FileExistsError`."""

    def __init__(self, root: Path, token: str, folder: Path | None = None) -> None:
        """`folder` is one in `root` that is being filled or emptied under its own name."""
        if token in _held_here:
            raise FileExistsError(token)
        self._root, self.token = root, token
        self._lock: LockFile | None = None
        self._file: Path | None = None
        _held_here.add(token)
        try:
            while not (self._try_note(folder) if folder else self._try_lock()):
                self._let_go()
        except FileExistsError:
            _held_here.discard(token)
            raise
        except BaseException:
            self.release()
            raise

    def _try_lock(self) -> bool:
        self._file = path = _lock_file(self._root, self.token)
        try:
            self._lock = storage.at(path).open_lock(path, is_new=True)
        except OSError as error:
            if not is_unsupported(error):
                raise
            return self._try_note(hidden_folder(self._root, self.token))
        # Another save may take the file for a leftover until it is locked. On another host, which
        # may not see the lock, that is until it names its owner.
        try:
            self._lock.write(owners.this_process().encode())
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return False
        return self._lock.acquire() is not False and storage.exists(path)

    def _try_note(self, folder: Path) -> bool:
        self._file = path = _note_file(self._root, self.token)
        if storage.exists(path):
            raise FileExistsError(path)
        storage.write(path, os.fsencode(f"{owners.this_process()}\n{folder.name}\n"))
        return True

    def release(self) -> None:
        self.abandon()
        self._let_go()

    def abandon(self) -> None:
        """Leave the claim's file, and so the clearing up, to a later save."""
        _held_here.discard(self.token)

    def _let_go(self) -> None:
        # Close before removing, or NFS would keep the file under another name.
        with contextlib.suppress(OSError):
            lock, self._lock = self._lock, None
            if lock:
                lock.close()
        with contextlib.suppress(OSError):
            if self._file:
                storage.delete_file(self._file)
        self._file = None


def is_dead(root: Path, token: str, seen_at: float = 0) -> bool:
    """Whether nobody works under `token` any more. If so, its lock file is removed.

    `seen_at` is when the caller last knew of such work. Unlike the times of files, it does not
    depend on the clock of another host.
    """
    if token in _held_here:
        return False
    try:
        if note := _read_note(root, token):
            owner, folder = note
            has_ended = owners.has_ended(owner) if owner else True
            if has_ended is None:
                return _is_idle(_note_file(root, token), folder, seen_at)
            return has_ended
        return _clear_lock(root, token, seen_at)
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        return False  # On NFS, another host has just removed a file. The next look will tell.


def _clear_lock(root: Path, token: str, seen_at: float) -> bool:
    path = _lock_file(root, token)
    if not (status := storage.status(path)):
        return True
    try:
        lock = storage.at(path).open_lock(path, is_new=False)
    except FileNotFoundError:
        return True
    try:
        is_free = lock.acquire()
        if is_free is False:
            return False
        owner = lock.read().decode(errors="replace")
        if not is_free:
            has_ended = owners.has_ended(owner)
        elif owner:
            has_ended = owners.shares_locks(owner, status.mtime_ns / 1e9) or None
        else:
            # A save that has yet to name its owner will notice that its file has gone.
            has_ended = None if seen_at else True
        # One that runs is never dead, however long it has been idle: it may be suspended.
        if has_ended is None:
            has_ended = _is_idle(path, hidden_folder(root, token), seen_at)
        if not has_ended:
            return False
        if is_free:  # Under the lock, so that a save that is just starting notices.
            storage.delete_file(path)
    finally:
        lock.close()
    storage.delete_file(path)
    return True


def folder_of(root: Path, token: str) -> Path:
    """The folder that its owner works in."""
    note = _read_note(root, token)
    return note[1] if note else hidden_folder(root, token)


def remove_note(root: Path, token: str) -> None:
    storage.delete_file(_note_file(root, token))


def _read_note(root: Path, token: str) -> tuple[str, Path] | None:
    try:
        text = os.fsdecode(storage.read(_note_file(root, token)))
    except FileNotFoundError:
        return None
    owner, _, name = text.partition("\n")
    # A kill may have cut it short.
    is_whole = name.endswith("\n") and name.startswith("CKPT") and "/" not in name
    return owner, root / name[:-1] if is_whole else hidden_folder(root, token)


def _is_idle(claim: Path, folder: Path, seen_at: float) -> bool:
    if time.time() - seen_at <= IDLE_SECONDS:
        return False
    paths = [claim]
    with contextlib.suppress(FileNotFoundError):
        # A mount of a bucket makes up the times of folders.
        paths += [path for path, listed in storage.walk(folder) if not listed.is_folder]
    found = [storage.status(path, follow_links=False) for path in paths]
    # What has just gone shows that somebody is at work.
    latest = max(status.mtime_ns / 1e9 if status else time.time() for status in found)
    return time.time() - latest > IDLE_SECONDS
