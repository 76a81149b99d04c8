"""A DCP folder, read in one process as if it were one file of whole tensors."""

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from zlib_ng import zlib_ng

from lowmem_ckpt import storage
from lowmem_ckpt.errors import (
    DamagedCheckpointError,
    DamagedDataError,
    damaged,
    naming,
    replaced,
    unsafe,
)
from lowmem_ckpt.formats import kinds
from lowmem_ckpt.formats.dcp import index, metadata
from lowmem_ckpt.formats.dcp.dtensors import box_of
from lowmem_ckpt.formats.dcp.index import ChunkedTensor, ChunkRead, Contents, Part, parts_of
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.storage.urls import path_of
from lowmem_ckpt.streaming.memory import allocate
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.reader import Reader
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record, StoredTensor

# A process may open 1,024 files by default, and there is one for each rank and recoverable.
_MAX_OPEN = 32
# With fewer files than this, every rank opens all of them before it reads any.
FEW_FILES = _MAX_OPEN


class Files:
    """The files of one sharded folder, of which only a few are open at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._identity = self._identify()
        self._sources: dict[str, Source] = {}
        self._sizes: Mapping[str, int] = {}

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()

    def expect(self, sizes: Mapping[str, int], names: Sequence[str]) -> None:
        """Set the least size of each file. If they are few, open and check `names` at once.

        They then stay readable if the checkpoint is deleted. Of many, each rank opens only its own.
        """
        self._sizes = sizes
        if len(sizes) < FEW_FILES:
            for name in names:
                with self.reading(name):
                    pass

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Source]:
        """Errors inside name this file, unless they name another already."""
        path = self.folder / name
        source = self._open(name)
        with naming(path):
            if source.size < self._sizes.get(name, 0):
                raise DamagedCheckpointError("it is cut short")
            try:
                yield source
            except DamagedRecordError as error:
                raise DamagedDataError(f"the data of {error.record.name!r} {error.cause}") from None

    def _open(self, name: str) -> Source:
        if name in self._sources:
            return self._sources[name]
        if name in ("", os.curdir, os.pardir) or {"/", "\\", ":", "\0"} & set(name):
            raise unsafe(self.folder, f"it names {name[:200]!a}, which is no file inside it.")
        if len(self._sources) > _MAX_OPEN:
            self._sources.popitem()[1].close()
        with contextlib.suppress(FileNotFoundError):
            self._sources[name] = storage.open_source(self.folder / name)
        if self._identify() != self._identity:
            raise replaced(self.folder)
        if name not in self._sources:
            # The folder's own time changes when the file is put back, which lifts the finding.
            raise damaged(self.folder, f"its file {name!a} is missing")
        return self._sources[name]

    def _identify(self) -> int | None:
        status = storage.status(self.folder)
        return status.inode if status else None


class ShardedFolder:
    """Does for a `TensorFile` what a `Source` and a `Reader` do. It uses no collective."""

    def __init__(self, path: str | os.PathLike[str], options: StreamOptions) -> None:
        self._options = options
        self._files = Files(path_of(path))
        try:
            self._contents = contents = self._read_contents()
            self._files.expect(contents.file_sizes, contents.file_names)
        except BaseException:
            self._files.close()
            raise
        self.index = contents.index
        # By file, the offsets of the records that have passed. None if all of it has.
        self._passed: dict[str, set[int] | None] = {}

    def close(self) -> None:
        self._files.close()
        self.index, self._contents = None, Contents(None, [])

    def fill(self, copies: Iterable[Copy]) -> None:
        """Act as `target.copy_(stored)` on each pair. Only the chunks that it needs are read."""
        # Tied weights name one tensor twice. As in torch, the last value wins.
        latest = {_identity(copy[1]): copy for copy in copies if copy[1].numel()}
        parts: list[Part] = []
        for stored, target in latest.values():
            if saved := self._contents.tensors.get(stored.record):
                parts += parts_of(saved, stored, target.detach())
            else:
                with self._files.reading(self._contents.homes[stored.record]) as source:
                    Reader(source, self._options).fill([(stored, target)])
        if parts:
            from lowmem_ckpt.formats.dcp.plugin import read_parts

            read_parts(parts, self._read_chunks)

    def load(self, stored: StoredTensor) -> torch.Tensor:
        if stored.record in self._contents.homes:
            with self._files.reading(self._contents.homes[stored.record]) as source:
                return Reader(source, self._options).load(stored)
        flat = allocate((stored.span,), (1,), stored.dtype, "cpu")
        self.fill([(dataclasses.replace(stored, shape=(stored.span,), stride=(1,)), flat)])
        return flat.set_(flat.untyped_storage(), 0, stored.shape, stored.stride)

    def verify(self, share: slice) -> None:
        """Check what no read has checked yet, in this `share` of the files."""
        contents = self._contents
        names = dict.fromkeys([*contents.file_sizes, *contents.homes.values()])
        for name in list(names)[share] if self._options.verify else ():
            if self._passed.get(name, ()) is None:
                continue
            with self._files.reading(name) as source:
                if name in self._passed or name not in contents.file_crcs:
                    self._verify_records(name, source)
                else:
                    self._verify_file(name, source)
            self._passed[name] = None

    def _read_contents(self) -> Contents:
        files, stamp = self._files, None
        if storage.exists(files.folder / kinds.SHARD_INDEX):
            with files.reading(kinds.SHARD_INDEX) as source:
                contents, stamp = index.read(source, self._options)
            # `cp folder/* elsewhere` leaves it behind, and only plain DCP needs it.
            if not storage.exists(files.folder / kinds.DCP_METADATA):
                del contents.file_sizes[kinds.DCP_METADATA]
                return contents
        with files.reading(kinds.DCP_METADATA) as source:
            if stamp and (source.size, _tail_crc(source)) == (stamp.size, stamp.tail_crc32):
                return contents
            fields = metadata.parse(source)
            if stamp and metadata.save_id(fields) == stamp.save_id:
                raise DamagedCheckpointError("it fails its CRC32 checksum")
            # Plain DCP wrote the folder, or has written over it.
            return metadata.read(fields, files, self._options.verify)

    def _read_chunks(self, reads: Iterable[ChunkRead]) -> None:
        by_file: dict[str, list[ChunkRead]] = defaultdict(list)
        for read in reads:
            by_file[self._contents.file_names[read.saved.files[read.row]]].append(read)
        for name, group in by_file.items():
            with self._files.reading(name) as source:
                chunks = {(r.saved, r.row): None for r in group}
                located = {chunk: self._locate(*chunk, name, source) for chunk in chunks}
                Reader(source, self._options).fill(
                    (box_of(located[r.saved, r.row], r.corner, r.target.shape), r.target)
                    for r in group
                )
            if (passed := self._passed.setdefault(name, set())) is not None:
                passed.update(stored.record.offset for stored in located.values())

    def _locate(self, saved: ChunkedTensor, row: int, name: str, source: Source) -> StoredTensor:
        stored = saved.locate(row, source)
        record = stored.record
        if record.offset + (record.deflated_size or record.size) > source.size:
            raise DamagedRecordError(record, "is cut short")
        # A checksum costs a read of the whole chunk, which one slice after another must not repeat.
        passed = self._passed.get(name, ())
        if passed is None or record.offset in passed:
            record.crc = None
        return stored

    def _verify_file(self, name: str, source: Source) -> None:
        """This covers the headers too, which only plain DCP reads."""
        contents = self._contents
        whole = Record(name, 0, contents.file_sizes[name], contents.file_crcs[name])
        try:
            Reader(source, self._options).verify([whole])
        except DamagedRecordError as error:
            self._verify_records(name, source)  # To name the tensor, if one is hit.
            raise DamagedCheckpointError(f"it {error.cause}") from None

    def _verify_records(self, name: str, source: Source) -> None:
        contents = self._contents
        records = [record for record, home in contents.homes.items() if home == name]
        if name in contents.file_names:
            number = contents.file_names.index(name)
            for saved in contents.tensors.values():
                rows = (saved.files == number).nonzero()[0].tolist()
                records += [self._locate(saved, row, name, source).record for row in rows]
        Reader(source, self._options).verify(records)


def _tail_crc(source: Source) -> int:
    start = max(0, source.size - index.METADATA_TAIL)
    return zlib_ng.crc32(source.read(start, index.METADATA_TAIL))


def _identity(target: torch.Tensor) -> object:
    # Some devices have no addresses.
    start = target.data_ptr()
    return (
        (start, target.dtype, target.shape, target.stride(), target.device) if start else id(target)
    )
