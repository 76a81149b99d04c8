"""Waiting for a device, and counting its memory."""

import contextlib
import importlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from benchmarks.results import Skipped

SIMULATED = "sim:0"
_SIMULATOR = "tests.simulated_device"


def set_up(device: str) -> None:
    if device == SIMULATED:
        importlib.import_module(_SIMULATOR)  # registers the device, for good
    elif device == "cuda" and not torch.cuda.is_available():
        raise Skipped("torch finds no CUDA device")


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def count_memory(device: str) -> Iterator[SimpleNamespace]:
    """Yield an object that afterwards has the `peak` and `kept` bytes above the start."""
    if device == SIMULATED:
        with importlib.import_module(_SIMULATOR).measure() as used:
            yield used
    elif device == "cuda":
        # Requested bytes, since the allocator's rounding would blur an exact bound.
        used = SimpleNamespace()
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_stats()["requested_bytes.all.current"]
        yield used
        statistics = torch.cuda.memory_stats()
        used.peak = statistics["requested_bytes.all.peak"] - start
        used.kept = statistics["requested_bytes.all.current"] - start
    else:
        yield SimpleNamespace(peak=0, kept=0)
