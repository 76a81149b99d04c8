"""The order of a load: what runs when, and what has changed when it fails."""

import os
import types

import pytest
import torch
from speechbrain.nnet.schedulers import NewBobScheduler, NoamScheduler
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import (
    Checkpointer,
    CheckpointMismatchError,
    DamagedCheckpointError,
    UnsafeCheckpointError,
    torch_recovery,
)
from lowmem_ckpt.formats import limits
from tests.dropin.test_checkpointer import Notes
from tests.formats.test_bad_files import MakesFolder
from tests.formats.test_files import from_a_gpu
from tests.support import (
    assert_same,
    flip_bit,
    load,
    mlp,
    record_start,
    rezip,
    save,
    snapshot,
    trained,
)


def damage(checkpoint, name, record="data/0"):
    path = checkpoint.paramfiles[name]
    flip_bit(path, record_start(path, record))


@pytest.mark.parametrize("order", [1, -1])
def test_no_hook_runs_until_every_file_has_passed(tmp_path, order):
    counter = EpochCounter(9)
    next(counter)
    damage(save(tmp_path, counter=counter, notes=Notes("saved"), model=mlp()), "model")
    live = {"counter": EpochCounter(9), "notes": Notes("live"), "model": mlp()}
    with pytest.raises(DamagedCheckpointError):
        load(tmp_path, **dict(list(live.items())[::order]))
    assert (live["counter"].current, live["notes"].text) == (0, "live")


def test_hooks_keep_their_order_and_see_what_came_before_them(tmp_path):
    saved = {"a": mlp(), "hook": mlp(), "b": mlp()}
    save(tmp_path, **saved)
    live, seen = {name: mlp() for name in saved}, []

    def hook(*_):
        seen.extend(torch.equal(live[n][0].bias, saved[n][0].bias) for n in "ab")

    load(tmp_path, {"custom_load_hooks": {"hook": hook}}, **live)
    assert seen == [True, False]
    assert_same(live["b"].state_dict(), saved["b"].state_dict())


def widen(model):
    model[0], model[2] = mlp(9)[::2]


SETTINGS = types.ModuleType("settings")


def widen_global(*_):
    widen(SETTINGS.model)


@pytest.mark.parametrize("way", ["attribute", "closure", "global"])
def test_a_users_hook_may_prepare_a_later_module(tmp_path, way):
    saved, model, notes = mlp(9), mlp(), Notes()
    save(tmp_path, vocabulary=Notes(), model=saved)
    if way == "attribute":
        notes.model = model
    SETTINGS.model = model if way == "global" else None
    hooks = {
        "attribute": lambda obj, *_: widen(obj.model),
        "closure": lambda *_: widen(model),
        "global": widen_global,
    }
    load(tmp_path, {"custom_load_hooks": {"vocabulary": hooks[way]}}, vocabulary=notes, model=model)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_hook_that_cannot_reach_the_module_does_not_delay_the_error(tmp_path):
    save(tmp_path, first=mlp(), notes=Notes("saved"), model=mlp(9))
    first, notes = mlp(), Notes("live")
    before = snapshot(first)
    with pytest.raises(CheckpointMismatchError, match="Nothing was changed"):
        load(tmp_path, first=first, notes=notes, model=mlp())
    assert notes.text == "live"
    assert_same(first.state_dict(), before)


def test_a_hook_that_could_have_prepared_the_module_but_did_not(tmp_path):
    save(tmp_path, notes=Notes(), model=mlp(9))
    notes = Notes()
    notes.model = mlp()
    before = snapshot(notes.model)
    with pytest.raises(CheckpointMismatchError, match=r'mixed: "notes" had already changed'):
        load(tmp_path, notes=notes, model=notes.model)
    assert_same(notes.model.state_dict(), before)


def scheduler_with_a_tensor():
    scheduler = NewBobScheduler(0.1)
    scheduler(torch.tensor(2.5))
    return scheduler


def torch_load(obj, path, end_of_epoch):
    obj.loaded = torch.load(path)


@pytest.mark.parametrize("hooks", [{}, {"scheduler": torch_load}], ids=["speechbrain", "user"])
@pytest.mark.parametrize("fault", ["data", "index", "magic", "cut"])
def test_files_of_hooks_are_checked_before_anything_changes(tmp_path, hooks, fault):
    checkpoint = save(tmp_path, model=mlp(), scheduler=scheduler_with_a_tensor())
    path = checkpoint.paramfiles["scheduler"]
    if fault == "cut":
        os.truncate(path, 500)
    elif fault == "magic":
        flip_bit(path, 1)
    else:
        damage(checkpoint, "scheduler", {"data": "data/0", "index": "data.pkl"}[fault])
    with pytest.raises(DamagedCheckpointError, match=r"(?s)scheduler\.ckpt.*Nothing was changed"):
        load(tmp_path, {"custom_load_hooks": hooks}, model=mlp(), scheduler=NewBobScheduler(0.1))


@pytest.mark.parametrize("text", ["", "1x"])
def test_a_counter_that_cannot_be_read(tmp_path, text):
    save(tmp_path, counter=EpochCounter(9)).paramfiles["counter"].write_text(text)
    with pytest.raises(DamagedCheckpointError, match=r"counter\.ckpt"):
        load(tmp_path, counter=EpochCounter(9))


@pytest.mark.parametrize("text", ["", "PK", "corpus/data.pkl", "x" * 30 + "/data.pkl"])
def test_a_users_text_is_not_mistaken_for_damage(tmp_path, text):
    save(tmp_path, notes=Notes(text))
    notes = Notes("live")
    load(tmp_path, notes=notes)
    assert notes.text == text


def test_the_file_of_another_scheduler(tmp_path):
    save(tmp_path, scheduler=NewBobScheduler(0.1))
    with pytest.raises(CheckpointMismatchError, match="NoamScheduler fails on it with KeyError"):
        load(tmp_path, scheduler=NoamScheduler(0.1, 10))


def test_a_hook_reads_a_tensor_from_a_gpu_that_is_not_there(tmp_path):
    path = save(tmp_path, scheduler=scheduler_with_a_tensor()).paramfiles["scheduler"]
    rezip(path, from_a_gpu)
    scheduler = NewBobScheduler(0.1)
    load(tmp_path, scheduler=scheduler)
    assert_same(scheduler.metric_values, [torch.tensor(2.5)])
    with pytest.raises(RuntimeError, match="CUDA"):  # Outside a load, torch is as it was.
        torch.load(path)


def test_code_in_the_file_of_a_users_hook(tmp_path):
    torch.save(Notes(), save(tmp_path, notes=Notes()).paramfiles["notes"])
    with pytest.raises(UnsafeCheckpointError, match=r"notes\.ckpt.*add_safe_globals.*Notes"):
        load(tmp_path, {"custom_load_hooks": {"notes": torch_load}}, notes=Notes())


def test_a_users_hook_may_choose_to_unpickle(tmp_path):
    torch.save(MakesFolder(tmp_path / "ran"), save(tmp_path, notes=Notes()).paramfiles["notes"])
    hooks = {"notes": lambda _, path, __: torch.load(path, weights_only=False)}
    load(tmp_path, {"custom_load_hooks": hooks}, notes=Notes())
    assert (tmp_path / "ran").is_dir()


def test_an_error_of_a_users_hook_is_raised_as_it_is(tmp_path, caplog):
    save(tmp_path, model=mlp(), notes=Notes())
    checkpointer = Checkpointer(tmp_path, {"model": mlp(), "notes": Notes()})
    checkpointer.custom_load_hooks["notes"] = lambda *_: {}["mine"]
    with pytest.raises(KeyError, match="mine"):
        checkpointer.recover_if_possible()
    assert '"model", "notes" had already changed' in caplog.text


def test_a_hook_may_replace_a_later_recoverable(tmp_path):
    model, saved = trained()
    save(tmp_path, stage=Notes(), optimizer=saved)
    checkpointer = Checkpointer(tmp_path, {"stage": Notes(), "optimizer": trained(width=9)[1]})
    second = torch.optim.AdamW(model.parameters())
    checkpointer.custom_load_hooks["stage"] = lambda *_: checkpointer.add_recoverable(
        "optimizer", second
    )
    checkpointer.recover_if_possible()
    assert_same(second.state_dict(), saved.state_dict())


@pytest.mark.parametrize("preparer", ["the_module_itself", "an_object_with_a_state_dict"])
def test_whatever_resizes_parameters_is_waited_for(tmp_path, preparer):
    saved_model, saved = trained(width=9)
    save(tmp_path, vocabulary=mlp(), model=saved_model, optimizer=saved)
    model = mlp()
    live = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def resize(*_):
        for parameter, wanted in zip(model.parameters(), mlp(9).parameters(), strict=True):
            parameter.data = wanted.data

    if preparer == "the_module_itself":
        model.register_load_state_dict_pre_hook(resize)
    else:
        live = {"vocabulary": types.SimpleNamespace(load_state_dict=resize), **live}
    load(tmp_path, {"custom_load_hooks": {"vocabulary": torch_recovery}}, **live)
    assert_same(live["optimizer"].state_dict(), saved.state_dict())


def test_a_module_with_an_idle_hook_does_not_delay_its_optimizers_error(tmp_path):
    save(tmp_path, model=mlp(), optimizer=trained(width=9)[1])
    model, optimizer = trained()
    model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(CheckpointMismatchError, match="Nothing was changed"):
        load(tmp_path, model=model, optimizer=optimizer)


def test_the_aligner_may_have_more_tensors_than_the_limit(tmp_path, monkeypatch):
    from speechbrain.alignment.aligner import HMMAligner

    monkeypatch.setattr(limits, "MAX_TENSORS", 2)
    saved, aligner = HMMAligner(), HMMAligner()
    saved.align_dict = {f"utterance {n}": torch.arange(n) for n in range(99)}
    save(tmp_path, aligner=saved)
    load(tmp_path, aligner=aligner)
    assert_same(aligner.align_dict, saved.align_dict)
