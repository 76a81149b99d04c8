"""`MANIFEST.json`: the format version, and each file's size and checksum at the time of saving."""

import codecs
import contextlib
import enum
import json
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from lowmem_ckpt import storage
from lowmem_ckpt.storage.interface import START_SIZE, Source
from lowmem_ckpt.store import flaws
from lowmem_ckpt.store.flaws import Flaw

FILE_NAME = "MANIFEST.json"
FORMAT_VERSION = 2

_FIRST_PREFIX = 16
# The coarsest file times in use. An edit right after a save must not get the file's own time.
_CLOCK_TICK_NS = 2_000_000_000


class FileInfo(NamedTuple):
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

    @property
    def needs_version_2(self) -> bool:
        return (self.header_size, self.link_inode, self.partial) != (None, None, None)


class Manifest(NamedTuple):
    version: int
    # By the path inside the folder. Empty in a version that this release does not know.
    files: dict[str, FileInfo]
    # Beside `files`, where releases that know nothing of them pass them over.
    flaws: Sequence[Flaw] = ()

    def encode(self) -> bytes:
        files = {
            name: {key: value for key, value in info._asdict().items() if value is not None}
            for name, info in self.files.items()
        }
        content = {"format_version": self.version, "files": files, "crc32": _own_crc32(files)}
        if self.flaws:
            content["flaws"] = flaws.encode(self.flaws)
        return json.dumps(content, indent=1).encode() + b"\n"


def decode(data: bytes, is_ours: bool) -> Manifest | None:
    """Return None if it cannot be read. Outside a checkpoint, it may be another program's."""
    with contextlib.suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        content = json.loads(data)
        if (version := content["format_version"]) > FORMAT_VERSION:
            return Manifest(version, {}) if is_ours or "crc32" in content else None
        files = content["files"]
        # A flipped digit in here must not condemn a file that is whole.
        if content["crc32"] == _own_crc32(files):
            infos = {name: FileInfo(**info) for name, info in files.items()}
            return Manifest(version, infos, flaws.decode(content.get("flaws", ())))
    return None


def _own_crc32(files: object) -> int:
    return zlib_ng.crc32(json.dumps(files).encode())


def write(
    folder: Path,
    known: Mapping[Path, FileInfo],
    notes: Mapping[Path, Mapping[str, Any]],
    found: Sequence[Flaw] = (),
) -> None:
    """Describe all files below `folder`. Those that are not `known` are read."""
    # One that is known may be yet to come.
    files = {path.relative_to(folder).as_posix(): info for path, info in known.items()}
    # On a mount of a bucket, to set a file's time is to copy it.
    sets_times = storage.at(folder).is_like_a_disk(folder)
    for path, listed in list(storage.walk(folder)):
        if path in known or (not listed.is_link and storage.is_file(path)):
            info = (known.get(path) or _describe(path, sets_times))._replace(**notes.get(path, {}))
            files[path.relative_to(folder).as_posix()] = info
    # The lowest version that will do, so that older releases read it.
    version = 2 if any(info.needs_version_2 for info in files.values()) else 1
    storage.write(
        folder / FILE_NAME, Manifest(version, dict(sorted(files.items())), found).encode()
    )


def _describe(path: Path, sets_time: bool) -> FileInfo:
    place, mtime_ns = storage.at(path), None
    # A hard link is somebody else's file too.
    if sets_time and (before := place.status(path)).links == 1:
        with contextlib.suppress(PermissionError), storage.if_supported():
            place.set_mtime(path, before.mtime_ns - _CLOCK_TICK_NS)
            # Some mounts accept a time and ignore it.
            if (after := place.status(path).mtime_ns) != before.mtime_ns:
                mtime_ns = after
    with place.open(path) as source:
        return describe(source)._replace(mtime_ns=mtime_ns)


def describe(source: Source) -> FileInfo:
    crc, prefixes = _checksums(source)
    return FileInfo(source.size, crc, prefix_crc32=prefixes or None)


class Change(enum.Enum):
    """How a file differs from its manifest. The value is the cause, where that is damage."""

    NONE = None
    EDITED = ""
    CUT = "it is cut short"
    DECAYED = "it fails its checksum, though nothing has written to it"
    CHANGED_LINK = "it is a link that checkpoints share, and has been written to"


def compare(source: Source, info: FileInfo | None) -> Change:
    """Of a file of tensors, this reads only the part that lists the other checksums."""
    if info is None or (source.size == info.size and _has_same_checksum(source, info)):
        return Change.NONE
    status = source.status
    if is_cut(source, info):
        return Change.CUT
    if (status.size, status.mtime_ns) == (info.size, info.mtime_ns) or source.crc32 == info.crc32:
        return Change.DECAYED
    # A file that was put in the place of a link is writable, and has one name.
    signs = status.inode == info.link_inode, not status.mode & stat.S_IWUSR
    is_still_the_link = any(signs) if status.links > 1 else all(signs)
    return Change.CHANGED_LINK if is_still_the_link else Change.EDITED


def _has_same_checksum(source: Source, info: FileInfo) -> bool:
    if info.directory_offset is not None:
        return crc32_of(source, info.directory_offset) == info.directory_crc32
    if info.header_size is not None:
        return crc32_of(source, 0, info.header_size) == info.header_crc32
    return crc32_of(source) == info.crc32


def is_cut(source: Source, info: FileInfo) -> bool:
    """Whether a file is the start of what was saved. People shorten text, so that is an edit."""
    if not (info.prefix_crc32 and _FIRST_PREFIX <= source.size < info.size):
        return False
    start = source.read(0, START_SIZE)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
        is_text = b"\0" not in start
    except UnicodeError:
        is_text = False
    return not is_text and info.prefix_crc32.startswith(_checksums(source)[1])


def could_be_start(source: Source, info: FileInfo) -> bool:
    """Whether text lacks more than its last line break, and has not changed as far as is known."""
    return source.size < info.size - 1 and (info.prefix_crc32 or "").startswith(
        _checksums(source)[1]
    )


def crc32_of(source: Source, start: int = 0, end: int | None = None, crc: int = 0) -> int:
    for block in source.blocks(start, end):
        crc = zlib_ng.crc32(block, crc)
    return crc


def _checksums(source: Source) -> tuple[int, str]:
    """Return the checksum, and those of the prefixes in hexadecimal."""
    crc, done, boundary, prefixes = 0, 0, _FIRST_PREFIX, ""
    while boundary <= source.size:
        crc, done, boundary = crc32_of(source, done, boundary, crc), boundary, 2 * boundary
        prefixes += f"{crc:08x}"
    return crc32_of(source, done, None, crc), prefixes
