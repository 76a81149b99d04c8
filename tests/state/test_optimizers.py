import copy
import functools
import inspect

import pytest
import torch
from torch import nn, optim

from lowmem_ckpt import CheckpointMismatchError, DamagedCheckpointError
from lowmem_ckpt.supported import torch_is_at_least
from tests.support import (
    assert_same,
    flip_bit,
    load,
    load_plainly,
    mlp,
    record_start,
    save,
    snapshot,
    train,
    trained,
)
from tests.torch_versions import needs_torch

needs_fused = needs_torch("2.4", "Fused steps on the CPU")
# Before torch 2.3 it has no default rate.
SGD = functools.partial(optim.SGD, lr=0.001)

OPTIONS = {
    "Adam": [{"amsgrad": True}],
    "LBFGS": [{"line_search_fn": "strong_wolfe", "history_size": 3}],
    "RMSprop": [{"momentum": 0.9, "centered": True}],
    "SGD": [{"momentum": 0.9}, {"momentum": 0.9, "fused": True}],
    "AdamW": [{"lr": torch.tensor(0.01)}],
}


def every_optimizer():
    for name, kind in vars(optim).items():
        if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]:
            accepted = inspect.signature(kind).parameters
            flags = [{flag: True} for flag in ("fused", "foreach") if flag in accepted]
            for options in [{}, *flags, *OPTIONS.get(name, [])]:
                marks = [needs_fused] if "fused" in options else []
                yield pytest.param(kind, options, id="-".join([name, *options]), marks=marks)


class SparseModel(nn.Embedding):
    def forward(self, inputs):
        return super().forward((inputs > 0).long().sum(dim=1))


def make(kind, options, dtype=torch.float32):
    model = (SparseModel(5, 3, sparse=True) if kind is optim.SparseAdam else mlp()).to(dtype)
    parameters = [p for p in model.parameters() if p.dim() == 2 or kind.__name__ != "Muon"]
    if kind is optim.LBFGS:
        options = {"max_iter": 3, "lr": 0.1, **options}
    return model, (SGD if kind is optim.SGD else kind)(parameters, **copy.deepcopy(options))


def state_tensors(optimizer):
    states = optimizer.state.values()
    return [v for state in states for v in state.values() if isinstance(v, torch.Tensor)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_live", [False, True], ids=["fresh", "live"])
@pytest.mark.parametrize(("kind", "options"), list(every_optimizer()))
def test_training_goes_on_bit_for_bit(tmp_path, kind, options, is_live, dtype):
    if options.get("fused") and dtype is torch.bfloat16 and not torch_is_at_least("2.7"):
        pytest.skip("fused SGD of torch 2.6 gives different results for equal states")
    saved_model, saved = make(kind, options, dtype)
    train(saved_model, saved)
    save(tmp_path, model=saved_model, optimizer=saved)
    model, optimizer = make(kind, options, dtype)
    if is_live:
        train(model, optimizer, steps=3, seed=1)
    before = state_tensors(optimizer)

    load(tmp_path, {"buffer_size": 200}, model=model, optimizer=optimizer)

    assert_same(optimizer.state_dict(), saved.state_dict())
    if is_live and kind is not optim.LBFGS:
        assert list(map(id, state_tensors(optimizer))) == list(map(id, before))
    train(saved_model, saved, seed=2)
    train(model, optimizer, seed=2)
    assert_same(model.state_dict(), saved_model.state_dict())
    assert_same(optimizer.state_dict(), saved.state_dict())


@pytest.mark.parametrize("has_pre_hook", [False, True], ids=["direct", "handles"])
@pytest.mark.parametrize(("kind", "options"), list(every_optimizer()))
def test_casts_and_groups_are_those_of_torchs_loader(tmp_path, kind, options, has_pre_hook):
    model, saved = make(kind, options, torch.float64)
    train(model, saved)
    save(tmp_path, optimizer=saved)
    (_, optimizer), (_, expected) = (make(kind, {}, torch.bfloat16) for _ in range(2))
    if has_pre_hook:
        optimizer.register_load_state_dict_pre_hook(lambda *args: None)
    load(tmp_path, optimizer=optimizer)
    load_plainly(tmp_path, optimizer=expected)
    for entry, as_saved in zip(expected.state.values(), saved.state.values(), strict=True):
        entry.update({key: as_saved[key] for key in ("eta", "mu", "mu_product") if key in entry})
    assert_same(optimizer.state_dict(), expected.state_dict())


def test_small_fresh_tensors_have_storages_of_their_own(tmp_path):
    def many():
        weights = [nn.Parameter(torch.randn(33 + n, 201).t()) for n in range(40)]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        return optim.Adam(weights)

    saved, optimizer = many(), many()
    saved.step()
    save(tmp_path, optimizer=saved)
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())
    for tensor, expected in zip(state_tensors(optimizer), state_tensors(saved), strict=True):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert (tensor.stride(), tensor.data_ptr() % 64) == (expected.stride(), 0)


def test_live_state_that_the_file_lacks_is_dropped(tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    saved = optim.Adam(model.parameters())
    train(model, saved)
    save(tmp_path, optimizer=saved)
    _, optimizer = trained(functools.partial(optim.Adam, amsgrad=True))
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


@pytest.mark.parametrize("is_live", [False, True])
def test_state_is_cast_to_the_parameters_as_torch_does(tmp_path, is_live):
    save(tmp_path, optimizer=trained()[1])
    model, optimizer = make(optim.AdamW, {}, torch.bfloat16)
    _, expected = make(optim.AdamW, {}, torch.bfloat16)
    train(model, optimizer, steps=int(is_live))
    load(tmp_path, optimizer=optimizer)
    load_plainly(tmp_path, optimizer=expected)
    assert_same(optimizer.state_dict(), expected.state_dict())
    train(model, optimizer)


class Master(optim.Optimizer):
    """Keeps fp32 state of other shapes too, for parameters of any dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["master"] = state.get("master", p.detach().float()) - 0.01 * p.grad.float()
            state["norms"] = torch.cat([state.get("norms", torch.empty(0)), torch.rand(1)])
            p.data.copy_(state["master"])


class MasterWithLoader(Master):
    def load_state_dict(self, state_dict):
        state_dict = copy.deepcopy(state_dict)
        super().load_state_dict(state_dict)
        for number, p in enumerate(self.param_groups[0]["params"]):
            for key, value in state_dict["state"][number].items():
                self.state[p][key] = value.to(p.device, torch.float32)


@pytest.mark.parametrize(
    ("kind", "steps"), [(Master, 2), (MasterWithLoader, 0), (MasterWithLoader, 1)]
)
def test_fp32_state_on_bf16_parameters_stays_fp32(tmp_path, kind, steps):
    saved_model, saved = make(kind, {}, torch.bfloat16)
    train(saved_model, saved)
    save(tmp_path, optimizer=saved)
    model, optimizer = make(kind, {}, torch.bfloat16)
    train(model, optimizer, steps, seed=1)
    masters = [state["master"] for state in optimizer.state.values()]
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())
    assert all(a is b["master"] for a, b in zip(masters, optimizer.state.values(), strict=False))


def test_hooks_see_the_files_state(tmp_path):
    _, saved = trained()
    save(tmp_path, optimizer=saved)
    _, optimizer = trained(seed=1)
    seen = []

    def before(_, state_dict):
        state_dict["state"][0]["exp_avg"].mul_(2)

    optimizer.register_load_state_dict_pre_hook(before)
    optimizer.register_load_state_dict_post_hook(lambda o: seen.extend(state_tensors(o)))
    live = state_tensors(optimizer)
    load(tmp_path, optimizer=optimizer)
    saved.state_dict()["state"][0]["exp_avg"].mul_(2)
    assert_same(optimizer.state_dict(), saved.state_dict())
    assert list(map(id, seen)) == list(map(id, live))


class Forwarding(optim.AdamW):
    def load_state_dict(self, *args, **kwargs):
        super().load_state_dict(*args, **kwargs)


class Outer(optim.Optimizer):
    """Keeps its state in another optimizer, and never calls `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters)
        self.param_groups = self.inner.param_groups
        self.step, self.zero_grad = self.inner.step, self.inner.zero_grad

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["inner"])


@pytest.mark.parametrize("kind", [Forwarding, Outer])
def test_loader_that_hands_on_to_another(tmp_path, kind):
    _, saved = trained(kind)
    save(tmp_path, optimizer=saved)
    model, optimizer = trained(kind, seed=1)
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())
    train(model, optimizer)


@pytest.mark.parametrize("kind", [optim.AdamW, Forwarding, Outer, MasterWithLoader])
def test_a_bad_checksum_leaves_a_fresh_optimizer_empty(tmp_path, kind):
    path = save(tmp_path, optimizer=trained(kind)[1]).paramfiles["optimizer"]
    flip_bit(path, record_start(path, "data/4"))
    _, optimizer = make(kind, {})
    before = snapshot(optimizer)
    with pytest.raises(DamagedCheckpointError):
        load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), before)


def test_live_state_that_aliases_something_is_not_overwritten(tmp_path):
    _, saved = trained()
    save(tmp_path, optimizer=saved)
    model, optimizer = trained(seed=1)
    for parameter, state in optimizer.state.items():
        state["exp_avg"] = state["exp_avg_sq"] if parameter.dim() == 1 else parameter.data
    before = snapshot(model)
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())
    assert_same(model.state_dict(), before)


@needs_fused
def test_fresh_state_is_laid_out_like_its_parameter(tmp_path):
    weight = nn.Parameter(torch.randn(2, 3, 4, 5))
    weight.grad = torch.randn_like(weight)
    saved = optim.Adam([weight], fused=True)
    saved.step()
    save(tmp_path, optimizer=saved)
    live = nn.Parameter(weight.detach().contiguous(memory_format=torch.channels_last))
    optimizer = optim.Adam([live], fused=True)
    load(tmp_path, optimizer=optimizer)
    assert optimizer.state[live]["exp_avg"].stride() == live.stride()
    assert_same(optimizer.state_dict(), saved.state_dict())


def test_sparse_momentum(tmp_path):
    def sparse_sgd():
        model = SparseModel(5, 3, sparse=True)
        return model, SGD(model.parameters(), momentum=0.9)

    (saved_model, saved), (_, optimizer) = sparse_sgd(), sparse_sgd()
    train(saved_model, saved)
    save(tmp_path, optimizer=saved)
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


def test_optimizer_of_a_lazy_module(tmp_path):
    def lazy():
        model = nn.LazyLinear(3)
        return model, optim.Adam(model.parameters())

    (saved_model, saved), (model, optimizer) = lazy(), lazy()
    train(saved_model, saved)
    save(tmp_path, model=saved_model, optimizer=saved)
    load(tmp_path, model=model, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


@pytest.mark.parametrize("old_state", [{}, {0: {"momentum_buffer": None}}])
def test_sgd_without_momentum_loads_into_adam(tmp_path, old_state):
    _, saved = trained(SGD)
    path = save(tmp_path, optimizer=saved).paramfiles["optimizer"]
    torch.save({**saved.state_dict(), "state": old_state}, path)
    _, optimizer = trained(optim.Adam)
    load(tmp_path, optimizer=optimizer)
    assert not optimizer.state
    assert "momentum" in optimizer.param_groups[0]


def test_step_as_a_number_as_before_torch_1_12(tmp_path):
    _, saved = trained()
    state = snapshot(saved)
    for entry in state["state"].values():
        entry["step"] = int(entry["step"])
    torch.save(state, save(tmp_path, optimizer=saved).paramfiles["optimizer"])
    _, optimizer = trained(seed=1)
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


@pytest.mark.parametrize("is_live", [False, True], ids=["fresh", "live"])
@pytest.mark.parametrize(("kind", "options"), list(every_optimizer()))
def test_each_state_tensor_of_another_shape_is_refused(tmp_path, kind, options, is_live):
    saved_model, saved = make(kind, options)
    train(saved_model, saved)
    path = save(tmp_path, model=saved_model, optimizer=saved).paramfiles["optimizer"]
    model, optimizer = make(kind, options)
    train(model, optimizer, steps=int(is_live), seed=1)
    before = snapshot(model), snapshot(optimizer)
    for key, value in saved.state_dict()["state"].get(0, {}).items():
        if isinstance(value, torch.Tensor):
            state = snapshot(saved)
            state["state"][0][key] = torch.zeros(7, 7)
            torch.save(state, path)
            with pytest.raises(CheckpointMismatchError, match=rf"state\.0\.{key} is \[7, 7\]"):
                load(tmp_path, model=model, optimizer=optimizer)
    assert_same((model.state_dict(), optimizer.state_dict()), before)


def two_groups(parameters):
    first, *rest = parameters
    return optim.AdamW([{"params": [first]}, {"params": rest}])


def named(*names):
    return lambda parameters: optim.AdamW(list(zip(names, parameters, strict=True)))


@pytest.mark.parametrize(
    ("make_saved", "make_live", "problem"),
    [
        (two_groups, optim.AdamW, r"\[1, 3\] parameters in the file and \[4\]"),
        (functools.partial(SGD, momentum=0.9), optim.Adam, "step is needed by Adam"),
        (optim.Adam, optim.RMSprop, "square_avg is needed by RMSprop"),
        pytest.param(
            named(*"abcd"),
            named(*"abdc"),
            "c in the file and d in the optimizer",
            marks=needs_torch("2.6", "Named parameters"),
        ),
    ],
)
def test_other_groups_or_names_are_refused(tmp_path, make_saved, make_live, problem):
    saved_model, saved = trained(make_saved)
    save(tmp_path, model=saved_model, optimizer=saved)
    model, optimizer = trained(make_live, seed=1)
    before = snapshot(model), snapshot(optimizer)
    with pytest.raises(CheckpointMismatchError, match=problem):
        load(tmp_path, model=model, optimizer=optimizer)
    assert_same((model.state_dict(), optimizer.state_dict()), before)


@pytest.mark.parametrize("make_saved", [lambda: trained(width=9), lambda: trained(two_groups)])
def test_mismatch_behind_a_pre_hook_leaves_the_optimizer_as_it_was(tmp_path, make_saved):
    save(tmp_path, optimizer=make_saved()[1])
    _, optimizer = trained(functools.partial(optim.AdamW, lr=0.5))
    optimizer.register_load_state_dict_pre_hook(lambda *args: None)
    before = snapshot(optimizer)
    with pytest.raises(CheckpointMismatchError):
        load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), before)


def test_live_state_shows_the_shapes_of_an_unknown_optimizer(tmp_path):
    save(tmp_path, optimizer=trained(Master, width=9)[1])
    with pytest.raises(CheckpointMismatchError, match=r"state\.0\.master is \[9, 4\]"):
        load(tmp_path, optimizer=trained(Master)[1])


@pytest.mark.parametrize("stale", [torch.bfloat16, torch.int64])
def test_live_state_that_would_lose_data_is_replaced(tmp_path, stale):
    _, saved = trained()
    save(tmp_path, optimizer=saved)
    _, optimizer = trained(seed=1)
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"].to(stale)
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


def test_a_cast_in_a_pre_hook_has_its_effect(tmp_path):
    def round_off(_, state_dict):
        state_dict["state"][0]["exp_avg"] = state_dict["state"][0]["exp_avg"].bfloat16()

    save(tmp_path, optimizer=trained()[1])
    (_, optimizer), (_, expected) = trained(), trained()
    for each, loader in ((optimizer, load), (expected, load_plainly)):
        each.register_load_state_dict_pre_hook(round_off)
        loader(tmp_path, optimizer=each)
    assert_same(optimizer.state_dict(), expected.state_dict())


def test_state_inside_a_wrapper_keeps_its_layout_through_a_cast(tmp_path):
    def wrapped(dtype):
        weight = torch.randn(2, 3, 4, 5, dtype=dtype).contiguous(memory_format=torch.channels_last)
        weight.grad = torch.ones_like(weight)
        return weight, Outer([weight])

    (_, saved), (weight, optimizer) = wrapped(torch.float32), wrapped(torch.float64)
    saved.step()
    save(tmp_path, optimizer=saved)
    load(tmp_path, optimizer=optimizer)
    assert optimizer.inner.state[weight]["exp_avg"].stride() == weight.stride()


class Mini(optim.AdamW):
    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"step": torch.ones(()), "exp_avg_sq": torch.rand(())}


def test_a_subclass_with_a_step_of_its_own_keeps_any_state(tmp_path):
    (_, saved), (_, optimizer) = trained(Mini), make(Mini, {})
    save(tmp_path, optimizer=saved)
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


def test_an_override_that_looks_at_its_state_sees_the_live_tensors(tmp_path):
    class Looking(optim.AdamW):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self.seen = [(id(tensor), tensor.tolist()) for tensor in state_tensors(self)]

    (_, saved), (_, optimizer) = trained(), trained(Looking, seed=1)
    save(tmp_path, optimizer=saved)
    pairs = zip(state_tensors(optimizer), state_tensors(saved), strict=True)
    expected = [(id(live), value.tolist()) for live, value in pairs]
    load(tmp_path, optimizer=optimizer)
    assert optimizer.seen == expected


@pytest.mark.skipif(not hasattr(optim, "preserve_state_dtype_on_load"), reason="torch lacks it")
@pytest.mark.parametrize("kind", [optim.Adam, Forwarding])
@pytest.mark.parametrize("is_live", [False, True], ids=["fresh", "live"])
def test_torch_can_be_told_to_keep_the_saved_dtypes(tmp_path, kind, is_live):
    save(tmp_path, optimizer=trained(kind)[1])
    model, optimizer = make(kind, {}, torch.bfloat16)
    if is_live:
        train(model, optimizer)
    _, expected = make(kind, {}, torch.bfloat16)
    with optim.preserve_state_dtype_on_load():
        load(tmp_path, optimizer=optimizer)
        load_plainly(tmp_path, optimizer=expected)
    assert {tensor.dtype for tensor in state_tensors(optimizer)} == {torch.float32}
    assert_same(optimizer.state_dict(), expected.state_dict())
