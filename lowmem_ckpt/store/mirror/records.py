"""What a bucket says of one mirrored checkpoint. A record is written once, and never changed."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.storage.ranges import PART
from lowmem_ckpt.store import damage, manifest, meta
from lowmem_ckpt.store.checkpoint import PREFIX
from lowmem_ckpt.store.flaws import Flaw
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.store.position import Position

VERSION = 1
# These are in the record itself, so that a listing needs nothing else.
INLINE = (meta.FILE_NAME, manifest.FILE_NAME, damage.FILE_NAME)

_PART = re.compile(r"[0-9a-f]{24}/[0-9a-f]{32}")


class File(NamedTuple):
    size: int
    crc32: int
    # For each 8 MiB, the token of the upload that has put them, and the hash of their content.
    parts: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    name: str
    unixtime: float
    # Of the saves under one name, the highest counts. It is the time, unless a caller has set that.
    order: float
    # By the path inside the checkpoint.
    files: dict[str, File]
    inline: dict[str, bytes]
    folders: list[str] = dataclasses.field(default_factory=list)
    # The checksums of the small files that were beside the checkpoints.
    beside: dict[str, int] = dataclasses.field(default_factory=dict)
    # Given if the record itself is damaged, and its parts are unknown: the uploads that have them.
    may_use: list[str] | None = None
    # What its files tell, so that a listing need not read them.
    position: Position | None = None

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.unixtime)

    @functools.cached_property
    def meta(self) -> dict[str, Any]:
        with contextlib.suppress(meta.UnreadableMetaError):
            return meta.decode(self.inline[meta.FILE_NAME])
        return {}

    @functools.cached_property
    def damage(self) -> dict[str, str]:
        """The cause, by the name of the file."""
        if not self.meta:
            return {meta.FILE_NAME: "its record in the bucket cannot be read"}
        notes = json.loads(self.inline.get(damage.FILE_NAME, b"{}"))
        return {name: note["cause"] for name, note in notes.items()}

    @functools.cached_property
    def described(self) -> Mapping[str, manifest.FileInfo]:
        found = manifest.decode(self.inline.get(manifest.FILE_NAME, b""), is_ours=True)
        return found.files if found else {}

    @functools.cached_property
    def flaws(self) -> list[Flaw]:
        """What its save has found, but for files that were repaired or stripped since."""
        found = manifest.decode(self.inline.get(manifest.FILE_NAME, b""), is_ours=True)
        as_saved = {
            name.partition("/")[0]
            for name, info in self.described.items()
            if name in self.files and self.files[name].crc32 == info.crc32
        }
        return [flaw for flaw in found.flaws if flaw.file in as_saved] if found else []

    def parts(self) -> Iterator[str]:
        return (part for file in self.files.values() for part in file.parts)

    def encode(self) -> bytes:
        content = {
            "name": self.name,
            "unixtime": self.unixtime,
            "order": self.order,
            "files": {name: file._asdict() for name, file in self.files.items()},
            "inline": {name: data.decode("latin-1") for name, data in self.inline.items()},
            "folders": self.folders,
            "beside": self.beside,
        }
        record = {"format_version": VERSION, "checkpoint": content, "crc32": _crc32(content)}
        if self.position:
            # Beside `checkpoint`, where releases that know nothing of it pass it over.
            values = list(dataclasses.astuple(self.position))
            record["position"] = [*values, _crc32(values)]
        return json.dumps(record).encode()


def decode(data: bytes, where: object) -> Record | None:
    """Return None if it is damaged."""
    with contextlib.suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        found = json.loads(data)
        if (version := found["format_version"]) > VERSION:
            raise CheckpointError(
                f"{where} has a checkpoint in version {version} of the mirror's format, and this "
                f"release of lowmem_ckpt reads up to version {VERSION}. Upgrade it."
            )
        content = found["checkpoint"]
        files = {name: File(**file) for name, file in content["files"].items()}
        inline = {name: text.encode("latin-1") for name, text in content["inline"].items()}
        *values, crc32 = found.get("position", [None])
        position = Position(*values) if crc32 == _crc32(values) else None
        record = Record(**{**content, "files": files, "inline": inline}, position=position)
        if found["crc32"] == _crc32(content) and _is_well_formed(record):
            return record
    return None


def unreadable(token: str, may_use: list[str]) -> Record:
    """It is listed as a damaged checkpoint, so that nobody takes the bucket for empty."""
    return Record(f"{PREFIX}+unreadable-{token}", 0, 0, {}, {meta.FILE_NAME: b""}, may_use=may_use)


def _crc32(content: object) -> int:
    return zlib_ng.crc32(json.dumps(content).encode())


def _is_well_formed(record: Record) -> bool:
    """Above all, a download must not be led out of its folder."""
    paths = map(PurePath, (record.name, *record.files, *record.inline, *record.folders))
    return (
        all(path.parts and not path.anchor and ".." not in path.parts for path in paths)
        and record.name.startswith(f"{PREFIX}+")
        and len(PurePath(record.name).parts) == 1
        and all(map(_PART.fullmatch, record.parts()))
        and all(len(file.parts) == -(-file.size // PART) for file in record.files.values())
        and bool(record.meta or record.damage)
    )
