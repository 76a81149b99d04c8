"""`load_model`: what becomes of the model."""

import copy
import sys

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from speechbrain.utils import checkpoints
from torch import nn

from lowmem_ckpt import CheckpointMismatchError, DamagedCheckpointError, load_model
from lowmem_ckpt.supported import torch_is_at_least
from tests.crashes.processes import exit_code, running
from tests.support import MIB, Buffers, assert_same, flip_bit, mlp, record_start, snapshot
from tests.test_memory import extra_memory, open_files
from tests.torch_versions import (
    add_load_pre_hook,
    needs_renaming,
)


@pytest.fixture(params=["torch", "safetensors"])
def write(request, tmp_path):
    def write(state):
        state = state.state_dict() if isinstance(state, nn.Module) else state
        if request.param == "torch":
            torch.save(state, tmp_path / "weights")
        else:
            save_file({k: v.contiguous().clone() for k, v in state.items()}, tmp_path / "weights")
        return tmp_path / "weights"

    return write


def on_meta(build):
    with torch.device("meta"):
        return build()


def without_weights(build):
    with init_empty_weights():
        return build()


def is_all_meta(model):
    return all(tensor.is_meta for tensor in model.state_dict().values())


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    return model


def mixed():
    conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    return nn.Sequential(conv, nn.BatchNorm2d(3), nn.LSTM(4, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_meta_model_is_created_in_its_own_dtype_and_layout(write, dtype):
    source = mixed()
    model = on_meta(mixed).to(dtype)
    assert load_model(model, str(write(source))) == ([], [])
    assert_same(model.state_dict(), source.to(dtype).state_dict())
    assert model[0].weight.stride() == source[0].weight.stride()
    inputs = torch.randn(3, 4, dtype=dtype)
    if dtype is torch.float32 or torch_is_at_least("2.6"):  # Older LSTMs may refuse bfloat16.
        assert torch.equal(model[2](inputs)[0], source[2](inputs)[0])


def test_a_live_model_is_overwritten_in_place(write):
    source, model = mlp(), mlp()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    for device_map in (None, "cpu", torch.device("cpu"), {"0": "cpu", "2": "cpu:0"}):
        load_model(model, write(source), device_map=device_map)
    assert_same(model.state_dict(), source.state_dict())
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


@pytest.mark.parametrize("context", [init_empty_weights, lambda: torch.device("meta")])
def test_a_load_inside_the_context_that_made_the_model(write, context):
    def build():
        return nn.Sequential(tied(), nn.LSTM(4, 4))

    source = build()
    path = write(source)
    with context():
        model = build()
        load_model(model, path)
    assert_same(model.state_dict(), source.state_dict())
    assert model[0][0].weight is model[0][1].weight
    assert torch.equal(model[1](torch.ones(2, 4))[0], source[1](torch.ones(2, 4))[0])


def test_a_model_that_was_loaded_in_inference_mode_can_be_trained(write):
    model, path = on_meta(mlp), write(mlp())
    with torch.inference_mode():
        load_model(model, path)
    model(torch.ones(4)).sum().backward()
    assert model[2].bias.grad.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore")
def test_torchs_quantized_layers(tmp_path):
    source, model = (torch.ao.quantization.quantize_dynamic(mlp()) for _ in range(2))
    torch.save(source.state_dict(), tmp_path / "file")
    assert load_model(model, tmp_path / "file") == ([], [])
    assert torch.equal(model(torch.ones(1, 4)), source(torch.ones(1, 4)))


def test_parameters_keep_their_class_flags_and_identity(write):
    class Tagged(nn.Parameter):
        def __new__(cls, data, tag):
            self = super().__new__(cls, data, requires_grad=False)
            self.tag = tag
            return self

    model = on_meta(mlp)
    model[0].bias = Tagged(model[0].bias.data, "no decay")
    optimizer = torch.optim.SGD(model[2].parameters(), lr=1)
    load_model(model, write(mlp()))
    assert (type(model[0].bias), model[0].bias.tag) == (Tagged, "no decay")
    assert [parameter.requires_grad for parameter in model.parameters()] == [1, 0, 1, 1]
    before = model[2].bias.detach().clone()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert torch.equal(model[2].bias, before - 1)


@pytest.mark.parametrize("make", [on_meta, without_weights, lambda build: build()])
@pytest.mark.parametrize("dropped", [None, "0.weight", "1.weight"])
def test_ties_are_kept_under_whichever_name_they_were_saved(write, make, dropped):
    source, model = tied(), make(tied)
    path = write({key: value for key, value in source.state_dict().items() if key != dropped})
    assert load_model(model, path) == ([], [])
    assert model[1].weight is model[0].weight
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("dropped", [None, "0.weight", "1.weight"])
def test_a_transposed_tie_is_kept(write, dropped):
    def autoencoder():
        model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3))
        model[1].weight = nn.Parameter(model[0].weight.t())
        return model

    source, model = autoencoder(), on_meta(autoencoder)
    load_model(model, write({k: v for k, v in source.state_dict().items() if k != dropped}))
    assert_same(model.state_dict(), source.state_dict())
    assert model[1].weight.data_ptr() == model[0].weight.data_ptr()


def test_different_values_for_one_tied_weight_load_as_in_torch(write, caplog):
    state = {**tied().state_dict(), "1.weight": torch.randn(5, 4)}
    load_model(model := on_meta(tied), write(state))
    assert_same(model[0].weight, state["1.weight"])
    assert "0.weight and 1.weight are one tensor in the model, but differ" in caplog.text


@pytest.mark.parametrize(
    "edit, strict, message",
    [
        ({"2.bias": torch.ones(9)}, False, r"2.bias is \[9\] in the file and \[3\] in the model"),
        ({"2.bias": None}, True, "2.bias is in the model but not in the file"),
        ({"extra": torch.ones(1)}, True, "extra is in the file but not in the model"),
    ],
)
def test_a_mismatch_changes_and_creates_nothing(write, edit, strict, message):
    path = write({k: v for k, v in (mlp().state_dict() | edit).items() if v is not None})
    live, empty = mlp(), on_meta(mlp)
    before = snapshot(live)
    for model in (live, empty):
        with pytest.raises(CheckpointMismatchError, match=message):
            load_model(model, path, strict=strict)
    assert_same(live.state_dict(), before)
    assert is_all_meta(empty)


def test_without_strict_the_unmatched_keys_are_returned(write):
    source, model = mlp(), on_meta(mlp)
    path = write({**source[:1].state_dict(), "old": torch.ones(1)})
    with pytest.raises(CheckpointMismatchError, match=r"2.weight would stay on the meta device"):
        load_model(model, path, strict=False)
    model[2] = nn.Linear(8, 3)
    head = snapshot(model[2])
    result = load_model(model, path, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["2.weight", "2.bias"], ["old"])
    assert_same([model[0].state_dict(), model[2].state_dict()], [source[0].state_dict(), head])


def test_a_file_in_which_no_key_matches_is_never_a_success(tmp_path):
    torch.save({"state_dict": mlp().state_dict(), "epoch": 3}, tmp_path / "file")
    with pytest.raises(CheckpointMismatchError, match='lie under "state_dict"'):
        load_model(mlp(), tmp_path / "file", strict=False)


def test_tensors_that_are_not_saved(write):
    def build():
        model = nn.Linear(2, 2)
        model.register_buffer("table", torch.arange(3.0), persistent=False)
        return model

    state = build().state_dict()
    with pytest.raises(CheckpointMismatchError, match=r"(?s)table would stay.*init_empty_weights"):
        load_model(on_meta(build), write(state))
    # An older version of the model saved it.
    path = write({**state, "table": torch.ones(3)})
    for make, expected in [(on_meta, [1, 1, 1]), (without_weights, [0, 1, 2])]:
        model = make(build)
        assert load_model(model, path) == ([], []) and model.table.tolist() == expected
    model.window = torch.ones(3, device="meta")
    with pytest.raises(CheckpointMismatchError, match="window would stay"):
        load_model(model, path)


def test_batch_norm_without_its_counter(write):
    model, state = on_meta(lambda: nn.BatchNorm1d(2)), dict(nn.BatchNorm1d(2).state_dict())
    del state["num_batches_tracked"]
    load_model(model, write(state))
    assert_same(model.state_dict(), nn.BatchNorm1d(2).state_dict())


NORMS = [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("saved_with", NORMS)
@pytest.mark.parametrize("built_with", NORMS)
def test_either_weight_norm_loads_into_either(write, saved_with, built_with):
    source = nn.Sequential(saved_with(nn.Linear(3, 2)))
    # torch 2.1 cannot apply the older one on the meta device.
    layer = nn.Linear(3, 2, device="meta" if torch_is_at_least("2.6") else "cpu")
    model = nn.Sequential(built_with(layer)).to("meta")
    load_model(model, write(source))
    assert torch.equal(model(torch.ones(3)), source(torch.ones(3)))


@needs_renaming
def test_wrappers_and_speechbrains_old_names(write):
    def build(names):
        return nn.Sequential(nn.ModuleDict({name[1:]: nn.Linear(2, 2) for name in names}))

    source = nn.ModuleDict({"module": build(checkpoints.KEYS_MAPPING)})
    model = build(checkpoints.KEYS_MAPPING.values()).to("meta")
    load_model(model, write(source))
    assert_same(list(model.state_dict().values()), list(source.state_dict().values()))


def test_load_hooks_run(write):
    def rename(module, state, prefix, *_):
        if f"{prefix}half" in state:
            state[f"{prefix}bias"] = 2 * state.pop(f"{prefix}half")

    source, model = mlp(), on_meta(mlp)
    add_load_pre_hook(model[2], rename)
    state = source.state_dict()
    half = state.pop("2.bias") / 2
    for strict in (True, False):
        with pytest.raises(CheckpointMismatchError, match=r"2.bias"):
            load_model(model, write(state), strict=strict)
        assert is_all_meta(model)
    assert load_model(model, write({**state, "2.half": half})) == ([], [])
    assert_same(model.state_dict(), source.state_dict())


def test_a_loader_that_forgives_a_missing_key_leaves_no_garbage(write):
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    model = Lenient(2, 2, device="meta")
    with pytest.raises(CheckpointMismatchError, match="bias would stay on the meta device"):
        load_model(model, write({"weight": torch.ones(2, 2)}))
    assert is_all_meta(model)


def test_a_post_hook_does_not_hide_a_missing_key(write):
    model = mlp()
    model.register_load_state_dict_post_hook(lambda *_: None)
    path = write(mlp()[:1])
    with pytest.raises(CheckpointMismatchError, match=r"2.weight"):
        load_model(model, path)
    assert load_model(model, path, strict=False).missing_keys == ["2.weight", "2.bias"]


def test_extra_state_and_lazy_layers(tmp_path):
    class Labelled(nn.Sequential):
        def get_extra_state(self):
            return self.labels

        def set_extra_state(self, state):
            self.labels = state

    source = Labelled(nn.Linear(2, 2), nn.Linear(2, 3))
    source.labels = {"names": ["a"], "counts": torch.ones(2)}
    torch.save(source.state_dict(), tmp_path / "file")
    model = Labelled(nn.Linear(2, 2, device="meta"), nn.LazyLinear(3))
    load_model(model, tmp_path / "file")
    assert_same(model.state_dict(), source.state_dict())


def test_after_damage_the_model_is_on_meta_again_and_can_be_loaded(tmp_path):
    def build():
        return nn.Sequential(tied(), mixed())

    source, model, path = build(), without_weights(build), tmp_path / "file"
    torch.save(source.state_dict(), path)
    flip_bit(path, record_start(path, "data/3"))
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        load_model(model, path)
    assert all(parameter.is_meta for parameter in model.parameters())
    flip_bit(path, record_start(path, "data/3"))
    load_model(model, path)
    assert_same(copy.deepcopy(model).state_dict(), source.state_dict())
    assert model[0][0].weight is model[0][1].weight


@pytest.mark.parametrize(
    "options, message",
    [
        ({"device_map": {"0": "cpu"}}, "no device for '2.weight'"),
        ({"device_map": {"": "cpu", "head": "cpu"}}, "'head', which is not in the model"),
        ({"device_map": {"0": "cpu", "2": "disk"}}, "in memory"),
        ({"device_map": "gpu"}, "no device like"),
        ({"device_map": "cuda:99"}, "has no device 'cuda:99'"),
        ({"device_map": 99}, "has no device 99"),
        ({"device_map": "sequential"}, 'Use "auto"'),
        ({"device_map": "cpu", "max_memory": {"cpu": "1GB"}}, "max_memory is for"),
        ({"max_memory": {"cpu": 200}}, '"2" .* needs 68 bytes more'),
    ],
)
def test_a_bad_device_map_creates_nothing(tmp_path, options, message):
    model = on_meta(mlp)
    torch.save(mlp().state_dict(), tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        load_model(model, tmp_path / "file", **options)
    assert is_all_meta(model)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_host_needs_little_beyond_the_weights(write, tmp_path):
    size = 96 * MIB
    path = write({"weight": torch.ones(size // 4)})

    def measure():
        torch.set_num_threads(1)
        for dtype, device in [(torch.float32, "meta"), (torch.half, "meta"), (torch.half, "cpu")]:
            model = Buffers(weight=torch.zeros(size // 4, dtype=dtype, device=device))
            used = extra_memory(lambda: load_model(model, path))  # noqa: B023
            created = model.weight.nbytes if device == "meta" else 0
            assert created - 8 * MIB <= used < created + 48 * MIB
            assert model.weight[-1] == 1 and open_files(tmp_path) == []

    with running(measure) as process:
        assert exit_code(process) == 0


def test_a_child_that_is_named_like_a_wrapper_keeps_its_keys(tmp_path):
    torch.save(nn.ModuleDict({"module": nn.Linear(2, 2)}).state_dict(), tmp_path / "model.pt")
    model = nn.ModuleDict({"module": nn.Linear(2, 2, bias=False)})
    model.bias = nn.Parameter(torch.zeros(2))
    with pytest.raises(CheckpointMismatchError, match=r"module\.bias"):
        load_model(model, tmp_path / "model.pt")
