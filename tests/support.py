"""Helpers that several test files share."""

import copy
import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

import lowmem_ckpt

ROOT = Path(__file__).parent.parent
MIB = 1024 * 1024


def save(folder, **recoverables):
    """Save with plain SpeechBrain."""
    return PlainCheckpointer(folder, recoverables).save_checkpoint()


def save_own(folder, meta={}, **recoverables):  # noqa: B006
    return lowmem_ckpt.Checkpointer(folder, recoverables).save_checkpoint(meta)


def save_state(folder, state, name="model", **torch_save_options):
    """Make a checkpoint whose one file holds `state`."""

    def hook(_, path):
        torch.save(state, path, **torch_save_options)

    return PlainCheckpointer(folder, {name: None}, custom_save_hooks={name: hook}).save_checkpoint()


def load(folder, options=None, **recoverables):
    checkpoint = lowmem_ckpt.Checkpointer(
        folder, recoverables, **(options or {})
    ).recover_if_possible()
    assert checkpoint is not None
    return checkpoint


def load_plainly(folder, **recoverables):
    assert PlainCheckpointer(folder, recoverables).recover_if_possible() is not None


def snapshot(obj):
    return copy.deepcopy(obj.state_dict())


def bits(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_same(actual, expected, path="state"):
    """Compare nested state bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), path
        assert type(actual).__name__ != "Handle", path
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.layout == expected.layout, path
        if expected.is_quantized:
            actual, expected = actual.dequantize(), expected.dequantize()
        assert torch.equal(bits(actual.to_dense()), bits(expected.to_dense())), path
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for position, item in enumerate(expected):
            assert_same(actual[position], item, f"{path}.{position}")
    else:
        assert actual == expected, path


class Buffers(torch.nn.Module):
    def __init__(self, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


def mlp(width=8):
    return torch.nn.Sequential(
        torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 3)
    )


def train(model, optimizer, steps=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    first = next(model.parameters())
    for _ in range(steps):
        inputs = torch.randn(5, 4, generator=generator).to(first.device, first.dtype)

        def closure(inputs=inputs):
            optimizer.zero_grad()
            loss = (model(inputs) - 0.5).abs().square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def trained(make_optimizer=torch.optim.AdamW, width=8, seed=0):
    model = mlp(width)
    optimizer = make_optimizer(model.parameters())
    train(model, optimizer, seed=seed)
    return model, optimizer


def record_start(path, suffix):
    """Where the data of the zip record whose name ends in `suffix` starts."""
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        (entry,) = [entry for entry in archive.infolist() if entry.filename.endswith(suffix)]
        file.seek(entry.header_offset + 26)
        return entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def flip_bit(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def rezip(path, edit=lambda records: records, compression=zipfile.ZIP_STORED):
    """Zip a file again. `edit` maps one dict of names and bytes to another."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in edit(records).items():
            archive.writestr(name, data)


def replace_record(path, suffix, data):
    rezip(path, lambda old: {n: data if n.endswith(suffix) else old[n] for n in old})


def run_python(*args, cwd=ROOT, **env):
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def random_views(rng, device):
    """Return views of one storage to save, and tensors with other views of them to load into."""
    storage = torch.randn(3000).to(rng.choice([torch.float32, torch.float16, torch.int64]))
    saved, bases, targets = {}, [], {}
    for name in "abc"[: rng.randint(1, 3)]:
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 4))]
        stride = [rng.choice([0, 1, 2, 7, 30, 100]) for _ in shape]
        saved[name] = storage.as_strided(shape, stride, rng.randrange(900))
        if rng.random() < 0.4:
            saved[name] = saved[name].contiguous()
        order = rng.sample(range(len(shape)), len(shape))
        steps = [rng.choice([1, 1, 2]) for _ in shape]
        dtype = rng.choice([storage.dtype, torch.float64, torch.bfloat16])
        base = torch.randn([shape[d] * steps[d] for d in order]).to(dtype).to(device)
        view = base.permute([order.index(d) for d in range(len(shape))])
        bases.append(base)
        targets[name] = view[tuple(slice(None, None, step) for step in steps)]
    return saved, bases, targets
