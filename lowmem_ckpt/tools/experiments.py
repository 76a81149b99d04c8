"""Finds the folders of checkpoints below a path, and tells whether one is in use."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError, UsageError
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.store import claims, meta, rollbacks, shelves
from lowmem_ckpt.store.checkpoint import PREFIX, StoredCheckpoint
from lowmem_ckpt.tools import choosing

logger = logging.getLogger(__name__)

# A job may be in a long epoch, or wait in a queue over the weekend.
RECENT_DAYS = 3


def find(paths: Sequence[Path], is_recursive: bool) -> list[Path]:
    """Return each folder once, under the first of its names. No link below `paths` is followed."""
    found: dict[Path, Path] = {}
    for path in paths:
        is_searched = not (choosing.is_one_file(path) or storage.exists(path / meta.FILE_NAME))
        below = list(_below(path)) if is_recursive and is_searched else [path]
        if not below:
            logger.warning("%s", choosing.none_in(path))
        for folder in below:
            found.setdefault(storage.resolve(folder), folder)
    if not found:
        raise UsageError("There are no checkpoints at any depth. Links are not followed.")
    return list(found.values())


def _below(folder: Path) -> Iterator[Path]:
    try:
        names = storage.listing(folder)
    except FileNotFoundError:
        return
    except OSError as error:
        logger.warning("%s is left out: %s.", folder, error.strerror)
        return
    if meta.FILE_NAME in names:
        return
    inner = sorted(name for name in names if names[name].is_folder and name[0] != ".")
    if any(name.startswith(f"{PREFIX}+") for name in inner) or choosing.has_checkpoint(
        folder, names
    ):
        yield folder
        inner = [name for name in inner if name not in (shelves.FOLDER, rollbacks.FOLDER)]
    for name in inner:
        if not (names[name].is_link or name.startswith(f"{PREFIX}+")):
            yield from _below(folder / name)


def recoverables_in(folders: Sequence[Path]) -> set[str]:
    """Of several folders, one that cannot be listed is left to fail in its turn."""
    names: set[str] = set()
    for folder in folders:
        with contextlib.suppress(*(CheckpointError, OSError, UsageError) if folders[1:] else ()):
            names.update(name for c in choosing.checkpoints_in(folder) for name in c.files)
    return names


def link_targets(folders: Iterable[Path]) -> set[Path]:
    """The checkpoints that a link in another of the folders leads to or into."""
    targets = set()
    for folder in (folder for folder in folders if storage.is_folder(folder)):
        own = storage.resolve(folder)
        for name, listed in storage.listing(folder).items():
            if listed.is_link and (target := storage.resolve(folder / name)).parent != own:
                targets |= {target, target.parent}
    return targets


def saves_under_way(folder: Path) -> list[str]:
    """Return their tokens. A save of plain SpeechBrain does not show."""
    names = () if is_url(folder) else storage.listing(folder)
    tokens = {found[1] for found in map(claims.NAME.fullmatch, names) if found} - {shelves.TOKEN}
    # Whoever may only read the folder cannot try a lock.
    with contextlib.suppress(OSError):
        return [token for token in sorted(tokens) if not claims.is_dead(folder, token)]
    return sorted(tokens)


def has_saved_recently(checkpoints: Iterable[StoredCheckpoint]) -> bool:
    """Between two saves nothing shows a job, which may also run on another machine."""

    def time_of(stored: StoredCheckpoint) -> float:
        status = None if stored.meta else storage.status(stored.path)
        return status.mtime_ns / 1e9 if status else stored.unixtime or 0

    return any(time.time() - time_of(stored) < RECENT_DAYS * 24 * 3600 for stored in checkpoints)
