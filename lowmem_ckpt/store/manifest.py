"""`MANIFEST.json`: the format version, and each file's size and checksum at the time of saving."""

import codecs
import contextlib
import enum
import json
import os
import stat
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.store.durable import write_file

FILE_NAME = "MANIFEST.json"
FORMAT_VERSION = 2

# A checkpoint without any of these is written as version 1, so that older releases read it.
_FIELDS_OF_VERSION_2 = {"header_size", "link_inode", "partial"}
_FIRST_PREFIX = 16
_READ_SIZE = 1024 * 1024
# The coarsest file times in use. An edit right after a save must not get the file's own time.
_CLOCK_TICK_NS = 2_000_000_000


@dataclass(frozen=True)
class FileInfo:
    size: int
    crc32: int
    # For a zip: where its directory starts, and the checksum from there on. The directory holds
    # the checksums of all records, so it tells an edit without reading the data.
    directory_offset: int | None = None
    directory_crc32: int | None = None
    # The same for safetensors, whose header holds the checksums: its length, and its checksum.
    header_size: int | None = None
    header_crc32: int | None = None
    # For a file that may have no checksum of its own, this tells an edit from decay.
    mtime_ns: int | None = None
    # For those, too: the checksums of its first 16, 32, 64, … bytes, which tell a cut from an edit.
    prefix_crc32: str | None = None
    # For a file that other checkpoints may share. It tells a change in place from a replacement.
    link_inode: int | None = None
    # It lacks a part of the state, such as other shards. Only a reader of version 2 knows that.
    partial: bool | None = None

    @property
    def was_streamed(self) -> bool:
        return bool(self.directory_offset or self.header_size)


class Change(enum.Enum):
    NONE = enum.auto()
    EDITED = enum.auto()
    # Other bytes, though nothing has written to the file.
    DECAYED = enum.auto()
    CUT = enum.auto()
    # Written to, though other checkpoints share it.
    CHANGED_LINK = enum.auto()


# The changes that are damage.
CAUSES = {
    Change.CUT: "it is cut short",
    Change.DECAYED: "it fails its checksum, though nothing has written to it",
    Change.CHANGED_LINK: "it is a link that checkpoints share, and has been written to",
}


def write(
    folder: Path,
    known: Mapping[Path, FileInfo],
    notes: Mapping[Path, Mapping[str, Any]] | None = None,
) -> None:
    """Describe all files below `folder`. Those that are not `known` are read."""
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not path.is_symlink():
            entry = {**asdict(known.get(path) or _describe(path)), **(notes or {}).get(path, {})}
            name = path.relative_to(folder).as_posix()
            files[name] = {key: value for key, value in entry.items() if value is not None}
    version = 2 if any(_FIELDS_OF_VERSION_2 & entry.keys() for entry in files.values()) else 1
    write_file(folder / FILE_NAME, encode({"format_version": version, "files": files}))


def encode(content: Mapping[str, Any]) -> bytes:
    """Return a manifest's bytes, with the checksum of its `files`."""
    sealed = {**content, "crc32": _own_crc32(content["files"])}
    return json.dumps(sealed, indent=1).encode() + b"\n"


def _own_crc32(files: object) -> int:
    return zlib_ng.crc32(json.dumps(files).encode())


def _describe(path: Path) -> FileInfo:
    before = path.stat()
    mtime_ns = None
    # A hard link is somebody else's file too.
    if before.st_nlink == 1:
        with contextlib.suppress(PermissionError):
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns - _CLOCK_TICK_NS))
            mtime_ns = path.stat().st_mtime_ns
    crc, prefixes = _checksums(path)
    return FileInfo(before.st_size, crc, mtime_ns=mtime_ns, prefix_crc32=prefixes or None)


def read(folder: str | Path) -> dict[str, FileInfo] | None:
    """Return None if there is no manifest, or none that can be read: the files may be fine."""
    try:
        with open(os.path.join(folder, FILE_NAME), "rb") as file:
            content = json.loads(file.read())
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{folder} is in format version {version}, and this release of lowmem_ckpt reads "
                f"up to version {FORMAT_VERSION}. Upgrade it."
            )
        files = content["files"]
        # A flipped digit in here must not condemn a file that is whole.
        if content["crc32"] == _own_crc32(files):
            return {name: FileInfo(**entry) for name, entry in files.items()}
    except (FileNotFoundError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        pass
    return None


class NewerFormatError(CheckpointError):
    pass


def compare(path: Path, entry: FileInfo) -> Change:
    status = path.stat()
    change = _compare(path, status, entry)
    if change is Change.EDITED and _is_still_the_link(status, entry):
        return Change.CHANGED_LINK
    return change


def _is_still_the_link(status: os.stat_result, entry: FileInfo) -> bool:
    """A file that was put in the place of a link is writable, and has one name."""
    is_same_inode = status.st_ino == entry.link_inode
    is_read_only = not status.st_mode & stat.S_IWUSR
    if status.st_nlink > 1:
        return is_same_inode or is_read_only
    return is_same_inode and is_read_only


def _compare(path: Path, status: os.stat_result, entry: FileInfo) -> Change:
    if status.st_size != entry.size:
        return Change.CUT if is_cut(path, status.st_size, entry) else Change.EDITED
    if entry.directory_offset is not None:
        is_same = _checksums(path, entry.directory_offset)[0] == entry.directory_crc32
    elif entry.header_size is not None:
        with open(path, "rb") as file:
            is_same = zlib_ng.crc32(file.read(entry.header_size)) == entry.header_crc32
    else:
        is_same = _checksums(path)[0] == entry.crc32
    if is_same:
        return Change.NONE
    return Change.DECAYED if status.st_mtime_ns == entry.mtime_ns else Change.EDITED


def is_cut(path: Path, size: int, entry: FileInfo) -> bool:
    """Whether a file is the start of what was saved. People shorten text, so that is an edit."""
    if not (entry.prefix_crc32 and _FIRST_PREFIX <= size < entry.size):
        return False
    with open(path, "rb") as file:
        start = file.read(4096)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
        is_text = b"\0" not in start
    except UnicodeError:
        is_text = False
    return not is_text and entry.prefix_crc32.startswith(_checksums(path)[1])


def _checksums(path: Path, offset: int = 0) -> tuple[int, str]:
    """Return the checksum from `offset` on, and those of the prefixes in hexadecimal."""
    crc, done, boundary, prefixes = 0, 0, _FIRST_PREFIX, ""
    with open(path, "rb") as file:
        file.seek(offset)
        while data := file.read(min(_READ_SIZE, boundary - done)):
            crc, done = zlib_ng.crc32(data, crc), done + len(data)
            if done == boundary:
                prefixes += f"{crc:08x}"
                boundary *= 2
    return crc, prefixes
