"""A file from `torch.save` to an index. It is a zip since torch 1.6, and was pickles before."""

import contextlib
import re
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import DamagedCheckpointError, UnsafeCheckpointError, UnusableError
from lowmem_ckpt.formats import limits, pickle_machine, zip_reader
from lowmem_ckpt.formats.kinds import TORCH_INDEX, Kind, kind_of
from lowmem_ckpt.formats.limits import MAX_DIMENSIONS, MAX_INT64
from lowmem_ckpt.formats.pickle_machine import Repeat, expect
from lowmem_ckpt.formats.tree import (
    Call,
    Contents,
    StoredStorage,
    as_stored_tensor,
    count_values,
    share_versions,
)
from lowmem_ckpt.formats.trust import trusted_globals, untrusted
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record, StoredTensor

GETATTR_NAME = "builtins.getattr"
DTYPE_NAME = "numpy.dtype"
SCALAR_NAMES = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")

_DTYPE = re.compile(r"torch\.(u?int|b?float|b?complex|bits)\d\w{0,20}")
_NUMERIC = re.compile(r"[biufc]\d\d?")

# Protocol 2, torch's default, writes the names of Python 2.
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_OLD_NAMES = {"builtins.long": "builtins.int", "builtins.unicode": "builtins.str"}

_OLD_COUNT = struct.Struct("<q")
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257
_FIRST_LOOK = 64 * 1024


def build_scalar(dtype: Any, data: Any) -> Any:
    """Decode a number. Return None for anything else: an object dtype would hold a pickle."""
    if type(dtype) is not Call or type(data) is not bytes or type(dtype.state) is not tuple:
        raise TypeError("a NumPy scalar is not well formed")
    code, byte_order = dtype.args[0], dtype.state[1]
    if not _NUMERIC.fullmatch(code) or byte_order not in ("<", ">", "|"):
        return None
    (value,) = np.frombuffer(data, byte_order + code)
    return value


class TorchVocabulary:
    """Trusts what `torch.load(weights_only=True)` trusts, the user's additions, and numbers."""

    def __init__(self, find_record: Callable[[str, int], Record], swapped: bool) -> None:
        self._find_record = find_record
        self._swapped = swapped
        self._trusted = {**_STAND_INS, **trusted_globals()}
        # By id: only what `find` has handed out can be called.
        self._builders: dict[int, Callable[..., Any] | None] = {}
        self._tensors = 0
        self._spent = 0
        # Those that no scalar has used up, and that would therefore have to be made.
        self._numpy_dtypes: dict[Call, None] = {}

    def find(self, module: str, name: str) -> Any:
        path = f"{_OLD_MODULES.get(module, module)}.{name}"
        path = _OLD_NAMES.get(path, path)
        if path not in self._trusted:
            if _DTYPE.fullmatch(path):
                raise UnusableError(f"it holds {path}, which torch {torch.__version__} lacks")
            raise untrusted(path)
        self._builders[id(self._trusted[path])] = _BUILDERS.get(path)
        return self._trusted[path]

    def call(self, function: Any, args: tuple[Any, ...], is_new: bool) -> Any:
        if type(args) is not tuple or id(function) not in self._builders:
            raise TypeError("a call is not well formed")
        builder = self._builders[id(function)]
        if builder is None or is_new:
            return Call(function, args, is_new)
        return builder(self, function, *args)

    def storage(self, persistent_id: Any) -> StoredStorage:
        kind, storage_type, key, device, numel, *view = persistent_id
        dtype = getattr(storage_type, "dtype", None)
        if storage_type is torch.UntypedStorage:
            dtype = torch.uint8
        if kind != "storage" or type(key) is not str or type(numel) is not int or numel < 0:
            raise ValueError("a storage is not well formed")
        if type(dtype) is not torch.dtype or view not in ([], [None]):
            raise ValueError("a storage is of an unknown kind")
        record = self._find_record(key, numel * dtype.itemsize)
        record.device = sys.intern(expect(device, str))
        return StoredStorage(record, dtype, self._swapped)

    def spend(self, value: Any) -> None:
        """Account for a value that is about to be hashed or copied."""
        self._spent += count_values(value)
        if isinstance(value, str | bytes):
            self._spent += len(value) * limits.MAX_VALUES // (4 * limits.MAX_INDEX_BYTES)
        if self._spent > limits.MAX_VALUES:
            raise limits.beyond("values", limits.MAX_VALUES)

    def finish(self) -> None:
        if self._numpy_dtypes:
            raise untrusted(DTYPE_NAME)

    def learn(self, made: Any) -> Repeat | None:
        if type(made) is not StoredTensor:
            return None
        find_record, count, size = self._find_record, self._count_tensor, made.record.size
        dtype, shape, stride, offset = made.dtype, made.shape, made.stride, made.offset

        def repeat(key: str) -> StoredTensor:
            record = find_record(key, size)
            record.device = made.record.device
            count()
            return StoredTensor(record, dtype, shape, stride, offset, made.swapped)

        return repeat

    def _count_tensor(self) -> None:
        self._tensors += 1
        if self._tensors > limits.MAX_TENSORS and not limits.are_lifted():
            raise limits.beyond("tensors", limits.MAX_TENSORS)

    def _describe(
        self, storage: Any, offset: Any, shape: Any, stride: Any, dtype: Any = None
    ) -> StoredTensor:
        self._count_tensor()
        if type(storage) is not StoredStorage:
            raise TypeError("a tensor has no storage")
        dtype = dtype or storage.dtype
        if type(dtype) is not torch.dtype or len(shape) > MAX_DIMENSIONS:
            raise ValueError("a tensor is not well formed")
        numel, last = 1, offset
        for size, step in ((1, offset), *zip(shape, stride, strict=True)):
            if type(size) is not int or type(step) is not int or not 0 <= size | step <= MAX_INT64:
                raise ValueError("a tensor has an impossible shape, stride or offset")
            numel *= size
            last += (size - 1) * step
        if numel > MAX_INT64 or (numel and (last + 1) * dtype.itemsize > storage.record.size):
            raise DamagedCheckpointError(
                f"a tensor of shape {list(shape)} does not fit record {storage.record.name!r}"
            )
        return StoredTensor(
            storage.record, dtype, tuple(shape), tuple(stride), offset, storage.swapped
        )

    def _tensor_v1(self, function: Any, *args: Any) -> StoredTensor:
        return self._describe(*args)

    def _tensor_v2(self, function: Any, *args: Any) -> StoredTensor | Call:
        return _with_flags(self._describe(*args[:4]), function, args, args[4], args[6:])

    def _tensor_v3(self, function: Any, *args: Any) -> StoredTensor | Call:
        return _with_flags(self._describe(*args[:4], *args[6:7]), function, args, args[4], args[7:])

    def _parameter(self, function: Any, *args: Any) -> Call:
        return Call(function, args, tensor=as_stored_tensor(args[0]))

    def _with_attributes(self, function: Any, *args: Any) -> Call:
        rebuild, kind, rebuild_args, state = args
        # Through `call`, so that `rebuild` is checked like any other function.
        inner = self.call(rebuild, rebuild_args, False) if rebuild is not function else None
        tensor = as_stored_tensor(inner) if kind is torch.Tensor else None
        return Call(function, (_identity, kind, (inner,), state), tensor=tensor)

    def _device_tensor(self, function: Any, data: Any, *_: Any) -> Any:
        """Some devices save a CPU tensor and their own name. The load decides where it goes."""
        return data

    def _numpy_scalar(self, function: Any, *args: Any) -> Any:
        number = build_scalar(*args)
        if number is not None:
            self._numpy_dtypes.pop(args[0], None)
            return number
        if function is _numpy_scalar:
            raise untrusted(SCALAR_NAMES[1])
        return Call(function, args)

    def _numpy_dtype(self, function: Any, *args: Any) -> Call:
        call = Call(function, args)
        if function is _numpy_dtype:
            self._numpy_dtypes[call] = None
        return call

    def _member(self, function: Any, *args: Any) -> Any:
        """Protocol 2 has no name for a function inside a class, and calls `getattr` for it."""
        owner, name = args
        path = f"{owner.__module__}.{owner.__qualname__}" if isinstance(owner, type) else None
        if path and f"{path}.{expect(name, str)}" in self._trusted:
            return self.find(path, name)
        if function is _getattr:
            raise untrusted(f"{path}.{name}" if path else GETATTR_NAME)
        return Call(function, args)

    def _container(self, kind: Any, *args: Any) -> Any:
        if not args:
            return kind()
        (items,) = args
        self.spend(expect(items, list, tuple, dict))
        return kind(items)

    def _bytes(self, function: Any, *args: Any) -> Any:
        if not args:
            return function()
        self.spend(expect(args[0], str, bytes))
        if args[1:] not in ((), ("latin1",), ("latin-1",)):
            raise ValueError("bytes have an unknown encoding")
        return function(*args)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": TorchVocabulary._tensor_v1,
    "torch._utils._rebuild_tensor_v2": TorchVocabulary._tensor_v2,
    "torch._utils._rebuild_tensor_v3": TorchVocabulary._tensor_v3,
    "torch._utils._rebuild_parameter": TorchVocabulary._parameter,
    "torch._utils._rebuild_parameter_with_state": TorchVocabulary._parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": TorchVocabulary._device_tensor,
    "torch._tensor._rebuild_from_type_v2": TorchVocabulary._with_attributes,
    "collections.OrderedDict": TorchVocabulary._container,
    "collections.Counter": TorchVocabulary._container,
    "builtins.set": TorchVocabulary._container,
    "builtins.bytearray": TorchVocabulary._bytes,
    "_codecs.encode": TorchVocabulary._bytes,
    GETATTR_NAME: TorchVocabulary._member,
    DTYPE_NAME: TorchVocabulary._numpy_dtype,
    **dict.fromkeys(SCALAR_NAMES, TorchVocabulary._numpy_scalar),
}


def _numpy_dtype(*_: Any) -> None:
    raise untrusted(DTYPE_NAME)


def _numpy_scalar(*_: Any) -> None:
    raise untrusted(SCALAR_NAMES[1])


def _getattr(*_: Any) -> None:
    raise untrusted(GETATTR_NAME)


def _newer(name: str) -> Callable[..., None]:
    """The builders need no more than this name, unless the tensor is unusual in another way too."""

    def refuse(*_: Any) -> None:
        raise UnusableError(f"it needs {name}, which torch {torch.__version__} lacks")

    return refuse


def _as_owner(path: str) -> type:
    """A class that can be named, as the owner of a trusted function, and not be made."""

    def refuse(*_: Any) -> None:
        raise untrusted(path)

    module, _, name = path.rpartition(".")
    return type(name, (), {"__module__": module, "__new__": refuse})


# Each is good for one harmless use. The real one overrides it, where that is trusted.
_STAND_INS = {
    **{name: _newer(name) for name in _BUILDERS if name.startswith("torch.")},
    GETATTR_NAME: _getattr,
    **{path: _as_owner(path) for path in torch_private.ANNEALERS},
    DTYPE_NAME: _numpy_dtype,
    **dict.fromkeys(SCALAR_NAMES, _numpy_scalar),
}


def _with_flags(
    tensor: StoredTensor, function: Any, args: tuple[Any, ...], requires_grad: Any, bits: Any
) -> StoredTensor | Call:
    if bits and bits[0]:  # A lazy conjugate or negation: the bytes are not the values.
        return Call(function, args)
    return Call(function, args, tensor=tensor) if requires_grad else tensor


def _identity(value: Any) -> Any:
    return value


def read_contents(source: Source, verify: bool) -> Contents:
    """Read a file's structure, and none of its tensor data."""
    if source.read(0, len(zip_reader.MAGIC)) == zip_reader.MAGIC:
        index, used = _read_zip(source, verify)
        share_versions(index)
        # Only now, when the pickle and the names of the records have made room.
        return Contents(index, list(dict.fromkeys(used)))
    if kind_of(source) is Kind.OLD_TORCH:
        return _read_old_format(source)
    if source.size == 0:
        raise DamagedCheckpointError("it is empty")
    start = bytes(source.read(0, 24))
    raise DamagedCheckpointError(
        f"it starts with {start!r}, as no file from torch.save or safetensors does"
    )


def refuse_code(source: Source) -> None:
    """Raise if a file in none of our formats has something that `torch.load` might run."""
    head = bytes(source.read(0, _FIRST_LOOK))
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT):
        raise UnsafeCheckpointError(
            "it is a tar archive, as the first releases of torch wrote, and loading that could run "
            "code. If you trust it, load it with torch.load and save it again."
        )
    with contextlib.suppress(DamagedCheckpointError):
        pickle_machine.parse(head, 0, _BarePickle(lambda key, size: Record(key, 0, size), False))


class _BarePickle(TorchVocabulary):
    def find(self, module: str, name: str) -> Any:
        # Any two lines of text that start with a "c" get this far.
        if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise ValueError("this is no name")
        return super().find(module, name)


def _read_zip(source: Source, verify: bool) -> tuple[Any, list[Record]]:
    """Return the index, and the record of each of its storages."""
    records = zip_reader.read_records(source, derive=verify)
    ending = f"/{TORCH_INDEX}"
    indexes = [name for name in records if name.endswith(ending) or name == TORCH_INDEX]
    if len(indexes) != 1:
        raise DamagedCheckpointError(f"it is a zip with {len(indexes)} records named {TORCH_INDEX}")
    folder = indexes[0].removesuffix(TORCH_INDEX)
    if f"{folder}constants.pkl" in records:
        raise UnsafeCheckpointError(
            "it is a TorchScript archive, which holds code. If you trust it, save the state dict "
            "of what torch.jit.load returns."
        )
    byteorder = b"little"
    if marker := records.get(f"{folder}byteorder"):
        byteorder = zip_reader.read_whole(source, marker, verify)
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
    pickled = zip_reader.read_whole(source, records[indexes[0]], verify)
    index, _ = pickle_machine.parse(pickled, 0, vocabulary, vocabulary.learn)
    return index, used


def _read_old_format(source: Source) -> Contents:
    # Nothing says how long the pickles are, so try with more and more of the file.
    size = _FIRST_LOOK
    while True:
        try:
            return _parse_old_format(source, bytes(source.read(0, size)))
        except pickle_machine.PickleEndsEarlyError:
            if size >= source.size:
                raise
            if size >= limits.MAX_INDEX_BYTES and not limits.are_lifted():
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
