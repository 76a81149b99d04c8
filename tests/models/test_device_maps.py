"""`load_model` and its `device_map`, on any machine. `tests/cuda` has the rest."""

import pytest
import torch
from accelerate import cpu_offload

from lowmem_ckpt import load_model, torch_versions
from tests.support import assert_same, mlp, run_python


def saved(source, folder):
    torch.save(source.state_dict(), folder / "file")
    return folder / "file"


def places(model):
    return [not parameter.is_cpu for parameter in model.parameters()]


def test_auto_without_budgets_takes_what_the_machine_has(tmp_path):
    source, model = mlp(), mlp().to("meta")
    load_model(model, saved(source, tmp_path), device_map="auto")
    assert_same(model.state_dict(), source.state_dict())
    assert all(places(model)) == bool(torch_versions.accelerator())


def test_an_offloaded_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="offloaded"):
        load_model(cpu_offload(mlp(), "cpu"), saved(mlp(), tmp_path))


def test_one_device_needs_no_other_library(tmp_path):
    run_python(
        "-c",
        f"""if True:
        import sys, torch, lowmem_ckpt
        model = torch.nn.Sequential(torch.nn.Linear(4, 8, device="meta"))
        lowmem_ckpt.load_model(model, {str(saved(mlp()[:1], tmp_path))!r}, device_map="auto")
        assert not {{"accelerate", "speechbrain", "transformers"}} & set(sys.modules)
        """,
        CUDA_VISIBLE_DEVICES="",
    )
