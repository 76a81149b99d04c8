"""Files that a checkpoint shares with the one before it, as hard links."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.store import manifest
from lowmem_ckpt.store.checkpoint import STAMPED, Entry

T = TypeVar("T")

# A hook's smaller files are the ones that people edit, and sharing them would save one block.
_MIN_HOOK_FILE = 4096


def link_if_equal(path: Path, compare: Callable[[Source], T | None]) -> T | None:
    """Make `path`, in a staged checkpoint, a link to its forerunner if `compare` accepts that.

    Return the result of `compare`, or None if there is no link and the file has to be written.
    """
    place, draft = storage.at(path), path.with_name(".link")
    try:
        if (forerunner := _forerunner(path)) is None:
            return None
        entry = Entry.at(forerunner)
        entry.checkpoint.require_known_format()
        with place.open(forerunner) as source:
            # As a link, a file that the user has replaced would look like one that was written to.
            is_as_saved = manifest.compare(source, entry.info) is manifest.Change.NONE
            if not (result := compare(source) if is_as_saved else None):
                return None
        place.hard_link(forerunner, draft)
        # Another process may have replaced or edited it since.
        if len({(s.device, s.inode, s.mtime_ns) for s in (source.status, place.status(draft))}) > 1:
            return None
        if sys.platform != "win32":  # Windows would refuse to delete it.
            place.set_mode(draft, source.status.mode & ~0o222)
        place.sync(draft)
        place.rename(draft, path, replaces_file=True)
    except (CheckpointError, OSError):
        return None
    finally:
        storage.delete_file(draft)
    return result


def link_written(path: Path) -> bool:
    """Replace what a hook has written by a link, where that changes nothing."""

    def is_equal(earlier: Source) -> bool:
        with storage.open_source(path) as source:
            pairs = zip(source.blocks(), earlier.blocks(), strict=True)
            return source.size == earlier.size and all(one == other for one, other in pairs)

    status = storage.status(path, follow_links=False)
    is_worth_it = status and status.kind == "file" and status.size >= _MIN_HOOK_FILE
    return bool(is_worth_it and link_if_equal(path, is_equal))


def _forerunner(path: Path) -> Path | None:
    root = path.parent.parent
    # Plain SpeechBrain rewrites a checkpoint with any other name in place.
    found = filter(None, map(STAMPED.fullmatch, storage.listing(root)))
    for name in sorted(found, key=lambda name: (name[1], int(name[2])), reverse=True):
        candidate = root / name[0] / path.name
        is_linked = storage.is_link(candidate) or storage.is_link(candidate.parent)
        if storage.is_file(candidate) and not is_linked:
            return candidate
    return None
