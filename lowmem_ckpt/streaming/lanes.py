"""Shares batches of work among lanes. A lane is a thread with a host buffer of its own.

A lane takes a batch from start to end, so nothing is handed from thread to thread. While one waits
for a disk or a GPU, the others read, checksum and cast.
"""

import contextlib
import itertools
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from lowmem_ckpt import torch_private, torch_versions
from lowmem_ckpt.streaming.memory import ALIGNMENT, allocate, raw_bytes
from lowmem_ckpt.streaming.options import core_count
from lowmem_ckpt.streaming.stored import is_dense, outermost, same_layout, span
from lowmem_ckpt.threads import run_on_threads

# A shorter copy on the host is over before another lane has woken up.
_SLOW_COPY = 128 * 1024

# A target, and its source.
Pair = tuple[torch.Tensor, torch.Tensor]

# To start a transfer takes about as long as to move this many bytes.
_COST_OF_A_TRANSFER = 256 * 1024
# In a file of transposed tensors of this size, one lane takes about as long as eight.
_BREAK_EVEN = 6 * 1024 * 1024

B = TypeVar("B")

# Smaller buffers need more Python for each byte, and larger ones fall out of the cache.
BUFFER_SIZE = 4 * 1024 * 1024
_DEVICE_LANES = 8
_MAX_PINNED = 16 * BUFFER_SIZE


class Turn:
    """Lets one lane at a time run Python.

    Each call into torch lets go of the GIL for a microsecond. Threads that wait for it would trade
    it back and forth, and each trade costs as much as ten calls. So the lanes wait for a turn
    instead, which is given up only for slow work. It also guards all that they share, such as a
    device that is not safe to use from two threads.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.given_up = _GivenUp(self.lock)

    def copy(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Act as `target.copy_(values)`, on the host."""
        if target.nbytes < _SLOW_COPY:
            target.copy_(values)
        else:
            with self.given_up:
                target.copy_(values)


class _GivenUp:
    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, *_: object) -> None:
        self._lock.acquire()


class Link:
    """The way to the devices, which all lanes share. It is made on the caller's thread.

    Transfers go on the caller's current streams, so they come after the kernels queued there.
    """

    def __init__(self, devices: Collection[torch.device]) -> None:
        self.streams = [torch.cuda.current_stream(d) for d in devices if d.type == "cuda"]
        self.is_asynchronous = len(self.streams) == len(devices)
        for device in (d for d in devices if d.type != "cuda"):
            # There the lanes use streams of their own, if it has any, and each transfer blocks.
            with contextlib.suppress(RuntimeError, ValueError):
                torch_versions.synchronize(device)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Use the streams on this thread, and leave no transfer under way."""
        # A new thread starts on GPU 0, and pinning would open a context there.
        with torch.cuda.device(self.streams[0].device if self.streams else -1):
            for stream in self.streams:
                if torch.cuda.current_stream(stream.device) != stream:
                    torch.cuda.set_stream(stream)
            try:
                yield
            finally:
                for stream in self.streams:
                    stream.synchronize()

    def pin(self, size: int) -> torch.Tensor | None:
        # Some containers allow no pinned memory. Pageable memory is only slower.
        with contextlib.suppress(RuntimeError):
            if self.streams and size:
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return None


class Transfers:
    """Those of one lane. They are queued, then started together, and have one event.

    torch makes a temporary on the device for a copy between other dtypes or layouts, or with gaps.
    So the device only ever sends or receives a run of its memory as it is, and the host converts.
    """

    def __init__(self, link: Link, turn: Turn, scratch: torch.Tensor) -> None:
        self._is_asynchronous = link.is_asynchronous
        self._turn = turn
        self._scratch = scratch
        self._used = 0
        # Both sides of each must be laid out alike.
        self.queue: list[Pair] = []
        # A lane that waits for such an event leaves its core to another.
        self._events = [(torch.cuda.Event(blocking=True), stream) for stream in link.streams]

    def start(self) -> None:
        for target, source in self.queue:
            target.copy_(source, self._is_asynchronous)
        self.queue.clear()
        for event, stream in self._events:
            event.record(stream)

    def wait(self) -> None:
        for event, _ in self._events:
            event.synchronize()
        self._used = 0

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Queue `target.copy_(values)`."""
        if _are_alike(target, values):
            self.queue.append((target, values))
            return
        for part, part_values in self._windows(target, values):
            run, staged, staged_part = self._stage(part)
            if len(run) == part.numel():
                self._turn.copy(staged_part, part_values)
                self.queue.append((run, staged))
            else:
                # What lies in the gaps makes the round trip. With the turn, no lane can change it.
                staged.copy_(run)
                staged_part.copy_(part_values)
                run.copy_(staged)

    def download(self, place: torch.Tensor, values: torch.Tensor) -> None:
        """Queue `place.copy_(values)`."""
        if _are_alike(values, place):
            self.queue.append((place, values))
            return
        for part, part_place in self._windows(values, place):
            run, staged, staged_part = self._stage(part)
            self.queue.append((staged, run))
            self._finish()
            self._turn.copy(part_place, staged_part)

    def _finish(self) -> None:
        self.start()
        with self._turn.given_up:
            self.wait()

    def _windows(self, on_device: torch.Tensor, on_host: torch.Tensor) -> Iterator[Pair]:
        """Halve both until a part fits the scratch space, and its gaps are cheaper than a cut."""
        shape, stride, itemsize = on_device.shape, on_device.stride(), on_device.itemsize
        size = span(shape, stride) * itemsize
        if on_device.numel() > 1:
            dim = outermost(shape, stride)
            gap = shape[dim] * stride[dim] * itemsize - size
            if size > len(self._scratch) or gap > _COST_OF_A_TRANSFER:
                for halves in zip(on_device.chunk(2, dim), on_host.chunk(2, dim), strict=True):
                    yield from self._windows(*halves)
                return
        yield on_device, on_host

    def _stage(self, part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the run of memory that `part` lies in, room for that, and its place there."""
        count = span(part.shape, part.stride())
        size = count * part.itemsize
        if self._used + size > len(self._scratch):
            self._finish()
        staged = self._scratch[self._used : self._used + size].view(part.dtype)
        self._used += size + -size % ALIGNMENT
        run, staged_part = (
            part.as_strided((count,), (1,)),
            staged.as_strided(part.shape, part.stride()),
        )
        # A lazy conjugate or negation is left to the host, too.
        if part.is_conj():
            run, staged_part = run.conj(), staged_part.conj()
        if part.is_neg():
            run, staged_part = map(torch_private.lazily_negated, (run, staged_part))
        return run, staged, staged_part


def _are_alike(on_device: torch.Tensor, on_host: torch.Tensor) -> bool:
    return (
        on_device.dtype == on_host.dtype
        and same_layout(on_device.shape, on_device.stride(), on_host.stride())
        and is_dense(on_device)
        and not (on_device.is_conj() or on_device.is_neg())
    )


def prefer_one_lane(conversions: Iterable[tuple[torch.Tensor, Sequence[int]]], total: int) -> bool:
    """Whether tensors are transposed against their strides in a file of `total` bytes, mostly.

    Each piece of such a tensor lies all over its memory, so all of it crosses the link once for
    each piece. One lane has the largest pieces.
    """
    crossing = sum(
        tensor.nbytes**2
        for tensor, stride in conversions
        if tensor.dim() > 1
        and outermost(tensor.shape, tensor.stride()) != outermost(tensor.shape, stride)
    )
    return crossing > total * _BREAK_EVEN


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
