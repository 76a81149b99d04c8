"""Moves the checkpoints that a rollback sets aside to a folder of their own, and back."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from lowmem_ckpt import cleanup, storage
from lowmem_ckpt.store import claims, health, in_place, meta, publishing, rollbacks
from lowmem_ckpt.store.checkpoint import PREFIX, StoredCheckpoint, unixtime_of
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.store.rollbacks import NO_TIME, Log
from lowmem_ckpt.threads import uninterrupted

# Beside the checkpoints. It has a shelf for each rollback, which is a folder named by its id.
FOLDER = "set-aside"
# One process at a time moves them, and claims this.
TOKEN = hashlib.sha256(FOLDER.encode()).hexdigest()[:16]


def shelves_of(root: Path) -> list[Path]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        listed = storage.listing(root / FOLDER)
        return [root / FOLDER / name for name in sorted(listed) if listed[name].is_folder]
    return []


def set_aside(root: Path) -> list[StoredCheckpoint]:
    """Return them with the oldest first. `root` may be a mirror."""
    return health.oldest_first(c for shelf in shelves_of(root) for c in health.scan(shelf))


def identities_in(folder: Path) -> dict[Path, Identity]:
    """Those of all that plain SpeechBrain would list, and of links that lead nowhere just now."""
    found = {}
    for name, listed in storage.listing(folder).items():
        path = folder / name
        if name.startswith(PREFIX) and (listed.is_link or storage.exists(path / meta.FILE_NAME)):
            unixtime = unixtime_of(path)
            found[path] = Identity.of(path, {"unixtime": NO_TIME if unixtime is None else unixtime})
    return found


def arrange(root: Path, log: Log) -> None:
    """Put each checkpoint where the notes say. After a kill, this finishes the work."""
    with _alone(root):
        leaving = [(i, path) for path, i in identities_in(root).items() if i in log.aside]
        # The latest comes back first and leaves last. So until all is done, a resume finds a
        # checkpoint, and it is the one from before or the one from after.
        for path in _returning(root, log):
            _move(path, root / path.name)
        for identity, path in sorted(leaving, key=lambda pair: pair[0].unixtime):
            _move(path, root / FOLDER / log.aside[identity] / path.name)
        for path, identity in identities_in(root).items():
            if (name := path.name.removesuffix(_addition(identity.unixtime))) != path.name:
                _move(path, root / name)
        remove_empty(root)
        rollbacks.mark_done(root, log)


def remove_empty(root: Path) -> None:
    for folder in (*shelves_of(root), root / FOLDER):
        with contextlib.suppress(OSError):
            publishing.clear_leftovers(folder)
            if not storage.listing(folder):
                storage.at(folder).delete(folder, is_folder=True)


def _returning(root: Path, log: Log) -> list[Path]:
    found = []
    for shelf in (shelf for shelf in shelves_of(root) if shelf.name in log.by_id):
        due = {i for i in log.by_id[shelf.name].set_aside if log.aside.get(i) != shelf.name}
        names = {identity.name for identity in due}
        for path, identity in identities_in(shelf).items():
            # A link may lead nowhere from the shelf.
            if identity in due or (identity.unixtime == NO_TIME and identity.name in names):
                found.append((identity.unixtime, path))
    return [path for _, path in sorted(found, reverse=True)]


def _addition(unixtime: float | None) -> str:
    """For a name that another save has. `Identity` passes over it."""
    return "+" + hashlib.sha256(repr(unixtime or NO_TIME).encode()).hexdigest()[:24]


def _is_taken(target: Path, unixtime: float | None) -> bool:
    """Where a folder has to be copied, a kill may have left a part of it there, or all."""
    if unixtime is None or storage.is_link(target):
        return storage.exists(target, follow_links=False)
    is_whole = in_place.is_listed(target) or (
        storage.exists(target) and storage.at(target).is_like_a_disk(target)
    )
    return is_whole and unixtime_of(target) != unixtime


@uninterrupted
def _move(folder: Path, target: Path) -> None:
    unixtime = unixtime_of(folder)
    while _is_taken(target, unixtime):
        target = target.with_name(target.name + _addition(unixtime))
        if target == folder:
            return
    storage.make_folders(target.parent)
    storage.sync_folder(target.parent.parent)
    if storage.is_link(folder):
        storage.move(folder, target)
    elif storage.exists(target) or not publishing.rename_in_one_step(folder, target):
        if not in_place.is_listed(folder):
            return  # A copy of it would pass for an unfinished one, and be cleared.
        in_place.move(folder, target)
    storage.sync_folder(target.parent)
    storage.sync_folder(folder.parent)


@contextlib.contextmanager
def _alone(root: Path) -> Iterator[None]:
    """Each rank of a job may come here at once."""
    while True:
        publishing.clear_leftovers(root)
        try:
            claim = claims.Claim(root, TOKEN)
        except FileExistsError:
            publishing.wait_for(root, TOKEN)
            continue
        with cleanup.always(claim.release):
            yield
        return
