"""An open checkpoint file: its index, and reads whose errors name the file and the key."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    Path,
    UnsafeCheckpointError,
    damaged,
    finding_of,
    unsafe,
)
from lowmem_ckpt.formats import safetensors_file, torch_reader, tree, zip_reader
from lowmem_ckpt.formats.dcp.dtensors import into_shards
from lowmem_ckpt.formats.dcp.folder import ShardedFolder
from lowmem_ckpt.formats.kinds import is_sharded_folder
from lowmem_ckpt.formats.limits import UnusableError
from lowmem_ckpt.formats.safetensors_header import START_SIZE, is_surely_safetensors
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.reader import Reader, read_chunks
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import DamagedRecordError, StoredTensor

logger = logging.getLogger(__name__)

# Planning takes a few hundred bytes for each.
_COPIES_AT_ONCE = 4096


@contextlib.contextmanager
def _naming(path: Path, index: Any = None) -> Iterator[None]:
    try:
        yield
    except DamagedRecordError as error:
        key = next(tree.keys_of(error.record, index), None)
        raise damaged(path, f"the data of {key!r} {error.cause}" if key else error) from None
    except DamagedCheckpointError as error:
        if finding_of(error):  # It names a file inside a sharded folder.
            raise
        raise damaged(path, error) from None
    except UnsafeCheckpointError as error:
        if os.path.isdir(path):
            raise
        raise unsafe(path, error) from None
    except UnusableError as error:
        raise CheckpointError(f"{path} cannot be loaded: {error}.") from None


def is_tensor_file(source: Source) -> bool:
    """Whether a file starts like one that `TensorFile` reads."""
    return safetensors_file.is_safetensors(source) or torch_reader.is_torch_file(source)


class TensorFile:
    """A file of torch's or safetensors'. Opening it reads no tensor data and runs no code."""

    def __init__(self, path: Path, options: StreamOptions) -> None:
        self.path = path
        self._source: Any
        self._reader: Any
        if is_sharded_folder(path):
            with _naming(path):
                self._source = self._reader = folder = ShardedFolder(path, options)
            self.format, self.index = "dcp", folder.index
            return
        self._source = Source(path)
        try:
            is_safetensors = safetensors_file.is_safetensors(self._source)
            layout = safetensors_file if is_safetensors else torch_reader
            with _naming(path):
                contents = layout.read_contents(self._source, options.verify)
        except BaseException:
            self._source.close()
            raise
        self.format = "safetensors" if is_safetensors else "torch"
        self.index = contents.index
        self._records = contents.records
        self._reader = Reader(self._source, options)
        if not (is_safetensors or torch_reader.is_zip(self._source)):
            logger.info("%s is in torch's pre-1.6 format, which has no checksums.", path)

    def close(self) -> None:
        self._source.close()
        self.index = None

    def fill(self, copies: Iterable[Copy]) -> None:
        """Stream into existing tensors, within the buffer size. A DTensor gets its shard."""
        with _naming(self.path, self.index):
            for share in _shares(into_shards(copies)):
                self._reader.fill(share)

    def chunks(self, stored: StoredTensor, count: int) -> Iterator[torch.Tensor]:
        """Yield a tensor's values in row-major order, `count` at a time, in one reused buffer."""
        with _naming(self.path, self.index):
            yield from read_chunks(self._reader, stored, count)

    def read_run(self, stored: StoredTensor, skipped: int, view: memoryview) -> bool:
        """Read the bytes that follow `skipped` values of a tensor, if the file has them as such.

        Return whether it has. Call `verify` before relying on them.
        """
        if self.format == "dcp" or stored.swapped or stored.record.deflated_size is not None:
            return False
        with _naming(self.path, self.index):
            start = (stored.offset + skipped) * stored.dtype.itemsize
            self._reader.read_run(stored.record, start, view)
        return True

    def verify(self, share: slice = slice(None)) -> None:
        """Check all data that no read has checked yet, or one rank's share of it."""
        with _naming(self.path, self.index):
            if self.format == "dcp":
                self._reader.verify(share)
            else:
                self._reader.verify(self._records[share])

    def verify_headers(self) -> None:
        """Check the local headers of a zip. A load does without most, but `torch.load` does not."""
        if self.format == "torch" and torch_reader.is_zip(self._source):
            with _naming(self.path):
                zip_reader.read_records(self._source)

    def load(self, node: Any) -> Any:
        """Make a part of the index real, on the CPU."""
        done: dict[int, Any] = {}
        with _naming(self.path, self.index):
            return tree.substitute(node, _Builder(self._reader, done), done)


def _shares(copies: Iterable[Copy]) -> Iterator[list[Copy]]:
    """Cut between records, so that views of one that follow each other are read in one sweep."""
    share: list[Copy] = []
    for copy in copies:
        if len(share) >= _COPIES_AT_ONCE and copy[0].record is not share[-1][0].record:
            yield share
            share = []
        share.append(copy)
    yield share


class _Builder:
    def __init__(self, reader: Reader, done: dict[int, Any]) -> None:
        self._reader = reader
        self._done = done

    def __call__(self, node: StoredTensor | tree.StoredStorage | tree.Call) -> Any:
        if isinstance(node, StoredTensor):
            return self._reader.load(node)
        if isinstance(node, tree.StoredStorage):
            return _storage(self._reader, node)
        parts = (node.args, node.state, node.appended, node.assigned)
        try:
            return _make(node, *tree.substitute(parts, self, self._done))
        except (CheckpointError, MemoryError, OSError):
            raise
        except Exception as error:
            name = getattr(node.function, "__qualname__", node.function)
            raise DamagedCheckpointError(f"{name} rejects what it holds ({error})") from error


def _storage(reader: Reader, storage: tree.StoredStorage) -> Any:
    stored = storage.as_tensor()
    # Quantized dtypes cannot be copied as such, so read integers of their width.
    if "qint" in str(stored.dtype) or "quint" in str(stored.dtype):
        stored.dtype = torch.uint8 if stored.dtype.itemsize == 1 else torch.int32
    return torch_private.typed_storage(reader.load(stored), storage.dtype)


def _make(
    call: tree.Call, args: tuple[Any, ...], state: Any, appended: list[Any], assigned: list[Any]
) -> Any:
    """Do what the pickle protocol does with a reduced object."""
    function: Any = call.function
    made = function.__new__(function, *args) if call.is_new else function(*args)
    if isinstance(made, torch.Tensor) and made.layout != torch.strided:
        torch_private.validate_rebuilt_sparse_tensors()
    for item in appended:
        made.append(item)
    for key, value in zip(assigned[::2], assigned[1::2], strict=True):
        made[key] = value
    if state is None:
        return made
    if isinstance(made, type) or made is function:
        raise TypeError("a class cannot be changed")
    if hasattr(made, "__setstate__"):
        made.__setstate__(state)
        return made
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(made).update(attributes)
    for name, value in (slots or {}).items():
        setattr(made, name, value)
    return made


def verify_if_zip(source: Source, options: StreamOptions) -> None:
    """Check a file of unknown format, as far as it has checksums of its own."""
    with _naming(source.path):
        if is_surely_safetensors(source.read(0, START_SIZE)):
            records = safetensors_file.read_records(source, options.verify)
            Reader(source, options).verify(records.values())
            return
        try:
            records = zip_reader.read_records(source, limited=False)
        except DamagedCheckpointError as error:
            is_foreign = isinstance(error, zip_reader.UnsupportedZipError)
            if torch_reader.starts_with_index(source) or (
                torch_reader.is_zip(source) and not is_foreign
            ):
                raise
            return
        Reader(source, options).verify(records.values())
