"""The directory at the end of a zip file.

`zipfile` takes several times as long over it, and keeps half a kilobyte for each record.
"""

import struct
from collections.abc import Iterator

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats import limits
from lowmem_ckpt.streaming.source import Source

# name, name as stored, flags, method, CRC32, size in the file, size, offset of the local header
Entry = tuple[str, bytes, int, int, int, int, int, int]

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


class Directory:
    """`limited` refuses a huge directory before it is parsed."""

    def __init__(self, source: Source, limited: bool) -> None:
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

    def __iter__(self) -> Iterator[Entry]:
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


def _read_end(source: Source) -> tuple[int, int, int]:
    """Return where the directory ends, and the size and offset that are stated for it."""
    for comment in (0, _MAX_COMMENT):
        start = max(0, source.size - _LONG_END.size - _END.size - comment)
        tail = source.read(start, source.size - start)
        last = len(tail) - _END.size
        at = tail.rfind(_END_MAGIC, max(0, last - comment), max(0, last + len(_END_MAGIC)))
        if at >= 0:
            break
    else:
        raise _broken("it has no end record")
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
