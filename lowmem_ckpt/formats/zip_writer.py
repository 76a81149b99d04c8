"""Writes a zip as torch does: stored records, aligned for mapping, each followed by its CRC."""

import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from zlib_ng import zlib_ng

from lowmem_ckpt.formats import zip_reader
from lowmem_ckpt.formats.drafts import Written
from lowmem_ckpt.storage.interface import Sink, Source
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Segment
from lowmem_ckpt.streaming.writer import combined_crc, write_segments

# A size, offset or count from these on is kept in a zip64 field.
_MAX_32, _MAX_16 = 0xFFFF_FFFF, 0xFFFF
_VERSION = 45
_FIRST_OF_1980 = 0x21
# version, flags, method, time and date
_SHARED_FIELDS = struct.pack("<5H", _VERSION, zip_reader.HAS_DESCRIPTOR, 0, 0, _FIRST_OF_1980)
# The CRC and both sizes are left to the descriptor. The lengths of name and extra field follow.
_LOCAL_START = zip_reader.MAGIC + _SHARED_FIELDS + bytes(12)
_LOCAL = struct.Struct(f"<{len(_LOCAL_START)}s2H")
# Then the CRC, both sizes, the lengths of the name and of the extra field, and the offset.
_LISTED_START = struct.pack("<4sH", b"PK\x01\x02", _VERSION) + _SHARED_FIELDS
_LISTED = struct.Struct(f"<{len(_LISTED_START)}s3I2H10xI")
_DESCRIPTOR, _LONG_DESCRIPTOR = struct.Struct("<4s3I"), struct.Struct("<4sI2Q")
_PADDINGS = [struct.pack("<2sH", b"FB", size) + b"Z" * size for size in range(zip_reader.ALIGNMENT)]
# This extra field says that the descriptor has long sizes.
_LONG_SIZES = struct.pack("<2sH16x", b"\x01\0", 16)


class ZipWriter:
    def __init__(self, records: Mapping[str, Segment]) -> None:
        self._entries: list[_Entry] = []
        self._segments: list[Segment] = []
        # Where the last data ends, and the next header starts.
        end = offset = 0
        last = None
        for name, data in records.items():
            entry = _Entry(name.encode("ascii"), offset, data, last)
            start = offset + _LOCAL.size + len(name) + len(entry.extra())
            self._entries.append(entry)
            self._segments += (Segment(entry, start - end), data)
            last, end = data, start + data.size
            offset = end + (_DESCRIPTOR if data.size < _MAX_32 else _LONG_DESCRIPTOR).size
        if last is not None:
            self._segments.append(Segment(functools.partial(_descriptor, last), offset - end))
        self._directory_offset = offset

    def resembles(self, source: Source) -> bool:
        return source.size == self._directory_offset + len(self._directory())

    def write(self, sink: Sink, options: StreamOptions) -> Written:
        write_segments(sink, self._segments, options)
        directory, offset = self._directory(), self._directory_offset
        sink.write([memoryview(directory)], offset)
        return Written(
            size=offset + len(directory),
            crc32=zlib_ng.crc32(directory, combined_crc(self._segments)),
            directory_offset=offset,
            directory_crc32=zlib_ng.crc32(directory),
        )

    def segments(self) -> list[Segment]:
        """All of it, to be written among other data."""
        return [*self._segments, Segment(lambda: bytes(self._directory()), len(self._directory()))]

    def _directory(self) -> bytearray:
        listed = bytearray()
        for entry in self._entries:
            listed += entry.in_directory()
        listed += _end(len(self._entries), self._directory_offset, len(listed))
        return listed


@dataclass(slots=True)
class _Entry:
    name: bytes
    offset: int
    data: Segment
    data_before: Segment | None

    def __call__(self) -> bytes:
        """Return all that lies between the data before and this entry's."""
        before, extra = self.data_before, self.extra()
        header = _LOCAL.pack(_LOCAL_START, len(self.name), len(extra)) + self.name + extra
        return header if before is None else _descriptor(before) + header

    def extra(self) -> bytes:
        sizes = b"" if self.data.size < _MAX_32 else _LONG_SIZES
        end = self.offset + zip_reader.LEAST_PADDED + len(self.name) + len(sizes)
        return sizes + _PADDINGS[-end % zip_reader.ALIGNMENT]

    def in_directory(self) -> bytes:
        name, size, offset, extra = self.name, self.data.size, self.offset, b""
        if size >= _MAX_32 or offset >= _MAX_32:
            extra = _zip64(*[number for number in (size, size, offset) if number >= _MAX_32])
            size, offset = min(size, _MAX_32), min(offset, _MAX_32)
        crc = self.data.crc
        fixed = _LISTED.pack(_LISTED_START, crc, size, size, len(name), len(extra), offset)
        return fixed + name + extra


def _descriptor(data: Segment) -> bytes:
    layout = _DESCRIPTOR if data.size < _MAX_32 else _LONG_DESCRIPTOR
    return layout.pack(b"PK\x07\x08", data.crc, data.size, data.size)


def _zip64(*numbers: int) -> bytes:
    return struct.pack(f"<2sH{len(numbers)}Q", b"\x01\0", 8 * len(numbers), *numbers)


def _end(count: int, offset: int, size: int) -> bytes:
    """The zip64 end record, its locator and the classic end record."""
    long = (count, count, size, offset)
    short = (min(count, _MAX_16), min(count, _MAX_16), min(size, _MAX_32), min(offset, _MAX_32))
    return b"".join(
        [
            struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, *long),
            struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1),
            struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, *short, 0),
        ]
    )
