"""`load_model` on GPUs and the CPU together."""

import sys

import pytest
import torch
from torch import nn

from lowmem_ckpt import load_model
from tests.cuda.support import GPU, SECOND_GPU, device_memory, save_as
from tests.models.test_device_maps import places, saved
from tests.models.test_hub_models import IDS, empty_like, gpt2, whisper
from tests.models.test_load_model import is_all_meta, tied
from tests.support import assert_same, mlp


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


def test_weights_are_created_once_on_the_device(tmp_path):
    source, model = tied(), tied().to("meta").half()
    model[1].weight = model[0].weight
    with device_memory() as used:
        load_model(model, saved(source, tmp_path), device_map=GPU)
    assert used.peak == used.kept == 2 * (20 + 5)
    assert all(places(model)) and model[1].weight is model[0].weight
    assert_same(model.state_dict(), source.half().state_dict())
    with device_memory() as used:
        load_model(model, tmp_path / "file")
    assert used.peak == 0 and all(places(model))


def test_forward_runs_wherever_the_cut_is(tmp_path):
    source, inputs = Residual(), torch.randn(2, 4)
    path = saved(source, tmp_path)
    for layers in range(6):
        model = Residual().to("meta")
        max_memory = {GPU: 16 + 80 * layers, "cpu": "1MB"}
        load_model(model, path, device_map="auto", max_memory=max_memory)
        assert sum(places(model)) == 1 + 2 * layers
        torch.testing.assert_close(model(inputs), source(inputs))
        assert model(inputs.to(GPU)).device == GPU
    assert_same(model.state_dict(), source.state_dict())


def test_a_live_model_moves_and_moves_back(tmp_path):
    source, model, inputs = Residual(), Residual(), torch.randn(2, 4)
    parameters, scale = list(model.parameters()), model.scale.detach().clone()
    state = {key: value for key, value in source.state_dict().items() if key != "scale"}
    torch.save(state, tmp_path / "file")
    source.scale.data = scale
    for device_map in ({"": GPU, "layers.1": "cpu"}, {"": "cpu", "layers.1": GPU}, "cpu"):
        load_model(model, tmp_path / "file", device_map=device_map, strict=False)
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        torch.testing.assert_close(model(inputs), source(inputs))
    assert not any(places(model)) and not hasattr(model, "hf_device_map")


def test_transformers_models(tmp_path):
    source = gpt2()
    source.save_pretrained(tmp_path / "gpt2")
    model = empty_like(source)
    load_model(model, tmp_path / "gpt2", max_memory={GPU: 38_000, "cpu": "1MB"})
    assert [model.hf_device_map[f"transformer.h.{n}"] for n in (0, 1)] == [GPU, "cpu"]
    assert model.lm_head.weight is model.transformer.wte.weight
    ours, theirs = (m.generate(IDS, max_new_tokens=3, do_sample=False) for m in (model, source))
    assert torch.equal(ours, theirs)

    source = whisper()
    source.save_pretrained(tmp_path / "whisper")
    model = empty_like(source)
    load_model(model, tmp_path / "whisper", device_map={"": "cpu", "model.encoder": GPU})
    inputs = {"input_features": torch.randn(1, 4, 10), "decoder_input_ids": IDS}
    torch.testing.assert_close(model(**inputs).logits, source(**inputs).logits, atol=1e-3, rtol=0)


def test_refusals_come_before_any_allocation(tmp_path):
    model = tied().to("meta")
    model[1].weight = model[0].weight
    path = saved(tied(), tmp_path)
    with device_memory() as used, pytest.MonkeyPatch.context() as patch:
        with pytest.raises(ValueError, match=r"'0.weight' on .* and '1.weight' on cpu.* tied"):
            load_model(model, path, device_map={"0": GPU, "1": "cpu"})
        with pytest.raises(ValueError, match="splits the tensors that '1' itself uses"):
            load_model(model, path, device_map={"": GPU, "1.bias": "cpu"})
        attention = nn.MultiheadAttention(4, 2)
        path = saved(attention, tmp_path)
        with pytest.raises(ValueError, match="splits the tensors"):
            load_model(attention, path, device_map={"": "cpu", "out_proj": GPU})
        patch.setitem(sys.modules, "accelerate.hooks", None)
        other, path = mlp().to("meta"), saved(mlp(), tmp_path)
        with pytest.raises(ImportError, match=r"lowmem_ckpt\[accelerate\]"):
            load_model(other, path, device_map={"0": GPU, "2": "cpu"})
    assert used.peak == 0 and is_all_meta(model) and is_all_meta(other)


@pytest.mark.two_gpus
def test_each_of_two_gpus_gets_its_weights_and_nothing_else(tmp_path, format):
    source, model, inputs = Residual(), Residual().to("meta"), torch.randn(2, 4)
    path = save_as(format, tmp_path, model=source).paramfiles["model"]
    with device_memory(GPU) as first, device_memory(SECOND_GPU) as second:
        load_model(model, path, device_map={"": 0, "layers.1": 1, "layers.2": "cpu"})
    assert (first.peak, first.kept, second.peak, second.kept) == (176, 176, 160, 160)
    assert_same(model.state_dict(), source.state_dict())
    torch.testing.assert_close(model(inputs), source(inputs))


@pytest.mark.two_gpus
def test_auto_spreads_a_model_over_the_gpus(tmp_path):
    source, model, inputs = Residual(), Residual().to("meta"), torch.randn(2, 4)
    load_model(model, saved(source, tmp_path), device_map="auto")
    assert all(places(model)) and len({parameter.device for parameter in model.parameters()}) > 1
    torch.testing.assert_close(model(inputs), source(inputs))
