"""`torch.save`, on threads and without a copy of any tensor on the host."""

import contextlib
import functools
import io
import pickle
import sys
from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.formats import plain_pickler
from lowmem_ckpt.formats.archive_writer import Archive
from lowmem_ckpt.formats.canonical import canonical
from lowmem_ckpt.formats.layout import Frozen
from lowmem_ckpt.streaming.contents import Content, segment_of
from lowmem_ckpt.streaming.produced import Produced
from lowmem_ckpt.streaming.segments import Segment
from lowmem_ckpt.streaming.stored import contiguous_stride


def freeze(obj: Any) -> Frozen:
    with contextlib.suppress(plain_pickler.NotPlainError):
        index, storages = plain_pickler.dump(obj)
        return Frozen([*storages], functools.partial(_archive, index))
    return _freeze_any(obj)


def _freeze_any(obj: Any) -> Frozen:
    index = io.BytesIO()
    pickler = _Pickler(index)
    pickler.dump(canonical(obj, {}))
    return Frozen(pickler.contents, functools.partial(_archive, index.getvalue()))


def _archive(index: bytes, data: list[Segment]) -> Archive:
    # torch also writes `.format_version`, a promise of its own exact layout that we don't make.
    return Archive(
        {
            "archive/data.pkl": segment_of(index),
            "archive/byteorder": segment_of(sys.byteorder.encode()),
            **{f"archive/data/{number}": segment for number, segment in enumerate(data)},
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
        super().__init__(file, plain_pickler.PROTOCOL)
        self.contents: list[Content] = []
        self._keys: dict[tuple[int, torch.dtype], str] = {}
        self._kinds = torch_private.storage_classes()
        trusted = torch_private.default_safe_globals()
        self._rebuild = trusted["torch._utils._rebuild_tensor_v2"]
        self._rebuild_as = trusted["torch._utils._rebuild_tensor_v3"]

    def reducer_override(self, obj: Any) -> Any:
        """Describe an ordinary tensor as torch would, but faster."""
        if type(obj) is Produced:
            return self._reduce_produced(obj)
        is_known = type(obj) is torch.Tensor and obj.dtype in self._kinds
        if not (is_known and plain_pickler.is_ordinary(obj)):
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
        return self._rebuild_as, (storage, *layout, tensor.dtype)

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) not in _STORAGES:
            return None
        memory, kind, dtype = obj if type(obj) is _Storage else torch_private.unwrap_storage(obj)
        # The format gives a record one dtype, so a view as another gets a record of its own.
        key = self._keys.setdefault((id(memory), dtype), str(len(self._keys)))
        if len(self._keys) > len(self.contents):
            self.contents.append(memory)
        if isinstance(memory, Produced):
            return ("storage", kind, key, "cpu", memory.nbytes // dtype.itemsize)
        location = torch.serialization.location_tag(memory)
        return ("storage", kind, key, location, memory.nbytes() // dtype.itemsize)
