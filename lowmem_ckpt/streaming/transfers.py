"""Copies between host buffers and tensors on a device, which never allocate there.

Each call into torch lets go of the GIL for a microsecond. Threads that wait for it would trade it
back and forth, and each trade costs as much as ten calls. So the lanes wait for a turn instead,
which is given up only for slow work. It also guards all that they share, such as a device that is
not safe to use from two threads.

torch makes a temporary on the device for a copy between other dtypes or layouts, or with gaps. So
the device only ever sends or receives a run of its memory as it is, and the host converts.
"""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.streaming.memory import ALIGNMENT
from lowmem_ckpt.streaming.stored import is_dense, outermost, same_layout, span

# A shorter copy on the host is over before another lane has woken up.
_SLOW_COPY = 128 * 1024

# A target, and its source.
Pair = tuple[torch.Tensor, torch.Tensor]

# To start a transfer takes about as long as to move this many bytes.
_COST_OF_A_TRANSFER = 256 * 1024
# In a file of transposed tensors of this size, one lane takes about as long as eight.
_BREAK_EVEN = 6 * 1024 * 1024


class Turn:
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
                torch.accelerator.synchronize(device)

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
    """Those of one lane. They are queued, then started together, and have one event."""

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
