"""Many lanes at once, which finish their batches in any order."""

import os
import random
import time
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from lowmem_ckpt import Checkpointer, DamagedCheckpointError
from tests.support import Buffers, assert_same, flip_bit, load, record_start, save

# Each lane gets 4 KiB of it.
SMALL = {"buffer_size": "64KiB"}


@pytest.fixture(autouse=True)
def unsteady_lanes(monkeypatch):
    rng = random.Random(0)

    def delayed(call):
        return lambda *args: time.sleep(rng.random() / 2000) or call(*args)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name in ("preadv", "pwritev"):
        monkeypatch.setattr(os, name, delayed(getattr(os, name)))


def test_a_record_is_checked_across_its_pieces(tmp_path):
    saved, model = Buffers(values=torch.randn(20_000)), Buffers(values=torch.zeros(20_000).double())
    checkpoint = save(tmp_path, model=saved)
    checkpointer = Checkpointer(tmp_path, {"model": model}, **SMALL)
    checkpointer.load_checkpoint(checkpoint)
    assert_same(model.values, saved.values.double())

    path = checkpoint.paramfiles["model"]
    whole, start = path.read_bytes(), record_start(path, "data/0")
    for position in (0, 4096, 41_000, 79_999):
        flip_bit(path, start + position)
        with pytest.raises(DamagedCheckpointError, match="checksum"):
            checkpointer.load_checkpoint(checkpoint)
        path.write_bytes(whole)
    first, second, rest = (start + n * 4096 for n in (1, 2, 3))
    path.write_bytes(whole[:first] + whole[second:rest] + whole[first:second] + whole[rest:])
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        checkpointer.load_checkpoint(checkpoint)


def test_the_earliest_damage_is_named(tmp_path):
    def model(dtype):
        return Buffers(**{f"t{n}": torch.randn(1000).to(dtype) for n in range(10)})

    checkpoint = save(tmp_path, model=model(torch.float32))
    path = checkpoint.paramfiles["model"]
    for number in range(3, 10):
        flip_bit(path, record_start(path, f"data/{number}"))
    for _ in range(10):
        with pytest.raises(DamagedCheckpointError, match="'t3'"):
            Checkpointer(tmp_path, {"model": model(torch.float64)}, **SMALL).load_checkpoint(
                checkpoint
            )


def views():
    numbers = torch.randn(150, 101, dtype=torch.complex64)
    return Buffers(
        plain=torch.randn(9001),
        transposed=torch.randn(170, 90).t(),
        channels_last=torch.randn(9, 5, 5, 31).half().permute(0, 3, 1, 2),
        conjugate=numbers.conj(),
        negated=numbers.clone().conj().imag,
        **{f"small{n}": torch.randn(n % 3) for n in range(900)},
    )


@pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")
@pytest.mark.parametrize("buffer_size", ["64KiB", "32MiB"])
@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_what_lanes_write_is_read_by_others(tmp_path, format, buffer_size):
    saved, model = views(), views()
    options = {"format": format, "buffer_size": buffer_size}
    path = Checkpointer(tmp_path, {"model": saved}, **options).save_checkpoint().paramfiles["model"]
    if format == "torch":
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
    assert_same(dict((torch.load if format == "torch" else load_file)(path)), saved.state_dict())
    load(tmp_path, SMALL, model=model)
    assert_same(model.state_dict(), saved.state_dict())
