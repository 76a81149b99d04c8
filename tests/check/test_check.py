"""`lowmem-ckpt check`, on a recipe with planted faults. `sweep.py` has the slower cases."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

import pytest

from lowmem_ckpt.check import launching
from lowmem_ckpt.cli.commands.run import installing_variables
from tests.cli.commands import call, contents, fails
from tests.support import ROOT

RECIPE = [Path(__file__).parent / "recipe" / name for name in ("train.py", "hparams.yaml")]


@pytest.fixture(scope="module")
def launchers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("LOWMEM_CKPT_MARKER", "results/marker")
        patch.delenv("PYTHONHASHSEED", raising=False)
        environment = {**os.environ, **installing_variables(), "CUDA_VISIBLE_DEVICES": ""}
    with launching.two_launchers(environment) as pair:
        yield pair


@pytest.fixture(autouse=True)
def untouched_folders(launchers, tmp_path, monkeypatch):
    """Each check runs beside a real output folder, and must leave no trace anywhere."""
    # Their imports would take longer than the check.
    monkeypatch.setattr(launching, "two_launchers", lambda _: contextlib.nullcontext(launchers))
    for folder in ("scratch", "work/results/save"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "work/results/log.txt").write_text("a week of training")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.chdir(tmp_path / "work")

    def look():
        return contents(tmp_path), {p: p.stat().st_mtime_ns for p in Path().rglob("*")}

    before = look()
    yield
    assert look() == before and not list((tmp_path / "scratch").iterdir())


def refusal(*arguments):
    outcome = call("check", *arguments, status=2)
    assert outcome.out == ""
    return outcome.err.splitlines()[-1]


def test_a_sound_recipe_is_exact_and_its_mirror_gets_no_request():
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        keys = f"{{endpoint: '{endpoint}'}}"
        mirror = ["--mirror=s3://bucket/run", f"--storage_options={keys}"]
        outcome = call("check", *RECIPE, "--output_folder", "results", *mirror)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    *survived, verdict = outcome.out.splitlines()
    assert survived == [
        "Exact after SIGTERM at the end of validation in epoch 1.",
        "Exact after SIGTERM at training batch 2 of epoch 2.",
        "Exact after SIGTERM at validation batch 1 of epoch 2.",
        "Exact after a kill at the end of validation in epoch 3.",
    ]
    assert verdict.startswith("Exact: ") and "16 batches in 4 epochs" in verdict
    assert outcome.err.count("Resuming") == 4


def test_the_demo_is_exact():
    demo = [ROOT / "recipes/demo" / name for name in ("train.py", "hparams.yaml")]
    sizes = ["--dnn_neurons=8", "--batch_size=2", "--tones_per_split={train: 8, valid: 4, test: 2}"]
    report = call("check", "--epochs=2", "--json", *demo, *sizes).json
    assert (report["verdict"], report["batches"], len(report["survived"])) == ("exact", 8, 3)


@pytest.mark.parametrize(
    ("fault", "failed", "path", "suspect", "remedy"),
    [
        ("UnsavedModule", "epoch 1", "modules.head.weight", None, 'add_recoverable("head"'),
        ("UnsavedOptimizer", "epoch 1", "self.optimizer.state[", None, "holds `self.optimizer`"),
        ("GlobalWarmup", "epoch 1", "loss", "STEPS", "global"),
        ("ClosureWarmup", "epoch 1", "loss", "ramp.<closure>.calls", "closure"),
        ("ShrinkingHook", "training batch 2", "modules.head.weight", None, "`on_stage_start`"),
        ("WrongLoaderHook", "epoch 1", "the batch", None, "load hook"),
        ("ForgetfulCounter", "epoch 1", "the position", None, "epoch counter"),
        ("EarlySave", "a kill", "self.optimizer.param_groups[0]['lr']", None, "last statement"),
    ],
)
def test_a_wrong_resume_is_named(fault, failed, path, suspect, remedy):
    report = call("check", *RECIPE, f"--fault={fault}", "--json", status=1).json
    assert report["verdict"] == "resumes wrongly" and failed in report["failed"]
    assert report["difference"]["path"].startswith(path) and remedy in report["remedy"]
    suspects = [value["path"] for value in report["difference"]["suspects"]]
    assert "self.started" not in suspects and (suspect is None or suspect in suspects)


@pytest.mark.parametrize(("fault", "named"), [("ClockSeed", "self.noise"), ("SetOrder", "batch,")])
def test_a_recipe_that_is_not_repeatable_is_told_apart(fault, named):
    text = call("check", "--epochs=1", *RECIPE, f"--fault={fault}", status=3).out
    assert text.startswith("Not repeatable") and named in text and "Seed every" in text


def test_lost_state_is_named_before_it_has_an_effect():
    text = call("check", "--epochs=1", *RECIPE, "--fault=LateGlobal").out
    assert "no effect in this short run: STEPS (0, not 4)." in text


@pytest.mark.parametrize(
    ("fault", "error"),
    [("BrokenResume", "NameError: name 'FIRST_EPOCH'"), ("OwnLoop", "status 75")],
)
def test_a_recipe_that_does_not_stop_or_resume(fault, error):
    assert error in call("check", "--epochs=2", *RECIPE, f"--fault={fault}", status=1).out


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--save_folder=elsewhere", "checkpointer in elsewhere cannot be redirected"),
        ("--save_folder=results/save", "checkpointer in results/save cannot be redirected"),
        ("--fault=MovedCheckpointer", "checkpointer in elsewhere cannot be redirected"),
        ("--fault=ForeignCheckpointer", "of class object, which cannot be redirected"),
        ("--train_log=results/log.txt", "about to change results/log.txt"),
        ("--fault=SavesByName", "about to change results/first.pt"),
        ("--fault=DeletesByName", "about to change results/log.txt"),
        ("--output_folder=..", "Set TMPDIR"),
        ("--debug", "leave out --debug"),
        ("--fault=NoCheckpointer", "never calls `fit` on a Brain that has a checkpointer"),
        ("--fault=Broken", "no interruption: ValueError: no such feature ("),
        ("--epochs=0", "trains too little"),
    ],
)
def test_what_cannot_be_checked_is_refused(argument, cause):
    assert cause in refusal(*RECIPE, argument)


def test_other_keys_can_be_redirected():
    call("check", "--epochs=1", "--redirect=save_folder", *RECIPE, "--save_folder=results/save")
    assert "has no `nowhere`" in refusal("--redirect=nowhere", *RECIPE)


def test_misuse():
    assert "name the script and then its YAML" in fails("check", RECIPE[0])
    assert "nowhere.yaml does not exist" in fails("check", RECIPE[0], "nowhere.yaml")
    assert "3 or more" in fails("check", "--steps=2", *RECIPE)
