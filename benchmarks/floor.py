"""The floor of a load: `preadv` and CRC32 on threads, straight into tensors, and nothing else.

`Plan` works out every read from SpeechBrain's files beforehand. Only `Plan.run` is timed. For a
GPU, it reads into a pinned copy of the whole state, and sends each part on as soon as it is read.
"""

import itertools
import os
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from zlib_ng import zlib_ng

from benchmarks import host_memory
from benchmarks.workloads import State

# Still in the last-level cache for the checksum. Slices that fit the core's own cache measured
# slower, since each read and each checksum hands over the GIL.
READ_BYTES = 4 << 20
TASK_BYTES = 32 << 20  # long enough that threads rarely fault on the same huge page
_MAX_GAP = 4096  # zip headers between small tensors are read along, to save system calls
MAX_PARTS = 1024  # IOV_MAX
_ALIGNMENT = 64


@dataclass(eq=False)
class Record:
    """One tensor's bytes in a file, and where they go."""

    offset: int
    size: int
    crc: int
    shape: torch.Size
    dtype: torch.dtype
    memory: memoryview = field(default_factory=lambda: memoryview(b""))
    # For a tensor on a GPU: `memory` as a tensor, and the bytes on the device.
    pinned: torch.Tensor | None = None
    target: torch.Tensor | None = None


class Part(NamedTuple):
    record: Record
    start: int
    stop: int


@dataclass
class Read:
    path: Path
    offset: int
    size: int = 0
    parts: list[Part] = field(default_factory=list)


class Plan:
    def __init__(self, checkpoint: Path, state: State) -> None:
        self._state = state
        self._missing: list[tuple[torch.Tensor, str, Record]] = []
        self._missing_on_device: list[tuple[torch.Tensor, str, Record]] = []
        self._gap = Record(0, _MAX_GAP, 0, torch.Size(), torch.uint8)
        self._gap.memory = memoryview(bytearray(_MAX_GAP))
        self._records = {
            checkpoint / "model.ckpt": self._plan_model(checkpoint / "model.ckpt"),
            checkpoint / "optimizer.ckpt": self._plan_optimizer(checkpoint / "optimizer.ckpt"),
        }
        reads = [read for path in self._records for read in self._reads(path)]
        step = TASK_BYTES // READ_BYTES
        self._tasks = [reads[start : start + step] for start in range(0, len(reads), step)]

    def run(self) -> None:
        self._allocate_on_device()
        self.read(uploads=True)

    def upload(self) -> None:
        """Copy what `read` has left in pinned memory, a whole tensor at a time."""
        self._allocate_on_device()
        for record in itertools.chain(*self._records.values()):
            if record.target is not None and record.pinned is not None:
                record.target.copy_(record.pinned, non_blocking=True)

    def read(self, uploads: bool) -> None:
        assert self._state.optimizer is not None
        self._state.optimizer.param_groups[0].update(self._hyperparameters)
        if self._missing:
            self._allocate_missing(self._state.optimizer)
        self._files = {path: os.open(path, os.O_RDONLY) for path in self._records}
        checksums: dict[Record, int] = {}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for pieces in pool.map(partial(self._run_task, uploads), self._tasks):
                for record, (crc, size) in pieces.items():
                    before = checksums.get(record)
                    checksums[record] = zlib_ng.crc32_combine(before, crc, size) if before else crc
        for path, records in self._records.items():
            os.close(self._files[path])
            if any(checksums[record] != record.crc for record in records):
                raise RuntimeError(f"{path.name} fails its checksum")

    def _run_task(self, uploads: bool, reads: list[Read]) -> dict[Record, tuple[int, int]]:
        pieces: dict[Record, tuple[int, int]] = {}
        for read in reads:
            views = [record.memory[start:stop] for record, start, stop in read.parts]
            os.preadv(self._files[read.path], views, read.offset)
            for (record, start, stop), view in zip(read.parts, views, strict=True):
                if uploads and record.target is not None and record.pinned is not None:
                    record.target[start:stop].copy_(record.pinned[start:stop], non_blocking=True)
                if record is not self._gap:
                    crc, size = pieces.get(record, (0, 0))
                    pieces[record] = zlib_ng.crc32(view, crc), size + len(view)
        return pieces

    def _allocate_missing(self, optimizer: torch.optim.Optimizer) -> None:
        # One mapping for all of it, so that even small tensors lie on huge pages.
        sizes = [record.size + -record.size % _ALIGNMENT for _, _, record in self._missing]
        starts = [0, *itertools.accumulate(sizes)]
        arena = host_memory.map_huge_pages(starts.pop())
        for (parameter, key, record), start in zip(self._missing, starts, strict=True):
            record.memory = memoryview(arena)[start : start + record.size]
            tensor = torch.frombuffer(record.memory, dtype=record.dtype)
            optimizer.state[parameter][key] = tensor.view(record.shape)

    def _allocate_on_device(self) -> None:
        assert self._state.optimizer is not None
        for parameter, key, record in self._missing_on_device:
            tensor = torch.empty(record.shape, dtype=record.dtype, device=parameter.device)
            self._state.optimizer.state[parameter][key] = tensor
            record.target = bytes_of(tensor)

    def _plan_model(self, path: Path) -> list[Record]:
        saved, records = _index(path)
        for name, tensor in self._state.model.state_dict().items():
            _aim(records[saved[name]], tensor)
        return list(records.values())

    def _plan_optimizer(self, path: Path) -> list[Record]:
        assert self._state.optimizer is not None
        saved, records = _index(path)
        (group,) = saved["param_groups"]
        self._hyperparameters = {key: value for key, value in group.items() if key != "params"}
        for number, parameter in enumerate(self._state.model.parameters()):
            live = self._state.optimizer.state.get(parameter)
            for key, tensor in saved["state"][number].items():
                if live:
                    _aim(records[tensor], live[key])
                elif parameter.is_cpu or key == "step":
                    self._missing.append((parameter, key, records[tensor]))
                else:
                    _pin(records[tensor])
                    self._missing_on_device.append((parameter, key, records[tensor]))
        return list(records.values())

    def _reads(self, path: Path) -> list[Read]:
        reads = [Read(path, 0)]
        for record in sorted(self._records[path], key=lambda record: record.offset):
            for start in range(0, record.size, READ_BYTES):
                size = min(READ_BYTES, record.size - start)
                read = reads[-1]
                gap = record.offset + start - read.offset - read.size
                is_full = read.size + size > READ_BYTES or len(read.parts) + 2 > MAX_PARTS
                if is_full or gap > _MAX_GAP:
                    read = Read(path, record.offset + start)
                    reads.append(read)
                elif gap:
                    read.parts.append(Part(self._gap, 0, gap))
                    read.size += gap
                read.parts.append(Part(record, start, start + size))
                read.size += size
        return [read for read in reads if read.parts]


def _index(path: Path) -> tuple[Any, dict[torch.Tensor, Record]]:
    """The saved object, mapped but unread, and the record of each of its tensors."""
    crc_at = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for entry in archive.infolist():
            if entry.filename.split("/")[1] == "data":
                file.seek(entry.header_offset)
                name_size, extra_size = struct.unpack("<26xHH", file.read(30))
                crc_at[file.tell() + name_size + extra_size] = entry.CRC
    saved = torch.load(path, mmap=True, weights_only=True)
    tensors = [leaf for leaf in tree_leaves(saved) if isinstance(leaf, torch.Tensor)]
    # Tensors lie in the mapping as they do in the file.
    base = min(tensor.data_ptr() for tensor in tensors) - min(crc_at)
    records = {}
    for tensor in tensors:
        offset = tensor.data_ptr() - base
        records[tensor] = Record(offset, tensor.nbytes, crc_at[offset], tensor.shape, tensor.dtype)
    return saved, records


def _aim(record: Record, tensor: torch.Tensor) -> None:
    if tensor.is_cpu:
        record.memory = memory_of(tensor)
    else:
        _pin(record)
        record.target = bytes_of(tensor)


def _pin(record: Record) -> None:
    record.pinned = torch.empty(record.size, dtype=torch.uint8, pin_memory=True)
    record.memory = memory_of(record.pinned)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def memory_of(tensor: torch.Tensor) -> memoryview:
    return bytes_of(tensor).numpy().data
