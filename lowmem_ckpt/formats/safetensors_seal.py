"""The checksums in a safetensors header, and whether they still apply.

A user who edits a file may pass the old `__metadata__` on, and its checksums are then stale. So
the header starts with spacing that no JSON writer reproduces. With that mark, the file is as we
wrote it, and a wrong checksum is damage. Without it, another program has written the file again.
"""

import struct
from collections.abc import Sequence

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats.safetensors_header import Header

_MARK = b'{"__metadata__" :{"lowmem_ckpt.header_crc32" :"'
_TENSOR_CRCS = "lowmem_ckpt.crc32"
_DIGITS = 8


def seal(crcs: Sequence[int], rest: bytes | bytearray) -> bytes:
    """Return the start of a header. `rest` continues it from the next key of its metadata on."""
    listed = struct.pack(f">{len(crcs)}I", *crcs).hex()
    covered = f'","{_TENSOR_CRCS}":"{listed}",'.encode()
    return _MARK + _checksum(rest, zlib_ng.crc32(covered)) + covered


def sealed_size(count: int, rest: bytes | bytearray) -> int:
    """The length of a header with the checksums of `count` tensors."""
    return len(seal([], b"")) + _DIGITS * count + len(rest)


def check(text: bytes | bytearray) -> None:
    """Raise if the header is ours but has changed. No flipped bit spoils both mark and checksum."""
    start = len(_MARK) + _DIGITS
    passes = text[len(_MARK) : start] == _checksum(memoryview(text)[start:])
    if passes != text.startswith(_MARK) and len(text) > start:
        raise DamagedCheckpointError("its header fails its CRC32 checksum")


def tensor_crcs(text: bytes | bytearray, header: Header) -> tuple[int, ...] | None:
    """Return the checksums in the order of the header, if they apply."""
    if not text.startswith(_MARK):
        return None
    listed = header.metadata.get(_TENSOR_CRCS, "")
    if len(listed) != _DIGITS * len(header.tensors) or listed.strip("0123456789abcdef"):
        raise DamagedCheckpointError("its list of checksums does not match its tensors")
    return struct.unpack(f">{len(header.tensors)}I", bytes.fromhex(listed))


def _checksum(data: bytes | bytearray | memoryview, crc: int = 0) -> bytes:
    return b"%08x" % zlib_ng.crc32(data, crc)
