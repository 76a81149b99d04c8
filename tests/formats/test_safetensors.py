"""`format="safetensors"`, and safetensors files of others under any name."""

import json
import logging
import math
import pickle
import random
import struct
import zlib
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

import lowmem_ckpt
from lowmem_ckpt import (
    Checkpointer,
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
    Pretrainer,
    average_checkpoints,
)
from lowmem_ckpt.formats.safetensors_file import TORCH_DTYPES
from lowmem_ckpt.supported import torch_is_at_least
from tests.support import (
    Buffers,
    assert_same,
    flip_bit,
    load,
    mlp,
    random_views,
    save_own,
    snapshot,
    train,
    trained,
)
from tests.torch_versions import add_load_pre_hook

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")


def save(folder, options=None, **recoverables):
    options = {"format": "safetensors", **(options or {})}
    return Checkpointer(folder, recoverables, **options).save_checkpoint()


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def header_end(path):
    return 8 + struct.unpack("<Q", path.read_bytes()[:8])[0]


def edit(path, change, keep_metadata=True):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata_of(path) if keep_metadata else None)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embedding.weight


class WithExtraState(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def flat_lstm():
    """All weights are views of one storage, as cuDNN leaves them."""
    lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True)
    flat = nn.utils.parameters_to_vector(lstm.parameters()).detach()
    nn.utils.vector_to_parameters(flat, lstm.parameters())
    assert len({p.untyped_storage().data_ptr() for p in lstm.parameters()}) == 1
    return lstm


def every_dtype():
    def noise(dtype):
        return torch.randint(2 if dtype == torch.bool else 256, (3, 8), dtype=torch.uint8)

    return Buffers(**{code: noise(dtype).view(dtype) for code, dtype in TORCH_DTYPES.items()})


MODELS = {
    "batch norm": lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)),
    "flat LSTM": flat_lstm,
    "channels last": lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
    "every dtype": every_dtype,
    "odd shapes": lambda: Buffers(a=torch.rand(()), b=torch.rand(0, 3), c=torch.rand(0)),
    "conjugate": lambda: Buffers(a=torch.randn(3, dtype=torch.complex64).conj()),
    "odd names": lambda: Buffers(**{n: torch.rand(2) for n in ("format", 'é"\n\\', "😀")}),
    "nothing": nn.Tanh,
}


@pytest.mark.parametrize("buffer_size", [64, "32MiB"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_read_back_by_us_and_by_the_library(tmp_path, kind, buffer_size):
    model, other, options = MODELS[kind](), MODELS[kind](), {"buffer_size": buffer_size}
    path = save(tmp_path, options, model=model).paramfiles["model"]
    assert path.name == "model.ckpt"
    assert_same(load_file(path), model.state_dict())
    places = [tensor.data_ptr() for tensor in other.state_dict().values()]
    load(tmp_path, options, model=other)
    assert_same(other.state_dict(), model.state_dict())
    assert [tensor.data_ptr() for tensor in other.state_dict().values()] == places


def test_random_views_are_saved_as_their_values(tmp_path):
    rng = random.Random(0)
    for number in range(30):
        saved, _, targets = random_views(rng, "cpu")
        folder, options = tmp_path / str(number), {"buffer_size": rng.choice([64, 4096])}
        assert_same(
            load_file(save(folder, options, model=Buffers(**saved)).path / "model.ckpt"), saved
        )
        load(folder, options, model=Buffers(**targets))
        assert_same(targets, {key: saved[key].to(targets[key].dtype) for key in saved})


def test_tied_weights_are_stored_once_and_fill_both_names(tmp_path):
    path = save(tmp_path, model=(model := Tied())).paramfiles["model"]
    assert load_file(path).keys() == {"embedding.weight", "head.bias"}
    tied, untied, by_library = Tied(), Tied(), Tied()
    untied.head.weight = nn.Parameter(torch.zeros(5, 4))
    load(tmp_path, model=tied)
    load(tmp_path, model=untied)
    load_model(by_library, path)
    for other in (tied, untied, by_library):
        assert_same(other.state_dict(), model.state_dict())
    assert tied.head.weight is tied.embedding.weight


EXTRA_STATE = {
    "plain": [None, True, 10**30, -0.0, 0.1, "é\0\ud800", {"tensor": "no tensor"}],
    "not finite": (math.inf, -math.inf),
    "keys": {1: "a", "1": "b", (2, None): {2.5: b"\xff"}},
    "kinds": [{3, 4}, frozenset([5, 6]), Counter("aab"), OrderedDict(b=1, a=2), bytearray(2), 1j],
    "of torch": [torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)],
    "a": {"b": torch.ones(2)},
    "a.b": torch.zeros(3),
    "parameter": nn.Parameter(torch.ones(1)),
}


def test_extra_state_keeps_its_types_without_pickle(tmp_path, monkeypatch):
    for name in ("Pickler", "Unpickler", "dump", "dumps", "load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    path = save(tmp_path, model=WithExtraState(EXTRA_STATE)).paramfiles["model"]
    load(tmp_path, model=(other := WithExtraState()))
    assert_same(other.extra, EXTRA_STATE)
    assert repr(other.extra) == repr(EXTRA_STATE)
    assert len(load_file(path)) == 5


def test_the_versions_of_modules_reach_their_loaders(tmp_path):
    save(tmp_path, model=nn.BatchNorm1d(2))
    other, seen = nn.BatchNorm1d(2), []
    add_load_pre_hook(other, lambda *args: seen.append(args[3]["version"]))
    load(tmp_path, model=other)
    assert set(seen) == {2}


def in_groups(parameters):
    first, *rest = parameters
    return torch.optim.AdamW([{"params": [first], "name": "x", "lr": 0.5}, {"params": rest}])


OPTIMIZERS = {
    "groups": in_groups,
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "tensor as rate": lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.1)),
    **({"Adafactor": torch.optim.Adafactor} if torch_is_at_least("2.5") else {}),
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, max_iter=3),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_goes_on_bit_for_bit(tmp_path, kind):
    model, optimizer = trained(OPTIMIZERS[kind])
    assert load_file(save(tmp_path, model=model, optimizer=optimizer).paramfiles["optimizer"])
    resumed = OPTIMIZERS[kind]((other := mlp()).parameters())
    load(tmp_path, model=other, optimizer=resumed)
    assert_same(resumed.state_dict(), optimizer.state_dict())
    train(model, optimizer, seed=1)
    train(other, resumed, seed=1)
    assert_same(other.state_dict(), model.state_dict())


def test_the_library_finds_an_optimizers_tensors_under_dotted_names(tmp_path):
    _, optimizer = trained()
    optimizer.param_groups[0].update(lr=np.float64(0.25), eps=np.float32(0.5), best=math.nan)
    tensors = load_file(save(tmp_path, optimizer=optimizer).paramfiles["optimizer"])
    assert_same(tensors["state.2.exp_avg"], optimizer.state_dict()["state"][2]["exp_avg"])
    load(tmp_path, optimizer=(other := trained()[1]))
    (group,) = other.param_groups
    assert (group["lr"], group["eps"], math.isnan(group["best"])) == (0.25, 0.5, True)


@pytest.mark.parametrize(
    ("value", "what"),
    [
        (range(3), "builtins.range"),
        (np.zeros(2), "numpy.ndarray"),
        (torch.eye(2).to_sparse(), "sparse_coo"),
        (torch.zeros(1, dtype=torch.complex128), "complex128"),
        (torch.zeros(1, device="meta"), "meta device"),
    ],
)
def test_what_the_format_cannot_hold_is_named_and_nothing_is_saved(tmp_path, value, what):
    with pytest.raises(
        ValueError, match=rf"model.ckpt.*'_extra_state.x' is .*{what}.*torch format"
    ):
        save(tmp_path, model=WithExtraState({"x": value}))
    assert list(tmp_path.iterdir()) == []


def test_the_checksums_are_zlibs_in_the_order_of_the_header(tmp_path):
    path = save(tmp_path, model=MODELS["batch norm"]()).paramfiles["model"]
    content, start = path.read_bytes(), header_end(path)
    header = json.loads(content[8:start])
    listed = header.pop("__metadata__")["lowmem_ckpt.crc32"]
    runs = [content[start:][slice(*entry["data_offsets"])] for entry in header.values()]
    assert listed == "".join(f"{zlib.crc32(run):08x}" for run in runs)


def test_any_flipped_bit_is_damage_even_without_the_manifest(tmp_path):
    path = save(tmp_path, model=(model := nn.Linear(2, 1))).paramfiles["model"]
    path = path.rename(tmp_path / "alone")
    start, rng = header_end(path), random.Random(0)
    used = len(path.read_bytes()[:start].rstrip())
    flips = [(offset, bit) for offset in range(72) for bit in range(8)]
    flips += [
        (at, rng.randrange(8)) for at in (*range(72, used + 2), *range(start - 1, start + 12))
    ]
    for offset, bit in flips:
        flip_bit(path, offset, bit)
        with pytest.raises(DamagedCheckpointError):
            lowmem_ckpt.torch_recovery(model, path, True)
        flip_bit(path, offset, bit)
    lowmem_ckpt.torch_recovery(model, path, True)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


DAMAGE = {
    "data": (lambda path: flip_bit(path, header_end(path)), "'0.weight' fails its CRC32"),
    "header": (lambda path: flip_bit(path, 200), "header fails its CRC32"),
    "cut in the data": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
    "cut in the header": (lambda path: path.write_bytes(path.read_bytes()[:99]), "cut short"),
    "cut in the length": (lambda path: path.write_bytes(path.read_bytes()[:5]), "cut short"),
    "a blank page": (lambda path: overwrite(path, 0, bytes(4096)), "is damaged"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_the_next_best_is_taken(tmp_path, kind):
    damage, cause = DAMAGE[kind]
    good = save(tmp_path, model=(model := mlp()))
    damage(save(tmp_path, model=mlp()).paramfiles["model"])
    with pytest.warns(UserWarning, match=f"model.ckpt.*{cause}"):
        taken = load(tmp_path, model=(other := mlp()))
    assert taken == good
    assert_same(other.state_dict(), model.state_dict())


def test_damaged_data_loads_without_verify(tmp_path):
    path = save(tmp_path, model=Buffers(a=torch.zeros(2, dtype=torch.uint8))).paramfiles["model"]
    flip_bit(path, header_end(path))
    load(tmp_path, {"verify": False}, model=(other := Buffers(a=torch.zeros(2))))
    assert other.a.tolist() == [1, 0]


@pytest.mark.parametrize("keep_metadata", [True, False])
def test_an_edit_with_the_library_is_logged_and_loaded(tmp_path, keep_metadata, caplog):
    save(tmp_path, model=mlp())
    latest = save(tmp_path, model=(model := mlp()))
    edit(latest.paramfiles["model"], lambda tensors: tensors["0.bias"].zero_(), keep_metadata)
    with caplog.at_level(logging.INFO):
        taken = load(tmp_path, model=(other := mlp()))
    assert taken == latest
    assert_same(other.state_dict(), {**model.state_dict(), "0.bias": torch.zeros(8)})
    assert "model.ckpt was edited" in caplog.text and "is damaged" not in caplog.text


def test_surgery_counts_over_the_metadata_that_was_passed_on(tmp_path):
    path = save(tmp_path, model=(model := Tied())).paramfiles["model"]

    def new_head(tensors):
        del tensors["head.bias"]
        tensors.update({"head.weight": torch.ones(7, 4), "scale": torch.ones(1)})

    edit(path, new_head)
    other = Tied()
    other.head, other.scale = nn.Linear(4, 7, bias=False), nn.Parameter(torch.zeros(1))
    load(tmp_path, model=other)
    assert_same(other.embedding.weight, model.embedding.weight)
    assert other.head.weight.eq(1).all() and other.scale.item() == 1
    with pytest.raises(CheckpointMismatchError, match=r"head\."):
        load(tmp_path, model=Tied())


def test_an_edited_optimizer_keeps_its_groups(tmp_path):
    _, optimizer = trained(in_groups)
    path = save(tmp_path, optimizer=optimizer).paramfiles["optimizer"]
    edit(path, lambda tensors: tensors["state.0.exp_avg"].zero_())
    load(tmp_path, optimizer=(other := in_groups(mlp().parameters())))
    expected = snapshot(optimizer)
    expected["state"][0]["exp_avg"].zero_()
    assert_same(other.state_dict(), expected)
    edit(path, lambda tensors: None, keep_metadata=False)
    with pytest.raises(CheckpointMismatchError, match=r"optimizer\.ckpt"):
        load(tmp_path, optimizer=other)


@pytest.mark.parametrize(
    "state",
    [
        *("", "[", "{}", '{"eval":"1"}', '{"dict":[1]}', '{"dict":[[],1]}', '{"tensor":[]}'),
        *('{"dtype":"os.system"}', '{"device":"x"}', '{"Size":["a"]}', '{"bytes":"?"}'),
        *('{"dict":[],"attributes":{"dict":[]}}', '[{"tensor":"absent"}]', "[" * 5000),
    ],
    ids=lambda state: state[:30],
)
def test_bad_state_in_the_metadata_is_an_error_that_names_the_file(tmp_path, state):
    save_file({}, path := tmp_path / "model.ckpt", {"lowmem_ckpt.state": state})
    with pytest.raises(CheckpointError, match=r"model\.ckpt.*lowmem_ckpt\.state"):
        lowmem_ckpt.torch_recovery(nn.Tanh(), path, True)


def save_one_of_tied(model, path):
    """As transformers does, which notes no ties."""
    state = model.state_dict()
    save_file({key: state[key] for key in state if key != "head.weight"}, path, {"format": "pt"})


WRITERS = {
    "ours": lambda model, path: (
        save(path.parent / "own", model=model).paramfiles["model"].replace(path)
    ),
    "save_model": lambda model, path: save_model(model, str(path)),
    "transformers": save_one_of_tied,
    "torch": lambda model, path: torch.save(model.state_dict(), path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_checkpointer_reads_by_content(tmp_path, writer):
    WRITERS[writer](model := Tied(), save_own(tmp_path, model=Tied()).paramfiles["model"])
    for format in ("torch", "safetensors"):
        load(tmp_path, {"format": format}, model=(other := Tied()))
        assert_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["weights.safetensors", "model.ckpt", "pytorch_model.bin"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_pretrainer_reads_by_content(tmp_path, writer, name, caplog):
    WRITERS[writer](model := Tied(), path := tmp_path / name)
    other = Tied()
    pretrainer = Pretrainer(tmp_path / "collected", {"model": other}, {"model": str(path)})
    pretrainer.collect_files()
    pretrainer.load_collected()
    assert_same(other.state_dict(), model.state_dict())
    assert "WARNING" not in caplog.text


def test_averaging_reads_any_mixture_by_content(tmp_path):
    checkpoints, model = [], Tied()
    for value, writer in enumerate(WRITERS.values()):
        nn.init.constant_(model.embedding.weight, value)
        checkpoints.append(save_own(tmp_path, model=model))
        writer(model, checkpoints[-1].paramfiles["model"])
    del checkpoints[2]  # Its file does not say that it lacks a tied name.
    model.load_state_dict(average_checkpoints(checkpoints, "model"))
    assert_same(model.head.weight, torch.full((5, 4), 4 / 3))


def test_averaging_and_transfers_check_the_data(tmp_path):
    checkpoints = [save(tmp_path, model=mlp()) for _ in range(2)]
    flip_bit(path := checkpoints[1].paramfiles["model"], header_end(path))
    with pytest.raises(DamagedCheckpointError, match=r"0\.weight"):
        average_checkpoints(checkpoints, "model")
    with pytest.raises(DamagedCheckpointError, match=r"0\.weight"):
        lowmem_ckpt.torch_parameter_transfer(mlp(), path)
