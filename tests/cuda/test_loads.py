import functools
import random

import pytest
import torch

from lowmem_ckpt import Checkpointer, CheckpointMismatchError, DamagedCheckpointError
from tests.cuda.support import (
    GPU,
    LAYOUTS,
    SECOND_GPU,
    counted,
    device_memory,
    fill_later,
    laid_out,
    many_sizes,
    on_host,
    on_stream,
    report_cores,
    save_as,
    state_on_device,
)
from tests.support import (
    Buffers,
    assert_same,
    flip_bit,
    load,
    load_plainly,
    mlp,
    random_views,
    save,
    snapshot,
    train,
    trained,
)

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused": functools.partial(torch.optim.AdamW, fused=True),
}


@pytest.mark.parametrize("buffer_size", ["300KiB", "32MiB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_load_is_in_place_and_takes_no_device_memory(
    tmp_path, monkeypatch, format, dtype, buffer_size
):
    report_cores(monkeypatch, 16)
    saved, model = many_sizes("cpu"), many_sizes(GPU, dtype)
    save_as(format, tmp_path, model=saved)
    addresses = [tensor.data_ptr() for tensor in model.buffers()]
    with device_memory() as used:
        load(tmp_path, {"buffer_size": buffer_size}, model=model)
    assert used.peak == 0
    assert [tensor.data_ptr() for tensor in model.buffers()] == addresses
    assert_same(model.state_dict(), saved.to(dtype).state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_layout_of_a_target_takes_device_memory(tmp_path, format, layout, dtype):
    model = laid_out(layout, dtype=dtype)
    saved = Buffers(**{key: torch.randn(t.shape) for key, t in model.state_dict().items()})
    save_as(format, tmp_path, model=saved)
    expected = model.values._base.cpu() if model.values._base is not None else None
    with device_memory() as used:
        load(tmp_path, model=model)
    assert used.peak == 0
    assert_same(model.state_dict(), saved.to(dtype).state_dict())
    if expected is not None:  # What lies in the gaps is as it was.
        view = model.values
        expected.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(saved.values)
        assert_same(view._base, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_in_a_file_takes_device_memory(tmp_path, layout):
    saved = laid_out(layout, "cpu")
    save(tmp_path, model=saved)
    for model in (
        laid_out(layout),
        Buffers(**{key: torch.zeros(t.shape).to(GPU) for key, t in saved.state_dict().items()}),
    ):
        with device_memory() as used:
            load(tmp_path, model=model)
        assert used.peak == 0
        assert_same(model.state_dict(), saved.state_dict())


def test_random_views_pass_through_buffers_of_any_size(tmp_path):
    for seed in range(20):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        saved, _, targets = random_views(rng, GPU)
        save(folder, model=Buffers(**saved))
        with device_memory() as used:
            load(folder, {"buffer_size": rng.choice([1, 200, "1MiB"])}, model=Buffers(**targets))
        assert used.peak == 0, seed
        assert_same(targets, {name: saved[name].to(targets[name].dtype) for name in saved}, seed)


@pytest.mark.parametrize("stream", ["default", "side"])
def test_a_load_waits_for_pending_work_and_is_done_before_hooks(tmp_path, stream):
    saved, model, seen = many_sizes("cpu"), many_sizes(GPU), []
    save(tmp_path, model=saved)
    model.register_load_state_dict_post_hook(lambda module, _: seen.append(on_host(module)))
    largest = max(model.buffers(), key=torch.numel)
    with on_stream(stream):
        fill_later(largest, torch.zeros(largest.shape))
        load(tmp_path, model=model)
    torch.cuda.synchronize()
    assert_same([*seen, on_host(model)], [on_host(saved)] * 2)


def test_any_stream_sees_the_values_once_a_load_has_returned(tmp_path):
    saved, model = many_sizes("cpu"), many_sizes(GPU)
    save(tmp_path, model=saved)
    load(tmp_path, model=model)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(on_host(model), on_host(saved))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_takes_only_the_state_that_it_lacks(tmp_path, format, kind, dtype):
    saved_model, saved = trained(OPTIMIZERS[kind], width=128)
    save(tmp_path / "plain", model=saved_model, optimizer=saved)
    save_as(format, tmp_path / "ours", model=saved_model, optimizer=saved)
    model, plain_model = (mlp(128).to(dtype).to(GPU) for _ in range(2))
    optimizer, plain = (OPTIMIZERS[kind](m.parameters()) for m in (model, plain_model))
    load_plainly(tmp_path / "plain", model=plain_model, optimizer=plain)

    def assert_as_with_speechbrain():
        assert_same(model.state_dict(), plain_model.state_dict())
        assert_same(optimizer.state_dict(), plain.state_dict())
        assert len(state_on_device(optimizer)) == len(state_on_device(plain))

    with device_memory() as used:
        load(tmp_path / "ours", {"buffer_size": 2000}, model=model, optimizer=optimizer)
    assert used.peak == used.kept == sum(t.nbytes for t in state_on_device(optimizer)) > 0
    assert_as_with_speechbrain()

    train(model, optimizer)
    addresses = [tensor.data_ptr() for tensor in state_on_device(optimizer)]
    with device_memory() as used:
        load(tmp_path / "ours", model=model, optimizer=optimizer)
    assert (used.peak, used.kept) == (0, 0)
    assert [tensor.data_ptr() for tensor in state_on_device(optimizer)] == addresses
    assert_as_with_speechbrain()


def test_state_that_an_optimizer_keeps_on_the_cpu_stays_there(tmp_path):
    _, saved = trained(torch.optim.NAdam)
    save(tmp_path, optimizer=saved)
    load(tmp_path, optimizer=(optimizer := torch.optim.NAdam(mlp().to(GPU).parameters())))
    assert_same(optimizer.state_dict(), saved.state_dict())
    for state in optimizer.state.values():
        assert {key for key in state if state[key].is_cpu} == {"step", "mu_product"}


def test_speechbrain_holds_a_live_optimizers_state_twice(tmp_path):
    """So the measure in these tests can see a second copy."""
    model = mlp(128).to(GPU)
    train(model, optimizer := torch.optim.AdamW(model.parameters()))
    save(tmp_path, optimizer=optimizer)
    with device_memory() as used:
        load_plainly(tmp_path, optimizer=optimizer)
    assert used.peak >= sum(tensor.nbytes for tensor in state_on_device(optimizer)) > 0


def damage(checkpoint):
    path = checkpoint.paramfiles["model"]
    flip_bit(path, path.stat().st_size // 2)


def test_a_damaged_checkpoint_is_overwritten_by_the_one_before(tmp_path, format):
    good, model = many_sizes("cpu"), many_sizes(GPU)
    older = save_as(format, tmp_path, model=good)
    damage(save_as(format, tmp_path, model=many_sizes("cpu")))
    with device_memory() as used, pytest.warns(match="model.ckpt"):
        assert load(tmp_path, {"buffer_size": "1MiB"}, model=model).path == older.path
    torch.cuda.synchronize()  # A copy from the damaged file that was still pending would show.
    assert used.peak == 0
    assert_same(model.state_dict(), good.state_dict())


def test_no_copy_is_pending_once_a_load_has_raised(tmp_path):
    model = many_sizes(GPU)
    damage(checkpoint := save_as("torch", tmp_path, model=many_sizes("cpu")))
    with pytest.raises(DamagedCheckpointError):
        Checkpointer(tmp_path, {"model": model}).load_checkpoint(checkpoint)
    after_the_error = on_host(model)
    torch.cuda.synchronize()
    assert_same(on_host(model), after_the_error)


def test_verifying_first_and_a_mismatch_leave_the_device_as_it_was(tmp_path):
    model = many_sizes(GPU)
    before = snapshot(model)
    damage(damaged := save_as("torch", tmp_path, model=many_sizes("cpu")))
    other = save(tmp_path, model=Buffers(t1=torch.ones(1)))
    checkpointer = Checkpointer(tmp_path, {"model": model}, verify="first")
    with pytest.raises(DamagedCheckpointError):
        checkpointer.load_checkpoint(damaged)
    with pytest.raises(CheckpointMismatchError):
        checkpointer.load_checkpoint(other)
    assert_same(model.state_dict(), before)


@pytest.mark.two_gpus
def test_one_module_on_two_gpus_and_the_cpu(tmp_path, format):
    def spread():
        devices = [GPU, SECOND_GPU, "cpu"] * 4
        return Buffers(**{f"t{n}": torch.randn(9**n % 99_991).to(d) for n, d in enumerate(devices)})

    saved, model = spread(), spread()
    with device_memory(GPU) as first, device_memory(SECOND_GPU) as second:
        save_as(format, tmp_path, model=saved)
        load(tmp_path, {"buffer_size": "1MiB"}, model=model)
    assert first.peak == second.peak == 0
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.stand_in
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_load_copies_from_pinned_memory(tmp_path, format, dtype):
    save_as(format, tmp_path, model=many_sizes("cpu"))
    model = many_sizes(GPU, dtype)
    pageable = counted("pageable_bytes")
    load(tmp_path, model=model)
    assert counted("pageable_bytes") == pageable
    assert counted("asynchronous_bytes") == sum(tensor.nbytes for tensor in model.buffers())
