"""Shares batches of work among lanes. A lane is a thread with a host buffer of its own.

A lane takes a batch from start to end, so nothing is handed from thread to thread. While one waits
for a disk or a GPU, the others read, checksum and cast.
"""

import itertools
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate, raw_bytes
from lowmem_ckpt.streaming.options import core_count
from lowmem_ckpt.streaming.transfers import Link, Transfers, Turn
from lowmem_ckpt.threads import run_on_threads

B = TypeVar("B")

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
    # Whether torch may compute on all cores. Otherwise the lanes have one each.
    has_teams: bool = False


def host_lanes(budget: int, count: int) -> Lanes:
    return Lanes(count, _power_of_two(min(budget // count, BUFFER_SIZE)))


def device_lanes(
    budget: int, devices: Collection[torch.device], converts: bool, limit: int | None = None
) -> Lanes:
    # torch rounds a pinned block up to a power of two, and keeps a freed one for requests of its
    # own size. So every call asks for the same block.
    block = _power_of_two(min(budget, _MAX_PINNED))
    # Two for each core, since one may be waiting for its transfer.
    count = min(2 * core_count(), limit or max(_DEVICE_LANES, block // BUFFER_SIZE))
    parts = 2 if converts else 1
    block = max(block, parts * ALIGNMENT)
    count = min(count, block // parts // ALIGNMENT)
    size = _power_of_two(block // parts // count)
    return Lanes(count, size, size if converts else 0, devices, block)


def _power_of_two(limit: int) -> int:
    return max(ALIGNMENT, 1 << limit.bit_length() >> 1)


class Lane:
    """Its buffer is made on first use, since many batches need none."""

    def __init__(self, lanes: Lanes, turn: Turn, link: Link, memory: torch.Tensor | None) -> None:
        self.turn = turn
        self._lanes = lanes
        self._link = link
        self._data = memory
        self._space: memoryview | None = None
        self._transfers: Transfers | None = None
        self._typed: dict[torch.dtype, tuple[torch.Tensor, int]] = {}

    @property
    def data(self) -> torch.Tensor:
        if self._data is None:
            size = self._lanes.size + self._lanes.scratch
            self._data = allocate((size,), (1,), torch.uint8, "cpu")
        return self._data

    @property
    def space(self) -> memoryview:
        if self._space is None:
            self._space = raw_bytes(self.data)[: self._lanes.size]
        return self._space

    @property
    def transfers(self) -> Transfers:
        if self._transfers is None:
            self._transfers = Transfers(self._link, self.turn, self.data[self._lanes.size :])
        return self._transfers

    def start_transfers(self) -> None:
        if self._transfers:
            self._transfers.start()

    def wait_for_transfers(self) -> None:
        """Call this without the turn, before the buffer is read or used again."""
        if self._transfers:
            self._transfers.wait()

    def view(
        self, position: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
    ) -> torch.Tensor:
        """Return a tensor that starts `position` bytes into the buffer."""
        if dtype not in self._typed:
            typed = self.data.view(dtype)
            self._typed[dtype] = typed, int(typed.storage_offset())
        typed, start = self._typed[dtype]
        return typed.as_strided(shape, stride, start + position // dtype.itemsize)


def run_batches(batches: Iterator[B], lanes: Lanes, work: Callable[[B, Lane], None]) -> None:
    """Call `work` for each batch, and raise the error of the earliest that has failed.

    Each call starts with the turn, in the order of the batches. Once this has returned or raised,
    no thread runs and no transfer is under way.
    """
    first = list(itertools.islice(batches, max(2, lanes.count)))
    if len(first) == 1 and not lanes.devices:  # Not worth starting a thread.
        turn = Turn()
        turn.lock.acquire()
        work(first[0], Lane(lanes, turn, Link(()), None))
    elif first:
        count = min(len(first), lanes.count)
        run = _Run(itertools.chain(_drain(first), batches), lanes, work)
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
    def __init__(self, batches: Iterator[B], lanes: Lanes, work: Callable[[B, Lane], None]) -> None:
        self._batches = enumerate(batches)
        self._lanes = lanes
        self._work = work
        self._turn = Turn()
        self._link = Link(lanes.devices)
        self._caller = threading.get_ident()
        self._is_inference = torch.is_inference_mode_enabled()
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
        lanes = self._lanes
        # The caller's modes do not reach this thread.
        with self._turn.lock, torch.inference_mode(self._is_inference), torch.no_grad():
            if lanes.count > 1 and not lanes.has_teams and threading.get_ident() != self._caller:
                torch_private.compute_on_this_thread_alone()
            with self._link.joined():
                lane, number = Lane(lanes, self._turn, self._link, self._pinned_share()), 0
                try:
                    while not self._is_stopped and (taken := next(self._batches, None)):
                        number = taken[0]
                        self._work(taken[1], lane)
                except BaseException as error:
                    self.stop()
                    traceback.clear_frames(error.__traceback__)
                    self.errors[number] = error
                    del lane  # The traceback keeps this frame.

    def _pinned_share(self) -> torch.Tensor | None:
        lanes = self._lanes
        if self._pinned is None:
            block = self._link.pin(lanes.pinned)
            share = lanes.size + lanes.scratch
            self._pinned = [] if block is None else list(block.split(share)[: lanes.count])
        return self._pinned.pop() if self._pinned else None
