"""An accelerator that is not CUDA gets plain, blocking copies. `tests/cuda` has CUDA's tests."""

import random

import pytest
import torch

from lowmem_ckpt import Checkpointer, load_model
from tests.crashes.processes import exit_code, running
from tests.support import Buffers, assert_same, load, mlp, random_views, save


def loads_with_casts_and_layouts(folder, simulated):
    for seed in range(10):
        rng = random.Random(seed)
        saved, _, targets = random_views(rng, simulated.DEVICE)
        save(folder / str(seed), model=Buffers(**saved))
        with simulated.measure() as used:
            load(folder / str(seed), {"buffer_size": 200}, model=Buffers(**targets))
        assert used.peak == 0
        assert_same(targets, {name: saved[name].to(targets[name].dtype) for name in saved})


def saves_in_each_way(folder, simulated):
    for format in ("torch", "safetensors"):
        for background in (False, True):
            model, loaded = mlp(300).to(simulated.DEVICE), mlp(300)
            options = {"format": format, "background": background}
            with simulated.measure() as used:
                Checkpointer(folder, {"model": model}, **options).save_checkpoint()
                load(folder, model=loaded)
            assert used.peak == 0
            assert_same(loaded.state_dict(), model.state_dict())


def creates_a_models_weights_once(folder, simulated):
    source, model = mlp(), mlp().to("meta")
    path = save(folder, model=source).paramfiles["model"]
    with simulated.measure() as used:
        load_model(model, path, device_map=simulated.DEVICE)
    assert used.peak == used.kept == sum(weight.nbytes for weight in source.parameters())
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    "check", [loads_with_casts_and_layouts, saves_in_each_way, creates_a_models_weights_once]
)
def test_another_accelerator(tmp_path, check):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot make a device in Python")

    def in_a_fork():
        from tests import simulated_device

        torch.set_num_threads(1)
        check(tmp_path, simulated_device)

    with running(in_a_fork) as process:
        assert exit_code(process) == 0
