"""A save that a load would refuse, or whose weights are NaN, costs no good checkpoint."""

import argparse
import collections
import json
import math
import re

import numpy as np
import pytest
import torch
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

from lowmem_ckpt import Checkpointer, CheckpointError, average_checkpoints
from lowmem_ckpt.formats import limits
from lowmem_ckpt.storage.local import LocalStorage
from lowmem_ckpt.store import manifest
from tests.cli.commands import call
from tests.support import assert_same, load, load_plainly, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")
in_either_way = pytest.mark.parametrize("background", [False, True], ids=["now", "background"])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
        self.register_buffer("mask", torch.tensor([math.nan, math.inf, -math.inf]))
        self.transitions = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
        self.bound = torch.nn.Parameter(torch.tensor([math.inf]), requires_grad=False)
        self.extra = None

    def get_extra_state(self):
        return {"note": self.extra}

    def set_extra_state(self, state):
        self.extra = state["note"]


class Run:
    def __init__(self, root, kind=Checkpointer, **options):
        self.root, self.model, self.step = root, Model(), 0
        self.checkpointer = kind(root, {"model": self.model}, **options)

    def save(self, loss, weight=None, keep=1, **options):
        """Return the steps that are left."""
        self.step += 1
        self.model.linear.weight.data.fill_(self.step if weight is None else weight)
        meta = {"step": self.step, "loss": loss}
        self.checkpointer.save_and_keep_only(meta, num_to_keep=keep, min_keys=["loss"], **options)
        self.checkpointer.wait()
        return self.left()

    def left(self):
        return sorted(c.meta["step"] for c in PlainCheckpointer(self.root).list_checkpoints())

    def path(self, step):
        return self.checkpointer.find_checkpoint(
            ckpt_predicate=lambda c: c.meta["step"] == step
        ).path


def flaws_of(root, model, **options):
    checkpointer = Checkpointer(root, {"model": model}, **options)
    path = checkpointer.save_checkpoint().path
    checkpointer.wait()
    return json.loads((path / "MANIFEST.json").read_text()).get("flaws", [])


@in_either_way
@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_nan_weights_rank_last_and_evict_nothing(tmp_path, caplog, format, background):
    run = Run(tmp_path, format=format, background=background)
    run.save(0.5)
    assert run.save(0.7) == [1, 2] and not caplog.text
    assert run.save(0.0, math.nan) == [1, 2, 3]
    assert "model.ckpt has non-finite weights: linear.weight holds NaN" in caplog.text
    assert run.save(0.0, math.nan) == [1, 2, 4]
    caplog.clear()
    fresh = Run(tmp_path)
    for key in ({}, {"min_key": "loss"}, {"max_key": "step"}, {"importance_key": lambda c: 0}):
        assert fresh.checkpointer.find_checkpoints(**key)[-1].meta["step"] == 4
    assert fresh.checkpointer.recover_if_possible().meta["step"] == 2
    assert caplog.text.count("ranks last") == 1
    assert run.save(0.0, math.nan, keep_recent=False) == [1]
    assert run.save(0.4) == [6]


def nested(depth):
    return [nested(depth - 1)] if depth else 0


REFUSED = {
    "ndarray": (np.zeros(3), "_extra_state.note is of type ndarray.*add_safe_globals"),
    "namespace": (argparse.Namespace(a=1), r"note is of type Namespace.*\[argparse.Namespace\]"),
    "container": (collections.defaultdict(int), "note is of type defaultdict"),
    "meta": (torch.zeros(2, device="meta"), "note is on the meta device.*before you offload"),
    "nesting": (nested(limits.MAX_NESTING), "levels of nesting.*split the object"),
    "tensors": (list(torch.zeros(30).split(1)), "more than 20 tensors.*split the object"),
}


@in_either_way
@pytest.mark.parametrize("kind", REFUSED)
def test_the_last_checkpoint_that_loads_stays(tmp_path, caplog, monkeypatch, kind, background):
    if kind == "tensors":
        monkeypatch.setattr(limits, "MAX_TENSORS", 20)
    run = Run(tmp_path, background=background)
    run.save(0.5)
    good = snapshot(run.model)
    run.model.extra, message = REFUSED[kind]
    assert run.save(0.4) == [1, 2] and run.save(0.3) == [1, 3]
    assert re.search(f"model.ckpt would not load: .*{message}", caplog.text)
    fresh = Run(tmp_path)
    if kind != "meta":  # Extra state may be anything, so this one loads, without its data.
        with pytest.raises(CheckpointError, match=re.escape(f"that loads is {run.path(1)}.")):
            fresh.checkpointer.recover_if_possible()
    fresh.checkpointer.recover_if_possible(max_key="loss")
    assert_same(fresh.model.state_dict(), good)
    run.model.extra = None
    assert run.save(0.9) == [1, 3, 4] and run.save(0.1) == [5]


def test_weights_that_accelerate_has_offloaded(tmp_path, caplog):
    accelerate = pytest.importorskip("accelerate")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    checkpointer = Checkpointer(tmp_path, {"model": model})
    good = checkpointer.save_checkpoint()
    accelerate.cpu_offload(model, torch.device("cpu"))
    checkpointer.save_and_keep_only()
    assert good.path.exists() and "0.weight is on the meta device" in caplog.text


def test_what_a_load_accepts_is_no_flaw(tmp_path):
    model = Model()
    model.extra = [{1, 2}, b"x", np.float32(1), torch.eye(2).to_sparse(), torch.Size([1])]
    assert flaws_of(tmp_path, model) == []
    load(tmp_path, model=Model())
    model.extra = argparse.Namespace(a=1)
    assert flaws_of(tmp_path, model, custom_load_hooks={"model": lambda *_: None}) == []
    assert flaws_of(tmp_path, model)
    with torch.serialization.safe_globals([argparse.Namespace]):
        load(tmp_path, model=(loaded := Model()))
        assert loaded.extra == model.extra and flaws_of(tmp_path, model) == []


def test_the_file_of_a_hook_is_checked_too(tmp_path):
    scheduler = NewBobScheduler(1.0)
    scheduler(np.ones(1))
    assert [flaw["kind"] for flaw in flaws_of(tmp_path, scheduler)] == ["unloadable"]
    with pytest.raises(CheckpointError, match="refused"):
        load(tmp_path, model=NewBobScheduler(1.0))
    model = Model()
    model.linear.bias.data[0] = math.nan
    hooks = {"model": lambda obj, path: torch.save(obj.state_dict(), path)}
    assert flaws_of(tmp_path, model, custom_save_hooks=hooks)[0]["kind"] == "non-finite"


@in_either_way
@pytest.mark.parametrize("format", ["torch", "safetensors"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_one_bad_value_is_found_anywhere(tmp_path, dtype, format, background):
    options = {"buffer_size": "256KiB", "format": format, "background": background}
    dtype = getattr(torch, dtype)
    largest = torch.finfo(dtype).max
    weights = [torch.full(shape, -largest, dtype=dtype) for shape in [(), (7,), (300, 70), (9, 8)]]
    weights = [*weights[:2], weights[2].t(), weights[3][:, ::2], torch.empty(0, dtype=dtype)]
    model = torch.nn.ParameterList(weights)
    model[1].data[:2] = torch.tensor([largest, -math.inf], dtype=dtype)
    weights[3].as_strided((2,), (1,))[1] = math.nan  # A gap is no weight.
    assert flaws_of(tmp_path, model, **options) == []
    weights[3].as_strided((2,), (1,))[1] = 0
    for number, value in enumerate([math.nan, -math.nan, math.inf, math.nan]):
        last = (-1,) * model[number].dim()
        model[number].data[last] = value
        (flaw,) = flaws_of(tmp_path, model, **options)
        assert flaw["cause"] == f"{number} holds NaN or inf"
        model[number].data[last] = 0


def test_statistics_and_frozen_weights_count(tmp_path):
    model = Model().requires_grad_(False)
    model.norm(torch.full((2, 3), math.nan))
    model.linear.bias[0] = math.nan
    assert flaws_of(tmp_path, model)[0]["cause"] == "linear.bias holds NaN or inf (and 2 more)"


@in_either_way
@pytest.mark.parametrize("renames", [True, False], ids=["disk", "mount"])
def test_a_reused_name_keeps_its_good_checkpoint(tmp_path, monkeypatch, renames, background):
    monkeypatch.setattr(LocalStorage, "is_like_a_disk", lambda *_: renames)
    run = Run(tmp_path, background=background)
    assert run.save(0.0, math.nan, name="last") == [1] and run.save(0.5, name="last") == [2]
    assert run.save(0.0, math.nan, name="last") == [2, 3]
    run.model.extra = np.zeros(1)
    saved = run.checkpointer.save_checkpoint({"step": 4}, name="last")
    run.checkpointer.wait()
    assert (run.path(2).name, saved.path.name) == ("CKPT+last", "CKPT+last+flawed")
    assert run.left() == [2, 4] and saved.paramfiles["model"].exists()
    run.model.extra = None
    assert run.save(0.4, name="last") == [4] and len(list(tmp_path.iterdir())) == 1


def test_a_flawed_save_that_a_kill_left_beside_its_name_does_not_take_it(tmp_path):
    run = Run(tmp_path)
    run.save(0.5, name="last")
    run.save(0.0, math.nan, name="last")
    run.path(2).rename(tmp_path / f"CKPT+last~new-{'0' * 16}")
    run.checkpointer.save_checkpoint({"step": 3})
    assert [run.path(step).name for step in (1, 2)] == ["CKPT+last", "CKPT+last+flawed"]


def test_deleting_the_earlier_one_by_predicate_spares_it(tmp_path):
    run = Run(tmp_path)
    run.save(0.5)
    run.save(0.0, math.nan)
    run.checkpointer.delete_checkpoints(num_to_keep=0, ckpt_predicate=lambda c: c.meta["step"] < 2)
    assert run.left() == [1, 2]
    run.checkpointer.delete_checkpoints(num_to_keep=0)
    assert run.left() == []


@pytest.fixture
def diverged(tmp_path):
    run = Run(tmp_path / "save")
    for loss, weight in [(0.5, 1.0), (0.3, 3.0), (0.0, math.nan), (0.0, math.nan)]:
        run.save(loss, weight, keep=9)
    return run


def test_other_readers_are_not_disturbed_and_a_repair_lifts_the_flaw(diverged):
    load_plainly(diverged.root, model=(model := Model()))
    assert model.linear.weight.isnan().all()
    content = json.loads((diverged.path(4) / "MANIFEST.json").read_text())
    assert content["format_version"] == 1
    assert all(manifest.FileInfo(**info) for info in content["files"].values())
    torch.save(Model().state_dict(), diverged.path(4) / "model.ckpt")
    assert diverged.checkpointer.find_checkpoint(min_key="loss").meta["step"] == 4


def test_the_commands_say_so(diverged, tmp_path):
    root, bad = diverged.root, diverged.path(4)
    said = "model.ckpt has non-finite weights: linear.weight holds NaN or inf."
    rows = call("list", root, "--min-key", "loss", "--json", status=1).json
    assert [(row["resume"], len(row["flaws"])) for row in rows] == [(0, 0), (1, 0), (0, 1), (0, 1)]
    assert f"{bad.name}/{said}" in call("list", root, status=1).out
    assert said in call("show", bad, status=1).out
    for path in (root, bad, bad / "model.ckpt"):
        assert f"{bad}/{said}" in call("verify", path, status=1).out
    call("verify", diverged.path(2))
    for number, how in enumerate([(bad,), (bad / "model.ckpt",), (bad, "--whole")]):
        assert said in call("export", how[0], tmp_path / str(number), *how[1:]).err


def test_averages_leave_them_out(diverged, tmp_path, caplog):
    output = tmp_path / "mean.ckpt"
    outcome = call("average", diverged.root, "--best", 3, "--min-key", "loss", "-o", output)
    assert "It is left out" in outcome.err
    mean = average_checkpoints(diverged.checkpointer.find_checkpoints(), "model")
    assert "left out of the average" in caplog.text
    for state in (torch.load(output), mean):
        assert state["linear.weight"].unique().tolist() == [2]
    named = call("average", diverged.path(1), diverged.path(4), "-o", tmp_path / "CKPT+mean")
    assert "It spoils the average" in named.err
    assert "non-finite" in call("verify", tmp_path / "CKPT+mean", status=1).out


def test_prune_keeps_the_good_ones(diverged):
    call("prune", diverged.root, "--latest", 1, "--apply")
    assert diverged.left() == [2, 4]
    diverged.model.extra = np.zeros(1)
    diverged.save(0.1, keep=9)
    call("prune", diverged.root, "--best", 1, "--min-key", "loss", "--apply")
    assert diverged.left() == [2, 5]


def test_nan_in_a_parameter_that_is_not_saved_is_no_flaw(tmp_path):
    def drop(module, state, *_):
        del state["bias"]

    model = torch.nn.Linear(2, 2)
    model.bias.data[0] = math.nan
    assert flaws_of(tmp_path / "whole", model)
    model.register_state_dict_post_hook(drop)
    assert not flaws_of(tmp_path / "without", model)
