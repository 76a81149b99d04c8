"""Casts that are large enough for the reading threads to make them."""

import pytest
import torch
from safetensors.torch import save_file

from lowmem_ckpt import DamagedCheckpointError
from tests.support import Buffers, assert_same, flip_bit, load, record_start, save, save_state

# No multiple of a buffer or of a thread's share.
SHAPE = (601, 701)


@pytest.mark.parametrize("buffer_size", ["3MiB", "32MiB"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int16])
def test_the_values_are_those_of_torchs_own_cast(tmp_path, dtype, buffer_size):
    values = 100 * torch.randn(5, *SHAPE)
    state = {
        "whole": values[0].clone(),
        "transposed": values[1].t().clone(),
        "part": values[2],
        "into_transposed": values[3].clone(),
        "small": torch.randn(3),
    }
    state["tied"] = state["twice"] = values[4].clone()
    checkpoint = save_state(tmp_path, state)
    for is_torch_file in (True, False):
        if not is_torch_file:
            plain = {key: tensor.contiguous().clone() for key, tensor in state.items()}
            save_file(plain, checkpoint.paramfiles["model"])
        model = Buffers(**{key: torch.zeros(t.shape, dtype=dtype) for key, t in state.items()})
        model.into_transposed = torch.zeros(SHAPE[::-1], dtype=dtype).t()
        load(tmp_path, {"buffer_size": buffer_size}, model=model)
        assert_same(model.state_dict(), {key: tensor.to(dtype) for key, tensor in state.items()})


def test_autograd_and_inference_mode(tmp_path):
    source = torch.nn.Linear(*SHAPE)
    save(tmp_path, model=source)
    model = torch.nn.Linear(*SHAPE, dtype=torch.float64)
    loss = model.weight.square().sum()
    load(tmp_path, model=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        other = torch.nn.Linear(*SHAPE, dtype=torch.float64)
        load(tmp_path, model=other)
    assert_same([model.weight, other.weight], [source.weight.double()] * 2)


def test_damage_is_still_found(tmp_path):
    path = save(tmp_path, model=torch.nn.Linear(*SHAPE)).paramfiles["model"]
    flip_bit(path, record_start(path, "data/0") + 1_000_000)
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        load(tmp_path, model=torch.nn.Linear(*SHAPE, dtype=torch.bfloat16))
