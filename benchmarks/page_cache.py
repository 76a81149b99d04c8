"""Puts a folder's files into the page cache or out of it, and checks that it worked."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

from benchmarks.results import MIB, Skipped

_TOLERANCE = 0.01
_WARMING_PASSES = 5


def warm(folder: Path) -> None:
    # The kernel may reclaim pages even while they are being read, so one pass is not always enough.
    for _ in range(_WARMING_PASSES):
        if cached_share(folder) == 1:
            return
        _read_all(folder)
    if (share := cached_share(folder)) < 1 - _TOLERANCE:
        raise Skipped(f"the page cache keeps only {share:.0%} of the files")


def chill(folder: Path) -> None:
    evict(folder)
    if (share := cached_share(folder)) > _TOLERANCE:
        raise Skipped(f"{share:.0%} of the files stay cached; put --work-dir on a disk")


def evict(folder: Path) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file)  # dirty pages cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_share(folder: Path) -> float:
    return float(np.concatenate([_cached_pages(path) for path in _files(folder)]).mean())


def _read_all(folder: Path) -> None:
    buffer = bytearray(8 * MIB)
    for path in _files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _cached_pages(path: Path) -> np.ndarray:
    mapping = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    if mincore(mapping.ctypes, ctypes.c_size_t(len(mapping)), pages.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return pages & 1


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
