"""Saves, in the foreground and the background, and frozen weights."""

import random

import pytest
import torch
from safetensors.torch import load_file

from lowmem_ckpt import Checkpointer, CheckpointMismatchError
from tests.cuda.support import (
    GPU,
    LAYOUTS,
    device_memory,
    fill_later,
    laid_out,
    many_sizes,
    on_host,
    on_stream,
    report_cores,
    save_as,
)
from tests.support import Buffers, assert_same, load, load_plainly, mlp, random_views, train

in_either_way = pytest.mark.parametrize("background", [False, True], ids=["now", "background"])


def saved_and_read(folder, model, format, **options):
    """Return what the format's own library reads. The model is wiped as soon as that may be."""
    checkpointer = Checkpointer(folder, {"model": model}, format=format, **options)
    with device_memory() as used:
        path = checkpointer.save_checkpoint().paramfiles["model"]
        for tensor in model.state_dict().values():
            tensor.zero_()
        checkpointer.wait()
    assert used.peak == 0
    return load_file(path) if format == "safetensors" else torch.load(path, map_location="cpu")


@in_either_way
@pytest.mark.parametrize("buffer_size", ["300KiB", "32MiB"])
def test_a_save_takes_no_device_memory(tmp_path, monkeypatch, format, buffer_size, background):
    report_cores(monkeypatch, 16)
    model = many_sizes(GPU)
    expected = on_host(model)
    options = {"buffer_size": buffer_size, "background": background}
    assert_same(saved_and_read(tmp_path, model, format, **options), expected)


@in_either_way
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_takes_device_memory(tmp_path, format, layout, background):
    model = laid_out(layout)
    expected = on_host(model)
    assert_same(saved_and_read(tmp_path, model, format, background=background), expected)


def test_random_views_pass_through_buffers_of_any_size(tmp_path, format):
    for seed in range(20):
        rng = random.Random(seed)
        model = Buffers(**random_views(rng, GPU)[2])
        expected = on_host(model)
        options = {"buffer_size": rng.choice([1, 200, "1MiB"]), "background": seed % 2 == 1}
        assert_same(saved_and_read(tmp_path / str(seed), model, format, **options), expected, seed)


@in_either_way
@pytest.mark.parametrize("stream", ["default", "side"])
def test_a_save_waits_for_pending_work(tmp_path, format, stream, background):
    model, values = Buffers(values=torch.zeros(500_000).to(GPU)), torch.randn(500_000)
    with on_stream(stream):
        fill_later(model.values, values)
        read = saved_and_read(tmp_path, model, format, background=background)
    assert_same(read, {"values": values})


def test_plain_speechbrain_resumes_with_ties_and_a_fused_optimizer(tmp_path):
    def build():
        model = mlp(3000).to(GPU)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        tied = torch.nn.ModuleDict({"all": model, "again": model[0]})
        return {"model": tied, "optimizer": optimizer}

    saved, resumed = build(), build()
    train(saved["model"]["all"], saved["optimizer"])
    with device_memory() as used:
        path = save_as("torch", tmp_path, **saved).paramfiles["model"]
    assert used.peak == 0
    load_plainly(tmp_path, **resumed)
    for name in saved:
        assert_same(resumed[name].state_dict(), saved[name].state_dict())
    state = torch.load(path, map_location="cpu")
    assert state["again.bias"].data_ptr() == state["all.0.bias"].data_ptr()


def frozen_model(layout):
    model = torch.nn.Linear(2, 2).to(GPU)
    model.base = torch.nn.Parameter(laid_out(layout).values, requires_grad=False)
    return model


@in_either_way
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "gaps_between_rows"])
def test_skipped_weights_have_the_fingerprint_of_the_cpu(tmp_path, layout, background):
    model, on_cpu = frozen_model(layout), torch.nn.Linear(2, 2)
    on_cpu.base = torch.nn.Parameter(model.base.cpu().contiguous(), requires_grad=False)
    checkpointer = Checkpointer(tmp_path, {"model": model}, frozen="skip", background=background)
    with device_memory() as used:
        checkpoint = checkpointer.save_checkpoint()
        checkpointer.recover_if_possible()
    assert used.peak == 0 and checkpoint.paramfiles["model"].stat().st_size < 5000
    load(tmp_path, model=on_cpu)
    assert_same(on_cpu.state_dict(), model.state_dict())
    model.base[-1, -1] += 1
    with pytest.raises(CheckpointMismatchError):
        load(tmp_path, model=model)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_file_is_linked_until_one_value_changes(tmp_path, format, layout):
    model = laid_out(layout)
    checkpointer = Checkpointer(tmp_path, {"model": model}, frozen="link", format=format)
    with device_memory() as used:
        first, second = (checkpointer.save_checkpoint().paramfiles["model"] for _ in range(2))
    assert used.peak == 0 and first.samefile(second)
    model.values[-1, -1] += 1
    assert not checkpointer.save_checkpoint().paramfiles["model"].samefile(first)
    load(tmp_path, model=(loaded := laid_out(layout, "cpu")))
    assert_same(loaded.state_dict(), model.state_dict())
