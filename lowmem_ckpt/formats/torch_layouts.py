"""The two layouts that `torch.save` has written: a zip since torch 1.6, and pickles before."""

import pickle
import struct
import sys
from typing import Any

import torch

from lowmem_ckpt.errors import DamagedCheckpointError
from lowmem_ckpt.formats import archive, limits, pickle_machine
from lowmem_ckpt.formats.torch_pickle import TorchVocabulary
from lowmem_ckpt.formats.tree import Contents, share_versions
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record

_INDEX = "data.pkl"
_OLD_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:-1]
_OLD_COUNT = struct.Struct("<q")


def is_zip(source: Source) -> bool:
    return source.read(0, len(archive.MAGIC)) == archive.MAGIC


def starts_with_index(source: Source) -> bool:
    """Whether torch wrote this zip. The answer survives damage to its start or to its end."""
    if archive.first_name(source).endswith(f"/{_INDEX}".encode()):
        return True
    return archive.first_name_in_directory(source).endswith(f"/{_INDEX}")


def is_old_format(source: Source) -> bool:
    # Newer pickle protocols put a frame header before the number.
    return _OLD_MAGIC in source.read(0, 32)


def is_torch_file(source: Source) -> bool:
    return is_zip(source) or starts_with_index(source) or is_old_format(source)


def read_contents(source: Source, verify: bool) -> Contents:
    """Read a file's structure, and none of its tensor data."""
    if is_zip(source):
        index, used = _read_zip(source, verify)
        share_versions(index)
        # Only now, when the pickle and the names of the records have made room.
        return Contents(index, list(dict.fromkeys(used)))
    if is_old_format(source):
        return _read_old_format(source)
    if source.size == 0:
        raise DamagedCheckpointError("it is empty")
    start = bytes(source.read(0, 24))
    raise DamagedCheckpointError(
        f"it starts with {start!r}, as no file from torch.save or safetensors does"
    )


def _read_zip(source: Source, verify: bool) -> tuple[Any, list[Record]]:
    """Return the index, and the record of each of its storages."""
    records = archive.read_records(source, derive=verify)
    ending = f"/{_INDEX}"
    indexes = [name for name in records if name.endswith(ending) or name == _INDEX]
    if len(indexes) != 1:
        raise DamagedCheckpointError(f"it is a zip with {len(indexes)} records named {_INDEX}")
    folder = indexes[0].removesuffix(_INDEX)
    byteorder = b"little"
    if marker := records.get(f"{folder}byteorder"):
        byteorder = archive.read_whole(source, marker, verify)
        if byteorder not in (b"little", b"big"):
            raise DamagedRecordError(marker, "names no byte order")
    used: list[Record] = []

    def find_record(key: str, size: int) -> Record:
        record = records.get(f"{folder}data/{key}")
        if record is None:
            raise DamagedCheckpointError(f"record {f'{folder}data/{key}'!r} is missing")
        if record.size != size:
            raise DamagedRecordError(record, f"has {record.size} bytes instead of {size}")
        used.append(record)
        return record

    vocabulary = TorchVocabulary(find_record, swapped=byteorder.decode() != sys.byteorder)
    pickled = archive.read_whole(source, records[indexes[0]], verify)
    index, _ = pickle_machine.parse(pickled, 0, vocabulary, vocabulary.learn)
    return index, used


def _read_old_format(source: Source) -> Contents:
    # Nothing says how long the pickles are, so try with more and more of the file.
    size = 64 * 1024
    while True:
        try:
            return _parse_old_format(source, bytes(source.read(0, size)))
        except pickle_machine.PickleEndsEarlyError:
            if size >= source.size:
                raise
            if size >= limits.MAX_INDEX_BYTES:
                raise limits.beyond("bytes in its index", limits.MAX_INDEX_BYTES) from None
            size *= 4


def _parse_old_format(source: Source, head: bytes) -> Contents:
    """Five pickles, then each storage as its number of elements and its bytes."""
    records: dict[str, Record] = {}

    def find_record(key: str, size: int) -> Record:
        return records.setdefault(key, Record(key, 0, size))

    vocabulary = TorchVocabulary(find_record, swapped=sys.byteorder != "little")
    position, values = 0, []
    for _ in range(5):
        value, position = pickle_machine.parse(head, position, vocabulary)
        values.append(value)
    _magic, _version, _system, index, order = values
    is_text = type(order) is list and all(type(key) is str for key in order)
    if not is_text or len(order) != len(records) or set(order) != set(records):
        raise DamagedCheckpointError("its list of storages does not match its tensors")
    for key in order:
        record = records[key]
        record.offset = position + _OLD_COUNT.size
        if record.offset + record.size > source.size:
            raise DamagedRecordError(record, "is cut short")
        (count,) = _OLD_COUNT.unpack(source.read(position, _OLD_COUNT.size))
        if record.size not in [count * itemsize for itemsize in (1, 2, 4, 8, 16)]:
            raise DamagedRecordError(record, "has a broken header")
        position = record.offset + record.size
    return Contents(index, list(records.values()))
