"""The records of a zip file: where each one's bytes start, and its checksum."""

import io
import struct
import zipfile

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError
from lowmem_ckpt.formats import limits
from lowmem_ckpt.streaming.source import Inflater, Source
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record

MAGIC = b"PK\x03\x04"
_DIRECTORY_MAGIC = b"PK\x01\x02"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, length of the name, length of the extra field
_UTF8_NAME = 0x800
_ENCRYPTED = 0x1
# Deflate cannot shrink anything further.
_MAX_DEFLATE_RATIO = 1032
# The records that torch adds to those of the tensors, with room to spare.
_OTHER_RECORDS = 64


class UnsupportedZipError(DamagedCheckpointError):
    """A zip that torch cannot read either. A user's own hook may be able to."""


def read_records(source: Source, limited: bool = True) -> dict[str, Record]:
    """Read the directory and every local header."""
    entries = _read_directory(source, limited)
    for entry in entries:
        if not 0 <= entry.header_offset < source.size:
            raise DamagedCheckpointError(f"record {entry.filename!r} lies outside the file")
        source.prefetch(entry.header_offset, _LOCAL_HEADER.size)
    records = {entry.filename: _locate(source, entry) for entry in entries}
    if len(records) < len(entries):
        raise DamagedCheckpointError("two of its records have the same name")
    return records


def first_name(source: Source) -> bytes:
    """Return what would be the name of the first record, if this is a zip."""
    header = source.read(0, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0")
    length = _LOCAL_HEADER.unpack(header)[1]
    # Two characters of text make a much larger number.
    return bytes(source.read(_LOCAL_HEADER.size, length)) if length < 1024 else b""


def first_name_in_directory(source: Source) -> str:
    """Return the name of the record that starts the file, as a zip directory at its end has it."""
    try:
        entries = _read_directory(source, limited=True)
    except CheckpointError:
        return ""
    return next((entry.filename for entry in entries if entry.header_offset == 0), "")


def read_whole(source: Source, record: Record, verify: bool) -> bytes:
    """Read a record that holds no tensor."""
    if record.size > limits.MAX_INDEX_BYTES:
        raise limits.beyond("bytes in its index", limits.MAX_INDEX_BYTES)
    if record.deflated_size is None:
        data = source.read(record.offset, record.size)
    else:
        data = bytearray(record.size)
        Inflater(source, record).read_into(memoryview(data))
    if verify and record.crc not in (None, zlib_ng.crc32(data)):
        raise DamagedRecordError(record, "fails its CRC32 checksum")
    return bytes(data)


def _read_directory(source: Source, limited: bool) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(_DirectoryFile(source, limited)) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise DamagedCheckpointError(
            f"it is cut short, or its zip directory is broken ({error})"
        ) from None


def _locate(source: Source, entry: zipfile.ZipInfo) -> Record:
    # torch writes 0 where it was told to compute no checksum.
    record = Record(entry.filename, 0, entry.file_size, entry.CRC or None)
    # Only the local header says where the data starts: it is padded, and zip tools rewrite it.
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
    header = source.read(entry.header_offset, _LOCAL_HEADER.size + len(name))
    if not header.startswith(MAGIC) or header[_LOCAL_HEADER.size :] != name or not name:
        raise DamagedRecordError(record, "has a broken header")
    _, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
    record.offset = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length

    if entry.flag_bits & _ENCRYPTED:
        raise UnsupportedZipError(f"record {record.name!r} is marked as encrypted")
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        record.deflated_size = entry.compress_size
        plausible = record.size <= entry.compress_size * _MAX_DEFLATE_RATIO
    elif entry.compress_type == zipfile.ZIP_STORED:
        plausible = record.size == entry.compress_size
    else:
        raise UnsupportedZipError(
            f"record {record.name!r} is neither stored nor deflated (method {entry.compress_type})"
        )
    if not plausible or record.offset + entry.compress_size > source.size:
        raise DamagedRecordError(record, "is cut short")
    return record


class _DirectoryFile(io.RawIOBase):
    """Shows a source to `zipfile`, and refuses a huge directory before it is parsed."""

    def __init__(self, source: Source, limited: bool) -> None:
        self._source = source
        self._limited = limited
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise zipfile.BadZipFile("an offset points before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        remaining = self._source.size - self._position
        size = remaining if size is None or size < 0 else min(size, remaining)
        if self._limited and size > limits.MAX_INDEX_BYTES:
            raise limits.beyond("bytes in its zip directory", limits.MAX_INDEX_BYTES)
        data = self._source.read(self._position, size)
        if self._limited and data.count(_DIRECTORY_MAGIC) > limits.MAX_TENSORS + _OTHER_RECORDS:
            raise limits.beyond("tensors", limits.MAX_TENSORS)
        self._position += len(data)
        return bytes(data)
