"""Transfers, averages and hooks from SpeechBrain 0.5."""

import pytest
import torch

from lowmem_ckpt import Checkpointer, Pretrainer, average_checkpoints, torch_parameter_transfer
from tests.cuda.support import GPU, device_memory, on_host, save_as
from tests.support import Buffers, assert_same, mlp, save

pytestmark = pytest.mark.filterwarnings("ignore:.*device")


def test_a_transfer_takes_no_device_memory(tmp_path, format):
    saved, model = mlp(128), mlp(128).half().to(GPU)
    checkpoint = save_as(format, tmp_path, model=saved)
    with device_memory() as used:
        Pretrainer(checkpoint.path, {"model": model}).load_collected(GPU)
    assert used.peak == 0
    assert_same(model.state_dict(), saved.half().state_dict())


def test_a_transfer_leaves_alone_what_the_file_lacks(tmp_path):
    saved, model = mlp()[:1], mlp().to(GPU)
    expected = {**on_host(model), **saved.state_dict()}
    torch_parameter_transfer(model, save(tmp_path, model=saved).paramfiles["model"])
    assert_same(model.state_dict(), expected)


def test_the_average_of_checkpoints_from_a_gpu_is_made_on_the_cpu(tmp_path, format):
    models = [mlp(128).to(GPU) for _ in range(2)]
    checkpoints = [save(tmp_path, model=models[0]), save_as(format, tmp_path, model=models[1])]
    with device_memory() as used:
        average = average_checkpoints(checkpoints, "model", device=GPU)
    assert used.peak == 0 and all(tensor.is_cpu for tensor in average.values())
    first, second = map(on_host, models)
    assert_same(average, {key: (first[key] + second[key]) / 2 for key in first})


def test_an_average_loads_with_the_frozen_weights_that_stayed_on_the_gpu(tmp_path):
    model = torch.nn.Linear(300, 300).to(GPU)
    weight = model.weight.requires_grad_(False).cpu()
    checkpointer, checkpoints = Checkpointer(tmp_path, {"model": model}, frozen="skip"), []
    for value in (1, 3):
        model.bias.data.fill_(value)
        checkpoints.append(checkpointer.save_checkpoint())
    with device_memory() as used:
        model.load_state_dict(average_checkpoints(checkpoints, "model"))
    assert used.peak == 0
    assert_same(model.state_dict(), {"weight": weight, "bias": torch.full((300,), 2.0)})


def test_an_old_hook_stages_nothing_on_the_device(tmp_path):
    def old_hook(obj, path, end_of_epoch, device):
        obj.load_state_dict(torch.load(path, map_location=device))

    saved, model = mlp(128).to(GPU), mlp(128).to(GPU)
    save(tmp_path, model=saved)
    with device_memory() as used:
        Checkpointer(tmp_path, {"model": model}, {"model": old_hook}).recover_if_possible(
            device=GPU
        )
    assert used.peak == 0
    assert_same(model.state_dict(), saved.state_dict())


def test_what_an_old_hook_replaces_stays_on_its_device(tmp_path):
    def old_hook(obj, path, end_of_epoch, device):
        obj.counts = torch.load(path)["counts"].to(device)

    plain, buffers = torch.nn.Module(), Buffers(counts=torch.zeros(2)).to(GPU)
    plain.counts = torch.zeros(2).to(GPU)
    save(tmp_path, counts=Buffers(counts=torch.ones(2)))
    for obj in (plain, buffers):
        Checkpointer(tmp_path, {"counts": obj}, {"counts": old_hook}).recover_if_possible()
        assert obj.counts.device == GPU and obj.counts.tolist() == [1, 1]


def test_an_old_hook_that_moves_its_model_leaves_it_where_it_was(tmp_path):
    def old_hook(obj, path, end_of_epoch, device):
        obj.load_state_dict(torch.load(path))
        obj.to(device)

    saved, model = mlp(), mlp().to(GPU)
    save(tmp_path, model=saved)
    Checkpointer(tmp_path, {"model": model}, {"model": old_hook}).recover_if_possible()
    assert {parameter.device for parameter in model.parameters()} == {GPU}
    assert_same(model.state_dict(), saved.state_dict())
