import functools

import pytest
import torch
from torch import nn, optim

from lowmem_ckpt import Checkpointer, CheckpointMismatchError, DamagedCheckpointError
from tests.support import (
    assert_same,
    flip_bit,
    load,
    load_plainly,
    record_start,
    save,
    save_own,
    snapshot,
    train,
)
from tests.torch_versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")

SWAPPED = (2, 3, 0, 1)


def run(order=range(4), make=optim.AdamW, steps=0, seed=0):
    """Both layers have the same shapes, so nothing but a name tells them apart."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    parameters = list(model.parameters())
    optimizer = make([parameters[number] for number in order])
    train(model, optimizer, steps, seed)
    return model, optimizer


def listed(optimizer):
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def by_parameter(model, optimizer):
    return [optimizer.state[parameter] for parameter in model.parameters()]


def lookahead(parameters):
    return pytest.importorskip("pytorch_optimizer").Lookahead(optim.AdamW(parameters), k=3)


def halves(parameters):
    return optim.AdamW([{"params": parameters[:2]}, {"params": parameters[2:]}])


@pytest.mark.parametrize("file_format", ["torch", "safetensors"])
@pytest.mark.parametrize("steps", [0, 1], ids=["fresh", "live"])
@pytest.mark.parametrize(
    ("make", "order"), [(optim.AdamW, (3, 0, 1, 2)), (lookahead, SWAPPED), (halves, (0, 3, 2, 1))]
)
def test_another_order_trains_on_alike(tmp_path, make, order, steps, file_format):
    saved_model, saved = run(make=make, steps=2)
    recoverables = {"model": saved_model, "optimizer": saved}
    Checkpointer(tmp_path, recoverables, format=file_format).save_checkpoint()
    model, optimizer = run(order, make, steps, seed=1)
    before = listed(optimizer)
    load(tmp_path, optimizer=optimizer, model=model)
    assert listed(optimizer) == before
    train(saved_model, saved, steps=3)
    train(model, optimizer, steps=3)
    assert_same(model.state_dict(), saved_model.state_dict())


@needs_torch("2.6", "`param_names`")
def test_groups_take_their_settings_and_names_along(tmp_path, caplog):
    def grouped(model, order, rates):
        named = list(model.named_parameters())
        groups = [{"params": part} for part in (named[:1], named[1:3], named[3:])]
        return optim.AdamW([{**groups[number], "lr": rates[number]} for number in order])

    (saved_model, _), (model, _) = run(), run()
    saved = grouped(saved_model, (0, 1, 2), (0.1, 0.2, 0.3))
    train(saved_model, saved)
    save_own(tmp_path, model=saved_model, optimizer=saved)
    optimizer = grouped(model, (1, 2, 0), (1, 1, 1))
    load(tmp_path, model=model, optimizer=optimizer)
    assert [(g["lr"], g["param_names"]) for g in optimizer.param_groups] == [
        (0.2, ["0.bias", "1.weight"]),
        (0.3, ["1.bias"]),
        (0.1, ["0.weight"]),
    ]
    assert_same(by_parameter(model, optimizer), by_parameter(saved_model, saved))
    assert "scheduler" in caplog.text


def test_names_are_found_in_a_wrapped_module_that_is_not_loaded(tmp_path):
    saved_model, saved = run(steps=2)
    save_own(tmp_path, model=nn.ModuleDict({"_orig_mod": saved_model}), optimizer=saved)
    model, optimizer = run(SWAPPED)
    recoverables = {"model": nn.ModuleDict({"module": model}), "optimizer": optimizer}
    Checkpointer(tmp_path, recoverables).recover_if_possible(only=["optimizer"])
    assert_same(by_parameter(model, optimizer), by_parameter(saved_model, saved))


def test_parameters_that_no_recoverable_holds_keep_their_order(tmp_path):
    saved_model, saved = run(steps=2)
    save_own(tmp_path, first=saved_model[0], optimizer=saved)
    model, optimizer = run(SWAPPED)
    load(tmp_path, first=model[0], optimizer=optimizer)
    assert_same(by_parameter(model, optimizer), by_parameter(saved_model, saved))


@pytest.mark.parametrize("change", ["no names", "renamed", "shifted"])
def test_without_all_names_the_position_counts(tmp_path, change):
    saved_model, saved = run(steps=2)
    (save if change == "no names" else save_own)(tmp_path, model=saved_model, optimizer=saved)
    model, optimizer = run(SWAPPED if change == "no names" else range(4))
    holder = nn.Sequential(nn.Identity(), *model) if change == "shifted" else model
    recoverables = {"other" if change == "renamed" else "model": holder, "optimizer": optimizer}
    Checkpointer(tmp_path, recoverables).recover_if_possible(only=["optimizer"])
    assert_same(optimizer.state_dict(), saved.state_dict())


def test_plain_torch_meets_no_new_key(tmp_path):
    saved_model, saved = run(steps=2)
    path = save_own(tmp_path, model=saved_model, optimizer=saved).paramfiles["optimizer"]
    assert_same(torch.load(path, weights_only=True), saved.state_dict())
    _, optimizer = run()
    load_plainly(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


@pytest.mark.parametrize("notes", [3, {"names": 3}, {"names": "model/0.bias", "sizes": ("a",)}])
def test_notes_that_are_not_well_formed_are_passed_over(tmp_path, notes):
    saved_model, saved = run(steps=2)
    path = save_own(tmp_path, model=saved_model, optimizer=saved).paramfiles["optimizer"]
    state = torch.load(path)
    assert state.lowmem_ckpt["names"].startswith("model/0.weight\n")
    state.lowmem_ckpt = notes
    torch.save(state, path)
    model, optimizer = run()
    load(tmp_path, model=model, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


def test_lbfgs_in_another_order_is_refused(tmp_path):
    make = functools.partial(optim.LBFGS, max_iter=2)
    saved_model, saved = run(make=make, steps=1)
    save_own(tmp_path, model=saved_model, optimizer=saved)
    model, optimizer = run(SWAPPED, make)
    before = snapshot(model), listed(optimizer)
    with pytest.raises(CheckpointMismatchError, match="another order"):
        load(tmp_path, model=model, optimizer=optimizer)
    assert_same((model.state_dict(), listed(optimizer)), before)


@pytest.mark.parametrize("make", [halves, lookahead])
def test_a_failed_load_leaves_the_order_as_it_was(tmp_path, make):
    saved_model, saved = run(make=make, steps=2)
    path = save_own(tmp_path, model=saved_model, optimizer=saved).paramfiles["optimizer"]
    flip_bit(path, record_start(path, "data/1"))
    model, optimizer = run(SWAPPED, make)
    before = listed(optimizer)
    with pytest.raises(DamagedCheckpointError):
        load(tmp_path, model=model, optimizer=optimizer)
    assert listed(optimizer) == before
