"""Host buffers, and the copies between them and tensors on any device.

All of this runs on the caller's thread, where its streams and grad mode apply.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from lowmem_ckpt.streaming.memory import allocate, raw_bytes
from lowmem_ckpt.streaming.stored import dense_run, is_dense, same_layout

# The widest element. No cut at a multiple of it splits an element.
ALIGNMENT = 16
# Larger buffers fall out of the cache and gain nothing.
_MAX_BUFFER = 4 * 1024 * 1024
# More transfers than this for one block cost more than a temporary of its size on the device.
_MAX_RUNS = 1024


def share_budget(budget: int, threads: int) -> tuple[int, int]:
    """Return how many buffers to use and their size: two for each thread, and one for casts."""
    count = 2 * threads
    size = min(budget // (count + 1), _MAX_BUFFER)
    # torch rounds pinned allocations up to a power of two.
    return count, max(ALIGNMENT, 1 << size.bit_length() >> 1)


@dataclass
class Buffer:
    data: torch.Tensor
    # Transfers to or from a GPU that may still be using it.
    transfers: list["torch.cuda.Event"] = field(default_factory=list)

    def ready_bytes(self) -> memoryview:
        while self.transfers:
            self.transfers.pop().synchronize()
        return raw_bytes(self.data)


class Staging:
    """At most `count` buffers of `size` bytes, and one more for casts. Each is made on demand."""

    def __init__(self, count: int, size: int, devices: set[torch.device]) -> None:
        self._unmade = count
        self._size = size
        self._free: list[Buffer] = []
        self._scratch: Buffer | None = None
        self._streams = {
            device: torch.cuda.Stream(device) for device in devices if device.type == "cuda"
        }
        for device, stream in self._streams.items():
            # Kernels that are still queued may read or write the same tensors.
            stream.wait_stream(torch.cuda.current_stream(device))

    def take(self) -> Buffer | None:
        """Return a buffer, or None if all are taken."""
        if self._unmade:
            self._unmade -= 1
            return self._new_buffer()
        return self._free.pop(0) if self._free else None

    def note_transfers(self, buffer: Buffer) -> None:
        buffer.transfers += [stream.record_event() for stream in self._streams.values()]

    def give_back(self, buffer: Buffer) -> None:
        self.note_transfers(buffer)
        self._free.append(buffer)

    def finish(self) -> None:
        """Wait for all copies, since hooks and the caller use other streams."""
        for stream in self._streams.values():
            stream.synchronize()

    def copy(self, target: torch.Tensor, values: torch.Tensor) -> None:
        if target.is_cpu:
            target.copy_(values)
        elif stream := self._streams.get(target.device):
            with torch.cuda.stream(stream):
                self._upload(target, values, non_blocking=True)
        else:
            self._upload(target, values, non_blocking=False)

    def download(self, space: torch.Tensor, data: torch.Tensor) -> None:
        if stream := self._streams.get(data.device):
            with torch.cuda.stream(stream):
                space.copy_(data, non_blocking=True)
        else:
            space.copy_(data)

    def _upload(self, target: torch.Tensor, values: torch.Tensor, non_blocking: bool) -> None:
        # Given another dtype or layout, torch would convert in a temporary on the device.
        if (
            target.dtype == values.dtype
            and same_layout(target.shape, target.stride(), values.stride())
            and is_dense(target)
        ):
            target.copy_(values, non_blocking=non_blocking)
            return
        self._scratch = self._scratch or self._new_buffer()
        scratch = self._scratch.data.view(target.dtype)
        for part, part_values in _dense_parts(target, values, len(scratch)):
            if is_dense(part):
                converted = scratch.as_strided(part.shape, part.stride())
            else:
                converted = scratch[: part.numel()].view(part.shape)
            # This blocks, so the scratch buffer is free again. The readers go on meanwhile.
            part.copy_(converted.copy_(part_values))

    def _new_buffer(self) -> Buffer:
        if self._streams:
            try:
                return Buffer(
                    torch.empty(self._size, dtype=torch.uint8, device="cpu", pin_memory=True)
                )
            except RuntimeError:
                pass  # Some containers allow no pinned memory. Pageable memory is only slower.
        return Buffer(allocate((self._size,), (1,), torch.uint8, "cpu"))


def _dense_parts(
    target: torch.Tensor, values: torch.Tensor, limit: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Halve both until each part has at most `limit` elements and, where affordable, no gaps."""
    runs = target.numel() // dense_run(target.shape, target.stride())
    if target.numel() <= limit and not 1 < runs <= _MAX_RUNS:
        yield target, values
        return
    dim = max(range(target.dim()), key=lambda d: target.stride(d) if target.shape[d] > 1 else -1)
    for halves in zip(target.chunk(2, dim), values.chunk(2, dim), strict=True):
        yield from _dense_parts(*halves, limit)
