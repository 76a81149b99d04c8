"""Checkpoints appear and disappear by a rename, so that each is whole or absent."""

import contextlib
import errno
import logging
import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.storage.interface import LockFile
from lowmem_ckpt.storage.local import ask_kernel
from lowmem_ckpt.store import manifest, meta
from lowmem_ckpt.store.checkpoint import PREFIX
from lowmem_ckpt.threads import uninterrupted

logger = logging.getLogger(__name__)

_TRASH = ".deleting-"
_FAILED = ".failed"
_POLL_SECONDS = 0.02
_STAGED = re.compile(r"\.saving-([0-9a-f]{16})(\.lock)?")
_REPLACED = re.compile(rf"({PREFIX}\+.*)~([0-9a-f]{{16}})", re.DOTALL)

# Some mounts of Lustre and NFS keep locks on one node. So a save from another host also has to
# be idle this long before it counts as dead.
IDLE_SECONDS = 15 * 60

# Opening and closing its own lock file would cost this process the lock.
_held_here: set[str] = set()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_held_here.clear)


class Staged:
    """A checkpoint in the making, in a hidden folder. Call `close` whatever happens."""

    def __init__(self, root: Path, name: object = None, token: str | None = None) -> None:
        if name is not None and {os.sep, os.altsep, "\0"} & set(str(name)):
            raise ValueError(f"A checkpoint's name cannot be a path, as {name!r} is.")
        self._root = root
        self.name = name
        self._published_as: Path | None = None
        self._target: Path | None = None
        self._aside: Path | None = None
        storage.make_folders(root)
        clear_leftovers(root)
        self._claim = _Claim(root, token)
        self.folder = _staging_folder(root, self._claim.token)
        try:
            storage.at(root).make_folder(self.folder)
        except BaseException:
            self.close()
            raise

    def choose_target(self) -> Path:
        """The path that `publish` will return, unless another process takes it first."""
        if self.name is not None:
            return self._root / f"{PREFIX}+{self.name}"
        self._target = self._target or self._next_timestamp()
        return self._target

    @uninterrupted
    def publish(
        self,
        synced: Mapping[Path, manifest.FileInfo],
        notes: Mapping[Path, Mapping[str, Any]] | None = None,
        keep_replaced: bool = False,
    ) -> Path:
        """Give the folder its name. `synced` describes the files that are on disk already.

        `notes` are further fields for their entries in the manifest. With `keep_replaced`, a
        checkpoint that had this name stays listed under another until `delete_replaced`.
        """
        # A hook that makes its own folders would hide that ours has gone.
        if meta.FILE_NAME not in storage.listing(self.folder):
            raise FileNotFoundError(
                errno.ENOENT, "This save was removed while it was being made", str(self.folder)
            )
        _make_links_relative(self.folder)
        manifest.write(self.folder, synced, notes or {})
        storage.sync_tree(self.folder, synced)
        if not any(name.startswith(PREFIX) for name in storage.listing(self._root)):
            _sync_ancestors(self._root)
        if self.name is None:
            with self._undone_on_failure():
                return self._rename_to_timestamp()
        target = self.choose_target()
        # The old one stays listed, so that a kill between the two renames leaves it to resume from.
        self._aside = aside = target.with_name(f"{target.name}~{self._claim.token}")
        with self._undone_on_failure(lambda: storage.rename(aside, target)):
            self._replace(target, aside)
        if not keep_replaced:
            self.delete_replaced()
        return target

    def delete_replaced(self) -> None:
        try:
            if self._aside:
                delete(self._aside)
        except OSError as error:
            message = "%s was replaced, and a later save will remove it: %s"
            logger.warning(message, self._aside, error)

    @contextlib.contextmanager
    def _undone_on_failure(self, put_back: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Make the renames inside durable, or else take them back."""
        try:
            yield
            # Sync the parent too, or a power cut can undo the rename.
            storage.sync_folder(self._root)
        except BaseException:
            with contextlib.suppress(OSError):
                # Ctrl-C can come just before the rename or just after it.
                if self._published_as and not storage.exists(self.folder):
                    storage.rename(self._published_as, self.folder)
                with contextlib.suppress(FileNotFoundError):
                    put_back()
                storage.sync_folder(self._root)
            raise

    def _replace(self, target: Path, aside: Path) -> None:
        while True:
            with contextlib.suppress(FileNotFoundError):
                storage.rename(target, aside)
            if self._rename_if_free(target):
                return
            # Another process has taken the name meanwhile. Now its checkpoint is the old one.
            storage.sync_folder(self._root)
            delete(aside)

    def _rename_to_timestamp(self) -> Path:
        while not self._rename_if_free(target := self.choose_target()):
            self._target = None  # Another process was first.
        return target

    def _next_timestamp(self) -> Path:
        stamp = time.strftime("%Y-%m-%d+%H-%M-%S")
        # Above all numbers in use, or a pruned checkpoint's name would go to another.
        start = f"{PREFIX}+{stamp}+"
        numbers = [
            n.removeprefix(start) for n in storage.listing(self._root) if n.startswith(start)
        ]
        number = max(map(int, filter(str.isdecimal, numbers)), default=-1) + 1
        return self._root / f"{start}{number:02d}"

    def _rename_if_free(self, target: Path) -> bool:
        self._published_as = target
        try:
            storage.rename(self.folder, target)
        except OSError as error:
            # What has that name is not ours to take back.
            self._published_as = None
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                return False
            raise
        return True

    def give_up(self, cause: str) -> None:
        """Tell those who `follow` this save that it has failed."""
        storage.discard(self.folder)  # First, in case that the disk is full.
        with contextlib.suppress(OSError):
            storage.write(_failure_note(self.folder), cause.encode(errors="replace"))

    @uninterrupted
    def close(self) -> None:
        try:
            storage.discard(self.folder)
        finally:
            self._claim.release()


def original_name(name: str) -> str:
    """The name that a checkpoint had before a save replaced it."""
    replaced = _REPLACED.fullmatch(name)
    return replaced[1] if replaced else name


def token_of(staged_name: str) -> str:
    match = _STAGED.fullmatch(staged_name)
    assert match
    return match[1]


def follow(staged: Path, between_looks: Callable[[], None]) -> None:
    """Wait until another process has finished the save in `staged`, and raise if it failed."""
    while not _revoke_if_dead(staged.parent, token_of(staged.name)):
        between_looks()
        time.sleep(_POLL_SECONDS)
    try:
        cause = storage.read(_failure_note(staged)).decode(errors="replace")
    except FileNotFoundError:
        if not storage.exists(staged):
            return
        cause = "the end of its process"
    raise CheckpointError(f"The main process's save failed with {cause or 'a full disk'}")


def _failure_note(staged: Path) -> Path:
    return staged.with_name(staged.name + _FAILED)


@uninterrupted
def delete(folder: Path) -> None:
    """Delete a checkpoint. This needs no free space, and a kill leaves no part of it listed."""
    trash = folder.parent / f"{_TRASH}{secrets.token_hex(8)}"
    try:
        storage.rename(folder, trash)
    except FileNotFoundError:
        return  # Another process was first.
    # Or a power cut could bring the name back without the files.
    storage.sync_folder(folder.parent)
    # Whatever stays, such as a file that is open over NFS, is tried again by a later save.
    storage.discard(trash)


def _make_links_relative(folder: Path) -> None:
    """A hook's link to another of its files has to survive the rename."""
    place = storage.at(folder)
    for link in [path for path, listed in storage.walk(folder) if listed.is_link]:
        if (target := link_target(link, folder)) != place.read_link(link):
            place.delete(link)
            place.symlink(target, link)


def link_target(link: Path, folder: Path) -> Path:
    """Where a link leads, in a form that still holds when `folder` has another name."""
    target = storage.at(link).read_link(link)
    is_inside = target.is_relative_to(folder.absolute())
    return Path(os.path.relpath(target, link.parent)) if is_inside else target


def clear_leftovers(root: Path) -> None:
    """Finish what killed saves and deletions left. What cannot be cleared stops no save."""
    for name in storage.listing(root):
        try:
            _clear(root, name)
        except FileNotFoundError:
            pass
        except OSError as error:
            logger.warning("Could not clear %s, left by an earlier save: %s", root / name, error)


def _clear(root: Path, name: str) -> None:
    if name.startswith(_TRASH):
        storage.sync_folder(root)
        storage.discard(root / name)
    elif name.endswith(_FAILED) and _STAGED.fullmatch(name.removesuffix(_FAILED)):
        storage.discard(root / name)
    elif (staged := _STAGED.fullmatch(name)) and _revoke_if_dead(root, staged[1]):
        # By a rename, so that a save that is alive after all fails and publishes nothing.
        delete(_staging_folder(root, staged[1]))
    elif (replaced := _REPLACED.fullmatch(name)) and _revoke_if_dead(root, replaced[2]):
        if storage.exists(root / replaced[1] / meta.FILE_NAME):
            storage.sync_folder(root)  # The killed save may not have got to that.
            delete(root / name)
        else:
            storage.rename(root / name, root / replaced[1])


def _sync_ancestors(root: Path) -> None:
    """The folder for the checkpoints may be as new as the first of them."""
    for parent in storage.resolve(root).parents:
        with contextlib.suppress(PermissionError):
            if storage.at(parent).can_write(parent):
                storage.sync_folder(parent)


def _staging_folder(root: Path, token: str) -> Path:
    return root / f".saving-{token}"


def _lock_file(root: Path, token: str) -> Path:
    return root / f".saving-{token}.lock"


class _Claim:
    """The right to the names that contain `token`. Its lock tells a live save from a killed one."""

    def __init__(self, root: Path, token: str | None = None) -> None:
        """A given `token` that another process has is a `FileExistsError`."""
        self._root = root
        while not self._try(token or secrets.token_hex(8)):
            pass

    def _try(self, token: str) -> bool:
        self.token = token
        path = _lock_file(self._root, self.token)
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
            storage.delete_file(_lock_file(self._root, self.token))


def _revoke_if_dead(root: Path, token: str) -> bool:
    """Return whether nobody works under `token` any more. If so, its lock file is removed."""
    if token in _held_here:
        return False
    path = _lock_file(root, token)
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
    paths = [_lock_file(root, token)]
    with contextlib.suppress(FileNotFoundError):
        paths += [path for path, _ in storage.walk(_staging_folder(root, token))]
    latest = max(storage.at(path).status(path, follow_links=False).mtime_ns for path in paths)
    return time.time() - latest / 1e9 > IDLE_SECONDS
