"""`plan_placement`, against brute force and on the cases that people meet."""

import itertools
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

from lowmem_ckpt import plan_placement
from tests.support import Buffers


def layer(nbytes):
    return Buffers(data=torch.empty(nbytes, dtype=torch.uint8, device="meta"))


def row(*sizes):
    return nn.Sequential(*map(layer, sizes))


def device_of(plan, name):
    """Exactly one entry covers each name."""
    (device,) = [d for key, d in plan.items() if not key or f"{name}.".startswith(f"{key}.")]
    return device


def devices(plan, model):
    return [device_of(plan, name) for name, _ in model.named_children()]


class Block(nn.Sequential):
    pass


def random_model(rng):
    """Return a model, and the names and bytes of each group that must stay together."""
    model, groups = nn.Sequential(), []
    for position in range(rng.randint(1, 7)):
        sizes = [rng.choice([1, 2, 3, 5, 8, 13, 40]) for _ in range(rng.randint(1, 2))]
        names = [f"{position}.{inner}.data" for inner in range(len(sizes))]
        kind = rng.choice([Block, nn.Sequential, "tied"] if groups else [Block, nn.Sequential])
        if kind == "tied":
            tied, _ = rng.choice(groups)
            model.append(Buffers(data=model.get_buffer(tied[0])))
            tied.append(f"{position}.data")
            continue
        model.append(kind(*map(layer, sizes)))
        apart = [([name], size) for name, size in zip(names, sizes, strict=True)]
        groups += [(names, sum(sizes))] if kind is Block else apart
    return model, groups


def fullest_share(sizes, places, budgets):
    loads = Counter()
    for size, place in zip(sizes, places, strict=True):
        loads[place] += size
    return max((Fraction(load, budgets[place]) for place, load in loads.items()), default=0)


def best_share(sizes, budgets):
    in_order = itertools.combinations_with_replacement(range(len(budgets)), len(sizes))
    return min(fullest_share(sizes, places, budgets) for places in in_order)


@pytest.mark.parametrize("may_spill", [False, True])
def test_the_fullest_share_is_the_least_that_brute_force_finds(may_spill):
    outcomes = Counter()
    for seed in range(250):
        rng = random.Random(seed)
        model, groups = random_model(rng)
        sizes = [size for _, size in groups]
        budgets = [rng.randint(1, 90) for _ in range(rng.randint(1, 4))]
        max_memory = dict(enumerate(budgets)) | ({"cpu": 1000} if may_spill else {})
        fits = best_share(sizes, budgets) <= 1
        outcomes[fits] += 1
        if not (fits or may_spill):
            with pytest.raises(ValueError, match="does not fit"):
                plan_placement(model, max_memory, no_split=Block)
            continue
        plan = plan_placement(model, max_memory, no_split=Block)
        places = []
        for names, _ in groups:
            (place,) = {device_of(plan, name) for name in names}
            places.append(place)
        kept = [index for index, place in enumerate(places) if place != "cpu"]
        kept_sizes, kept_places = [sizes[i] for i in kept], [places[i] for i in kept]
        assert kept_places == sorted(kept_places), seed
        share = fullest_share(kept_sizes, kept_places, budgets)
        assert share == best_share(kept_sizes, budgets) <= 1, seed
        # What was spilled is too large for any device, or comes after all that could be held.
        tail = [i for i, size in enumerate(sizes) if i not in kept and size <= max(budgets)]
        if tail:
            assert tail[0] > max(kept, default=-1), seed
            assert best_share([*kept_sizes, sizes[tail[0]]], budgets) > 1, seed
    assert min(outcomes[True], outcomes[False]) > 30


def test_every_device_is_used_and_evenly_wherever_the_largest_module_is():
    model = row(*[10] * 6, 100, *[10] * 6)
    plan = plan_placement(model, dict.fromkeys(range(5), 1000))
    assert devices(plan, model) == [0, 0, 0, 1, 1, 1, 2, 3, 3, 3, 4, 4, 4]


def test_shares_are_exact_for_large_budgets():
    size = 2**55
    model = row(size, 1, size)
    assert devices(plan_placement(model, {0: 2**60, 1: 2**60 + 64}), model) == [0, 1, 1]


def test_the_map_is_short_and_covers_everything():
    model = nn.ModuleDict({"a": row(4, 4), "act": nn.ReLU(), "b": row(2, 6, 2, 6)})
    model.scale = nn.Parameter(torch.empty(0))
    assert plan_placement(model, {0: 100}) == {"": 0}
    assert plan_placement(nn.ReLU(), {1: 100}) == {"": 1}
    assert plan_placement(model, dict.fromkeys(range(3), 8)) == {
        **{"scale": 0, "a": 0, "act": 0},
        **{"b.0": 1, "b.1": 1, "b.2": 2, "b.3": 2},
    }


def test_it_changes_nothing():
    model, max_memory = row(4, 4), {0: "1KB", 1: "1KB"}
    assert plan_placement(model, max_memory) == {"0": 0, "1": 1}
    assert max_memory == {0: "1KB", 1: "1KB"} and model[0].data.is_meta


@pytest.mark.parametrize("no_split", [Block, "Block", ["Block"], (Block,), {"Block"}])
def test_no_split_takes_classes_or_names_and_covers_subclasses(no_split):
    class Inner(Block):
        pass

    model = nn.Sequential(Inner(layer(4), layer(4)), layer(1))
    assert plan_placement(model, {0: 99, 1: 99}, no_split=no_split) == {"0": 0, "1": 1}


def test_a_wrong_no_split_is_pointed_out(caplog):
    plan_placement(row(1), {0: 9}, no_split=["Blok"])
    assert "Blok" in caplog.text
    with pytest.raises(TypeError, match="not a Linear"):
        plan_placement(row(1), {0: 9}, no_split=[nn.Linear(1, 1)])


def test_only_a_module_can_be_placed():
    with pytest.raises(TypeError, match="not a OrderedDict"):
        plan_placement(row(1).state_dict(), {0: 9})


def test_tensors_stay_with_the_module_that_uses_them():
    holder = Buffers(own=torch.empty(9))
    holder.more = nn.ParameterList([torch.empty(9)])
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    for model in (nn.MultiheadAttention(4, 2), normed, holder):
        assert plan_placement(model, {0: "1MB", 1: "1MB"}, no_split=[]) == {"": 0}


class Packed(torch.Tensor):
    """Four bits for each element, as quantization libraries wrap them."""

    @staticmethod
    def __new__(cls, count):
        self = torch.Tensor._make_wrapper_subclass(cls, (count,), dtype=torch.float32)
        self.nibbles = torch.empty(count // 2, dtype=torch.uint8)
        return self

    def __tensor_flatten__(self):
        return ["nibbles"], None

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = nn.ReLU()

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[f"{prefix}packed"] = (torch.empty(50, dtype=torch.int8), torch.empty(2))


def test_real_bytes_are_counted():
    flat = torch.empty(100)
    cases = [
        (Buffers(a=torch.empty(10, dtype=torch.int8), b=torch.empty(10, dtype=torch.half)), 30),
        (Buffers(a=Packed(100)), 50),
        (Scaled(), 58),
        (Buffers(a=torch.eye(50).to_sparse()), 50 * (8 + 8 + 4)),
        (Buffers(a=flat.view(10, 10), b=flat.view(10, 10).t(), c=flat[5:9]), 400),
    ]
    for model, nbytes in cases:
        assert plan_placement(model, {0: nbytes}) == {"": 0}
        with pytest.raises(ValueError, match="needs 1 bytes more"):
            plan_placement(model, {0: nbytes - 1})


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers_beside_a_full_size_embedding():
    layers = [nn.Linear(32, 32, bias=False) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(64, 32), *layers, nn.GRU(32, 32))
    model = torch.ao.quantization.quantize_dynamic(model)
    # 8 KiB, four times 1 KiB, and 7 KiB. At full size, the embedding would be among the least.
    assert devices(plan_placement(model, dict.fromkeys(range(3), "1MB")), model) == [0, *[1] * 4, 2]


def test_slices_of_one_buffer_are_no_ties():
    model = nn.Sequential(*(Buffers(part=part) for part in torch.empty(8).chunk(2)))
    assert plan_placement(model, {0: 16, 1: 16}) == {"0": 0, "1": 1}


@pytest.mark.parametrize(
    "max_memory, message",
    [
        ({0: 10, 1: 10}, r'"2" \(6 bytes\) does not fit.* device 1 needs 9 bytes more.*"cpu"'),
        ({0: 6, 1: 6, 2: 6, 3: 6}, r'"3" \(7 bytes\).* 1 bytes more than the largest budget'),
        ({0: 10, "cpu": 12}, r'"3" .* device cpu needs 7 bytes more'),
        ({0: 0, "cpu": 0}, r'"0" .* device 0 needs 25 bytes more'),
    ],
)
def test_the_error_names_the_module_and_the_shortfall(max_memory, message):
    with pytest.raises(ValueError, match=message):
        plan_placement(row(6, 6, 6, 7), max_memory)


@pytest.mark.parametrize(
    "size", [2000, 2e3, 2000.7, np.int64(2000), "2KB", "2kb", " 2 kB ", "0.002MB", "2000", "2K"]
)
def test_budgets_as_people_write_them(size):
    assert plan_placement(row(2000, 1), {0: size, "cpu": "1GiB"}) == {"0": 0, "1": "cpu"}


def test_devices_as_people_write_them():
    gpu = torch.device("cuda", 3)
    max_memory = {"cpu": 9, "0": 1, 1: "0GiB", "cuda:2": 1, gpu: 1}
    assert list(plan_placement(row(1, 1, 1, 1), max_memory).values()) == [0, "cuda:2", gpu, "cpu"]


@pytest.mark.parametrize(
    "max_memory, message",
    [
        ({}, "must be a dict"),
        ("10GiB", "must be a dict"),
        ({"gpu0": 1}, "'gpu0', which is no device"),
        ({-1: 1}, "no device"),
        ({0: 1, "disk": 1}, "in memory"),
        ({0: 1, "cuda:0": 1}, "twice"),
        *(({0: size}, r"max_memory\[0\]") for size in ("ten", "1,5GB", -1, 0.9, None, np.nan)),
    ],
)
def test_bad_budgets(max_memory, message):
    with pytest.raises(ValueError, match=message):
        plan_placement(row(1), max_memory)
