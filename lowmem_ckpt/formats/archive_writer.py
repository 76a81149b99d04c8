"""Writes a zip as torch does: stored records, each aligned so that it can be mapped."""

import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt.formats import archive
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.sink import Sink
from lowmem_ckpt.streaming.writer import Run, write_runs

_ALIGNMENT = 64
# A size, offset or count from these on is kept in a zip64 field.
_MAX_32, _MAX_16 = 0xFFFF_FFFF, 0xFFFF
_VERSION = 45
_FIRST_OF_1980 = 0x21
# version, flags, method, time, date, CRC, both sizes, lengths of the name and of the extra field
_SHARED_FIELDS = struct.Struct("<5H3I2H")
_LOCAL_SIZE = len(archive.MAGIC) + _SHARED_FIELDS.size
_EXTRA_HEAD = struct.Struct("<2sH")


@dataclass(frozen=True)
class Written:
    size: int
    crc32: int
    directory_offset: int
    directory_crc32: int


def write_archive(
    sink: Sink, records: Mapping[str, memoryview | torch.Tensor], options: StreamOptions
) -> Written:
    runs, offset = [], 0
    for name, data in records.items():
        extra = _zip64(len(data), len(data)) if len(data) >= _MAX_32 else b""
        padding = -(offset + _LOCAL_SIZE + len(name) + len(extra) + _EXTRA_HEAD.size) % _ALIGNMENT
        extra += _EXTRA_HEAD.pack(b"FB", padding) + b"Z" * padding
        header = functools.partial(_local_header, name.encode("ascii"), len(data), extra)
        runs.append(Run(data, offset, _LOCAL_SIZE + len(name) + len(extra), header))
        offset += runs[-1].header_size + len(data)
    write_runs(sink, runs, options)

    entries = b"".join(_directory_entry(name, run) for name, run in zip(records, runs, strict=True))
    directory = entries + _end(len(runs), offset, len(entries))
    sink.write([memoryview(directory)], offset)
    crc = 0
    for run in runs:
        crc = zlib_ng.crc32_combine(zlib_ng.crc32(run.header(run.crc), crc), run.crc, len(run.data))
    return Written(
        offset + len(directory), zlib_ng.crc32(directory, crc), offset, zlib_ng.crc32(directory)
    )


def _zip64(*numbers: int) -> bytes:
    return _EXTRA_HEAD.pack(b"\x01\0", 8 * len(numbers)) + struct.pack(
        f"<{len(numbers)}Q", *numbers
    )


def _shared_fields(name: bytes, size: int, extra: bytes, crc: int) -> bytes:
    size = min(size, _MAX_32)
    return _SHARED_FIELDS.pack(
        _VERSION, 0, 0, 0, _FIRST_OF_1980, crc, size, size, len(name), len(extra)
    )


def _local_header(name: bytes, size: int, extra: bytes, crc: int) -> bytes:
    return archive.MAGIC + _shared_fields(name, size, extra, crc) + name + extra


def _directory_entry(name: str, run: Run) -> bytes:
    size, encoded = len(run.data), name.encode("ascii")
    large = [number for number in (size, size, run.header_offset) if number >= _MAX_32]
    extra = _zip64(*large) if large else b""
    return b"".join(
        [
            struct.pack("<4sH", b"PK\x01\x02", _VERSION),
            _shared_fields(encoded, size, extra, run.crc),
            struct.pack("<3H2I", 0, 0, 0, 0, min(run.header_offset, _MAX_32)),
            encoded,
            extra,
        ]
    )


def _end(count: int, offset: int, size: int) -> bytes:
    """The zip64 end record, its locator and the classic end record."""
    few = min(count, _MAX_16)
    return b"".join(
        [
            struct.pack(
                "<4sQ2H2I4Q",
                b"PK\x06\x06",
                44,
                _VERSION,
                _VERSION,
                0,
                0,
                count,
                count,
                size,
                offset,
            ),
            struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1),
            struct.pack(
                "<4s4H2IH",
                b"PK\x05\x06",
                0,
                0,
                few,
                few,
                min(size, _MAX_32),
                min(offset, _MAX_32),
                0,
            ),
        ]
    )
