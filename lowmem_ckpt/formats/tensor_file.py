"""An open checkpoint file: its index, and reads whose errors name the file and the key."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lowmem_ckpt import cleanup, storage, torch_private
from lowmem_ckpt.errors import (
    AnyPath,
    CheckpointError,
    Damage,
    DamagedCheckpointError,
    DamagedDataError,
    naming,
)
from lowmem_ckpt.formats import safetensors_file, torch_reader, tree, zip_reader
from lowmem_ckpt.formats.dcp.dtensors import into_shards
from lowmem_ckpt.formats.dcp.folder import ShardedFolder
from lowmem_ckpt.formats.kinds import Kind, is_sharded_folder, kind_of
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.plan import Copy, without_repeats
from lowmem_ckpt.streaming.reader import Reader, read_chunks
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record, StoredTensor

logger = logging.getLogger(__name__)

# Planning takes a few hundred bytes for each.
_COPIES_AT_ONCE = 4096

Move = Callable[[torch.Tensor, Record], torch.Tensor]


class TensorFile:
    """A file of torch's or safetensors', or a folder of shards, as an index of its tensors.

    Opening it reads no tensor data and runs no code. `on_damage` hears of what is then raised.
    """

    def __init__(
        self,
        path: AnyPath,
        options: StreamOptions,
        on_damage: Callable[[Damage], None] | None = None,
    ) -> None:
        self.path = path
        self.index: Any = None
        # None for a folder.
        self.source: Source | None = None
        self._on_damage = on_damage
        self._reader: Any
        if storage.is_folder(path):
            with self._naming():
                if is_sharded_folder(path):
                    self._reader = ShardedFolder(path, options)
                    self.format, self.index = "dcp", self._reader.index
                    return
                if not storage.listing(path):
                    raise DamagedCheckpointError("it is an empty folder")
        self.source = source = storage.open_source(path)
        with cleanup.on_failure(source.close), self._naming():
            self._kind = kind_of(source, expects_tensors=True)
            self.format = "safetensors" if self._kind is Kind.SAFETENSORS else "torch"
            layout = safetensors_file if self._kind is Kind.SAFETENSORS else torch_reader
            contents = layout.read_contents(source, options.verify)
        self.index, self._records = contents.index, contents.records
        self._reader = Reader(source, options)
        if self._kind is Kind.OLD_TORCH:
            logger.info("%s is in torch's pre-1.6 format, which has no checksums.", path)

    @property
    def has_checksums(self) -> bool:
        if self.source is None or self._kind is Kind.TORCH:
            return True
        return any(record.crc is not None for record in self._records)

    def close(self) -> None:
        (self.source or self._reader).close()
        self.index = None

    def __enter__(self) -> "TensorFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            with naming(self.path):
                try:
                    yield
                except DamagedRecordError as error:
                    if key := next(tree.keys_of(error.record, self.index), None):
                        raise DamagedDataError(f"the data of {key!r} {error.cause}") from None
                    raise
        except DamagedCheckpointError as error:
            if error.damage and self._on_damage:
                self._on_damage(error.damage)
            raise

    def fill(self, copies: Iterable[Copy]) -> None:
        """Stream into existing tensors, within the buffer size. A DTensor gets its shard."""
        with self._naming():
            for share in _shares(map(without_repeats, into_shards(copies))):
                self._reader.fill(share)

    def chunks(self, stored: StoredTensor, count: int) -> Iterator[torch.Tensor]:
        """Yield a tensor's values in row-major order, `count` at a time, in one reused buffer."""
        with self._naming():
            yield from read_chunks(self._reader, stored, count)

    def read_run(self, stored: StoredTensor, skipped: int, view: memoryview) -> bool:
        """Read the bytes that follow `skipped` values of a tensor, if the file has them as such.

        Return whether it has. Call `verify` before relying on them.
        """
        if self.format == "dcp" or stored.swapped or stored.record.deflated_size is not None:
            return False
        with self._naming():
            start = (stored.offset + skipped) * stored.dtype.itemsize
            self._reader.read_run(stored.record, start, view)
        return True

    def verify(self, share: slice = slice(None)) -> None:
        """Check all data that no read has checked yet, or one rank's share of it."""
        with self._naming():
            if self.format == "dcp":
                self._reader.verify(share)
            else:
                self._reader.verify(self._records[share])

    def verify_headers(self) -> None:
        """Check the local headers of a zip. A load does without most, but `torch.load` does not."""
        if self.source and self._kind is Kind.TORCH:
            with self._naming():
                zip_reader.read_records(self.source)

    def load(self, node: Any, move: Move = lambda tensor, record: tensor) -> Any:
        """Make a part of the index real, on the CPU unless `move` takes its tensors elsewhere."""
        done: dict[int, Any] = {}
        with self._naming():
            return tree.substitute(node, _Builder(self._reader, move, done), done)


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
    def __init__(self, reader: Reader, move: Move, done: dict[int, Any]) -> None:
        self._reader = reader
        self._move = move
        self._done = done

    def _tensor(self, stored: StoredTensor) -> torch.Tensor:
        return self._move(self._reader.load(stored), stored.record)

    def __call__(self, node: StoredTensor | tree.StoredStorage | tree.Call) -> Any:
        if isinstance(node, StoredTensor):
            return self._tensor(node)
        if isinstance(node, tree.StoredStorage):
            return _storage(self._tensor, node)
        try:
            made = _make(node, tree.substitute(node.args, self, self._done))
            # Its state may refer back to it.
            self._done[id(node)] = (node, made)
            parts = (node.state, node.appended, node.assigned)
            return _complete(node, made, *tree.substitute(parts, self, self._done))
        except (CheckpointError, MemoryError, OSError):
            raise
        except Exception as error:
            name = getattr(node.function, "__qualname__", node.function)
            raise DamagedCheckpointError(f"{name} rejects what it holds ({error})") from error


def _storage(load: Callable[[StoredTensor], torch.Tensor], node: tree.StoredStorage) -> Any:
    stored = node.as_tensor()
    # Quantized dtypes cannot be copied as such, so read integers of their width.
    if "qint" in str(stored.dtype) or "quint" in str(stored.dtype):
        stored.dtype = torch.uint8 if stored.dtype.itemsize == 1 else torch.int32
    return torch_private.typed_storage(load(stored), node.dtype)


def _make(call: tree.Call, args: tuple[Any, ...]) -> Any:
    function: Any = call.function
    made = function.__new__(function, *args) if call.is_new else function(*args)
    if isinstance(made, torch.Tensor) and made.layout != torch.strided:
        torch_private.validate_rebuilt_sparse_tensors()
    return made


def _complete(
    call: tree.Call, made: Any, state: Any, appended: list[Any], assigned: list[Any]
) -> Any:
    """Do what the pickle protocol does with a reduced object."""
    for item in appended:
        made.append(item)
    for key, value in zip(assigned[::2], assigned[1::2], strict=True):
        made[key] = value
    if state is None:
        return made
    if isinstance(made, type) or made is call.function:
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


def verify_own_checksums(source: Source, options: StreamOptions) -> None:
    """Check a file of unknown format, as far as it has checksums of its own."""
    kind = kind_of(source)
    with naming(source.path):
        if kind is Kind.SAFETENSORS:
            records = safetensors_file.read_records(source, options.verify)
        else:
            try:
                records = zip_reader.read_records(source, limited=False)
            except DamagedCheckpointError as error:
                is_foreign = isinstance(error, zip_reader.UnsupportedZipError)
                if kind is Kind.TORCH or (kind is Kind.OTHER_ZIP and not is_foreign):
                    raise
                return
        Reader(source, options).verify(records.values())
