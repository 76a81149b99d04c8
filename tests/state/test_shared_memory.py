import pytest
import torch
from torch import nn

import lowmem_ckpt
from lowmem_ckpt import Checkpointer, CheckpointMismatchError
from tests.support import Buffers, assert_same, load, load_plainly, save, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")


def resume(checkpoint, model):
    load(checkpoint.path.parent, model=model)


def resume_with_hook(checkpoint, model):
    model.register_load_state_dict_post_hook(lambda *args: None)
    resume(checkpoint, model)


def transfer(checkpoint, model):
    lowmem_ckpt.torch_parameter_transfer(model, checkpoint.paramfiles["model"])


def load_model(checkpoint, model):
    lowmem_ckpt.load_model(model, checkpoint.paramfiles["model"])


each_loader = pytest.mark.parametrize("loader", [resume, resume_with_hook, transfer, load_model])


def expanded():
    return Buffers(first=torch.randn(2), rows=torch.randn(3, 1, 4).expand(2, 3, 5, 4))


@each_loader
@pytest.mark.parametrize("file_format", ["torch", "safetensors"])
def test_an_expanded_buffer_loads_and_stays_expanded(tmp_path, loader, file_format):
    saved, model = expanded(), expanded()
    loader(Checkpointer(tmp_path, {"model": saved}, format=file_format).save_checkpoint(), model)
    assert_same(model.state_dict(), saved.state_dict())
    assert model.rows.stride() == saved.rows.stride()


@each_loader
def test_values_that_an_expanded_buffer_cannot_hold_are_refused(tmp_path, loader):
    saved, model = expanded(), expanded()
    saved.rows = saved.rows.contiguous()
    saved.rows[1, 2, 4, 3] += 1
    before = snapshot(model)
    with pytest.raises(CheckpointMismatchError, match="rows is expanded in the model"):
        loader(save(tmp_path, model=saved), model)
    assert_same(model.state_dict(), before)


def pair(is_tied):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    if is_tied:
        model[1].weight = model[0].weight
    return model


@each_loader
@pytest.mark.parametrize("differs", [False, True])
def test_an_untied_file_loads_into_a_tied_model_as_in_torch(tmp_path, caplog, loader, differs):
    saved, model, expected = pair(False), pair(True), pair(True)
    saved[1].weight.data.copy_(saved[0].weight)[4, 2] += differs
    loader(save(tmp_path, model=saved), model)
    load_plainly(tmp_path, model=expected)
    assert_same(model.state_dict(), expected.state_dict())
    assert model[0].weight is model[1].weight
    assert caplog.text.count("0.weight and 1.weight are one tensor in the model") == differs
