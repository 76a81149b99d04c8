"""Modules as people have them. Plain SpeechBrain's load defines the right answer."""

import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from lowmem_ckpt import CheckpointMismatchError
from lowmem_ckpt.supported import torch_is_at_least
from tests.support import (
    Buffers,
    assert_same,
    bits,
    load,
    load_plainly,
    mlp,
    save,
    save_state,
    snapshot,
)
from tests.torch_versions import (
    HAS_TORCHSCRIPT,
    add_load_pre_hook,
    needs_renaming,
    needs_torch,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def tied():
    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))
    model[1].weight = model[0].weight
    return model


def shared_layer():
    layer = nn.Linear(3, 3)
    return nn.ModuleList([layer, layer])


def flat_rnn():
    """All weights are views of one storage, as cuDNN arranges them."""
    rnn = nn.LSTM(5, 7, num_layers=2, bidirectional=True)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(rnn.parameters()), rnn.parameters())
    return rnn


def strided():
    base = torch.randn(12, 10)
    return Buffers(
        transposed=torch.randn(5, 9).t(),
        stepped=torch.randn(9, 14)[1::2, ::3],
        left=base[:, :4],
        right=base[:, 4:],
        permuted=torch.randn(3, 4, 5).permute(2, 0, 1),
    )


def overlapping():
    base = torch.randn(40)
    return Buffers(whole=base, part=base[10:30])


def batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True))
    model(torch.randn(3, 4, 5))
    return model


def sparse():
    dense = torch.randn(6, 6) * torch.eye(6)
    return Buffers(coo=dense.to_sparse(), csr=dense.to_sparse_csr(), dense=dense)


def quantized():
    return torch.ao.quantization.quantize_dynamic(mlp(), {nn.Linear}, dtype=torch.qint8)


def conformer():
    from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR

    return TransformerASR(
        tgt_vocab=9, input_size=8, d_model=16, nhead=2, num_encoder_layers=1, d_ffn=16,
        num_decoder_layers=1, encoder_module="conformer", attention_type="RelPosMHAXL",
        normalize_before=True, causal=False, max_length=20,
    )  # fmt: skip


def ecapa():
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

    return ECAPA_TDNN(8, lin_neurons=8, channels=[16, 16, 16, 16, 48], attention_channels=8)


class WithExtraState(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.notes = {"text": "naïve", "table": [torch.randn(3), torch.randn(2, 2).t()]}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


MODULES = {
    "tied": tied,
    "shared_layer": shared_layer,
    "gru": lambda: nn.GRU(4, 5, num_layers=2),
    "flat_rnn": flat_rnn,
    "strided": strided,
    "overlapping": overlapping,
    "channels_last": lambda: nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last),
    "empty_and_scalar": lambda: Buffers(a=torch.empty(0), b=torch.empty(3, 0), c=torch.randn(())),
    "conjugate": lambda: Buffers(a=torch.randn(4, dtype=torch.complex64).conj()),
    "batch_norm": batch_norm,
    "sparse": sparse,
    "quantized": quantized,
    "extra_state": WithExtraState,
    "old_weight_norm": lambda: nn.utils.weight_norm(nn.Conv1d(2, 3, 2)),
    "new_weight_norm": lambda: parametrizations.weight_norm(nn.Conv1d(2, 3, 2)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 4)),
    "new_spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 4)),
    **({"scripted": lambda: torch.jit.script(mlp())} if HAS_TORCHSCRIPT else {}),
    "no_state": nn.ReLU,
    "conformer": conformer,
    "ecapa": ecapa,
}


def addresses(model):
    tensors = [*model.parameters(), *model.buffers()]
    return [(id(t), t.data_ptr(), t.stride()) for t in tensors if t.layout == torch.strided]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("buffer_size", [100, "32MiB"])
@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("kind", MODULES)
def test_module_is_restored_in_place(tmp_path, kind, has_hook, buffer_size):
    saved, model = nn.Sequential(MODULES[kind]()), nn.Sequential(MODULES[kind]())
    if has_hook:  # Without one, most modules need no handles.
        add_load_pre_hook(model, lambda *_: None)
    save(tmp_path, model=saved)
    before = addresses(model)
    load(tmp_path, {"buffer_size": buffer_size}, model=model)
    assert_same(model.state_dict(), saved.state_dict())
    assert addresses(model) == before


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", sorted(MODULES.keys() - {"no_state", "quantized"}))
def test_a_missing_key_is_found_before_anything_changes(tmp_path, kind):
    state = MODULES[kind]().state_dict()
    key, _ = state.popitem()
    path = save(tmp_path, first=mlp(), model=mlp()).paramfiles["model"]
    torch.save(state, path)
    first = mlp()
    before = snapshot(first)
    with pytest.raises(CheckpointMismatchError, match=f"{key} is in the model but not in the file"):
        load(tmp_path, first=first, model=MODULES[kind]())
    assert_same(first.state_dict(), before)


def test_wav2vec2_wrapper(tmp_path):
    transformers = pytest.importorskip("transformers")
    Wav2Vec2 = pytest.importorskip("speechbrain.integrations.huggingface.wav2vec2").Wav2Vec2

    config = transformers.Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3),
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2,
    )  # fmt: skip
    hub = tmp_path / "hub"
    transformers.Wav2Vec2Model(config).save_pretrained(hub)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(hub)
    saved, model = (Wav2Vec2(str(hub), str(tmp_path / "cache"), freeze=True) for _ in range(2))
    for parameter in saved.parameters():
        parameter.data.normal_()
    save(tmp_path / "save", model=saved)
    load(tmp_path / "save", model=model)
    audio = torch.randn(1, 800)
    assert torch.equal(model(audio), saved(audio))


DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("buffer_size", [100, "32MiB"])
def test_every_dtype_that_torch_can_restore(tmp_path, buffer_size):
    def make(dtype):
        data = torch.randint(2 if dtype == torch.bool else 64, (9, 16), dtype=torch.uint8)
        return Buffers(whole=data.clone().view(dtype), part=data.view(dtype)[2:7])

    restored = []
    for dtype in (
        dtype for dtype in DTYPES if "qint" not in str(dtype) and "quint" not in str(dtype)
    ):
        folder, saved, model = tmp_path / str(dtype), make(dtype), make(dtype)
        try:
            save(folder, model=saved)
            load_plainly(folder, model=make(dtype))
        except Exception:
            continue
        load(folder, {"buffer_size": buffer_size}, model=model)
        assert torch.equal(model.whole.view(torch.uint8), saved.whole.view(torch.uint8)), dtype
        assert torch.equal(model.part.view(torch.uint8), saved.part.view(torch.uint8)), dtype
        restored.append(dtype)
    newer = {torch.uint16, torch.float8_e4m3fn} if torch_is_at_least("2.6") else set()
    assert {torch.bool, torch.complex128, *newer} <= set(restored)


@pytest.mark.parametrize("live", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("saved", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_another_dtype_is_cast_as_torch_does(tmp_path, saved, live):
    save(tmp_path, model=mlp().to(saved))
    model, expected = mlp().to(live), mlp().to(live)
    load(tmp_path, {"buffer_size": 100}, model=model)
    load_plainly(tmp_path, model=expected)
    assert_same(model.state_dict(), expected.state_dict())


def test_untied_file_into_tied_model_takes_the_last_value(tmp_path):
    untied = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))
    save(tmp_path, model=untied)
    model = tied()
    load(tmp_path, model=model)
    assert torch.equal(model[0].weight, untied[1].weight)


def test_overlapping_targets_are_written_in_order(tmp_path):
    saved = Buffers(whole=torch.randn(2**22), part=torch.randn(2**21))
    save(tmp_path, model=saved)
    base = torch.zeros(2**22)
    load(tmp_path, model=Buffers(whole=base, part=base[5 : 2**21 + 5]))
    saved.whole[5 : 2**21 + 5] = saved.part
    assert torch.equal(base, saved.whole)


def test_lazy_module_takes_its_shape_from_the_file(tmp_path):
    def make():
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())

    saved, model = make(), make()
    saved(torch.randn(2, 5))
    save(tmp_path, model=saved)
    weight = model[0].weight
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())
    assert model[0].weight is weight


def test_old_weight_norm_file_loads_into_new_weight_norm(tmp_path):
    saved, model = MODULES["old_weight_norm"](), MODULES["new_weight_norm"]()
    save(tmp_path, model=saved)
    load(tmp_path, model=model)
    inputs = torch.randn(1, 2, 6)
    assert torch.equal(model(inputs), saved(inputs))


def test_batch_norm_from_before_it_counted_batches(tmp_path):
    state = dict(nn.BatchNorm1d(3).state_dict(), running_mean=torch.randn(3))
    del state["num_batches_tracked"]
    save_state(tmp_path, state)
    model = nn.BatchNorm1d(3)
    load(tmp_path, model=model)
    assert torch.equal(model.running_mean, state["running_mean"])


@needs_renaming
def test_speechbrain_renames_old_keys(tmp_path):
    saved, model = conformer(), conformer()
    state = {k.replace("multihead_attn", "mutihead_attn"): v for k, v in saved.state_dict().items()}
    assert state.keys() != saved.state_dict().keys()
    save_state(tmp_path, state)
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())


def test_what_cannot_be_streamed_is_logged(tmp_path, caplog):
    save(tmp_path, model=sparse())
    with caplog.at_level(logging.INFO):
        load(tmp_path, model=sparse())
    assert "'coo'" in caplog.text and "cannot be streamed" in caplog.text
    assert "'dense'" not in caplog.text


def test_autograd_notices_the_load(tmp_path):
    model = mlp()
    save(tmp_path, model=model)
    loss = model(torch.randn(2, 4)).sum()
    load(tmp_path, model=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_storages_stay_resizable(tmp_path):
    model = mlp()
    save(tmp_path, model=model)
    load(tmp_path, model=model)
    for parameter in model.parameters():
        assert parameter.untyped_storage().resize_(1000).nbytes() == 1000


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_in_inference_mode(tmp_path, dtype):
    saved = mlp()
    save(tmp_path, model=saved)
    with torch.inference_mode():
        model = mlp().to(dtype)
        load(tmp_path, {"buffer_size": 100}, model=model)
    assert_same(model.state_dict(), saved.to(dtype).state_dict())


@needs_torch("2.3", "Swapping of parameters")
def test_with_swapping_of_parameters_turned_on(tmp_path):
    saved, model = mlp(), mlp()
    save(tmp_path, model=saved)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        load(tmp_path, model=model)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same(model.state_dict(), saved.state_dict())


def test_nan_payloads_and_negative_zero_survive(tmp_path):
    values = torch.tensor([0x7FC01234, -(2**31), 0x7F800001], dtype=torch.int32).view(torch.float32)
    save(tmp_path, model=Buffers(values=values))
    model = Buffers(values=torch.zeros(6)[::2])
    load(tmp_path, model=model)
    assert torch.equal(bits(model.values), bits(values))


class Wrapped(nn.Module):
    """Has its child under the same name as DDP."""

    def __init__(self, module):
        super().__init__()
        self.module = module


WRAPPINGS = {
    "bare": lambda inner: nn.ModuleDict({"encoder": inner}),
    "ddp": lambda inner: Wrapped(nn.ModuleDict({"encoder": inner})),
    "compiled": lambda inner: torch.compile(nn.ModuleDict({"encoder": inner})),
    "both": lambda inner: Wrapped(torch.compile(nn.ModuleDict({"encoder": inner}))),
    "inner": lambda inner: nn.ModuleDict({"encoder": nn.DataParallel(torch.compile(inner))}),
}


@pytest.mark.parametrize("live", WRAPPINGS)
@pytest.mark.parametrize("saved", WRAPPINGS)
def test_wrapper_prefixes_on_either_side(tmp_path, saved, live):
    versions = []

    def make():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), Wrapped(nn.Linear(2, 2)))

    source, model = make(), make()
    add_load_pre_hook(model[1], lambda *args: versions.append(args[3]["version"]))
    save(tmp_path, model=WRAPPINGS[saved](source))
    load(tmp_path, model=WRAPPINGS[live](model))
    assert_same(model.state_dict(), source.state_dict())
    assert versions == [2]


def test_two_keys_that_differ_only_by_a_wrapper_are_not_merged(tmp_path):
    save_state(tmp_path, {"a": torch.ones(1), "module.a": torch.zeros(1)})
    with pytest.raises(CheckpointMismatchError, match=r"module\.a is in the file"):
        load(tmp_path, model=Buffers(a=torch.ones(1)))


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        ({"a": torch.ones(3, 2)}, r"a is \[3, 2\] in the file and \[2, 3\] in the model"),
        ({"a": torch.ones(2, 3), "b.c": torch.ones(1)}, "b.c is in the file but not in the model"),
        ({"a": 1.5}, "a is no tensor in the file"),
        ({"a": torch.ones(2, 3).to_sparse()}, "a is sparse_coo in the file and dense in the model"),
        ({"a": torch.ones(2, 3, device="meta")}, "a is without data"),
        ({"\x1b[2J": torch.ones(1)}, r"\\x1b\[2J is in the file"),
        ([torch.ones(2, 3)], "no state dict of a module"),
    ],
)
def test_mismatch_names_file_key_and_remedy(tmp_path, state, problem):
    path = save_state(tmp_path, state).paramfiles["model"]
    model = Buffers(a=torch.zeros(2, 3))
    with pytest.raises(CheckpointMismatchError, match=problem) as raised:
        load(tmp_path, model=model)
    assert str(path) in str(raised.value)
    assert "Build it as" in str(raised.value) and "Nothing was changed" in str(raised.value)
    assert not model.a.any()


def test_a_model_on_the_meta_device_is_not_left_silently_empty(tmp_path):
    save(tmp_path, model=mlp())
    with pytest.raises(CheckpointMismatchError, match="meta device"):
        load(tmp_path, model=mlp().to("meta"))
