"""Takes recoverables out of a checkpoint, which stays whole at every moment."""

import errno
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lowmem_ckpt.store import listing, manifest, publishing
from lowmem_ckpt.store.durable import sync_file, sync_folder, write_file
from lowmem_ckpt.store.survey import REST_SUFFIX
from lowmem_ckpt.threads import uninterrupted

_DRAFT = f".{manifest.FILE_NAME}.new"


def parts_of(folder: Path, names: Collection[str]) -> list[Path]:
    """The files of these recoverables, be they in the folder or only in its manifest."""
    known = {name.partition("/")[0] for name in manifest.read(folder) or ()}
    # A load looks for the rest only beside its `.ckpt`, which therefore goes first.
    paths = [folder / (name + end) for name in names for end in (listing.SUFFIX, REST_SUFFIX)]
    return [path for path in paths if path.name in known or os.path.lexists(path)]


def strip(folder: Path, parts: Collection[Path]) -> None:
    """The manifest forgets them first, so that a kill leaves no file that seems to be lost.

    A checkpoint of plain SpeechBrain gets an empty manifest, which says that it is not torn.
    """
    content = _manifest_without(folder, {part.name for part in parts})
    try:
        _replace_manifest(folder, content)
        has_room = True
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        has_room = False  # Which may be the very reason for stripping.
    for part in parts:
        publishing.delete(part)
    if not has_room:
        _replace_manifest(folder, content)


def _manifest_without(folder: Path, names: Collection[str]) -> bytes:
    content: dict[str, Any] = {"format_version": 1, "files": {}}
    if manifest.read(folder) is not None:
        # As it is, so that the version and every field survive.
        content = json.loads((folder / manifest.FILE_NAME).read_bytes())
    entries = content["files"]
    files = {name: entry for name, entry in entries.items() if name.partition("/")[0] not in names}
    return manifest.encode({**content, "files": files})


@uninterrupted
def _replace_manifest(folder: Path, content: bytes) -> None:
    draft = folder / _DRAFT
    try:
        write_file(draft, content)
        sync_file(draft)
        os.replace(draft, folder / manifest.FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(folder)
