"""Picks an optimizer's learning rate out of its file, without torch and without its index.

Parsing an index takes milliseconds, which a listing of a thousand checkpoints does not have. So
this searches the bytes for `param_groups`, and decodes only the few values that follow.
"""

import functools
import io
import itertools
import pickletools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from zlib_ng import zlib_ng

from lowmem_ckpt.formats import limits, safetensors_header, zip_reader
from lowmem_ckpt.formats.kinds import TORCH_INDEX, Kind, kind_of
from lowmem_ckpt.storage.interface import Source

_GROUPS = b"param_groups"
_RATE = "lr"
# The state of a safetensors file is JSON inside a JSON text, so its quotes are escaped.
_RATE_IN_JSON = re.compile(rb'\\"lr\\",(-?\d[\d.e+-]*)?')
# The lengths of the name and of the extra field, which come before a record's data.
_LOCAL_LENGTHS = struct.Struct("<26x2H")
_NUMPY_FLOATS = {4: "<f", 8: "<d"}
# More than the instructions of a NumPy scalar.
_SCALAR_LENGTH = 32

_Instruction = tuple[str, Any]


def learning_rate(source: Source) -> float | None:
    """Return that of the first group. None if this is no optimizer, or its rate is a tensor.

    A damaged file may raise `CheckpointError` or `ValueError`.
    """
    kind = kind_of(source)
    if kind is Kind.SAFETENSORS:
        header = safetensors_header.read_unparsed(source)
        start = header.find(b'\\"%s\\"' % _GROUPS)
        found = _RATE_IN_JSON.search(header, start) if start >= 0 else None
        safetensors_header.check_seal(header)
        return float(found[1]) if found and found[1] else None
    return _rate_in_pickle(_pickle_of(source)) if kind is Kind.TORCH else None


def _pickle_of(source: Source) -> bytes:
    for name, _, _, method, crc, _, size, offset in zip_reader.Directory(source, limited=True):
        if name.rpartition("/")[2] != TORCH_INDEX:
            continue
        header = source.read(offset, _LOCAL_LENGTHS.size)
        if method or size > limits.MAX_INDEX_BYTES or len(header) < _LOCAL_LENGTHS.size:
            # Zipped again, or odd in another way.
            return zip_reader.read_whole(source, zip_reader.read_records(source)[name], True)
        data = source.read(offset + len(header) + sum(_LOCAL_LENGTHS.unpack(header)), size)
        return bytes(data) if crc in (0, zlib_ng.crc32(data)) else b""
    return b""


def _rate_in_pickle(data: bytes) -> float | None:
    # From the end, where the groups are. A pickle spells each key out once.
    if (start := _after_text(data.rfind, _GROUPS)) is None:
        return None
    instructions = (step for step in _instructions(data, start) if not _is_bookkeeping(step[0]))
    place = functools.cache(lambda: _place_of_rate(data))
    for name, argument in instructions:
        # If the state of a parameter has the same key, the groups only refer to it.
        if argument == _RATE or (name.endswith("GET") and argument == place()):
            return _number(instructions)
    return None


def _place_of_rate(data: bytes) -> int | None:
    """Where the memo has that key."""
    first_use = _after_text(data.find, _RATE.encode())
    put, place = next(_instructions(data, first_use)) if first_use else ("", None)
    return place if put.endswith("PUT") else None


def _after_text(find: Callable[[bytes], int], text: bytes) -> int | None:
    """Return where an instruction ends that makes this text, in any pickle protocol."""
    for length in (b"X" + len(text).to_bytes(4, "little"), b"\x8c%c" % len(text)):
        if (at := find(length + text)) >= 0:
            return at + len(length + text)
    return None


def _instructions(data: bytes, start: int) -> Iterator[_Instruction]:
    file = io.BytesIO(data)
    file.seek(start)
    return ((code.name, argument) for code, argument, _ in pickletools.genops(file))


def _is_bookkeeping(name: str) -> bool:
    return name.endswith("PUT") or name in ("MEMOIZE", "FRAME")


def _number(instructions: Iterator[_Instruction]) -> float | None:
    name, argument = next(instructions, ("", ""))
    if name.startswith(("BINFLOAT", "BININT")):
        return float(argument)
    # Schedulers that compute with NumPy leave one of its scalars, whose bytes come last.
    if name == "GLOBAL" and argument.endswith("multiarray scalar"):
        arguments = [argument for _, argument in itertools.islice(instructions, _SCALAR_LENGTH)]
        if {"f4", "f8"} & set(arguments) and "<" in arguments and "latin1" in arguments:
            data = str(arguments[arguments.index("latin1") - 1]).encode("latin1")
            if len(data) in _NUMPY_FLOATS:
                return float(struct.unpack(_NUMPY_FLOATS[len(data)], data)[0])
    return None
