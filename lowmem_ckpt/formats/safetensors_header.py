"""The header of a safetensors file: eight bytes of length, then JSON. This needs no torch.

Whatever the `safetensors` library refuses is refused here, and so are repeated keys.
"""

import json
import math
import operator
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats import limits
from lowmem_ckpt.storage.interface import Source

LENGTH = struct.Struct("<Q")
MAX_BYTES = 100_000_000
METADATA = "__metadata__"
# The format's name for each dtype, with its bits and torch's name.
DTYPES = {
    "BOOL": (8, "bool"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, ""),
    "F6_E3M2": (6, ""),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "BF16": (16, "bfloat16"),
    "C64": (64, "complex64"),
    **{f"F{bits}": (bits, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": (bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# No text and no file of torch's starts like this.
START = re.compile(rb'.{4}\0{4}[ \t\n\r]*\{[ \t\n\r]*("|\}|\Z)', re.DOTALL)

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_MAX_UINT64 = 2**64 - 1
_FIELDS = 3
_are_integers = frozenset([int]).issuperset
# Twice as fast as calling a NamedTuple.
_new_tuple = tuple.__new__


_MARK = b'{"__metadata__" :{"lowmem_ckpt.header_crc32" :"'
_TENSOR_CRCS = "lowmem_ckpt.crc32"
_DIGITS = 8


class Described(NamedTuple):
    """`start` and `end` count from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


@dataclass
class Header:
    tensors: dict[str, Described]
    metadata: dict[str, str]


def read_unparsed(source: Source) -> bytes | bytearray:
    if source.size < LENGTH.size:
        raise DamagedCheckpointError("it is cut short")
    (length,) = LENGTH.unpack(source.read(0, LENGTH.size))
    if length > MAX_BYTES:
        raise DamagedCheckpointError(
            f"its header has {length:,} bytes, and safetensors allows {MAX_BYTES:,}"
        )
    if LENGTH.size + length > source.size:
        raise DamagedCheckpointError("it is cut short")
    return source.read(LENGTH.size, length)


def parse(text: bytes | bytearray, file_size: int) -> Header:
    try:
        content = _parse_json(text)
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"its header is not valid JSON ({error})") from None
    if type(content) is not dict:
        raise DamagedCheckpointError("its header is not a JSON object")
    metadata = content.pop(METADATA, None)
    metadata = {} if metadata is None else metadata
    if type(metadata) is not dict or any(type(value) is not str for value in metadata.values()):
        raise DamagedCheckpointError(f"its {METADATA} does not map text to text")
    tensors = content
    for name, fields in content.items():
        if type(fields) is not Described:
            tensors[name] = _entry(name, fields)
    surplus = file_size - LENGTH.size - len(text) - _data_size(tensors)
    if surplus < 0:
        raise DamagedCheckpointError("it is cut short")
    if surplus:
        raise DamagedCheckpointError(f"it has {surplus:,} bytes after its last tensor")
    return Header(tensors, metadata)


def _parse_json(text: bytes | bytearray) -> Any:
    content = json.loads(
        text.decode(),
        object_pairs_hook=_Objects().make,
        parse_constant=_finite,
        parse_float=_finite,
        parse_int=_integer if b"-0" in text else None,
    )
    if b"\\u" in text and _SURROGATE.search(text):  # Half of a pair fails here.
        json.dumps(content, ensure_ascii=False).encode()
    return content


class _Objects:
    """Makes the usual entry a `Described` as soon as it is parsed, which takes far less room."""

    def __init__(self) -> None:
        # The checked entry for each dtype and shape.
        self._first: dict[tuple[Any, ...], Described] = {}

    def make(self, pairs: list[tuple[str, Any]]) -> dict[str, Any] | Described:
        content = dict(pairs)
        if len(content) < len(pairs):
            raise ValueError("a key occurs twice")
        if len(content) != _FIELDS:
            return content
        try:
            shape, (start, end) = content["shape"], content["data_offsets"]
            # To Python, 1.0 and true are equal to 1.
            if type(shape) is list and _are_integers(map(type, (start, end, *shape))):
                form = content["dtype"], end - start, *shape
                first = self._first.get(form) or self._first.setdefault(form, _entry("", content))
                if start >= 0 and end <= _MAX_UINT64:
                    return _new_tuple(Described, (first[0], first[1], start, end))
        except (DamagedCheckpointError, KeyError, TypeError, ValueError):
            pass  # If it is an entry at all, it is refused once its name is known.
        return content


def _integer(digits: str) -> int | float:
    return -0.0 if digits == "-0" else int(digits)


def _finite(number: str) -> float:
    if not math.isfinite(float(number)):
        raise ValueError(f"{number[:20]} is out of range")
    return float(number)


def _entry(name: str, fields: Any) -> Described:
    try:
        dtype, shape, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        is_valid = type(dtype) is str and type(shape) is list
        for number in (*shape, start, end):
            is_valid = is_valid and type(number) is int and 0 <= number <= _MAX_UINT64
    except (KeyError, TypeError, ValueError):
        is_valid = False
    if not is_valid or (len(fields) > _FIELDS and not _can_be_ignored(fields)):
        raise DamagedCheckpointError(f"the entry of {name!r} in its header is not well formed")
    if dtype not in DTYPES:
        raise DamagedCheckpointError(f"{name!r} has the unknown dtype {dtype!r}")
    bits = 1
    for factor in (*shape, DTYPES[dtype][0]):
        bits *= factor
        if bits > _MAX_UINT64:
            raise DamagedCheckpointError(f"{name!r} has an impossible shape")
    if bits != 8 * (end - start):
        raise DamagedCheckpointError(
            f"{name!r} has {end - start:,} bytes, which is wrong for {dtype} of shape {shape}"
        )
    return Described(dtype, tuple(shape), start, end)


def _can_be_ignored(value: Any, depth: int = 0) -> bool:
    """Further fields mean nothing, but the library still has to parse them."""
    if type(value) is Described:  # It only looks like one, and had two levels.
        return depth + 1 < limits.MAX_NESTING
    if type(value) in (dict, list):
        items = value.values() if type(value) is dict else value
        return depth < limits.MAX_NESTING and all(_can_be_ignored(v, depth + 1) for v in items)
    return type(value) is not int or abs(value) < 1e308


def _data_size(tensors: dict[str, Described]) -> int:
    position = 0
    # Writers list them in this order, which then takes no time to sort.
    for entry in sorted(tensors.values(), key=operator.itemgetter(2, 3)):
        _, _, start, end = entry
        if start != position:
            name = next(name for name in tensors if tensors[name] is entry)
            fault = "overlaps another tensor" if start < position else "comes after a hole"
            raise DamagedCheckpointError(f"the data of {name!r} {fault}")
        position = end
    return position


def seal(crcs: Sequence[int], rest: bytes | bytearray) -> bytes:
    """Return the start of a header. `rest` continues it from the next key of its metadata on.

    A user who edits a file may pass the old `__metadata__` on, and its checksums are then stale. So
    the header starts with spacing that no JSON writer reproduces. With that mark, the file is as we
    wrote it, and a wrong checksum is damage. Without it, another program has written the file
    again.
    """
    listed = struct.pack(f">{len(crcs)}I", *crcs).hex()
    covered = f'","{_TENSOR_CRCS}":"{listed}",'.encode()
    return _MARK + _checksum(rest, zlib_ng.crc32(covered)) + covered


def sealed_size(count: int, rest: bytes | bytearray) -> int:
    """The length of a header with the checksums of `count` tensors."""
    return len(seal([], b"")) + _DIGITS * count + len(rest)


def check_seal(text: bytes | bytearray) -> None:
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
