"""Checks of the device path. `test_devices.py` runs them on the simulated device and on CUDA.

python -m tests.streaming.on_device sim|cuda
"""

import contextlib
import functools
import random
import sys
import tempfile
import types
import zipfile

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from lowmem_ckpt import Checkpointer
from lowmem_ckpt.formats.archive_writer import Archive
from lowmem_ckpt.formats.writing import prepare, write_file
from lowmem_ckpt.streaming.contents import segment_of
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.sink import Sink
from tests.support import Buffers, assert_same, load, mlp, random_views, save, train, trained


@contextlib.contextmanager
def measure_cuda():
    used = types.SimpleNamespace()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    yield used
    used.peak = torch.cuda.max_memory_allocated() - start
    used.kept = torch.cuda.memory_allocated() - start


def state_on_device(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return [value for value in values if isinstance(value, torch.Tensor) and not value.is_cpu]


def check_optimizer(folder, device, measure, kind, dtype):
    make = functools.partial(kind, foreach=False)
    saved_model, saved = trained(make, width=128)
    save(folder, model=saved_model, optimizer=saved)
    model = mlp(128).to(dtype).to(device)
    optimizer = make(model.parameters())
    with measure() as used:
        load(folder, {"buffer_size": 2000}, model=model, optimizer=optimizer)
    state = state_on_device(optimizer)
    # CUDA's allocator counts in blocks of 512 bytes.
    block = 512 if device.type == "cuda" else 1
    assert used.peak == used.kept == sum(-(-t.nbytes // block) * block for t in state) > 0

    train(model, optimizer)
    before = list(map(id, state_on_device(optimizer)))
    with measure() as used:
        load(folder, model=model, optimizer=optimizer)
    assert (used.peak, used.kept) == (0, 0)
    assert list(map(id, state_on_device(optimizer))) == before
    assert_same(model.state_dict(), saved_model.to(dtype).state_dict())
    if dtype == torch.float32:
        assert_same(optimizer.state_dict(), saved.state_dict())
    assert all(state["step"].is_cpu for state in optimizer.state.values())


def check_saving(folder, device, measure):
    model = mlp(3000).to(device)
    model.tied = model[0]
    optimizer = torch.optim.AdamW(model[:3].parameters(), foreach=False)
    train(model[:3], optimizer)
    checkpointer = Checkpointer(
        folder, {"model": model, "optimizer": optimizer}, buffer_size=50_000
    )
    with measure() as used:
        files = checkpointer.save_checkpoint().paramfiles
    assert used.peak == 0
    saved = {name: torch.load(path, map_location="cpu") for name, path in files.items()}
    assert_same(saved, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert saved["model"]["tied.bias"].data_ptr() == saved["model"]["0.bias"].data_ptr()


def check_writing_through_buffers(folder, device):
    """The simulated device hands torch.save host tensors, so this goes to the layer below."""
    data = {str(size): torch.randint(256, (size,), dtype=torch.uint8) for size in (0, 5, 64, 999)}
    records = {name: segment_of(tensor.to(device)) for name, tensor in data.items()}
    with contextlib.closing(Sink(f"{folder}/zip")) as sink:
        Archive({"host": segment_of(b"text"), **records}).write(sink, StreamOptions(400))
    with zipfile.ZipFile(sink.path) as archive:
        assert archive.read("host") == b"text"
        assert all(archive.read(name) == data[name].numpy().tobytes() for name in data)


def check_safetensors(folder, device, measure):
    whole = torch.randn(1000, 600)
    saved = {"dense": whole, "transposed": whole.t(), "half": whole[0].half(), "one": whole[0, 0]}
    state = {name: tensor.to(device) for name, tensor in saved.items()}
    path, options = f"{folder}/file", StreamOptions(2**20)
    with measure() as used:
        written = write_file(state, path, options, "safetensors")
        prepared = prepare(state, "safetensors")
        prepared.snapshot()
    assert used.peak == 0
    assert_same(load_file(path), saved)
    for tensor in state.values():
        tensor.zero_()
    assert prepared.equals(path, options) == written


def check_layouts(folder, device, seed):
    rng = random.Random(seed)
    saved, _, targets = random_views(rng, device)
    save(folder, model=Buffers(**saved))
    load(folder, {"buffer_size": rng.choice([1, 200, "1MiB"])}, model=Buffers(**targets))
    assert_same(targets, {name: saved[name].to(targets[name].dtype) for name in saved})


class PlainTransfersOnly(TorchDispatchMode):
    """On CUDA, a transfer between other dtypes or layouts takes a temporary on the device."""

    transfers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and not args[0].is_cpu:
            target, source = (t.squeeze() for t in args[:2])
            assert target.dtype == source.dtype and target.stride() == source.stride()
            assert torch.empty_like(target, device="meta").stride() == target.stride()
            self.transfers += 1
        return func(*args, **(kwargs or {}))


def check_conversions_happen_on_the_host(folder, device, measure):
    saved = torch.nn.Conv2d(16, 32, 3)
    save(folder, model=saved)
    model = torch.nn.Conv2d(16, 32, 3).to(torch.bfloat16, memory_format=torch.channels_last)
    model.to(device)
    with measure() as used, PlainTransfersOnly() as spy:
        load(folder, {"buffer_size": 20_000}, model=model)
    assert used.peak == 0 and spy.transfers > 2
    assert_same(model.state_dict(), saved.bfloat16().state_dict())


def check_queued_kernels_finish_first(folder, device):
    saved = Buffers(values=torch.randn(30_000_000))
    save(folder, model=saved)
    model, seen = Buffers(values=torch.zeros(30_000_000, device=device)), []
    model.register_load_state_dict_post_hook(lambda module, _: seen.append(module.values.cpu()))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2000):
            model.values.add_(1)
        load(folder, model=model)
    assert_same([model.values, *seen], [saved.values] * 2)


def main(name):
    if name == "sim":
        from tests import simulated_device

        device, measure = simulated_device.DEVICE, simulated_device.measure
    else:
        device, measure = torch.device("cuda", 0), measure_cuda
    checks = [
        functools.partial(check_saving, measure=measure),
        check_writing_through_buffers,
        functools.partial(check_safetensors, measure=measure),
        functools.partial(check_conversions_happen_on_the_host, measure=measure),
        *(functools.partial(check_layouts, seed=seed) for seed in range(40)),
        *(
            functools.partial(check_optimizer, measure=measure, kind=kind, dtype=dtype)
            for kind in (torch.optim.AdamW, torch.optim.NAdam)
            for dtype in (torch.float32, torch.bfloat16)
        ),
        *([check_queued_kernels_finish_first] if name == "cuda" else []),
    ]
    for check in checks:
        with tempfile.TemporaryDirectory() as folder:
            check(folder, device)
    print(len(checks), "checks passed")


if __name__ == "__main__":
    main(sys.argv[1])
