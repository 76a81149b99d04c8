"""Testing a chosen checkpoint, a slim one or an average, and paths in the place of checkpoints."""

import functools
import logging
import shutil

import pytest
import speechbrain as sb
import torch
from speechbrain.utils import checkpoints
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

import lowmem_ckpt
from lowmem_ckpt import Checkpointer, CheckpointError, average_checkpoints
from tests.cli.commands import call, contents, fails
from tests.dropin.recipe import DATA, Recipe, either_brain, said
from tests.support import ROOT, assert_same, mlp, run_python


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    Recipe(root := tmp_path_factory.mktemp("finished")).fit()
    call("average", root, "--latest", 2, "--without", "optimizer", "-o", root / "CKPT+mean")
    return root


@pytest.fixture
def root(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "save")


def loss_of(folder):
    model = mlp()
    model.load_state_dict(torch.load(folder / "model.ckpt"))
    return pytest.approx((model(DATA) - DATA[:, :3]).square().mean().item())


@either_brain
@pytest.mark.parametrize("name", ["CKPT+1", "CKPT+mean"])
def test_only_the_test_loads_the_chosen_one(root, caplog, brain, name):
    caplog.set_level(logging.INFO)
    recipe = Recipe(root, 4, brain, evaluate_from=str(root / name)).fit()
    assert len(recipe.rates) == 2 and (root / "CKPT+4").exists()
    caplog.clear()
    assert recipe.evaluate(min_key="error") == loss_of(root / name)
    (line,) = said(caplog, logging.INFO)
    kind = "an average, " * (name == "CKPT+mean")
    assert f"{name} (named by evaluate_from): {kind}epoch" in line
    assert recipe.checkpointer.recover_if_possible(min_key="error").path.name == "CKPT+2"


class Averaging:
    """As the recipes for transformers do it."""

    def on_evaluate_start(self, max_key=None, min_key=None):
        super().on_evaluate_start()
        best = self.checkpointer.find_checkpoints(max_key=max_key, min_key=min_key)
        self.modules.model.load_state_dict(checkpoints.average_checkpoints(best, "model"))

    def on_stage_end(self, stage, stage_loss, epoch=None):
        super().on_stage_end(stage, stage_loss, epoch)
        if stage == sb.Stage.TEST:
            self.checkpointer.save_and_keep_only({"error": -1}, min_keys=["error"])


@either_brain
@pytest.mark.parametrize("name", ["CKPT+1", "CKPT+mean"])
def test_a_recipe_that_averages_and_then_saves(root, caplog, brain, name):
    before = contents(root)
    recipe = Recipe(root, 3, brain, Averaging, evaluate_from=name).fit()
    caplog.clear()
    assert recipe.evaluate(min_key="error") == loss_of(root / name)
    assert contents(root) == before
    assert said(caplog) == ["No checkpoint is saved or deleted in a test with evaluate_from."]


def test_one_of_a_run_with_another_optimizer(root, tmp_path):
    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    recipe = Recipe(tmp_path / "other", 1, optimizer=sgd, evaluate_from=root / "CKPT+1").fit()
    assert recipe.evaluate() == loss_of(root / "CKPT+1")


def test_a_test_between_two_epochs_is_a_part_of_training(root):
    class Hooks:
        def end_epoch(self, epoch):
            self.tested = self.checkpointer.find_checkpoint().path.name

        def on_evaluate_start(self, max_key=None, min_key=None):
            self.end_epoch(None)

        def on_stage_start(self, stage, epoch=None):
            if stage == sb.Stage.VALID:
                self.on_evaluate_start()
                assert self.tested == "CKPT+3"

    assert Recipe(root, 4, hooks=Hooks, evaluate_from="CKPT+1").fit().brain.tested == "CKPT+3"


def test_a_recipe_that_loads_nothing_is_told_so(root, caplog):
    class Hooks:
        def on_evaluate_start(self, max_key=None, min_key=None):
            pass

    Recipe(root, 3, lowmem_ckpt.Brain, Hooks, evaluate_from="CKPT+1").evaluate()
    assert "CKPT+1 was not tested" in caplog.text


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("CKPT+7", r"no checkpoint at CKPT\+7.*holds these: CKPT\+1, CKPT\+2"),
        ("{}/a/b", "does not exist"),
        ("{}", "holds checkpoints. Name one of them"),
        ("{}/CKPT+1/model.ckpt", "is one file"),
        ("s3://bucket/CKPT+1", "mirror="),
    ],
)
def test_a_wrong_path_tests_nothing_else(root, path, message):
    with pytest.raises(CheckpointError, match=f"evaluate_from cannot be used.*{message}"):
        Recipe(root, evaluate_from=path.format(root)).evaluate()


def test_the_option_takes_paths_only(tmp_path):
    with pytest.raises(ValueError, match="evaluate_from must be the path"):
        Checkpointer(tmp_path, evaluate_from=True)


@either_brain
@pytest.mark.parametrize("test_only", [False, True])
def test_a_slim_checkpoint_needs_no_option(root, brain, test_only):
    call("prune", root, "--strip", "optimizer", "--apply")
    assert not (root / "CKPT+2/optimizer.ckpt").exists()
    recipe = Recipe(root, 4, brain, run_options={"test_only": test_only}).fit()
    assert recipe.evaluate(min_key="error") == loss_of(root / "CKPT+2")


@either_brain
def test_training_never_goes_on_from_a_slim_one_in_silence(root, caplog, brain):
    call("prune", root, "--strip", "optimizer", "--apply")
    shutil.rmtree(root / "CKPT+3"), shutil.rmtree(root / "CKPT+mean")
    with pytest.raises(CheckpointError, match="training would start it afresh") as caught:
        Recipe(root, 3, brain).fit()
    assert "only=" not in str(caught.value)
    # With no epoch left, the script is only on its way to the test.
    assert Recipe(root, 2, brain).fit().evaluate() == loss_of(root / "CKPT+2")
    caplog.clear()
    Recipe(root, 3, brain, allow_partial_load=True).fit()
    assert "training goes on without the saved state" in said(caplog)[0]


def test_a_test_cannot_do_without_weights(root):
    with pytest.raises(CheckpointError, match=r"has no head\.ckpt"):
        Recipe(root, others={"head": mlp()}).evaluate()


def test_paths_stand_for_checkpoints(root, tmp_path, monkeypatch):
    model = mlp()
    checkpointer = Checkpointer(root, {"model": model})
    (tmp_path / "weights").mkdir()
    shutil.copy(root / "CKPT+2/model.ckpt", tmp_path / "weights")
    monkeypatch.setenv("HOME", str(tmp_path))
    for number, path in [
        (1, root / "CKPT+1"),
        (3, f"{root}/CKPT+3/"),
        (1, "CKPT+1"),
        (2, "~/weights"),
    ]:
        checkpointer.load_checkpoint(path)
        assert_same(model.state_dict(), torch.load(root / f"CKPT+{number}/model.ckpt"))
    best = PlainCheckpointer(root).find_checkpoints(min_key="error")
    mixed = [best[0], best[1].path, str(best[2].path)]
    assert_same(average_checkpoints(mixed, "model"), checkpoints.average_checkpoints(best, "model"))
    with pytest.raises(TypeError, match="must be a list"):
        average_checkpoints(str(root), "model")


def test_run_tests_without_training(root, tmp_path):
    (script := tmp_path / "train.py").write_text(f"""if True:
    from tests.dropin.recipe import either_brain, Recipe
    recipe = Recipe({str(root)!r}, epochs=9, plain=True).fit()
    print(recipe.evaluate())
    recipe.checkpointer.save_and_keep_only()
    """)
    before = contents(root)
    arguments = ["--evaluate", tmp_path, "--min-key", "error", script, "--m"]
    output = run_python("-m", "lowmem_ckpt", "run", *arguments, PYTHONPATH=str(ROOT))
    assert float(output) == loss_of(root / "CKPT+2")
    assert contents(root) == before


def test_run_refuses_what_is_no_checkpoint(root, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "choose with --latest" in fails("run", "--evaluate", root, __file__)
    assert "does not exist" in fails("run", "--evaluate", root / "CKPT+7", __file__)
    assert "is one file" in fails("run", "--evaluate", __file__, __file__)
    assert "holds no checkpoints" in fails("run", "--evaluate", tmp_path / "empty", __file__)
    assert "They have" in fails("run", "--evaluate", root, "--max-key", "eror", __file__)
    assert "need --evaluate" in fails("run", "--latest", __file__)
