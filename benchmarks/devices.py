"""CUDA, on a GPU or on the tests' stand-in: reaching it, waiting for it, counting its memory."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TypeVar

import torch

from benchmarks import isolation
from benchmarks.results import STAND_IN, Skipped
from tests import stand_in

T = TypeVar("T")
_INSTANT = "STAND_IN_INSTANT"


def on_stand_in(function: Callable[[], T], instant: bool = False) -> T:
    """Return `function()`, from a process whose CUDA is the stand-in."""
    if stand_in.is_active() and instant == bool(os.environ.get(_INSTANT)):
        return isolation.call(function)
    try:
        environment = stand_in.environment(**{_INSTANT: "1" if instant else ""})
    except stand_in.Unavailable as reason:
        raise Skipped(str(reason)) from None
    return isolation.call_anew(function, environment)


def stand_in_count(name: str) -> int:
    return importlib.import_module("cuda_stand_in").count(name)


def label(device: str) -> str:
    """What a report calls `device`, so that the stand-in never passes for a GPU."""
    return STAND_IN if device == "cuda" and stand_in.is_active() else device


def preload(device: str) -> None:
    """Do once what each forked process would otherwise spend a second on."""
    if label(device) == STAND_IN:
        importlib.import_module("stand_in_kernels").install()


def set_up(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise Skipped("torch finds no CUDA device")


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def count_memory(device: str) -> Iterator[SimpleNamespace]:
    """Yield an object that afterwards has the `peak` and `kept` bytes above the start."""
    if device == "cuda":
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
