"""What a resume says about itself."""

import logging
import math
import re
import shlex
import sys
import time

import pytest
import speechbrain as sb
import torch
from speechbrain.utils.epoch_loop import EpochCounterWithStopper

from lowmem_ckpt import Checkpointer, CheckpointMismatchError, Pretrainer
from tests.cli.commands import call
from tests.dropin.recipe import BRAINS, Recipe, either_brain, either_saver, said
from tests.support import assert_same, mlp


@pytest.fixture
def heard(caplog):
    caplog.set_level(logging.INFO)
    return lambda: [line for line in said(caplog, logging.INFO) if not line.startswith("Saved")]


@either_brain
@either_saver
def test_one_line_for_each_load(tmp_path, heard, brain, plain):
    Recipe(tmp_path, 2, plain=plain).fit()
    heard()
    recipe = Recipe(tmp_path, 3, brain).fit()
    (line,) = heard()
    assert re.fullmatch(
        re.escape(f"Loading a checkpoint from {tmp_path / 'CKPT+2'} (the latest of 2): ")
        + r"epoch 2, step 4, learning rate 0.01, saved \d+ seconds? ago\.",
        line,
    )
    recipe.evaluate(min_key="error")
    (line,) = heard()
    assert "CKPT+2 (the best of 3, with the lowest error, 0.2): epoch 2, step 4," in line


@pytest.mark.parametrize(
    ("seconds", "age"),
    [
        (100, "10. seconds ago"),
        (600, "10 minutes ago"),
        (3e5, "3 days ago"),
        (-900, "yet to reach"),
    ],
)
def test_the_age_and_an_unfinished_epoch(tmp_path, heard, seconds, age):
    checkpointer = Checkpointer(tmp_path, {"model": mlp()})
    checkpointer.save_checkpoint({"unixtime": time.time() - seconds, "epoch": 4}, False)
    checkpointer.recover_if_possible()
    assert re.search(rf"\(the only one\): epoch 4 \(unfinished\), saved .*{age}", heard()[0])


@either_brain
def test_nothing_is_left_to_train(tmp_path, caplog, brain):
    Recipe(tmp_path, 2).fit()
    recipe = Recipe(tmp_path, 2, brain).fit()
    (warning,) = said(caplog)
    assert re.match("Nothing is left to train: .*epoch 2.*limit is 2.*number_of_epochs", warning)
    recipe.evaluate()
    recipe.checkpointer.recover_if_possible(min_key="error")
    assert not said(caplog) and not recipe.rates


def test_a_run_that_has_stopped_early(tmp_path, caplog):
    class Stopping:
        def end_epoch(self, epoch):
            self.recipe.counter.should_stop = epoch == 2

    for lines in ([], ["Nothing is left to train: early stopping ended this run after epoch 2."]):
        recipe = Recipe(tmp_path, brain=BRAINS["ours"], hooks=Stopping)
        recipe.counter = EpochCounterWithStopper(9, 1, 0, "min")
        recipe.checkpointer.add_recoverable("counter", recipe.counter)
        recipe.fit()
        assert said(caplog) == lines


def test_why_nothing_is_found(tmp_path, caplog, heard):
    def resume(folder):
        assert Checkpointer(folder, {"model": mlp()}).recover_if_possible() is None
        (line,) = heard()
        assert f" in {folder}." in line
        return line

    root = tmp_path / "save"
    assert resume(root).startswith("There is no checkpoint to load yet")
    path = Checkpointer(root, {"model": mlp()}).save_checkpoint().path
    assert "one level down" in resume(tmp_path)
    assert "itself a checkpoint" in resume(path)
    path = path.rename(root / "best")
    assert "Rename it to CKPT+best" in resume(root)
    (path / "CKPT.yaml").unlink()
    assert "but no CKPT.yaml" in resume(root)


def test_a_mistyped_key_or_a_strict_predicate(tmp_path, caplog):
    recipe = Recipe(tmp_path, 2).fit()
    with pytest.warns(UserWarning, match="selects none"):
        recipe.evaluate(min_key="Eror")
    (warning,) = said(caplog)
    assert 'none has the min_key "Eror"' in warning and 'Did you mean "error"?' in warning
    assert warning.endswith("The test uses the weights as they are.")
    recipe.checkpointer.recover_if_possible(ckpt_predicate=lambda c: False)
    assert "ckpt_predicate accepts none of the 2" in said(caplog)[0]


def test_the_lines_reach_the_console_and_the_log(tmp_path, capsys, monkeypatch):
    Recipe(tmp_path / "save", 1).fit()
    root, level = logging.getLogger(), logging.getLogger().level
    monkeypatch.setattr(root, "handlers", [])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("SB_LOG_LEVEL", "INFO")
    try:
        sb.create_experiment_directory(tmp_path, save_env_desc=False)
        Recipe(tmp_path / "save", 1).fit()
    finally:
        root.setLevel(level)
        for handler in root.handlers:
            handler.close()
    for text in (capsys.readouterr().out, (tmp_path / "log.txt").read_text()):
        assert text.count("Loading a checkpoint from") == text.count("Nothing is left") == 1


def test_a_changed_output_layer_points_to_what_works(tmp_path):
    trained = Recipe(tmp_path, 1).fit().model
    recipe = Recipe(tmp_path, 2)
    recipe.model[2] = torch.nn.Linear(8, 5)
    with pytest.raises(CheckpointMismatchError, match=r'`Pretrainer`.*`skip=\["2"\]`') as caught:
        recipe.fit()
    assert "only=" not in str(caught.value)
    paths = {"model": str(tmp_path / "CKPT+1/model.ckpt")}
    pretrainer = Pretrainer(tmp_path / "collected", {"model": recipe.model}, paths, skip=["2"])
    pretrainer.collect_files()
    pretrainer.load_collected()
    assert_same(recipe.model[0].state_dict(), trained[0].state_dict())


@either_saver
def test_nan_weights_come_with_the_way_back(tmp_path, caplog, plain):
    class Diverging:
        def end_epoch(self, epoch):
            if epoch == 2:
                self.optimizer.param_groups[0]["eps"] = math.nan

    Recipe(root := tmp_path / "my run", 4, hooks=Diverging, plain=plain).fit()
    caplog.clear()
    Recipe(root, 1).fit()
    (command,) = set(re.findall("`lowmem-ckpt (.*?)`", " ".join(said(caplog))))
    assert shlex.split(command) == ["rollback", str(root / "CKPT+2")]
    call(*shlex.split(command))
    assert Recipe(root, 2).checkpointer.recover_if_possible().path.name == "CKPT+2"
    assert "non-finite" not in caplog.text


def test_no_rollback_is_advised_once_the_run_has_got_past_them(tmp_path, caplog):
    checkpointer = Checkpointer(tmp_path, {"model": (model := mlp())})
    for value in (1, math.nan, 2):
        model[0].bias.data.fill_(value)
        checkpointer.save_checkpoint()
    caplog.clear()
    Checkpointer(tmp_path, {"model": model}).recover_if_possible()
    (warning,) = said(caplog)
    assert warning.endswith("This checkpoint ranks last.")
