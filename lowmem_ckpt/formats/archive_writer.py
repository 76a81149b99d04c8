"""Writes a zip as torch does: stored records, aligned for mapping, each followed by its CRC."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from zlib_ng import zlib_ng

from lowmem_ckpt.formats import archive
from lowmem_ckpt.formats.layout import Written
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Segment
from lowmem_ckpt.streaming.sink import Destination
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.writer import combined_crc, write_segments

_ALIGNMENT = 64
# A size, offset or count from these on is kept in a zip64 field.
_MAX_32, _MAX_16 = 0xFFFF_FFFF, 0xFFFF
_VERSION = 45
_HAS_DESCRIPTOR = 0x8
_FIRST_OF_1980 = 0x21
# version, flags, method, time, date, CRC, both sizes, lengths of the name and of the extra field
_SHARED_FIELDS = struct.Struct("<5H3I2H")
_LOCAL_SIZE = len(archive.MAGIC) + _SHARED_FIELDS.size
_EXTRA_HEAD = struct.Struct("<2sH")


class Archive:
    def __init__(self, records: Mapping[str, Segment]) -> None:
        self._entries: list[_Entry] = []
        self._segments: list[Segment] = []
        offset = 0
        for name, data in records.items():
            entry = _Entry(name.encode("ascii"), offset, data)
            header, descriptor_size = entry.local_header(), len(entry.descriptor())
            self._entries.append(entry)
            self._segments += (
                Segment(header, len(header)),
                data,
                Segment(entry.descriptor, descriptor_size),
            )
            offset += len(header) + data.size + descriptor_size
        self._directory_offset = offset

    def resembles(self, source: Source) -> bool:
        return source.size == self._directory_offset + len(self._directory())

    def write(self, sink: Destination, options: StreamOptions) -> Written:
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
        return [*self._segments, Segment(self._directory, len(self._directory()))]

    def _directory(self) -> bytes:
        listed = b"".join(entry.in_directory() for entry in self._entries)
        return listed + _end(len(self._entries), self._directory_offset, len(listed))


@dataclass(slots=True)
class _Entry:
    name: bytes
    offset: int
    data: Segment

    def local_header(self) -> bytes:
        # The field says that the descriptor has long sizes.
        extra = _zip64(0, 0) if self.data.size >= _MAX_32 else b""
        end = self.offset + _LOCAL_SIZE + len(self.name) + len(extra) + _EXTRA_HEAD.size
        padding = -end % _ALIGNMENT
        extra += _EXTRA_HEAD.pack(b"FB", padding) + b"Z" * padding
        return archive.MAGIC + self._shared_fields(0, 0, extra) + self.name + extra

    def descriptor(self) -> bytes:
        size = self.data.size
        layout = "<4sI2Q" if size >= _MAX_32 else "<4s3I"
        return struct.pack(layout, b"PK\x07\x08", self.data.crc, size, size)

    def in_directory(self) -> bytes:
        size = self.data.size
        large = [number for number in (size, size, self.offset) if number >= _MAX_32]
        extra = _zip64(*large) if large else b""
        return b"".join(
            [
                struct.pack("<4sH", b"PK\x01\x02", _VERSION),
                self._shared_fields(self.data.crc, min(size, _MAX_32), extra),
                struct.pack("<3H2I", 0, 0, 0, 0, min(self.offset, _MAX_32)),
                self.name,
                extra,
            ]
        )

    def _shared_fields(self, crc: int, size: int, extra: bytes) -> bytes:
        constant = (_VERSION, _HAS_DESCRIPTOR, 0, 0, _FIRST_OF_1980)
        return _SHARED_FIELDS.pack(*constant, crc, size, size, len(self.name), len(extra))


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
