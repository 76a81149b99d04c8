"""What the CUDA tests share."""

import contextlib
import gc
import os
import types

import torch

from lowmem_ckpt import Checkpointer
from tests.support import Buffers

GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)


@contextlib.contextmanager
def device_memory(device=GPU):
    """Give the bytes that were asked for above the start: at the `peak`, and `kept` at the end."""

    def requested(moment):
        return torch.cuda.memory_stats(device)[f"requested_bytes.all.{moment}"]

    used = types.SimpleNamespace()
    gc.collect()  # Garbage that went meanwhile would hide an allocation.
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats(device)
    start = requested("current")
    yield used
    used.peak, used.kept = requested("peak") - start, requested("current") - start


def counted(name):
    """A counter of the stand-in. In a test that is marked `stand_in`, all start at 0."""
    import cuda_stand_in

    return cuda_stand_in.count(name)


def report_cores(monkeypatch, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)))
    monkeypatch.setattr(os, "cpu_count", lambda: count)


def fill_later(tensor, values):
    """Queue a copy on the current stream, which is still pending when this returns."""
    pinned = values.pin_memory()
    torch.cuda._sleep(400_000_000)  # Cycles. The stand-in puts off every copy anyway.
    tensor.copy_(pinned, non_blocking=True)


@contextlib.contextmanager
def on_stream(name):
    """Give the stream that is current inside: the "default" one, or a "side" stream."""
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if name == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        yield stream


# Each makes a view of a fresh tensor. Their rows, or runs, are many and few, long and short.
LAYOUTS = {
    "contiguous": lambda new: new(700, 300),
    "transposed": lambda new: new(1500, 1100).t(),
    "channels_last": lambda new: new(48, 5, 5, 64).permute(0, 3, 1, 2),
    "gaps_between_rows": lambda new: new(1500, 200)[:, :150],
    "gaps_between_elements": lambda new: new(9000)[::3],
    "transposed_with_gaps": lambda new: new(60, 2400)[::2, 100:2300].t(),
}


def laid_out(layout, device=GPU, dtype=torch.float32):
    """A module with random values, in which a tensor of that layout lies between two plain ones."""

    def new(*shape):
        return torch.randn(shape).to(dtype).to(device)

    return Buffers(before=new(3), values=LAYOUTS[layout](new), after=new(5, 2))


def on_host(module):
    return {key: tensor.to("cpu", copy=True) for key, tensor in module.state_dict().items()}


def state_on_device(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return [value for value in values if isinstance(value, torch.Tensor) and value.is_cuda]


def save_as(format, folder, **recoverables):
    return Checkpointer(folder, recoverables, format=format).save_checkpoint()


def many_sizes(device, dtype=torch.float32):
    sizes = [0, 1, 7, *range(100, 3000, 97), 70_001, 3, 1_500_000, 64]
    return Buffers(**{f"t{n}": torch.randn(s).to(dtype).to(device) for n, s in enumerate(sizes)})
