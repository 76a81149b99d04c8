"""A module's own load hooks see what they would see under plain torch."""

import copy

import pytest
import torch
from torch import nn

from lowmem_ckpt import CheckpointMismatchError, DamagedCheckpointError
from tests.state.test_modules import tied
from tests.support import (
    assert_same,
    flip_bit,
    load,
    load_plainly,
    mlp,
    record_start,
    save,
    snapshot,
)
from tests.torch_versions import add_load_pre_hook, needs_torch


def keep_value(module, state):
    module.seen = state["weight"]


def keep_all(module, state):
    module.seen = dict(state)


def keep_clone(module, state):
    module.seen = state["weight"].detach().clone()


def keep_deep_copy(module, state):
    module.seen = copy.deepcopy(dict(state))


def make_parameter(module, state):
    module.weight = nn.Parameter(state["weight"])
    module.seen = [module.weight]


def assign_data(module, state):
    module.seen = torch.zeros(1)
    module.seen.data = state["weight"]


def scale_in_place(module, state):
    state["weight"].mul_(2)
    module.seen = state["bias"].sum()


def scale_through_data(module, state):
    state["weight"].data *= 2
    module.seen = state["bias"].sum()


def write_through_a_view_later(module, state):
    row = state["weight"][0]
    module.seen = state["bias"].sum() + state["bias"].max()
    row.zero_()


def write_through_numpy(module, state):
    state["weight"].numpy()[1] = 7
    module.seen = state["bias"].tolist()


def transpose_in_place(module, state):
    state["weight"].t_()
    module.seen = (state["bias"].sum(), state["weight"].stride())


def round_to_half(module, state):
    state["weight"] = state["weight"].half()
    module.seen = state["weight"].dtype


def concatenate(module, state):
    module.seen = torch.cat([state["weight"].flatten(), state["bias"]])


def describe(module, state):
    weight = state["weight"]
    module.seen = (weight.shape, weight.dtype, weight.device, len(weight), float(weight[0, 0]))


PRE_HOOKS = [
    keep_value, keep_all, keep_clone, keep_deep_copy, make_parameter, assign_data, scale_in_place,
    scale_through_data, write_through_a_view_later, write_through_numpy, transpose_in_place,
    round_to_half, concatenate, describe,
]  # fmt: skip


@pytest.mark.parametrize("hook", PRE_HOOKS)
def test_pre_hook(tmp_path, hook):
    save(tmp_path, model=nn.Linear(3, 3))
    model, expected = nn.Linear(3, 3), nn.Linear(3, 3)
    for module in (model, expected):
        add_load_pre_hook(module, lambda module, state, *_: hook(module, state))
    load(tmp_path, model=model)
    load_plainly(tmp_path, model=expected)
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(model.seen, expected.seen)
    assert type(model.seen) is type(expected.seen)


def test_post_hook_reads_and_changes_the_new_values(tmp_path):
    saved, model, seen = mlp(), mlp(), []

    def hook(module, _):
        seen.append(module.weight.detach().clone())
        module.bias.data.zero_()

    model[0].register_load_state_dict_post_hook(hook)
    save(tmp_path, model=saved)
    load(tmp_path, model=model)
    assert_same(seen, [saved[0].weight])
    assert not model[0].bias.any()
    assert torch.equal(model[2].bias, saved[2].bias)


def test_post_hook_may_excuse_keys_but_not_shapes(tmp_path):
    save(tmp_path, first=mlp(), model=nn.Linear(2, 2, bias=False))
    fits, too_wide = nn.Linear(2, 2), nn.Linear(3, 2)
    for model in (fits, too_wide):
        model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    load(tmp_path, model=fits)
    with pytest.raises(CheckpointMismatchError, match="Nothing was changed"):
        load(tmp_path, first=mlp(), model=too_wide)


class Resizing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("table", torch.randn(size))

    def _load_from_state_dict(self, state, prefix, *args):
        self.table.resize_(state[prefix + "table"].shape)
        super()._load_from_state_dict(state, prefix, *args)


def test_override_may_resize_while_its_siblings_are_still_checked(tmp_path):
    saved = nn.Sequential(Resizing(9), nn.Linear(2, 2))
    save(tmp_path, model=saved)
    wrong = nn.Sequential(Resizing(2), nn.Linear(3, 2))
    with pytest.raises(CheckpointMismatchError, match="Nothing was changed"):
        load(tmp_path, model=wrong)
    assert wrong[0].table.shape == (2,)
    model = nn.Sequential(Resizing(2), nn.Linear(2, 2))
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())


class Assigning(nn.Linear):
    def load_state_dict(self, state):
        return super().load_state_dict(state, assign=True)


def test_override_without_strict_that_adopts_the_tensors(tmp_path):
    saved, model = nn.Linear(2, 2), Assigning(2, 2)
    save(tmp_path, model=saved)
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())
    assert type(model.weight) is nn.Parameter
    model(torch.ones(2)).sum().backward()
    assert torch.equal(model.bias.grad, torch.ones(2))


def test_a_type_error_does_not_cause_a_second_load(tmp_path):
    calls = []

    class Failing(nn.Linear):
        def load_state_dict(self, state, strict=True):
            calls.append(strict)
            self.kept = state["bias"]
            raise TypeError("mine")

    saved, model = nn.Linear(2, 2), Failing(2, 2)
    save(tmp_path, model=saved)
    with pytest.raises(TypeError, match="mine"):
        load(tmp_path, model=model)
    assert calls == [True]
    assert_same(model.kept, saved.bias)


def test_mismatch_that_only_a_hook_reveals_says_what_has_changed(tmp_path):
    save(tmp_path, first=mlp(), model=mlp(9), last=mlp())
    model, last = mlp(), mlp()
    add_load_pre_hook(model, lambda *args: None)
    before = snapshot(model), snapshot(last)
    with pytest.raises(CheckpointMismatchError, match=r"0\.weight") as raised:
        load(tmp_path, first=mlp(), model=model, last=last)
    assert '"first"' in str(raised.value) and '"last"' not in str(raised.value)
    assert_same((model.state_dict(), last.state_dict()), before)


@needs_torch("2.3", "Swapping of parameters")
def test_damage_inside_copy_is_not_reduced_to_text(tmp_path):
    # With swapping on, tensors are read inside the `try` of load_state_dict.
    path = save(tmp_path, model=mlp()).paramfiles["model"]
    flip_bit(path, record_start(path, "data/0"))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with pytest.raises(DamagedCheckpointError, match=r"0\.weight"):
            load(tmp_path, model=mlp())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class StripsPrefix(nn.Linear):
    def load_state_dict(self, state, strict=True):
        own = {k.removeprefix("module."): v for k, v in state.items() if k.startswith("module.")}
        return super().load_state_dict(own, strict=False)


class Nested(nn.Linear):
    def state_dict(self):
        return {"net": super().state_dict(), 1: "version"}

    def load_state_dict(self, state):
        return super().load_state_dict(state["net"])


def with_idle_hook(*sizes):
    model = nn.Linear(*sizes)
    add_load_pre_hook(model, lambda *_: None)
    return model


@pytest.mark.parametrize("make", [StripsPrefix, with_idle_hook, Assigning])
def test_a_hook_sees_wrapper_names_first_and_need_not_handle_them(tmp_path, make):
    saved, model = nn.Linear(2, 2), make(2, 2)
    save(tmp_path, model=nn.DataParallel(saved))
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_state_dict_inside_another(tmp_path):
    saved, model = Nested(2, 2), Nested(2, 2)
    save(tmp_path, model=saved)
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())


class ReadsAfterLoader(nn.Linear):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.seen = self.view.tolist()


class ReadsAfterOverride(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seen = self.view.tolist()


def reads_in_post_hook(*sizes):
    model = nn.Linear(*sizes)
    model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "seen", m.view.tolist()))
    return model


@pytest.mark.parametrize("make", [ReadsAfterLoader, ReadsAfterOverride, reads_in_post_hook])
def test_new_values_show_even_behind_torchs_back(tmp_path, make):
    saved, model = nn.Linear(2, 2), make(2, 2)
    model.view = model.weight.detach().numpy()
    save(tmp_path, model=saved)
    load(tmp_path, model=model)
    assert model.seen == saved.weight.tolist()


def test_an_edit_of_one_tied_weight_shows_in_the_other(tmp_path):
    save(tmp_path, model=tied())
    model = tied()
    add_load_pre_hook(model, lambda _, state, *rest: state["0.weight"][0].zero_())
    load(tmp_path, model=model)
    assert not model[1].weight[0].any() and model[1].weight[1].all()


def test_a_parameter_made_in_a_hook_is_one_at_once(tmp_path):
    def hook(module, state, *_):
        module.weight, module.bias = nn.Parameter(state["weight"]), nn.Parameter(state["bias"])
        module.weight.requires_grad, module.weight.note = False, "frozen"
        module.bias.register_hook(lambda grad: grad * 2)

    model = nn.Linear(2, 2)
    save(tmp_path, model=nn.Linear(2, 2))
    add_load_pre_hook(model, hook)
    load(tmp_path, model=model)
    model(torch.ones(2)).sum().backward()
    assert (model.weight.grad, model.weight.note) == (None, "frozen")
    assert model.bias.grad.tolist() == [2, 2]


class Replacing(Resizing):
    def _load_from_state_dict(self, state, prefix, *args):
        if self.table.shape != state["table"].shape:
            self.table = state["table"].clone()
        super()._load_from_state_dict(state, prefix, *args)


def test_a_handle_kept_from_a_damaged_file_is_overwritten_by_the_fallback(tmp_path):
    saved, model = Replacing(5), Replacing(2)
    save(tmp_path, model=saved)
    path = save(tmp_path, model=Replacing(5)).paramfiles["model"]
    flip_bit(path, record_start(path, "data/0"))
    with pytest.warns(UserWarning, match="is damaged"):
        load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())
