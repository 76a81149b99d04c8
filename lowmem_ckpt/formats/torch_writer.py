"""`torch.save`, on threads and without a copy of any tensor on the host."""

import copy
import functools
import io
import itertools
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from zlib_ng import zlib_ng

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import UnwritableError
from lowmem_ckpt.formats import zip_reader
from lowmem_ckpt.formats.drafts import Draft, IsInFront, Written
from lowmem_ckpt.formats.trust import default_globals
from lowmem_ckpt.storage.interface import Sink, Source
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Content, Produced, Segment, segment_of
from lowmem_ckpt.streaming.stored import contiguous_stride
from lowmem_ckpt.streaming.writer import combined_crc, write_segments

_PLAIN = frozenset([torch.Tensor, int, float, bool, type(None)])

# The only one that `torch.load(weights_only=True)` reads.
PROTOCOL = 2
_BATCH = 1000
_SCALARS = frozenset([int, float, bool, type(None)])
_SHORT_PUTS = [pickle.BINPUT + bytes([number]) for number in range(256)]
_SHORT_TUPLES = {1: pickle.TUPLE1, 2: pickle.TUPLE2, 3: pickle.TUPLE3}
_with_number = struct.Struct("<cI").pack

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


@dataclass(eq=False)
class _Set:
    items: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (self.items,)


def canonical(value: Any, done: dict[int, Any]) -> Any:
    """Copy the containers of `value`. `done` keeps those that are shared shared.

    A pickle shows which equal strings and tuples are one object, and in which order a set iterates.
    """
    kind = type(value)
    if kind is str:
        return sys.intern(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, np.number | np.bool_):  # `torch.load` would refuse such a learning rate.
        return value.item()
    if kind is tuple:
        return tuple([canonical(item, done) for item in value])
    if kind not in (list, set) and not isinstance(value, dict):
        return value
    if id(value) not in done:
        result: Any
        if kind is list:
            result = [canonical(item, done) for item in value]
        elif kind is set:
            result = _Set(sorted((canonical(item, done) for item in value), key=repr))
        else:
            items = [(canonical(k, done), canonical(v, done)) for k, v in value.items()]
            result = _refilled(value, items, done)
        # Holding the original keeps its id from being reused.
        done[id(value)] = (value, result)
    return done[id(value)][1]


def _refilled(original: dict[Any, Any], items: list[tuple[Any, Any]], done: dict[int, Any]) -> Any:
    if type(original) is dict:
        return dict(items)
    if type(original) is OrderedDict:
        result = OrderedDict(items)
        vars(result).update(canonical(vars(original), done))
        return result
    # Another class may not allow changes, so it is left alone unless it needs one.
    if not _has_numpy_numbers(original):
        return original
    other = copy.copy(original)
    other.clear()
    for key, item in items:
        other[key] = item
    return other


def _has_numpy_numbers(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set):
        return any(map(_has_numpy_numbers, value))
    return isinstance(value, np.number | np.bool_)


class NotPlainError(Exception):
    pass


def is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not tensor.__dict__
    )


def dump_plain(state: Any) -> tuple[bytes, list[torch.UntypedStorage]]:
    """Return the pickle, and the storages in the order of their keys.

    The bytes are those that the standard pickler makes of the `canonical` state. That one calls
    back into Python for each part of each tensor, and keeps all those parts until it is done.
    """
    pickler = _PlainPickler()
    pickler.add(state)
    pickler.out += pickle.STOP
    return bytes(pickler.out), pickler.storages


class _PlainPickler:
    def __init__(self) -> None:
        self.out = bytearray(pickle.PROTO + bytes([PROTOCOL]))
        self.storages: list[torch.UntypedStorage] = []
        long_puts = map(_with_number, itertools.repeat(pickle.LONG_BINPUT), itertools.count(256))
        # Returns the instruction that puts an object in the next place of the memo.
        self._put = itertools.chain(_SHORT_PUTS, long_puts).__next__
        # That instruction for each text, class and function, and by id for the other objects.
        self._puts: dict[Any, bytes] = {}
        self._kinds = torch_private.storage_classes()
        # And for the key of each storage. The format gives a record one dtype.
        self._keys: dict[torch.dtype, dict[int, bytes]] = {}
        self._rebuild = default_globals()["torch._utils._rebuild_tensor_v2"]
        # The instructions up to a tensor's key and those for its hooks, once they only fetch.
        self._fetches: dict[torch.dtype, tuple[bytes, bytes]] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self.out += self._text(value)
        elif kind in _SCALARS:
            self.out += _integer(value) if kind is int else _scalar(value)
        elif kind is tuple:
            self.out += pickle.MARK if len(value) > len(_SHORT_TUPLES) else b""
            for item in value:
                self.add(item)
            self.out += _SHORT_TUPLES.get(len(value), b"t") + self._put() if value else b")"
        elif put := self._puts.get(id(value)):
            self.out += _get(put)
        elif kind is torch.Tensor:
            self._puts[id(value)] = self._add_tensor(value)
        else:
            # Only now is it known, so that a container inside itself recurses without end.
            self._puts[id(value)] = self._add_container(value)

    def _add_container(self, value: Any) -> bytes:
        kind = type(value)
        if kind is OrderedDict:
            self.out += self._global(kind) + b")R"
        elif kind is dict or kind is list:
            self.out += pickle.EMPTY_DICT if kind is dict else pickle.EMPTY_LIST
        else:
            raise NotPlainError
        put = self._put()
        self.out += put
        count = len(value)
        if kind is list:
            values, width, one, many = iter(value), 1, pickle.APPEND, pickle.APPENDS
        else:
            values = itertools.chain.from_iterable(value.items())
            width, one, many = 2, pickle.SETITEM, pickle.SETITEMS
        # The standard pickler ends each kind's batches in a slightly different way.
        for start in range(0, count + (kind is dict and count > 0), _BATCH):
            is_single = count == 1 or (kind is OrderedDict and count - start == 1)
            self.out += b"" if is_single else pickle.MARK
            for item in itertools.islice(values, width * _BATCH):
                self.add(item)
            self.out += one if is_single else many
        if kind is OrderedDict and vars(value):
            self._add_container(vars(value))
            self.out += pickle.BUILD
        return put

    def _add_tensor(self, tensor: torch.Tensor) -> bytes:
        dtype, put = tensor.dtype, self._put
        if dtype not in self._kinds or not is_ordinary(tensor):
            raise NotPlainError
        start, hooks = self._fetches.get(dtype) or (self._start(dtype), None)
        storage, keys = tensor.untyped_storage(), self._keys.setdefault(dtype, {})
        if (identity := torch_private.storage_id(storage)) in keys:
            key = _get(keys[identity])
        else:
            keys[identity] = put()
            key = _unicode(str(len(self.storages))) + keys[identity]
            self.storages.append(storage)
        is_scalar = not (shape := tensor.shape)
        # fmt: off
        self.out += b"".join([
            start, key,
            # The name of a GPU is a new string each time.
            self._text("cpu") if tensor.is_cpu else _unicode(str(tensor.device)) + put(),
            _integer(storage.nbytes() // dtype.itemsize), b"t", put(), pickle.BINPERSID,
            _integer(tensor.storage_offset()),
            b"))" if is_scalar else _sizes(shape) + put() + _sizes(tensor.stride()) + put(),
            pickle.NEWTRUE if tensor.requires_grad else pickle.NEWFALSE,
            hooks or self._global(OrderedDict), b")R", put(),
            b"t", put(), pickle.REDUCE, whole := put(),
        ])
        # fmt: on
        if not hooks:
            self._fetches[dtype] = self._start(dtype), self._global(OrderedDict)
        return whole

    def _start(self, dtype: torch.dtype) -> bytes:
        function = self._global(self._rebuild)
        return function + b"((" + self._text("storage") + self._global(self._kinds[dtype])

    def _text(self, text: str) -> bytes:
        if put := self._puts.get(text):
            return _get(put)
        put = self._puts[text] = self._put()
        return _unicode(text) + put

    def _global(self, named: Any) -> bytes:
        if put := self._puts.get(named):
            return _get(put)
        put = self._puts[named] = self._put()
        return f"c{named.__module__}\n{named.__qualname__}\n".encode() + put


def _get(put: bytes) -> bytes:
    return (pickle.BINGET if len(put) == 2 else pickle.LONG_BINGET) + put[1:]


def _unicode(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return _with_number(pickle.BINUNICODE, len(data)) + data


def _scalar(value: object) -> bytes:
    return pickle.dumps(value, PROTOCOL)[2:-1]


_integer = functools.lru_cache(maxsize=256)(_scalar)


@functools.lru_cache(maxsize=256)
def _sizes(sizes: Iterable[int]) -> bytes:
    listed = list(map(_scalar, sizes))
    if end := _SHORT_TUPLES.get(len(listed)):
        return b"".join(listed) + end
    return pickle.MARK + b"".join(listed) + pickle.TUPLE


def draft(obj: Any, is_in_front: IsInFront | None = None) -> Draft:
    contents: list[Content]
    try:
        index, storages = dump_plain(obj)
        contents, is_plain = [*storages], True
    except NotPlainError:
        (index, contents), is_plain = _dump_any(obj), False
    order: Sequence[int] = range(len(contents))
    if is_in_front:
        order = sorted(order, key=lambda number: not is_in_front(contents[number]))
    return Draft(contents, functools.partial(_archive, index, order), index, is_plain)


def _dump_any(obj: Any) -> tuple[bytes, list[Content]]:
    pickler = _Pickler(index := io.BytesIO())
    pickler.dump(canonical(obj, {}))
    return index.getvalue(), pickler.contents


def _archive(index: bytes, order: Sequence[int], data: list[Segment]) -> "ZipWriter":
    # torch also writes `.format_version`, a promise of its own exact layout that we don't make.
    return ZipWriter(
        {
            "archive/data.pkl": segment_of(index),
            "archive/byteorder": segment_of(sys.byteorder.encode()),
            **{f"archive/data/{number}": data[number] for number in order},
            "archive/version": segment_of(b"3\n"),
        }
    )


class _Storage(NamedTuple):
    memory: torch.UntypedStorage | Produced
    kind: type
    dtype: torch.dtype


_STORAGES = frozenset([_Storage, torch.TypedStorage, torch.UntypedStorage])


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, PROTOCOL)
        self.contents: list[Content] = []
        self._keys: dict[tuple[int, torch.dtype], str] = {}
        self._kinds = torch_private.storage_classes()
        self._rebuild = default_globals()["torch._utils._rebuild_tensor_v2"]

    def reducer_override(self, obj: Any) -> Any:
        """Describe an ordinary tensor as torch would, but faster."""
        if type(obj) is Produced:
            return self._reduce_produced(obj)
        is_known = type(obj) is torch.Tensor and obj.dtype in self._kinds
        if not (is_known and is_ordinary(obj)):
            return NotImplemented
        storage = _Storage(obj.untyped_storage(), self._kinds[obj.dtype], obj.dtype)
        layout = obj.storage_offset(), tuple(obj.shape), obj.stride()
        return self._rebuild, (storage, *layout, obj.requires_grad, OrderedDict())

    def _reduce_produced(self, tensor: Produced) -> Any:
        hooks: OrderedDict[int, Any] = OrderedDict()
        layout = 0, (*tensor.shape,), contiguous_stride(tensor.shape), False, hooks
        if kind := self._kinds.get(tensor.dtype):
            return self._rebuild, (_Storage(tensor, kind, tensor.dtype), *layout)
        storage = _Storage(tensor, torch.UntypedStorage, torch.uint8)
        if not (rebuild_as := default_globals().get("torch._utils._rebuild_tensor_v3")):
            raise UnwritableError(f"torch {torch.__version__} has no way to save {tensor.dtype}")
        return rebuild_as, (storage, *layout, tensor.dtype)

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) not in _STORAGES:
            return None
        memory, kind, dtype = obj if type(obj) is _Storage else torch_private.unwrap_storage(obj)
        # The format gives a record one dtype, so a view as another gets a record of its own.
        identity = id(memory) if isinstance(memory, Produced) else torch_private.storage_id(memory)
        key = self._keys.setdefault((identity, dtype), str(len(self._keys)))
        if len(self._keys) > len(self.contents):
            self.contents.append(memory)
        if isinstance(memory, Produced):
            return ("storage", kind, key, "cpu", memory.nbytes // dtype.itemsize)
        location = torch.serialization.location_tag(memory)
        return ("storage", kind, key, location, memory.nbytes() // dtype.itemsize)


class ZipWriter:
    """A zip as torch writes it: stored records, aligned for mapping, each followed by its CRC."""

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
