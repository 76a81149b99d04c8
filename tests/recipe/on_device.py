"""Transfers, old hooks, fingerprints and background saves on the simulated device, or on CUDA."""

import sys
import tempfile
import warnings
from pathlib import Path

import torch

from lowmem_ckpt import Checkpointer, Pretrainer, average_checkpoints
from tests.streaming.on_device import measure_cuda
from tests.support import Buffers, assert_same, load, mlp, save, snapshot


def check_nothing_is_staged_on_the_device(folder, device, measure):
    saved, model = mlp(128), mlp(128).to(device)
    checkpoint = save(folder, model=saved)

    def old_hook(obj, path, end_of_epoch, device):
        obj.load_state_dict(torch.load(path, map_location=device))

    checkpointer = Checkpointer(folder, {"model": model}, {"model": old_hook})
    with measure() as used:
        Pretrainer(checkpoint.path, {"model": model}).load_collected(device)
        assert_same(model.state_dict(), saved.state_dict())
        checkpointer.recover_if_possible(device=device)
        average_checkpoints([checkpoint], "model", device=device)
    assert used.peak == 0, used


def check_what_an_old_hook_replaces_stays_on_its_device(folder, device, measure):
    def old_hook(obj, path, end_of_epoch, device):
        obj.counts = torch.load(path)["counts"].to(device)

    plain, buffers = torch.nn.Module(), Buffers(counts=torch.zeros(2)).to(device)
    plain.counts = torch.zeros(2).to(device)
    save(folder, counts=Buffers(counts=torch.ones(2)))
    for obj in (plain, buffers):
        Checkpointer(folder, {"counts": obj}, {"counts": old_hook}).recover_if_possible()
        assert obj.counts.device == device and obj.counts.cpu().tolist() == [1, 1]


def check_an_old_hook_that_moves_its_model_leaves_it_where_it_was(folder, device, measure):
    def old_hook(obj, path, end_of_epoch, device):
        obj.load_state_dict(torch.load(path))
        obj.to(device)

    saved, model = mlp(), mlp().to(device)
    save(folder, model=saved)
    Checkpointer(folder, {"model": model}, {"model": old_hook}).recover_if_possible()
    assert {parameter.device for parameter in model.parameters()} == {device}
    assert_same(model.state_dict(), saved.state_dict())


def check_saving(folder, device, measure):
    model, on_cpu = torch.nn.Linear(1100, 600), torch.nn.Linear(1100, 600)
    on_cpu.weight.data.copy_(model.weight.data)
    expected = snapshot(model)
    model.to(device).weight.requires_grad_(False)
    checkpointer = Checkpointer(folder, {"model": model}, frozen="skip", background=True)
    with measure() as used:
        checkpoint = checkpointer.save_checkpoint()
    model.bias.data.zero_()
    load(folder, model=on_cpu)
    assert_same(on_cpu.state_dict(), expected)
    assert used.peak == 0 and checkpoint.paramfiles["model"].stat().st_size < 5000

    linking = Checkpointer(Path(folder, "link"), {"model": model}, frozen="link")
    with measure() as used:
        paths = [linking.save_checkpoint().paramfiles["model"] for _ in range(2)]
    assert used.peak == 0 and paths[0].samefile(paths[1])


def main(name):
    warnings.simplefilter("ignore")
    device, measure = torch.device("cuda", 0), measure_cuda
    if name == "sim":
        from tests import simulated_device

        device, measure = simulated_device.DEVICE, simulated_device.measure
    checks = [check for key, check in globals().items() if key.startswith("check_")]
    for check in checks:
        with tempfile.TemporaryDirectory() as folder:
            check(folder, device, measure)
    print(len(checks), "checks passed")


if __name__ == "__main__":
    main(sys.argv[1])
