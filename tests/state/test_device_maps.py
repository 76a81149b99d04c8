"""`load_model` on an accelerator and the CPU together."""

import sys

import pytest
import torch
from accelerate import cpu_offload
from torch import nn

from lowmem_ckpt import load_model
from tests.crashes.processes import exit_code, running
from tests.state.test_hub_models import IDS, empty_like, gpt2, whisper
from tests.state.test_pretrained import is_all_meta, tied
from tests.streaming.on_device import measure_cuda
from tests.support import assert_same, mlp, run_python


class Residual(nn.Module):
    """Nothing here says where it may be split."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4))
        self.layers = nn.ModuleList(mlp_block() for _ in range(3))

    def forward(self, inputs):
        for layer in self.layers:
            inputs = inputs + self.scale * layer(inputs)
        return inputs


def mlp_block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def saved(source, folder):
    torch.save(source.state_dict(), folder / "file")
    return folder / "file"


def places(model):
    return [not parameter.is_cpu for parameter in model.parameters()]


def check_weights_are_created_once_on_the_device(folder, device, measure):
    source, model = tied(), tied().to("meta").half()
    model[1].weight = model[0].weight
    with measure() as used:
        load_model(model, saved(source, folder), device_map=device)
    # CUDA's allocator counts in blocks of 512 bytes.
    assert used.peak == used.kept == (1024 if device.type == "cuda" else 2 * (20 + 5))
    assert all(places(model)) and model[1].weight is model[0].weight
    assert_same(model.state_dict(), source.half().state_dict())
    with measure() as used:
        load_model(model, folder / "file")
    assert used.peak == 0 and all(places(model))


def check_forward_runs_wherever_the_cut_is(folder, device, measure):
    source, inputs = Residual(), torch.randn(2, 4)
    path = saved(source, folder)
    for layers in range(6):
        model = Residual().to("meta")
        max_memory = {device: 16 + 80 * layers, "cpu": "1MB"}
        load_model(model, path, device_map="auto", max_memory=max_memory)
        assert sum(places(model)) == 1 + 2 * layers
        torch.testing.assert_close(model(inputs), source(inputs))
        assert model(inputs.to(device)).device == device
    assert_same(model.state_dict(), source.state_dict())


def check_a_live_model_moves_and_moves_back(folder, device, measure):
    source, model, inputs = Residual(), Residual(), torch.randn(2, 4)
    parameters, scale = list(model.parameters()), model.scale.detach().clone()
    state = {key: value for key, value in source.state_dict().items() if key != "scale"}
    torch.save(state, folder / "file")
    source.scale.data = scale
    for device_map in ({"": device, "layers.1": "cpu"}, {"": "cpu", "layers.1": device}, "cpu"):
        load_model(model, folder / "file", device_map=device_map, strict=False)
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        torch.testing.assert_close(model(inputs), source(inputs))
    assert not any(places(model)) and not hasattr(model, "hf_device_map")


def check_transformers_models(folder, device, measure):
    source = gpt2()
    source.save_pretrained(folder / "gpt2")
    model = empty_like(source)
    load_model(model, folder / "gpt2", max_memory={device: 38_000, "cpu": "1MB"})
    assert [model.hf_device_map[f"transformer.h.{n}"] for n in (0, 1)] == [device, "cpu"]
    assert model.lm_head.weight is model.transformer.wte.weight
    ours, theirs = (m.generate(IDS, max_new_tokens=3, do_sample=False) for m in (model, source))
    assert torch.equal(ours, theirs)

    source = whisper()
    source.save_pretrained(folder / "whisper")
    model = empty_like(source)
    load_model(model, folder / "whisper", device_map={"": "cpu", "model.encoder": device})
    inputs = {"input_features": torch.randn(1, 4, 10), "decoder_input_ids": IDS}
    torch.testing.assert_close(model(**inputs).logits, source(**inputs).logits, atol=1e-3, rtol=0)


def check_refusals_come_before_any_allocation(folder, device, measure):
    model = tied().to("meta")
    model[1].weight = model[0].weight
    path = saved(tied(), folder)
    with measure() as used, pytest.MonkeyPatch.context() as patch:
        with pytest.raises(ValueError, match=r"'0.weight' on .* and '1.weight' on cpu.* tied"):
            load_model(model, path, device_map={"0": device, "1": "cpu"})
        with pytest.raises(ValueError, match="splits the tensors that '1' itself uses"):
            load_model(model, path, device_map={"": device, "1.bias": "cpu"})
        attention = nn.MultiheadAttention(4, 2)
        path = saved(attention, folder)
        with pytest.raises(ValueError, match="splits the tensors"):
            load_model(attention, path, device_map={"": "cpu", "out_proj": device})
        patch.setitem(sys.modules, "accelerate.hooks", None)
        other, path = mlp().to("meta"), saved(mlp(), folder)
        with pytest.raises(ImportError, match=r"lowmem_ckpt\[accelerate\]"):
            load_model(other, path, device_map={"0": device, "2": "cpu"})
    assert used.peak == 0 and is_all_meta(model) and is_all_meta(other)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def test_on_the_simulated_device(tmp_path):
    def run_checks():
        # It takes over a slot of the process for good, so only this fork imports it.
        from tests import simulated_device

        torch.set_num_threads(1)
        with torch.no_grad():
            for check in CHECKS:
                check(tmp_path, simulated_device.DEVICE, simulated_device.measure)

    with running(run_checks) as process:
        assert exit_code(process) == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("check", CHECKS)
def test_on_cuda(tmp_path, check):
    check(tmp_path, torch.device("cuda", 0), measure_cuda)


def test_auto_without_budgets_takes_what_the_machine_has(tmp_path):
    source, model = mlp(), mlp().to("meta")
    load_model(model, saved(source, tmp_path), device_map="auto")
    assert_same(model.state_dict(), source.state_dict())
    assert all(places(model)) == torch.accelerator.is_available()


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
