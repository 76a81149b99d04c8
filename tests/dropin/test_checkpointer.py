"""SpeechBrain's interface, and what is added to it."""

import functools
import inspect
import pickle
import shutil
import warnings

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.nnet.schedulers import NewBobScheduler, NoamScheduler
from speechbrain.processing.features import InputNormalization
from speechbrain.utils import checkpoints as plain
from speechbrain.utils.epoch_loop import EpochCounter
from torch.optim import lr_scheduler

import lowmem_ckpt
from lowmem_ckpt import Checkpointer, CheckpointError
from tests.support import assert_same, load, mlp, save, snapshot, train, trained


@pytest.mark.parametrize(
    "name", [n for n in vars(plain.Checkpointer) if n == "__init__" or not n.startswith("_")]
)
def test_speechbrains_parameters_and_defaults_are_kept(name):
    ours, theirs = (
        list(inspect.signature(getattr(kind, name)).parameters.values())
        for kind in (Checkpointer, plain.Checkpointer)
    )
    assert [(p.name, p.kind) for p in ours[: len(theirs)]] == [(p.name, p.kind) for p in theirs]
    assert all(p.kind is p.KEYWORD_ONLY or p.name == "device" for p in ours[len(theirs) :])
    for our, their in zip(ours, theirs, strict=False):
        # SpeechBrain changes this default whenever it uses it.
        if (name, our.name) != ("save_and_keep_only", "importance_keys"):
            assert our.default == their.default


@lowmem_ckpt.register_checkpoint_hooks
class Notes:
    def __init__(self, text=""):
        self.text, self.end_of_epoch = text, None

    @lowmem_ckpt.mark_as_saver
    def save(self, path):
        path.write_text(self.text, encoding="utf-8")

    @lowmem_ckpt.mark_as_loader
    def load(self, path, end_of_epoch):
        self.text, self.end_of_epoch = path.read_text(encoding="utf-8"), end_of_epoch

    @lowmem_ckpt.mark_as_transfer
    def transfer(self, path):
        self.load(path, True)


def everything(steps):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    objects = {
        "model": model,
        "optimizer": optimizer,
        "milestones": lr_scheduler.MultiStepLR(optimizer, [1, 5]),
        "cyclic": lr_scheduler.CyclicLR(optimizer, 0.01, 0.1),
        "plateau": lr_scheduler.ReduceLROnPlateau(optimizer),
        "scaler": torch.amp.GradScaler("cpu", init_scale=2.0 + steps),
        "newbob": NewBobScheduler(0.1),
        "noam": NoamScheduler(0.1, 10),
        "normalizer": InputNormalization(),
        "counter": EpochCounter(9),
        "notes": Notes(f"${{HOME}} né {steps}"),
    }
    for step in range(steps):
        train(model, optimizer)
        objects["milestones"].step()
        objects["cyclic"].step()
        objects["plateau"].step(step)
        objects["newbob"](1.0 + step)
        objects["noam"](optimizer)
        objects["normalizer"](torch.randn(2, 5, 3), torch.ones(2))
        next(objects["counter"])
    return objects


def state_of(objects):
    state = {n: o.state_dict() for n, o in objects.items() if hasattr(o, "state_dict")}
    return {
        **state,
        "newbob": objects["newbob"].metric_values,
        "noam": objects["noam"].n_steps,
        "normalizer": objects["normalizer"].glob_mean,
        "counter": objects["counter"].current,
        "notes": objects["notes"].text,
    }


@pytest.mark.parametrize(
    ("writer", "reader"),
    [(plain.Checkpointer, Checkpointer), (Checkpointer, plain.Checkpointer), (Checkpointer,) * 2],
    ids=["from_speechbrain", "to_speechbrain", "own"],
)
def test_checkpoints_go_both_ways(tmp_path, writer, reader):
    saved, live = everything(3), everything(1)
    checkpoint = writer(tmp_path, saved).save_checkpoint({"loss": 0.5})
    assert reader(tmp_path, live).recover_if_possible() == checkpoint
    assert_same(state_of(live), state_of(saved))


def test_one_line_of_yaml(tmp_path):
    hparams = load_hyperpyyaml(
        f"""
        model: !new:torch.nn.Linear [2, 2]
        checkpointer: !new:lowmem_ckpt.Checkpointer
            checkpoints_dir: {tmp_path}
            recoverables:
                model: !ref <model>
            buffer_size: 8 MiB
            verify: first
        """
    )
    assert isinstance(hparams["checkpointer"], plain.Checkpointer)
    saved = torch.nn.Linear(2, 2)
    save(tmp_path, model=saved)
    hparams["checkpointer"].recover_if_possible()
    assert_same(hparams["model"].state_dict(), saved.state_dict())


def test_it_can_be_sent_to_another_process(tmp_path):
    saved = mlp()
    save(tmp_path, model=saved)
    checkpointer = pickle.loads(pickle.dumps(Checkpointer(tmp_path, {"model": mlp()})))
    checkpointer.recover_if_possible()
    assert_same(checkpointer.recoverables["model"].state_dict(), saved.state_dict())


@pytest.mark.parametrize("size", [0, -1, 0.5, True, None, "", "32 MiBs", "1,024", "-3MB", "0.1B"])
def test_bad_buffer_size(tmp_path, size):
    with pytest.raises(ValueError, match="buffer_size must be"):
        Checkpointer(tmp_path / "save", buffer_size=size)
    assert not (tmp_path / "save").exists()


@pytest.mark.parametrize("verify", ["yes", "First", 2, None])
def test_bad_verify(tmp_path, verify):
    with pytest.raises(ValueError, match="verify must be"):
        Checkpointer(tmp_path, verify=verify)


def test_finding_keeping_and_deleting(tmp_path):
    checkpointer = Checkpointer(tmp_path, {"model": mlp()})
    assert checkpointer.recover_if_possible() is None
    for epoch, loss in enumerate([3, 1, 2, 4]):
        checkpointer.save_and_keep_only({"epoch": epoch, "loss": loss}, min_keys=["loss"])
    assert [c.meta["epoch"] for c in checkpointer.find_checkpoints()] == [3, 1]
    assert checkpointer.recover_if_possible(min_key="loss").meta["epoch"] == 1
    checkpointer.delete_checkpoints(num_to_keep=0, ckpt_predicate=lambda c: c.meta["epoch"] == 3)
    assert [c.meta["epoch"] for c in checkpointer.list_checkpoints()] == [1]


def test_keep_recent_does_not_stick(tmp_path):
    checkpointer, keys = Checkpointer(tmp_path, {"model": mlp()}), []
    checkpointer.save_and_keep_only({"loss": 1})
    checkpointer.save_and_keep_only({"loss": 1}, importance_keys=keys)
    checkpointer.save_and_keep_only({"loss": 2}, min_keys=["loss"], keep_recent=False)
    assert [c.meta["loss"] for c in checkpointer.list_checkpoints()] == [1]
    assert keys == []


@pytest.mark.parametrize("only", ["model", ["model"], iter(["model"])])
def test_only_leaves_the_others_alone(tmp_path, only):
    saved = mlp()
    save(tmp_path, model=saved, broken=mlp()).paramfiles["broken"].write_bytes(b"")
    live = {"model": mlp(), "broken": mlp(), "absent": mlp()}
    before = snapshot(live["broken"])
    assert Checkpointer(tmp_path, live).recover_if_possible(only=only)
    assert_same(live["model"].state_dict(), saved.state_dict())
    assert_same(live["broken"].state_dict(), before)


def test_only_with_a_mistyped_name(tmp_path):
    with pytest.raises(ValueError, match=r"\['modle'\].*\['model'\]"):
        Checkpointer(tmp_path, {"model": mlp()}).recover_if_possible(only=["modle"])


def test_missing_files(tmp_path):
    save(tmp_path, model=mlp())
    model = mlp()
    before = snapshot(model)
    with pytest.raises(CheckpointError, match=r"no new\.ckpt.*only=.*optional_load"):
        load(tmp_path, model=model, new=mlp())
    assert_same(model.state_dict(), before)

    checkpointer = Checkpointer(tmp_path, {"dataloader-TRAIN": Notes()})
    checkpointer.add_recoverable("new", mlp(), optional_load=True)
    with pytest.warns(UserWarning) as caught:
        checkpointer.recover_if_possible()
    assert ["dataloader" in str(warning.message) for warning in caught] == [True, False]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(tmp_path, {"allow_partial_load": True}, new=mlp())


def test_an_object_without_a_hook(tmp_path):
    save(tmp_path, thing=mlp())
    with pytest.raises(RuntimeError, match="Don't know how to load"):
        load(tmp_path, thing=object())
    with pytest.raises(RuntimeError, match="Don't know how to save"):
        Checkpointer(tmp_path, {"thing": object()}).save_checkpoint()


def test_hooks_are_looked_up_at_call_time(tmp_path, monkeypatch):
    save(tmp_path, model=mlp())
    checkpointer, calls = Checkpointer(tmp_path), []
    checkpointer.recoverables["model"] = model = mlp()
    before = snapshot(model)
    monkeypatch.setitem(
        plain.DEFAULT_LOAD_HOOKS, torch.nn.Sequential, lambda *args: calls.append("default")
    )
    path = checkpointer.recover_if_possible().paramfiles["model"]
    checkpointer.custom_load_hooks["model"] = functools.partial(lambda *args: calls.append(args))
    checkpointer.recover_if_possible()
    assert calls == ["default", (model, path, True)]
    assert_same(model.state_dict(), before)


def test_a_hook_may_write_a_folder(tmp_path):
    def save_folder(notes, path):
        path.mkdir()
        notes.save(path / "text")

    checkpointer, notes = Checkpointer(tmp_path), Notes("kept")
    checkpointer.add_recoverable("notes", notes, lambda n, p, e: n.load(p / "text", e), save_folder)
    checkpointer.save_checkpoint(end_of_epoch=False)
    notes.text = ""
    checkpointer.recover_if_possible()
    assert (notes.text, notes.end_of_epoch) == ("kept", False)


def test_one_object_under_two_names(tmp_path):
    saved_model, saved = trained()
    save(tmp_path, a=saved_model, b=saved_model, c=saved, d=saved)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    load(tmp_path, a=model, b=model, c=optimizer, d=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())


def test_a_subclass_that_overrides_load_checkpoint(tmp_path):
    class Counting(Checkpointer):
        def load_checkpoint(self, checkpoint):
            self.loaded = checkpoint

    checkpointer = Counting(tmp_path)
    checkpoint = checkpointer.save_checkpoint()
    checkpointer.recover_if_possible()
    assert checkpointer.loaded == checkpoint


def test_the_default_hooks_as_functions(tmp_path):
    saved, model = mlp(), mlp()
    lowmem_ckpt.torch_save(saved, tmp_path / "model.ckpt")
    lowmem_ckpt.torch_recovery(model, str(tmp_path / "model.ckpt"), end_of_epoch=True)
    assert_same(model.state_dict(), saved.state_dict())
    with pytest.raises(lowmem_ckpt.CheckpointMismatchError):
        lowmem_ckpt.torch_recovery(mlp(9), tmp_path / "model.ckpt", True)


def test_a_checkpoint_that_is_deleted_while_it_streams(tmp_path):
    saved, model = mlp(), mlp()
    checkpoint = save(tmp_path, first=mlp(), model=saved)
    first = mlp()
    first.register_load_state_dict_pre_hook(lambda *_: shutil.rmtree(checkpoint.path))
    load(tmp_path, first=first, model=model)
    assert_same(model.state_dict(), saved.state_dict())
