"""`torch.save`, on threads and without a copy of any tensor on the host."""

import contextlib
import copy
import io
import operator
import pickle
import sys
from typing import Any

import numpy as np
import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import Path
from lowmem_ckpt.formats.archive_writer import Written, write_archive
from lowmem_ckpt.streaming.memory import raw_bytes
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.sink import Sink

# The only one that `torch.load(weights_only=True)` reads.
_PROTOCOL = 2
_STORAGES = (torch.TypedStorage, torch.UntypedStorage)


def write_torch_file(obj: Any, path: Path, options: StreamOptions) -> Written:
    """Write and sync. Tensors on a device pass through `options.buffer_size` of host memory."""
    index = io.BytesIO()
    pickler = _Pickler(index)
    pickler.dump(with_plain_numbers(obj))
    flat = [_as_bytes(storage) for storage in pickler.storages]
    # torch also writes `.format_version`, a promise of its own exact layout that we don't make.
    records: dict[str, memoryview | torch.Tensor] = {
        "archive/data.pkl": index.getbuffer(),
        "archive/byteorder": memoryview(sys.byteorder.encode()),
        **{f"archive/data/{n}": raw_bytes(t) if t.is_cpu else t for n, t in enumerate(flat)},
        "archive/version": memoryview(b"3\n"),
    }
    with contextlib.closing(Sink(path)) as sink:
        written = write_archive(sink, records, options)
        sink.sync()
    return written


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.storages: list[torch.UntypedStorage] = []
        self._keys: dict[tuple[int, torch.dtype], str] = {}

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, _STORAGES):
            return None
        storage, kind, dtype = torch_private.unwrap_storage(obj)
        # The format gives a record one dtype, so a view as another gets a record of its own.
        key = self._keys.setdefault((id(storage), dtype), str(len(self._keys)))
        if len(self._keys) > len(self.storages):
            self.storages.append(storage)
        location = torch.serialization.location_tag(storage)
        return ("storage", kind, key, location, storage.nbytes() // dtype.itemsize)


def with_plain_numbers(value: Any) -> Any:
    """Replace NumPy scalars, such as a learning rate, which `torch.load` would refuse."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value) in (list, tuple):
        items = [with_plain_numbers(item) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if isinstance(value, dict):
        changed = {k: new for k, v in value.items() if (new := with_plain_numbers(v)) is not v}
        if changed:
            value = copy.copy(value)
            for key, new in changed.items():
                value[key] = new
    return value
