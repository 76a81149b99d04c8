"""The checkpoints in a folder, with all the damage that shows without reading their data."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError
from lowmem_ckpt.formats import safetensors_header
from lowmem_ckpt.store import damage, manifest, meta

PREFIX = "CKPT"
SUFFIX = ".ckpt"
TORN = "it is missing though older checkpoints have it, so the save was probably cut off"

ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_SIZE = 22
_MAX_ZIP_COMMENT = 65535
_ATTEMPTS = 1000


@dataclass
class Folder:
    path: Path
    # None if it cannot be read.
    meta: dict[str, Any] | None
    # By the name of the recoverable.
    files: dict[str, Path]
    has_manifest: bool
    # The cause, by the name of the file.
    damage: dict[str, str] = field(default_factory=dict)
    # The names of the files that its manifest knows.
    described: Collection[str] = ()

    def forget_damage_except(self, recoverables: Iterable[str]) -> None:
        wanted = {name + SUFFIX for name in recoverables}
        for name in list(self.damage):
            owner = name.partition("/")[0]
            if owner.endswith(SUFFIX) and owner not in wanted:
                del self.damage[name]


@dataclass(frozen=True)
class Needs:
    """What a checkpointer expects of a checkpoint, by the names of its recoverables."""

    required: Collection[str] = ()
    never_empty: Collection[str] = ()


def scan(root: Path, needs: Needs, log: damage.DamageLog) -> list[Folder]:
    """Read all checkpoints. Another process may be saving and deleting meanwhile."""
    found: dict[tuple[str, int], Folder | None] = {}
    present = _candidates(root)
    for _ in range(_ATTEMPTS):
        for key in present - found.keys():
            try:
                found[key] = read_folder(root / key[0], needs, log)
            except OSError:
                if key in _candidates(root):
                    raise
        # Only a folder that is still there was read in one piece.
        earlier, present = present, _candidates(root)
        if earlier == present:
            break
    else:
        # Half a listing could send a reader back to an old checkpoint, or to none.
        raise CheckpointError(f"The checkpoints in {root} change faster than they can be listed.")
    folders = [folder for key in sorted(present) if (folder := found.get(key))]
    _mark_torn(folders, needs)
    return folders


def files_of(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Return the files of recoverables among `names`."""
    return {name[: -len(SUFFIX)]: folder / name for name in names if name[1:].endswith(SUFFIX)}


def unixtime_of(folder: Path) -> float | None:
    """Tells a checkpoint from a later one of the same name. None if there is none."""
    try:
        return meta.decode((folder / meta.FILE_NAME).read_bytes())["unixtime"]
    except (OSError, meta.UnreadableMetaError):
        return None


def _candidates(root: Path) -> set[tuple[str, int]]:
    with os.scandir(root) as entries:
        return {(e.name, e.inode()) for e in entries if e.name.startswith(PREFIX) and e.is_dir()}


def read_folder(path: Path, needs: Needs, log: damage.DamageLog) -> Folder | None:
    """Return None if it is no checkpoint. Only `scan` can tell that one is torn."""
    names = os.listdir(path)
    if meta.FILE_NAME not in names:
        return None
    try:
        entries = manifest.read(path) if manifest.FILE_NAME in names else None
    except manifest.NewerFormatError:
        entries = {}  # It can be listed. A load says why it cannot be read.
    files = files_of(path, names)
    folder = Folder(path, None, files, entries is not None, described=entries or ())
    for name, cause in log.read(path, damage.FILE_NAME in names).items():
        # A missing file is damage only to those who need it.
        if name.removesuffix(SUFFIX) in needs.required or (path / name).exists():
            folder.damage[name] = cause
    try:
        with open(os.path.join(path, meta.FILE_NAME), "rb") as file:
            folder.meta = meta.decode(file.read())
    except meta.UnreadableMetaError as error:
        folder.damage[meta.FILE_NAME] = str(error)
    # Hooks may have written further files.
    for name in {*(entries or ()), *(name + SUFFIX for name in files)} - {meta.FILE_NAME}:
        never_empty = name.endswith(SUFFIX) and name[: -len(SUFFIX)] in needs.never_empty
        if found := visible_damage(f"{path}/{name}", (entries or {}).get(name), never_empty):
            folder.damage.setdefault(name, found)
    return folder


def visible_damage(path: str, entry: manifest.FileInfo | None, never_empty: bool) -> str | None:
    """Return the cause, if a file's size, start or end shows that it is damaged."""
    try:
        size = os.stat(path).st_size
        if entry and size == entry.size:
            return None
        if size == 0:
            return "it is empty" if never_empty or entry else None
        if entry and manifest.is_cut(Path(path), size, entry):
            return "it is cut short"
        with open(path, "rb") as file:
            start = file.read(safetensors_header.START_SIZE)
            if never_empty and not any(start[:8]):
                return "it starts with zeros"
            was_safetensors = entry is not None and entry.header_size is not None
            if safetensors_header.is_surely_safetensors(start) or (
                (never_empty or was_safetensors) and safetensors_header.is_safetensors(start)
            ):
                return _header_damage(file, size)
            if was_safetensors and size <= safetensors_header.LENGTH.size:
                return "it is cut short"
            is_zip = start.startswith(ZIP_START) or (never_empty and ZIP_START.startswith(start))
            return "it is cut short" if is_zip and not _has_zip_end(file, size) else None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError):
        return None  # Whether that matters is for a load to say.


def _header_damage(file: BinaryIO, size: int) -> str | None:
    def read(offset: int, length: int) -> bytes:
        file.seek(offset)
        return file.read(length)

    try:
        safetensors_header.parse(safetensors_header.read_text(read, size), size)
    except DamagedCheckpointError as error:
        return str(error)
    return None


def _has_zip_end(file: BinaryIO, size: int) -> bool:
    for length in (_ZIP_END_SIZE, _ZIP_END_SIZE + _MAX_ZIP_COMMENT):
        file.seek(max(0, size - length))
        tail = file.read(length)
        if 0 <= tail.find(_ZIP_END) <= len(tail) - _ZIP_END_SIZE:
            return True
    return False


def _mark_torn(folders: list[Folder], needs: Needs) -> None:
    """Plain SpeechBrain writes `CKPT.yaml` first, so a kill leaves it without other files."""
    dated = [(folder.meta["unixtime"], folder) for folder in folders if folder.meta]
    in_older: set[str] = set()
    for _, folder in sorted(dated, key=lambda pair: pair[0]):
        if not folder.has_manifest:
            for name in in_older.intersection(needs.required) - folder.files.keys():
                folder.damage.setdefault(name + SUFFIX, TORN)
        in_older.update(folder.files)
