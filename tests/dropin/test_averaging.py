"""`average_checkpoints`, against SpeechBrain's and against exact arithmetic."""

import copy
import inspect
import os
import random
import resource
import shutil
import zipfile
from fractions import Fraction

import pytest
import torch
from speechbrain.utils import checkpoints as plain

import lowmem_ckpt
from lowmem_ckpt import CheckpointMismatchError, DamagedCheckpointError, average_checkpoints
from lowmem_ckpt.tools import open_files, summing
from tests.support import (
    assert_same,
    flip_bit,
    random_views,
    record_start,
    rezip,
    save,
    save_own,
    save_state,
    trained,
)


def load_whole(path, map_location):
    return torch.load(path, map_location=map_location)


@pytest.fixture
def small_pieces(monkeypatch):
    """Small tensors then cross every boundary, and only the first file stays open."""
    monkeypatch.setattr(summing, "_WINDOW_BYTES", 256)
    monkeypatch.setattr(summing, "_PART_BYTES", 48)
    monkeypatch.setattr(summing, "_GATHER_BYTES", 96)
    monkeypatch.setattr(open_files, "_MAX_INDEXED_TENSORS", 0)


@pytest.fixture(params=["streamed", "in small pieces", "own loader"])
def average(request, tmp_path):
    """Saves states, and averages them in each of the ways that must agree."""
    if request.param == "in small pieces":
        request.getfixturevalue("small_pieces")
    loader = load_whole if request.param == "own loader" else torch.load

    def run(*states):
        return average_checkpoints([save_state(tmp_path, s) for s in states], "model", loader)

    return run


def network():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    for _ in range(torch.randint(1, 9, ())):
        model(torch.randn(2, 3, 5, 5))
    return model.to(memory_format=torch.channels_last)


def test_the_parameters_are_speechbrains():
    ours = list(inspect.signature(average_checkpoints).parameters.values())
    theirs = inspect.signature(plain.average_checkpoints).parameters.values()
    assert [(p.name, p.default) for p in ours[:4]] == [(p.name, p.default) for p in theirs]


def test_a_model_gets_what_speechbrain_gives_it(average, tmp_path):
    states = [network().state_dict() for _ in range(3)]
    for state in states:
        state["wide"] = torch.randn(9, dtype=torch.float64)
        state["complex"] = torch.randn(9, dtype=torch.complex64)
        state["mask"] = torch.rand(40) < 0.3
        state["signed"] = torch.randint(-9, 9, (40,))
        state["empty"] = torch.zeros(0, 3)
    ours = average(*states)
    theirs = plain.average_state_dicts(copy.deepcopy(states))
    assert_same(ours, {key: theirs[key].to(value.dtype) for key, value in states[0].items()})
    assert list(ours) == list(theirs) and type(ours) is type(theirs)
    assert ours._metadata == states[0]._metadata
    assert ours["0.weight"].stride() == theirs["0.weight"].stride()


def test_tied_weights_count_once(average):
    def tied(value):
        weight = torch.full((5, 9), value)
        return {"in": weight, "out": weight.detach(), "row": weight[1], "turned": weight.T}

    assert_same(average(tied(1.0), tied(1.0), tied(4.0)), tied(2.0))


def test_ties_are_kept_where_all_files_have_them(tmp_path):
    one, three = torch.ones(4), torch.full((4,), 3.0)
    states = [{"a": one, "b": one, "c": one}, {"a": one, "b": one, "c": three}]
    result = average_checkpoints([save_state(tmp_path, state) for state in states], "model")
    assert result["a"] is result["b"]
    assert_same(result, {"a": one, "b": one, "c": 2 * one})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_low_precision_is_summed_in_fp32(average, dtype):
    # The largest values overflow in their own dtype.
    tensors = [(torch.rand(7, 30) * torch.finfo(dtype).max / 8).to(dtype) for _ in range(7)]
    expected = (sum(tensor.float() for tensor in tensors) / 7).to(dtype)
    assert_same(average(*({"w": tensor} for tensor in tensors)), {"w": expected})


def test_integers_are_exact(average):
    rng = random.Random(0)
    names = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
    states, expected = [{}, {}, {}], {}
    for name in names:
        dtype = getattr(torch, name)
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        rows = [[low, high, *(rng.randint(low, high) for _ in range(20))] for _ in states]
        for state, row in zip(states, rows, strict=True):
            state[name] = torch.tensor(row, dtype=dtype)
        means = [int(Fraction(sum(column), 3)) for column in zip(*rows, strict=True)]
        expected[name] = torch.tensor(means, dtype=dtype)
    assert_same(average(*states), expected)


def test_the_first_file_sets_the_precision(average):
    first, second = torch.randn(50).bfloat16(), torch.randn(50)
    assert_same(average({"w": first}, {"w": second}), {"w": ((first + second) / 2).bfloat16()})
    assert_same(average({"w": second}, {"w": first}), {"w": (first + second) / 2})


def test_views_in_any_layout(average):
    for seed in range(12):
        first, second = (random_views(random.Random(seed), "cpu")[0] for _ in range(2))
        third = {key: value.contiguous() for key, value in first.items()}
        expected = {
            key: ((first[key].float() + second[key].float() + value.float()) / 3).to(value.dtype)
            for key, value in third.items()
        }
        assert_same(average(first, second, third), expected)


def test_other_values_come_from_the_first(average):
    def state(value, label):
        extra = {"label": label, "stats": [torch.tensor(value), (3, None)], "size": torch.Size([2])}
        return {"p": torch.nn.Parameter(torch.tensor([value])), "_extra_state": extra}

    result = average(state(1.0, "first"), state(2.0, "second"))
    assert_same(result, state(1.5, "first"))
    assert not result["p"].requires_grad


def test_an_optimizer(tmp_path, caplog):
    optimizers = [trained(seed=seed)[1] for seed in range(2)]
    optimizers[1].param_groups[0]["lr"] = 0.5
    result = average_checkpoints([save(tmp_path, adam=o) for o in optimizers], "adam")
    first, second = (optimizer.state_dict() for optimizer in optimizers)
    assert result["param_groups"] == first["param_groups"]
    assert "param_groups.0.lr" in caplog.text
    expected = (first["state"][2]["exp_avg"] + second["state"][2]["exp_avg"]) / 2
    assert_same(result["state"][2]["exp_avg"], expected)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors(average):
    def state(value, level=1.0):
        quantized = torch.quantize_per_tensor(torch.full((3,), level), 0.5, 0, torch.qint8)
        return {"sparse": (value * torch.eye(3)).to_sparse(), "quantized": quantized}

    assert_same(average(state(1.0), state(3.0)), state(2.0))
    with pytest.raises(CheckpointMismatchError, match="quantized is quantized, and differs"):
        average(state(1.0), state(1.0, level=2.0))


def test_old_keys_are_renamed(average):
    old, new = {"a.mutihead_attn.w": torch.ones(2)}, {"a.multihead_attn.w": torch.zeros(2)}
    assert_same(average(old, new), {"a.multihead_attn.w": torch.full((2,), 0.5)})


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        ({"w": torch.ones(1)}, r"w is \[3\] in the former and \[1\] in the latter"),
        ({"w": torch.ones(3).long()}, "w is torch.float32 in the former and torch.int64"),
        ({}, "w is only in the former"),
        ({"w": 1.0}, "w is only in the former"),
        ({"w": torch.ones(3), "\x1b[2J": torch.ones(3)}, r"\\x1b\[2J is only in the latter"),
    ],
)
def test_files_that_differ(average, other, problem):
    with pytest.raises(CheckpointMismatchError, match=problem):
        average({"w": torch.ones(3)}, other)


def test_nothing_to_average(tmp_path):
    with pytest.raises(ValueError, match="No state dicts"):
        average_checkpoints([], "model")
    with pytest.raises(lowmem_ckpt.CheckpointError, match=r"no modle.ckpt.*\['model'\]"):
        average_checkpoints([save_state(tmp_path, {})], "modle")


def test_old_and_deflated_files(tmp_path, small_pieces):
    states = [{"w": torch.randn(90).half()} for _ in range(3)]
    saved = [
        save_state(tmp_path, s, _use_new_zipfile_serialization=n) for n, s in enumerate(states)
    ]
    rezip(saved[2].paramfiles["model"], compression=zipfile.ZIP_DEFLATED)
    expected = (sum(state["w"].float() for state in states) / 3).half()
    assert_same(average_checkpoints(iter(saved), "model"), {"w": expected})


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("in_small_pieces", [False, True])
def test_damage_is_raised_and_remembered(tmp_path, request, position, in_small_pieces):
    if in_small_pieces:
        request.getfixturevalue("small_pieces")
    saved = [save_own(tmp_path, model=torch.nn.Linear(20, 20).half()) for _ in range(3)]
    path = saved.pop(position).paramfiles["model"]
    checkpointer = lowmem_ckpt.Checkpointer(tmp_path)
    flip_bit(path, record_start(path, "data/0") + 700)
    before = os.listdir("/dev/fd")
    with pytest.raises(DamagedCheckpointError, match="'weight' fails its CRC32"):
        average_checkpoints(checkpointer.list_checkpoints(), "model")
    assert os.listdir("/dev/fd") == before
    assert checkpointer.list_checkpoints() == saved


def test_a_file_that_is_replaced_meanwhile(tmp_path, small_pieces, monkeypatch):
    saved = [save_state(tmp_path, {"w": torch.randn(200).half()}) for _ in range(2)]
    first, second = (checkpoint.paramfiles["model"] for checkpoint in saved)

    def replace_second(state):
        if next(visits) == 1:
            os.replace(shutil.copy(first, tmp_path / "new"), second)
        return state

    visits = iter(range(100))
    monkeypatch.setattr(plain, "hook_on_loading_state_dict_checkpoint", replace_second)
    with pytest.raises(lowmem_ckpt.CheckpointError, match="deleted or replaced"):
        average_checkpoints(saved, "model")


@pytest.mark.parametrize("has_room", [True, False])
def test_an_index_is_parsed_once_while_there_is_room(tmp_path, small_pieces, monkeypatch, has_room):
    flats = [torch.randn(400).half() for _ in range(3)]
    states = [
        {"w": flat[n : 200 + n], "t": flat[300:].view(5, 20).T} for n, flat in enumerate(flats)
    ]
    parsed = []
    monkeypatch.setattr(
        plain, "hook_on_loading_state_dict_checkpoint", lambda state: parsed.append(1) or state
    )
    if not has_room:
        monkeypatch.setattr(open_files, "_MAX_PATTERNED_TENSORS", 0)
    result = average_checkpoints([save_state(tmp_path, state) for state in states], "model")
    assert_same(result, {k: (sum(s[k].float() for s in states) / 3).half() for k in states[0]})
    assert (len(parsed) == 3) == has_room


def test_more_checkpoints_than_open_files(tmp_path):
    saved = [save_state(tmp_path, {"w": torch.tensor([value]).half()}) for value in (1.0, 2.0)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 8, limits[1]))
    try:
        result = average_checkpoints(saved * 100, "model")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert result["w"].item() == 1.5


def test_a_custom_averager_gets_real_states(tmp_path):
    def median(states):
        assert iter(states) is states
        return torch.stack([state["w"] for state in states]).median(0).values

    saved = [save_state(tmp_path, {"w": torch.tensor([value])}) for value in (1.0, 9.0, 2.0)]
    assert average_checkpoints(saved, "model", averager=median).tolist() == [2.0]


def test_a_custom_loader_of_one_argument(tmp_path):
    saved = [save_state(tmp_path, {}) for _ in range(2)]
    cache = {c.paramfiles["model"]: {"w": torch.tensor([n])} for n, c in enumerate(saved, 10)}
    before = copy.deepcopy(cache)
    assert average_checkpoints(saved, "model", lambda path: cache[path])["w"].tolist() == [10]
    assert_same(cache, before)


def test_what_a_custom_loader_gives_beside_tensors_is_not_passed_off_as_a_mean(tmp_path, caplog):
    saved = [save_state(tmp_path, {"w": torch.tensor([n])}) for n in (1.0, 3.0)]

    def load(path):
        w = torch.load(path)["w"]
        return {"w": w, "array": w.numpy(), "number": w.item(), "same": float("nan")}

    assert average_checkpoints(saved, "model", load)["w"].item() == 2
    assert caplog.messages[-1].endswith("differ in other files: array, number")
    with pytest.raises(TypeError, match="but a Linear"):
        average_checkpoints(saved, "model", lambda path: torch.nn.Linear(1, 1))


def test_the_old_device_argument_does_no_harm(tmp_path):
    saved = [save_state(tmp_path, {"w": torch.ones(2)})]
    with pytest.warns(Warning, match="device") as caught:
        result = average_checkpoints(
            saved, "model", torch.load, plain.average_state_dicts, "cuda:3"
        )
    assert caught[0].filename == __file__
    assert_same(result, {"w": torch.ones(2)})


def test_a_users_loader_may_be_given_something_else_than_paths():
    checkpoints = [plain.Checkpoint(None, {}, {"model": [value]}) for value in (1.0, 3.0)]
    mean = average_checkpoints(checkpoints, "model", lambda values: {"a": torch.tensor(values)})
    assert mean["a"].tolist() == [2.0]
