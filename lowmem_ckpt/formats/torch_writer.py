"""`torch.save`, on threads and without a copy of any tensor on the host."""

import contextlib
import copy
import io
import operator
import pickle
import sys
from collections import OrderedDict
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import Path
from lowmem_ckpt.formats.archive_writer import Written, write_archive
from lowmem_ckpt.streaming.memory import storage_bytes
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.sink import Sink

# The only one that `torch.load(weights_only=True)` reads.
_PROTOCOL = 2


def write_torch_file(obj: Any, path: Path, options: StreamOptions) -> Written:
    """Write and sync. Tensors on a device pass through `options.buffer_size` of host memory."""
    index = io.BytesIO()
    pickler = _Pickler(index)
    try:
        pickler.dump(with_plain_numbers(obj))
    except RecursionError:
        raise ValueError(
            f"The state for {path} contains itself, or is nested too deeply, to be loaded again."
        ) from None
    # torch also writes `.format_version`, a promise of its own exact layout that we don't make.
    records: dict[str, memoryview | torch.Tensor] = {
        "archive/data.pkl": index.getbuffer(),
        "archive/byteorder": memoryview(sys.byteorder.encode()),
        **{f"archive/data/{n}": _as_bytes(storage) for n, storage in enumerate(pickler.storages)},
        "archive/version": memoryview(b"3\n"),
    }
    with contextlib.closing(Sink(path)) as sink:
        written = write_archive(sink, records, options)
        sink.sync()
    return written


def _as_bytes(storage: torch.UntypedStorage) -> memoryview | torch.Tensor:
    if storage.device.type == "cpu":
        return storage_bytes(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Storage(NamedTuple):
    memory: torch.UntypedStorage
    kind: type
    dtype: torch.dtype


_STORAGES = frozenset([_Storage, torch.TypedStorage, torch.UntypedStorage])


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.storages: list[torch.UntypedStorage] = []
        self._keys: dict[tuple[int, torch.dtype], str] = {}
        self._kinds = torch_private.storage_classes()
        self._rebuild = torch_private.default_safe_globals()["torch._utils._rebuild_tensor_v2"]

    def reducer_override(self, obj: Any) -> Any:
        """Describe an ordinary tensor as torch would, but faster."""
        if type(obj) is not torch.Tensor or obj.dtype not in self._kinds or not _is_ordinary(obj):
            return NotImplemented
        storage = _Storage(obj.untyped_storage(), self._kinds[obj.dtype], obj.dtype)
        layout = obj.storage_offset(), tuple(obj.shape), obj.stride()
        return self._rebuild, (storage, *layout, obj.requires_grad, OrderedDict())

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) not in _STORAGES:
            return None
        memory, kind, dtype = obj if type(obj) is _Storage else torch_private.unwrap_storage(obj)
        # The format gives a record one dtype, so a view as another gets a record of its own.
        key = self._keys.setdefault((id(memory), dtype), str(len(self._keys)))
        if len(self._keys) > len(self.storages):
            self.storages.append(memory)
        location = torch.serialization.location_tag(memory)
        return ("storage", kind, key, location, memory.nbytes() // dtype.itemsize)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not vars(tensor)
    )


def with_plain_numbers(value: Any) -> Any:
    """Replace NumPy scalars, such as a learning rate, which `torch.load` would refuse."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value) in (list, tuple):
        plain = [with_plain_numbers(item) for item in value]
        return value if all(map(operator.is_, plain, value)) else type(value)(plain)
    if isinstance(value, dict):
        items = [(with_plain_numbers(key), with_plain_numbers(item)) for key, item in value.items()]
        if not all(map(operator.is_, chain(*items), chain(*value.items()))):
            value = copy.copy(value)
            value.clear()
            for key, item in items:
                value[key] = item
    return value
