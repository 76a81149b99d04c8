"""Shares batches of work among lanes. A lane is a thread with a host buffer of its own.

A lane takes a batch from start to end, so nothing is handed from thread to thread. While one waits
for a disk or a GPU, the others read, checksum and cast.
"""

import functools
import itertools
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate, raw_bytes
from lowmem_ckpt.streaming.options import core_count
from lowmem_ckpt.streaming.transfers import Link, Transfers
from lowmem_ckpt.threads import run_on_threads

B = TypeVar("B")
T = TypeVar("T")

# Smaller buffers need more Python for each byte, and larger ones fall out of the cache.
BUFFER_SIZE = 4 * 1024 * 1024
_DEVICE_LANES = 8
_MAX_PINNED = 16 * BUFFER_SIZE


@dataclass(frozen=True)
class Lanes:
    """How a budget is divided: each lane has `size` bytes for data, and `scratch` to convert it."""

    count: int
    size: int
    scratch: int = 0
    devices: Collection[torch.device] = ()
    # The block that all buffers are cut from, if they are pinned.
    pinned: int = 0


def host_lanes(budget: int, count: int) -> Lanes:
    return Lanes(count, _power_of_two(min(budget // count, BUFFER_SIZE)))


def device_lanes(
    budget: int, devices: Collection[torch.device], converts: bool, limit: int | None = None
) -> Lanes:
    # torch rounds a pinned block up to a power of two, and keeps a freed one for requests of its
    # own size. So every call asks for the same block.
    block = _power_of_two(min(budget, _MAX_PINNED))
    # Two for each core, since one may be waiting for its transfer.
    count = limit or min(2 * core_count(), max(_DEVICE_LANES, block // BUFFER_SIZE))
    parts = 2 if converts else 1
    block = max(block, parts * ALIGNMENT)
    count = min(count, block // parts // ALIGNMENT)
    size = _power_of_two(block // parts // count)
    return Lanes(count, size, size if converts else 0, devices, block)


def _power_of_two(limit: int) -> int:
    return max(ALIGNMENT, 1 << limit.bit_length() >> 1)


class Lane:
    """Its buffer is made on first use, since many batches need none."""

    def __init__(self, lanes: Lanes, link: Link, memory: torch.Tensor | None) -> None:
        self._lanes = lanes
        self._link = link
        self._memory = memory
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    @functools.cached_property
    def data(self) -> torch.Tensor:
        if self._memory is None:
            size = self._lanes.size + self._lanes.scratch
            self._memory = allocate((size,), (1,), torch.uint8, "cpu")
        return self._memory

    @functools.cached_property
    def space(self) -> memoryview:
        return raw_bytes(self.data)[: self._lanes.size]

    @functools.cached_property
    def transfers(self) -> Transfers:
        return Transfers(self._link, self.data[self._lanes.size :])

    def view(
        self, position: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
    ) -> torch.Tensor:
        """Return a tensor that starts `position` bytes into the buffer."""
        if (typed := self._typed.get(dtype)) is None:
            typed = self._typed[dtype] = self.data.view(dtype)
        return typed.as_strided(shape, stride, typed.storage_offset() + position // dtype.itemsize)


def run_batches(
    batches: Iterator[B],
    lanes: Lanes,
    work: Callable[[B, Lane], None],
    in_order: Callable[[B, Lane], None] | None = None,
) -> None:
    """Call `work` for each batch, and raise the error of the earliest that has failed.

    `in_order` comes before it, for one batch at a time. Once this has returned or raised, no thread
    runs and no transfer is under way.
    """
    first = list(itertools.islice(batches, max(2, lanes.count)))
    if len(first) <= 1 and not lanes.devices:  # Not worth starting a thread.
        for batch in first:
            lane = Lane(lanes, Link(()), None)
            if in_order:
                in_order(batch, lane)
            work(batch, lane)
    elif first:
        count = min(len(first), lanes.count)
        run = _Run(itertools.chain(_drain(first), batches), lanes, work, in_order)
        try:
            run_on_threads(run.drive, count, run.stop)
            if run.errors:
                raise run.errors[min(run.errors)]
        finally:
            run.close()


def _drain(items: list[B]) -> Iterator[B]:
    while items:
        yield items.pop(0)


class _Run(Generic[B]):
    def __init__(
        self,
        batches: Iterable[B],
        lanes: Lanes,
        work: Callable[[B, Lane], None],
        in_order: Callable[[B, Lane], None] | None,
    ) -> None:
        self._batches = iter(batches)
        self._lanes, self._work, self._in_order = lanes, work, in_order
        self._link = Link(lanes.devices)
        self._caller = threading.get_ident()
        self._is_inference = torch.is_inference_mode_enabled()
        self._taking = threading.Lock()
        self._numbers = itertools.count()
        self._is_stopped = False
        self._pinned: list[torch.Tensor] | None = None
        self.errors: dict[int, BaseException] = {}

    def stop(self) -> None:
        self._is_stopped = True

    def close(self) -> None:
        """An error's traceback holds this object, and must not hold the buffers."""
        self._pinned = None
        self.errors.clear()

    def drive(self) -> None:
        # What runs in order has the cores to itself. Otherwise the lanes have one each.
        if self._lanes.count > 1 and not self._in_order and threading.get_ident() != self._caller:
            torch_private.compute_on_this_thread_alone()
        # The caller's modes do not reach this thread.
        with torch.inference_mode(self._is_inference), torch.no_grad(), self._link.joined():
            lane = Lane(self._lanes, self._link, self._pinned_share())
            while True:
                with self._taking:
                    number = next(self._numbers)
                    batch = None if self._is_stopped else self._attempt(number, self._take, lane)
                if batch is None:
                    return
                self._attempt(number, self._work, batch, lane)

    def _take(self, lane: Lane) -> B | None:
        batch = next(self._batches, None)
        if batch is not None and self._in_order:
            self._in_order(batch, lane)
        return batch

    def _attempt(self, number: int, step: Callable[..., T], *args: object) -> T | None:
        try:
            return step(*args)
        except BaseException as error:
            self.stop()
            traceback.clear_frames(error.__traceback__)
            self.errors[number] = error
            return None

    def _pinned_share(self) -> torch.Tensor | None:
        lanes = self._lanes
        with self._taking:
            if self._pinned is None:
                block = self._link.pin(lanes.pinned)
                share = lanes.size + lanes.scratch
                self._pinned = [] if block is None else list(block.split(share)[: lanes.count])
            return self._pinned.pop() if self._pinned else None
