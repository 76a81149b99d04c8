"""Checkpoints appear and disappear in one step, so that each is whole or absent.

That step is the rename of a folder. Where there is no such thing, see `in_place`.
"""

import contextlib
import errno
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.storage.interface import BytesSource, is_unsupported
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.store import claims, flaws, in_place, manifest, meta, user_files
from lowmem_ckpt.store.checkpoint import PREFIX, StoredCheckpoint, unixtime_of
from lowmem_ckpt.threads import uninterrupted

logger = logging.getLogger(__name__)

_TRASH = ".deleting-"
_FAILED = ".failed"
_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.5
# While a name is reused, a rename sets the old checkpoint aside. Without one, the new one waits.
_NEW = "new-"
_REPLACED = re.compile(rf"({PREFIX}\+.*)~({_NEW})?([0-9a-f]{{16}})", re.DOTALL)


class Staged:
    """A checkpoint in the making, in a folder that is not listed. Call `close` whatever happens."""

    def __init__(self, root: Path, name: object = None, token: str | None = None) -> None:
        """With a `token` the folder is hidden on any storage, so that other ranks can find it."""
        if name is not None and {os.sep, os.altsep, "\0"} & set(str(name)):
            raise ValueError(f"A checkpoint's name cannot be a path, as {name!r} is.")
        self._root = root
        self.name = name
        self.token = token or claims.new_token()
        self._meta: bytes | None = None
        self._published_as: Path | None = None
        self._target: Path | None = None
        self._aside: Path | None = None
        storage.make_folders(root)
        clear_leftovers(root)
        self._renames = storage.at(root).is_like_a_disk(root)
        self.is_in_place = not (self._renames or token)
        while not self._make_folder():
            self._target = None  # Another process was first.

    def _make_folder(self) -> bool:
        self.folder = claims.hidden_folder(self._root, self.token)
        if self.is_in_place:
            self.folder = self.choose_target()
            if self.name is not None and storage.exists(self.folder, follow_links=False):
                self.folder = self._beside(self.folder, _NEW)
        self._claim = claims.Claim(self._root, self.token, None if self._renames else self.folder)
        try:
            storage.at(self._root).make_folder(self.folder)
        except BaseException as error:
            if not isinstance(error, FileExistsError):
                self.close()
                raise
            self._claim.release()  # The folder is another's.
            if not self.is_in_place:
                raise
            return False
        return True

    def _beside(self, target: Path, mark: str = "") -> Path:
        return target.with_name(f"{target.name}~{mark}{self.token}")

    def choose_target(self) -> Path:
        """The path that `publish` will return, unless another process takes it first."""
        if self.name is not None:
            return self._root / f"{PREFIX}+{self.name}"
        self._target = self._target or self._next_timestamp()
        return self._target

    def write_meta(self, content: bytes) -> None:
        if self.is_in_place:
            self._meta = content
        else:
            storage.write(self.folder / meta.FILE_NAME, content)

    def write_manifest(
        self,
        synced: Mapping[Path, manifest.FileInfo],
        notes: Mapping[Path, Mapping[str, Any]] | None = None,
        found: Sequence[flaws.Flaw] = (),
    ) -> None:
        """Call this when all files are written. `synced` describes those that are on disk already.

        `notes` are further fields for their entries in the manifest.
        """
        # A hook that makes its own folders would hide that ours has gone.
        proof = claims.is_visible(self._root, self.token) if self._meta else self._has_meta()
        if not proof:
            raise in_place.removed_meanwhile(self.folder)
        _make_links_relative(self.folder)
        known = dict(synced)
        if self._meta:
            known[self.folder / meta.FILE_NAME] = manifest.describe(BytesSource(self._meta))
        manifest.write(self.folder, known, notes or {}, found)
        storage.sync_tree(self.folder, synced)

    def _has_meta(self) -> bool:
        return meta.FILE_NAME in storage.listing(self.folder)

    @uninterrupted
    def publish(self, keep_replaced: bool = False) -> Path:
        """Give the folder its name. All its files are synced.

        With `keep_replaced`, a checkpoint that had this name stays listed under another until
        `delete_replaced`, if folders can be renamed.
        """
        if not any(name.startswith(PREFIX) for name in self._others()):
            _sync_ancestors(self._root)
        if self.name is not None and self.choose_target() != self.folder:
            user_files.carry_over(self.choose_target(), self.folder)
        if self._renames:
            try:
                return self._publish_by_rename(keep_replaced)
            except OSError as error:
                if not is_unsupported(error):
                    raise
        return self._publish_by_files()

    def _others(self) -> set[str]:
        return storage.listing(self._root).keys() - {self.folder.name}

    def _publish_by_files(self) -> Path:
        target, whole = self.choose_target(), self.folder
        while self.name is None and target != whole and storage.exists(target):
            target = self._next_timestamp()
        if self._meta:
            try:
                in_place.commit(whole, self._meta, [manifest.FILE_NAME])
            except BaseException:
                with contextlib.suppress(OSError):
                    in_place.remove(whole)
                raise
        elif storage.exists(target, follow_links=False):
            # The new one has to be listed before the old one goes.
            in_place.move(self.folder, whole := self._beside(target, _NEW))
        if whole != target:
            in_place.move(whole, target)
        return target

    def _publish_by_rename(self, keep_replaced: bool) -> Path:
        if self.name is None:
            with self._undone_on_failure():
                return self._rename_to_timestamp()
        target = self.choose_target()
        # The old one stays listed, so that a kill between the two renames leaves it to resume from.
        self._aside = aside = self._beside(target)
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
            # sshfs has no better word for a name that is taken.
            is_taken = error.errno == errno.EPERM and storage.exists(target)
            if is_taken or error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                return False
            raise
        return True

    def give_up(self, cause: str) -> None:
        """Tell those who `follow` this save that it has failed."""
        with contextlib.suppress(OSError):
            if not (self.is_in_place and in_place.is_listed(self.folder)):
                storage.discard(self.folder)  # First, in case that the disk is full.
            storage.write(_failure_note(self._root, self.token), cause.encode(errors="replace"))

    @uninterrupted
    def close(self) -> None:
        if self.is_in_place:
            in_place.finish(self._claim, self.folder)
            return
        try:
            storage.discard(self.folder)
        finally:
            self._claim.release()


def wait_for(
    root: Path, token: str, between_looks: Callable[[], None] = lambda: None, seen_at: float = 0
) -> None:
    """Return once no other process works under `token`."""
    pause = _POLL_SECONDS * (1 if storage.at(root).is_like_a_disk(root) else 25)
    while not claims.is_dead(root, token, seen_at):
        between_looks()
        time.sleep(pause)
        # All ranks of a job ask the same file server.
        pause = min(pause * 1.05, _LONGEST_POLL_SECONDS)


def follow(staged: Path, token: str, between_looks: Callable[[], None]) -> None:
    """Wait until another process has finished the save in `staged`, and raise if it failed."""
    root = staged.parent
    wait_for(root, token, between_looks, seen_at=time.time())
    # NFS answers for a single name from its cache, until the folder is listed.
    names = storage.listing(root)
    try:
        cause = storage.read(_failure_note(root, token)).decode(errors="replace")
    except FileNotFoundError:
        is_published = staged.name.startswith(PREFIX) and in_place.is_listed(staged)
        if is_published or staged.name not in names:
            return
        cause = "the end of its process"
    raise CheckpointError(f"The main process's save failed with {cause or 'a full disk'}")


def _failure_note(root: Path, token: str) -> Path:
    return Path(f"{claims.hidden_folder(root, token)}{_FAILED}")


@uninterrupted
def delete(folder: Path) -> None:
    """Delete a checkpoint. This needs no free space, and a kill leaves no part of it listed."""
    if is_url(folder):
        with contextlib.suppress(FileNotFoundError):
            storage.at(folder).delete(folder, is_folder=True)
        return
    trash = folder.parent / f"{_TRASH}{claims.new_token()}"
    try:
        if not rename_in_one_step(folder, trash):
            in_place.delete(folder)
            return
    except FileNotFoundError:
        return  # Another process was first.
    # Or a power cut could bring the name back without the files.
    storage.sync_folder(folder.parent)
    # Whatever stays, such as a file that is open over NFS, is tried again by a later save.
    storage.discard(trash)


def rename_in_one_step(folder: Path, target: Path) -> bool:
    with storage.if_supported():
        if storage.at(folder).is_like_a_disk(folder.parent):
            storage.rename(folder, target)
            return True
    return False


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
    if is_url(root):
        return storage.at(root).reclaim(root)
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
    elif name.endswith(_FAILED) and claims.NAME.fullmatch(name.removesuffix(_FAILED)):
        storage.discard(root / name)
    elif (claimed := claims.NAME.fullmatch(name)) and claims.is_dead(root, claimed[1]):
        folder = claims.folder_of(root, claimed[1])
        if not folder.name.startswith(PREFIX):
            # By a rename, so that a save that is alive after all fails and publishes nothing.
            delete(folder)
        elif not (in_place.is_listed(folder) or in_place.remove(folder)):
            return
        claims.remove_note(root, claimed[1])
    elif (replaced := _REPLACED.fullmatch(name)) and claims.is_dead(root, replaced[3]):
        _settle(root / name, root / replaced[1], is_new=bool(replaced[2]))


def _settle(folder: Path, target: Path, is_new: bool) -> None:
    """A kill has left `folder` beside `target`, whose name was being reused."""
    is_whole = is_new and in_place.is_listed(folder) and in_place.is_listed(target)
    if is_whole and StoredCheckpoint(folder).flaws and not StoredCheckpoint(target).flaws:
        target = target.with_name(target.name + flaws.NAME_SUFFIX)
    # Later saves may have had the name since.
    is_due = is_new and (unixtime_of(folder) or 0) > (unixtime_of(target) or math.inf)
    if not in_place.is_listed(folder) or (in_place.is_listed(target) and not is_due):
        storage.sync_folder(folder.parent)  # The killed save may not have got to that.
        delete(folder)
    elif storage.exists(target) or not rename_in_one_step(folder, target):
        in_place.move(folder, target)


def _sync_ancestors(root: Path) -> None:
    """The folder for the checkpoints may be as new as the first of them."""
    for parent in storage.resolve(root).parents:
        with contextlib.suppress(PermissionError):
            if storage.at(parent).can_write(parent):
                storage.sync_folder(parent)
