"""What the names in a `torch.save` pickle stand for, and which of them are trusted."""

from collections.abc import Callable
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import DamagedCheckpointError, UnsafeCheckpointError
from lowmem_ckpt.formats import limits, numpy_scalars
from lowmem_ckpt.formats.limits import MAX_DIMENSIONS, MAX_INT64
from lowmem_ckpt.formats.pickle_machine import Repeat, expect
from lowmem_ckpt.formats.tree import Call, StoredStorage, as_stored_tensor, count_values
from lowmem_ckpt.streaming.stored import Record, StoredTensor

# Protocol 2, torch's default, writes the names of Python 2.
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_OLD_NAMES = {"builtins.long": "builtins.int", "builtins.unicode": "builtins.str"}


class TorchVocabulary:
    """Trusts what `torch.load(weights_only=True)` trusts, the user's additions, and numbers."""

    def __init__(self, find_record: Callable[[str, int], Record], swapped: bool) -> None:
        self._find_record = find_record
        self._swapped = swapped
        self._trusted = {
            **_NUMPY_SCALARS,
            **_user_globals(),
            **torch_private.default_safe_globals(),
        }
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
        kind, storage_type, key, _device, numel, *view = persistent_id
        dtype = getattr(storage_type, "dtype", None)
        if storage_type is torch.UntypedStorage:
            dtype = torch.uint8
        if kind != "storage" or type(key) is not str or type(numel) is not int or numel < 0:
            raise ValueError("a storage is not well formed")
        if type(dtype) is not torch.dtype or view not in ([], [None]):
            raise ValueError("a storage is of an unknown kind")
        return StoredStorage(self._find_record(key, numel * dtype.itemsize), dtype, self._swapped)

    def spend(self, value: Any) -> None:
        """Account for a value that is about to be hashed or copied."""
        self._spent += count_values(value)
        if isinstance(value, str | bytes):
            self._spent += len(value) * limits.MAX_VALUES // (4 * limits.MAX_INDEX_BYTES)
        if self._spent > limits.MAX_VALUES:
            raise limits.beyond("values", limits.MAX_VALUES)

    def finish(self) -> None:
        if self._numpy_dtypes:
            raise untrusted(numpy_scalars.DTYPE_NAME)

    def learn(self, made: Any) -> Repeat | None:
        if type(made) is not StoredTensor:
            return None
        find_record, count, size = self._find_record, self._count_tensor, made.record.size
        dtype, shape, stride, offset = made.dtype, made.shape, made.stride, made.offset

        def repeat(key: str) -> StoredTensor:
            record = find_record(key, size)
            count()
            return StoredTensor(record, dtype, shape, stride, offset, made.swapped)

        return repeat

    def _count_tensor(self) -> None:
        self._tensors += 1
        if self._tensors > limits.MAX_TENSORS:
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
        number = numpy_scalars.build_scalar(*args)
        if number is not None:
            self._numpy_dtypes.pop(args[0], None)
            return number
        if function is _numpy_scalar:
            raise untrusted(numpy_scalars.SCALAR_NAMES[1])
        return Call(function, args)

    def _numpy_dtype(self, function: Any, *args: Any) -> Call:
        call = Call(function, args)
        if function is _numpy_dtype:
            self._numpy_dtypes[call] = None
        return call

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
    numpy_scalars.DTYPE_NAME: TorchVocabulary._numpy_dtype,
    **dict.fromkeys(numpy_scalars.SCALAR_NAMES, TorchVocabulary._numpy_scalar),
}


def _numpy_dtype(*_: Any) -> None:
    raise untrusted(numpy_scalars.DTYPE_NAME)


def _numpy_scalar(*_: Any) -> None:
    raise untrusted(numpy_scalars.SCALAR_NAMES[1])


# Stand-ins that are good for numbers only. A user who allows the real ones overrides them.
_NUMPY_SCALARS = {
    numpy_scalars.DTYPE_NAME: _numpy_dtype,
    **dict.fromkeys(numpy_scalars.SCALAR_NAMES, _numpy_scalar),
}


def untrusted(path: str) -> UnsafeCheckpointError:
    shown = path if path.isprintable() and len(path) < 200 else ascii(path[:200])
    return UnsafeCheckpointError(
        f"it refers to {shown}, and loading that could run code. If you trust the file and that "
        f"name, allow it before the load with torch.serialization.add_safe_globals([{shown}])."
    )


def _with_flags(
    tensor: StoredTensor, function: Any, args: tuple[Any, ...], requires_grad: Any, bits: Any
) -> StoredTensor | Call:
    if bits and bits[0]:  # A lazy conjugate or negation: the bytes are not the values.
        return Call(function, args)
    return Call(function, args, tensor=tensor) if requires_grad else tensor


def _identity(value: Any) -> Any:
    return value


def _user_globals() -> dict[str, Any]:
    names = {}
    for entry in torch.serialization.get_safe_globals():
        if isinstance(entry, tuple):
            names[entry[1]] = entry[0]
        else:
            names[f"{entry.__module__}.{entry.__qualname__}"] = entry
    return names
