"""The records of a zip file: where each one's bytes start, and its checksum."""

import struct
import zipfile
from collections.abc import Iterator

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats import limits
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.streaming.stored import DamagedRecordError, Inflater, Record

# name, name as stored, flags, method, CRC32, size in the file, size, offset of the local header
_Listed = tuple[str, bytes, int, int, int, int, int, int]

_ENTRY = struct.Struct("<4s2xBxHH4x3I3H8xI")
_ENTRY_MAGIC = b"PK\x01\x02"
_END = struct.Struct("<4s8x2I2x")  # magic, size and offset of the directory
_END_MAGIC = b"PK\x05\x06"
_MAX_COMMENT = 0xFFFF
# The zip64 end record, with size and offset, and then its locator, with the disk and their count.
_LONG_END = struct.Struct("<4s36x2Q4sI8xI")
_LONG_END_MAGIC, _LOCATOR_MAGIC = b"PK\x06\x06", b"PK\x06\x07"
_EXTRA_HEAD = struct.Struct("<2H")
_ZIP64_FIELD = 1
_IN_ZIP64_FIELD = 0xFFFF_FFFF
_NEWEST_VERSION = 63
_UTF8_NAME = 0x800
# The records that torch adds to those of the tensors, with room to spare.
_OTHER_RECORDS = 64

MAGIC = b"PK\x03\x04"
# torch pads each local header, so that the data starts at a multiple of this.
ALIGNMENT = 64
HAS_DESCRIPTOR = 0x8
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, length of the name, length of the extra field
# A local header without its name. The padding is an extra field, with four bytes of its own.
LEAST_PADDED = _LOCAL_HEADER.size + 4
_DESCRIPTOR_SIZE = 16
_ENCRYPTED = 0x1
# Deflate cannot shrink anything further.
_MAX_DEFLATE_RATIO = 1032
# How many local headers are read, evenly spread, even if all offsets follow from the directory.
_SAMPLES = 32
# Local headers within this many bytes are read in one call.
_NEIGHBOURHOOD = 16 * 1024

# The offset of a local header, the name that it must have, and the record behind it.
_Header = tuple[int, bytes, Record]


class Directory:
    """The list of records at the end of a zip. `limited` refuses a huge one before it is parsed.

    `zipfile` takes several times as long over it, and keeps half a kilobyte for each record.
    """

    def __init__(self, source: Source, limited: bool) -> None:
        limited = limited and not limits.are_lifted()
        end, size, stated_offset = _read_end(source)
        self.offset = end - size
        if self.offset < 0:
            raise _broken("it would start before the file")
        if limited and size > limits.MAX_INDEX_BYTES:
            raise limits.beyond("bytes in its zip directory", limits.MAX_INDEX_BYTES)
        # A zip may have been appended to something else, from whose end its offsets count.
        self._shift = self.offset - stated_offset
        self._data = bytes(source.read(self.offset, size))
        # Never too low, and too high only if a name or a number looks like the start of an entry.
        self.rough_count = self._data.count(_ENTRY_MAGIC)
        if limited and self.rough_count > limits.MAX_TENSORS + _OTHER_RECORDS:
            raise limits.beyond("tensors", limits.MAX_TENSORS)

    def __iter__(self) -> Iterator[_Listed]:
        data, shift, unpack, fixed = self._data, self._shift, _ENTRY.unpack_from, _ENTRY.size
        position, length = 0, len(data)
        try:
            while position < length:
                magic, version, flags, method, crc, packed, size, named, extra, comment, offset = (
                    unpack(data, position)
                )
                if magic != _ENTRY_MAGIC or version > _NEWEST_VERSION:
                    raise ValueError("an entry is of no known kind")
                start = position + fixed
                position = start + named
                raw = data[start:position]
                if extra:
                    fields = data[position : position + extra]
                    size, packed, offset = _widened(fields, (size, packed, offset))
                position += extra + comment
                name = raw.decode() if flags & _UTF8_NAME or raw.isascii() else raw.decode("cp437")
                yield name, raw, flags, method, crc, packed, size, offset + shift
        except (ValueError, struct.error) as error:
            raise _broken(error) from None


def _find_end(source: Source) -> tuple[int, bytearray, int] | None:
    """Return the offset and the bytes of the file's tail, and where the end record is in that."""
    for comment in (0, _MAX_COMMENT):
        start = max(0, source.size - _LONG_END.size - _END.size - comment)
        tail = source.read(start, source.size - start)
        last = len(tail) - _END.size
        at = tail.rfind(_END_MAGIC, max(0, last - comment), max(0, last + len(_END_MAGIC)))
        if at >= 0:
            return start, tail, at
    return None


def _read_end(source: Source) -> tuple[int, int, int]:
    """Return where the directory ends, and the size and offset that are stated for it."""
    if not (found := _find_end(source)):
        raise _broken("it has no end record")
    start, tail, at = found
    if at >= _LONG_END.size:
        magic, size, offset, locator, disk, disks = _LONG_END.unpack_from(tail, at - _LONG_END.size)
        if locator == _LOCATOR_MAGIC and (disk or disks > 1):
            raise _broken("it spans several disks")
        if (magic, locator) == (_LONG_END_MAGIC, _LOCATOR_MAGIC):
            return start + at - _LONG_END.size, size, offset
    _, size, offset = _END.unpack_from(tail, at)
    return start + at, size, offset


def _widened(fields: bytes, numbers: tuple[int, ...]) -> tuple[int, ...]:
    """Replace the numbers that had no room in an entry with those from its extra fields."""
    position = 0
    while position + _EXTRA_HEAD.size <= len(fields):
        kind, length = _EXTRA_HEAD.unpack_from(fields, position)
        start = position + _EXTRA_HEAD.size
        position = start + length
        if position > len(fields):
            raise ValueError("an extra field is cut short")
        if kind == _ZIP64_FIELD:
            count = numbers.count(_IN_ZIP64_FIELD)
            wide = iter(struct.unpack_from(f"<{count}Q", fields[start:position]))
            numbers = tuple([next(wide) if n == _IN_ZIP64_FIELD else n for n in numbers])
    return numbers


def _broken(cause: object) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"it is cut short, or its zip directory is broken ({cause})")


class UnsupportedZipError(DamagedCheckpointError):
    """A zip that torch cannot read either. A user's own hook may be able to."""


def read_records(source: Source, limited: bool = True, derive: bool = False) -> dict[str, Record]:
    """Read the directory and the local headers, which say where the data starts.

    `derive` is for a caller that will compare the data with its checksums. It leaves a header
    unread where torch's padding would make the record end just where the next one starts.
    """
    directory = Directory(source, limited)
    samples = 1 if source.is_remote else _SAMPLES
    spacing = -(-directory.rough_count // samples) if derive else 1
    records: dict[str, Record] = {}
    unread: list[_Header] = []
    derived: list[tuple[Record, int]] = []
    # Equal sizes share one object.
    sizes: dict[int, int] = {}
    last: _Header | None = None
    last_end = 0
    for number, (name, raw, flags, method, crc, packed, size, offset) in enumerate(directory):
        if last and offset != last_end:
            unread.append(last)
        if name in records:
            raise DamagedCheckpointError("two of its records have the same name")
        if not 0 <= offset < source.size:
            raise DamagedCheckpointError(f"record {name!r} lies outside the file")
        start = offset + LEAST_PADDED + len(raw)
        start += -start % ALIGNMENT
        # torch writes 0 where it was told to compute no checksum.
        record = records[name] = Record(name, start, sizes.setdefault(size, size), crc or None)
        if method or packed != size or flags & _ENCRYPTED:
            _note_packing(record, flags, method, packed)
        elif crc and flags & HAS_DESCRIPTOR:
            last, last_end = (offset, raw, record), start + size + _DESCRIPTOR_SIZE
            if number % spacing and last_end < directory.offset:
                continue
            derived.append((record, start))
        last = None
        unread.append((offset, raw, record))
    _locate(source, [*unread, last] if last else unread)
    if derive and any(record.offset != start for record, start in derived):
        return read_records(source, limited)  # It only looks like torch's layout.
    return records


def first_name(source: Source) -> bytes:
    """Return what would be the name of the first record, if this is a zip."""
    header = source.read(0, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0")
    length = _LOCAL_HEADER.unpack(header)[1]
    # Two characters of text make a much larger number.
    return bytes(source.read(_LOCAL_HEADER.size, length)) if length < 1024 else b""


def has_end(source: Source) -> bool:
    return _find_end(source) is not None


def read_whole(source: Source, record: Record, verify: bool) -> bytes:
    """Read a record that holds no tensor."""
    if record.size > limits.MAX_INDEX_BYTES and not limits.are_lifted():
        raise limits.beyond("bytes in its index", limits.MAX_INDEX_BYTES)
    if record.deflated_size is None:
        data = source.read(record.offset, record.size)
    else:
        data = bytearray(record.size)
        Inflater(source, record).read_into(memoryview(data))
    if verify and record.crc not in (None, zlib_ng.crc32(data)):
        raise DamagedRecordError(record, "fails its CRC32 checksum")
    return bytes(data)


def _note_packing(record: Record, flags: int, method: int, packed: int) -> None:
    """Accept a deflated record, and raise for any other that is not plainly stored."""
    if flags & _ENCRYPTED:
        raise UnsupportedZipError(f"record {record.name!r} is marked as encrypted")
    if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedZipError(
            f"record {record.name!r} is neither stored nor deflated (method {method})"
        )
    if method == zipfile.ZIP_STORED or record.size > packed * _MAX_DEFLATE_RATIO:
        raise DamagedRecordError(record, "is cut short")
    record.deflated_size = packed


def _locate(source: Source, headers: list[_Header]) -> None:
    """Set the offset of each record from its local header."""
    groups = list(_neighbours(headers))
    for start, end, _ in groups[1:]:
        source.prefetch(start, end - start)
    for start, end, group in groups:
        data = source.read(start, end - start)
        for offset, name, record in group:
            at = offset - start + _LOCAL_HEADER.size
            if not (name and data.startswith(name, at) and data.startswith(MAGIC, offset - start)):
                raise DamagedRecordError(record, "has a broken header")
            _, name_length, extra_length = _LOCAL_HEADER.unpack_from(data, offset - start)
            record.offset = start + at + name_length + extra_length
            packed = record.size if record.deflated_size is None else record.deflated_size
            if record.offset + packed > source.size:
                raise DamagedRecordError(record, "is cut short")


def _neighbours(headers: list[_Header]) -> Iterator[tuple[int, int, list[_Header]]]:
    """Group headers, with the range of the file that holds each group."""
    group: list[_Header] = []
    start = end = 0
    for header in headers:
        offset = header[0]
        if group and not end <= offset < start + _NEIGHBOURHOOD:
            yield start, end, group
            group = []
        if not group:
            start = offset
        group.append(header)
        end = offset + _LOCAL_HEADER.size + len(header[1])
    if group:
        yield start, end, group
