"""The floor of a save: `pwritev` and CRC32 on threads, early writeback, `fsync`, and nothing else.

The file has no format: it holds the tensors' bytes end to end. Only `Plan.run` is timed. From
a GPU, it fills a pinned copy of the whole state, and writes each part as soon as it has arrived.
"""

import bisect
import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from zlib_ng import zlib_ng

from benchmarks.floor import MAX_PARTS, memory_of
from benchmarks.workloads import State

WRITE_BYTES = 4 << 20  # still in the last-level cache after the checksum
_START_WRITEBACK = 2  # SYNC_FILE_RANGE_WRITE
_LEARNING_RATE = struct.Struct("d")


class Plan:
    def __init__(self, path: Path, state: State) -> None:
        assert state.optimizer is not None
        self._path = path
        self._start_writeback = ctypes.CDLL(None).sync_file_range
        self._start_writeback.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
        views, size = [], 0
        # Each with its offset in the file.
        self._downloads: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        for tensor in state.tensors().values():
            on_host = tensor
            if not tensor.is_cpu:
                on_host = torch.empty_like(tensor, device="cpu", pin_memory=True)
                self._downloads.append((size, on_host, tensor))
            views.append(memory_of(on_host))
            size += tensor.nbytes
        views.append(memoryview(_LEARNING_RATE.pack(state.optimizer.param_groups[0]["lr"])))
        self._writes: list[tuple[int, list[memoryview]]] = []
        offset = 0
        for view in views:
            while view:
                # Writes end on page boundaries, so that none touches a page under writeback.
                if offset % WRITE_BYTES == 0 or len(self._writes[-1][1]) == MAX_PARTS:
                    self._writes.append((offset, []))
                part = view[: WRITE_BYTES - offset % WRITE_BYTES]
                self._writes[-1][1].append(part)
                view, offset = view[len(part) :], offset + len(part)

    def run(self) -> None:
        self._path.parent.mkdir()
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._arrivals = []
        for _, pinned, tensor in self._downloads:
            pinned.copy_(tensor, non_blocking=True)
            self._arrivals.append(torch.cuda.current_stream().record_event())
        checksum = 0
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for crc, size in pool.map(self._write, self._writes):
                checksum = zlib_ng.crc32_combine(checksum, crc, size)
        os.pwrite(self._file, checksum.to_bytes(4, "little"), os.fstat(self._file).st_size)
        os.fsync(self._file)
        os.close(self._file)

    def _write(self, write: tuple[int, list[memoryview]]) -> tuple[int, int]:
        offset, parts = write
        if self._downloads:
            end = offset + sum(map(len, parts))
            begun = bisect.bisect_left(self._downloads, end, key=lambda download: download[0])
            self._arrivals[begun - 1].synchronize()
        crc = 0
        for part in parts:
            crc = zlib_ng.crc32(part, crc)
        size = os.pwritev(self._file, parts, offset)
        self._start_writeback(self._file, offset, size, _START_WRITEBACK)
        return crc, size


def read_back(path: Path, state: State) -> None:
    assert state.optimizer is not None
    learning_rate = memoryview(bytearray(_LEARNING_RATE.size))
    checksum = 0
    with path.open("rb") as file:
        for view in (*map(memory_of, state.tensors().values()), learning_rate):
            file.readinto(view)
            checksum = zlib_ng.crc32(view, checksum)
        if file.read() != checksum.to_bytes(4, "little"):
            raise RuntimeError(f"{path.name} fails its checksum")
    (state.optimizer.param_groups[0]["lr"],) = _LEARNING_RATE.unpack(learning_rate)
