"""bitsandbytes is large, so only `make optimizer-sweep` installs it."""

import pytest
import torch
from torch import nn

from lowmem_ckpt import Checkpointer, CheckpointMismatchError
from tests.state.test_shared_memory import each_loader
from tests.support import assert_same, save, snapshot

bnb = pytest.importorskip("bitsandbytes")

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")

LAYERS = {
    "int8": lambda: bnb.nn.Linear8bitLt(64, 128, has_fp16_weights=False),
    "nf4": lambda: bnb.nn.LinearNF4(64, 128),
    "fp4": lambda: bnb.nn.LinearFP4(64, 128, compress_statistics=False),
}


def network(kind, is_quantized=True):
    model = nn.Sequential(nn.Linear(4, 64), LAYERS[kind]())
    return model.to("cpu") if is_quantized else model


@each_loader
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("file_format", ["torch", "safetensors"])
@pytest.mark.parametrize("kind", LAYERS)
def test_codes_and_scales_load(tmp_path, loader, kind, file_format, has_run):
    saved, model, inputs = network(kind), network(kind), torch.randn(3, 4)
    if has_run:
        assert not torch.equal(model(inputs), saved(inputs))
    loader(Checkpointer(tmp_path, {"model": saved}, format=file_format).save_checkpoint(), model)
    assert_same(model.state_dict(), saved.state_dict())
    assert_same(model(inputs), saved(inputs))


@each_loader
@pytest.mark.parametrize("kind", LAYERS)
def test_floats_load_before_the_layer_is_quantized(tmp_path, loader, kind):
    saved, model = network(kind, False), network(kind, False)
    loader(save(tmp_path, model=saved), model)
    assert_same(model.to("cpu").state_dict(), saved.to("cpu").state_dict())


@each_loader
@pytest.mark.parametrize(
    ("in_file", "in_model", "reason"),
    [
        *(((kind, True), (kind, False), "quantized in the file but not") for kind in LAYERS),
        *(((kind, False), (kind, True), "quantized in the model but not") for kind in LAYERS),
        (("nf4", True), ("fp4", True), "other settings of quantization"),
        (("int8", True), ("nf4", True), "other settings of quantization"),
    ],
)
def test_another_quantization_is_refused(tmp_path, loader, in_file, in_model, reason):
    model = network(*in_model)
    before = snapshot(model)
    with pytest.raises(CheckpointMismatchError, match=rf"1\.weight .*{reason}") as raised:
        loader(save(tmp_path, model=network(*in_file)), model)
    assert "Nothing was changed" in str(raised.value)
    assert_same(model.state_dict(), before)
