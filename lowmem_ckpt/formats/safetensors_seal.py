"""The checksums in a safetensors header, and whether they still apply.

A user who edits a file may pass the old `__metadata__` on, and its checksums are then stale. So
the header starts with spacing that no JSON writer reproduces. With that mark, the file is as we
wrote it, and a wrong checksum is damage. Without it, another program has written the file again.
"""

from collections.abc import Iterable

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats.safetensors_header import Header

_MARK = b'{"__metadata__" :{"lowmem_ckpt.header_crc32" :"'
_TENSOR_CRCS = "lowmem_ckpt.crc32"
_DIGITS = 8


def sealed(crcs: Iterable[int], rest: bytes) -> bytes:
    """Return a header. `rest` continues it from the next key of its metadata on."""
    listed = "".join(f"{crc:08x}" for crc in crcs)
    covered = f'","{_TENSOR_CRCS}":"{listed}",'.encode() + rest
    return _MARK + _checksum(covered) + covered


def check(text: bytes) -> None:
    """Raise if the header is ours but has changed. No flipped bit spoils both mark and checksum."""
    start = len(_MARK) + _DIGITS
    passes = text[len(_MARK) : start] == _checksum(memoryview(text)[start:])
    if passes != text.startswith(_MARK) and len(text) > start:
        raise DamagedCheckpointError("its header fails its CRC32 checksum")


def tensor_crcs(text: bytes, header: Header) -> list[int] | None:
    """Return the checksums in the order of the header, if they apply."""
    if not text.startswith(_MARK):
        return None
    listed = header.metadata.get(_TENSOR_CRCS, "")
    if len(listed) != _DIGITS * len(header.tensors) or listed.strip("0123456789abcdef"):
        raise DamagedCheckpointError("its list of checksums does not match its tensors")
    return [int(listed[at : at + _DIGITS], 16) for at in range(0, len(listed), _DIGITS)]


def _checksum(data: bytes | memoryview) -> bytes:
    return b"%08x" % zlib_ng.crc32(data)
