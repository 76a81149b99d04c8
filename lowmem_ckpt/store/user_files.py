"""Files that a user has put into a checkpoint. As in SpeechBrain, they outlast a reused name."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.store import damage, manifest, meta
from lowmem_ckpt.store.checkpoint import RECORD_NAME, REST_SUFFIX, SUFFIX

_NAMES = "|".join(map(re.escape, (meta.FILE_NAME, manifest.FILE_NAME, damage.FILE_NAME)))
# What describes one save, with the drafts of those files, and what is being deleted.
_OURS = re.compile(rf"{_NAMES}|{re.escape(RECORD_NAME)}|\.({_NAMES})\.\w+|\.deleting-\w+|\.nfs\w+")


def carry_over(old: Path, new: Path) -> None:
    """Give `new` what no save has written into `old`, and sync that."""
    # A link is replaced, and what it points to stays.
    if storage.is_link(old) or not storage.is_folder(old):
        return
    # Another process may be replacing it, and then has taken the files along.
    with contextlib.suppress(FileNotFoundError):
        names, described = storage.listing(old), None
        if manifest.FILE_NAME in names:
            described = manifest.decode(storage.read(old / manifest.FILE_NAME), is_ours=True)
        saved = {old / name for name in (described.files if described else ())}
        for name in names:
            if not (name.endswith((SUFFIX, REST_SUFFIX)) or _OURS.fullmatch(name)):
                _carry(old / name, new / name, saved)


def _carry(path: Path, target: Path, saved: Collection[Path]) -> None:
    if path in saved:
        return
    is_folder = storage.is_folder(path) and not storage.is_link(path)
    if is_folder and (names := storage.listing(path)) and not storage.is_file(target):
        for name in names:
            _carry(path / name, target / name, saved)
    elif not storage.exists(target, follow_links=False):
        storage.make_folders(target.parent)
        storage.duplicate(path, target)
        storage.sync_folder(target.parent)
