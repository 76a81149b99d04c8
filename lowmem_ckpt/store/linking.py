"""Files that a checkpoint shares with the one before it, as hard links."""

import filecmp
import os
import re
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.store import manifest
from lowmem_ckpt.store.checkpoint import PREFIX
from lowmem_ckpt.store.durable import sync_file

T = TypeVar("T")

# Plain SpeechBrain rewrites a checkpoint with any other name in place.
_UNNAMED = re.compile(rf"{PREFIX}\+(\d{{4}}-\d\d-\d\d\+\d\d-\d\d-\d\d)\+(\d+)")
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# A hook's smaller files are the ones that people edit, and sharing them would save one block.
_MIN_HOOK_FILE = 4096


def link_if_equal(path: Path, compare: Callable[[Path], T | None]) -> T | None:
    """Make `path`, in a staged checkpoint, a link to its forerunner if `compare` accepts that.

    Return the result of `compare`, or None if there is no link and the file has to be written.
    """
    draft = path.with_name(".link")
    try:
        forerunner = _forerunner(path)
        # As a link, a file that the user has replaced would look like one that was written to.
        if forerunner is None or not _is_as_saved(forerunner):
            return None
        before = forerunner.stat()
        result = compare(forerunner)
        if not result:
            return None
        os.link(forerunner, draft)
        after = draft.stat()
        # Another process may have replaced or edited it since.
        if not os.path.samestat(before, after) or before.st_mtime_ns != after.st_mtime_ns:
            return None
        # Windows would refuse to delete it.
        if sys.platform != "win32":
            draft.chmod(stat.S_IMODE(after.st_mode) & ~_WRITABLE)
        sync_file(draft)
        os.replace(draft, path)
    except (CheckpointError, OSError):
        return None
    finally:
        draft.unlink(missing_ok=True)
    return result


def link_written(path: Path) -> bool:
    """Replace what a hook has written by a link, where that changes nothing."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size < _MIN_HOOK_FILE:
        return False
    return bool(
        link_if_equal(path, lambda forerunner: filecmp.cmp(forerunner, path, shallow=False))
    )


def _is_as_saved(path: Path) -> bool:
    entry = (manifest.read(path.parent) or {}).get(path.name)
    return entry is None or manifest.compare(path, entry) is manifest.Change.NONE


def _forerunner(path: Path) -> Path | None:
    root = path.parent.parent
    found = filter(None, map(_UNNAMED.fullmatch, os.listdir(root)))
    for name in sorted(found, key=lambda name: (name[1], int(name[2])), reverse=True):
        candidate = root / name[0] / path.name
        if candidate.is_file() and not (candidate.is_symlink() or candidate.parent.is_symlink()):
            return candidate
    return None
