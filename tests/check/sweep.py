"""The cases of `lowmem-ckpt check` that are too slow for the suite.

python -m pytest tests/check/sweep.py
"""

import os
import signal
import subprocess
import sys

import pytest

from tests.check.support import RECIPE, assert_found, files_of, refusal
from tests.cli.commands import call
from tests.recipes.test_wav2vec2_ctc import source, train_command  # noqa: F401
from tests.support import ROOT


def assert_exact(*arguments, interruptions=4):
    report = call("check", "--json", *arguments).json
    assert (report["verdict"], len(report["survived"])) == ("exact", interruptions), report


def test_the_demo():
    assert_exact(*files_of("recipes/demo"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp2(ranks):
    assert_exact(f"--ranks={ranks}", *files_of("recipes/fsdp2"))


@pytest.mark.parametrize(
    "options", [[], ["--tune=lora", "--frozen=skip"], ["--tune=head", "--background=True"]]
)
def test_wav2vec2(train_command, options):  # noqa: F811
    command = [word for word in train_command("results")[1:] if "_epochs" not in str(word)]
    assert_exact(*command, *options)


@pytest.mark.parametrize(
    ("argument", "interruptions"),
    [
        ("--grad_accumulation_factor=2", 4),
        ("--ckpt_interval_steps=2", 4),
        ("--fault=Looped", 4),
        ("--validates=False", 3),
        ("--loader={num_workers: 1}", 4),
        ("--loader={num_workers: 1, persistent_workers: True}", 4),
    ],
)
def test_other_sound_recipes(argument, interruptions):
    assert_exact(*RECIPE, argument, interruptions=interruptions)


def test_an_exit_that_is_put_off_past_the_next_interruption():
    assert_exact("--epochs=3", *RECIPE, "--fault=ValidatesOtherWeights", interruptions=3)


@pytest.mark.parametrize(
    ("fault", "failed", "path", "suspect", "remedy"),
    [
        ("ClosureWarmup", "epoch 1", "loss", "ramp.<closure>.calls", "closure"),
        ("ForgetfulCounter", "epoch 1", "the position", None, "epoch counter"),
        ("EarlySave", "a kill", "self.optimizer.param_groups[0]['lr']", None, "last statement"),
    ],
)
def test_more_faults(fault, failed, path, suspect, remedy):
    assert_found(fault, 4, failed, path, suspect, remedy)


def test_the_order_of_a_set_is_not_repeatable():
    assert "difference: the batch," in call("check", *RECIPE, "--fault=SetOrder", status=3).out


def test_lost_state_is_named_before_it_has_an_effect():
    text = call("check", "--epochs=1", *RECIPE, "--fault=LateGlobal").out
    assert "no effect in this short run: STEPS (0, not 3)." in text


@pytest.mark.parametrize(
    ("fault", "error"), [("BrokenResume", "name 'FIRST_EPOCH'"), ("OwnLoop", "status 75")]
)
def test_a_recipe_that_does_not_stop_or_resume(fault, error):
    assert error in call("check", "--epochs=3", *RECIPE, f"--fault={fault}", status=1).out


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--save_folder=elsewhere", "checkpointer in elsewhere cannot be redirected"),
        ("--fault=DeletesByName", "about to change results/log.txt"),
        ("--output_folder=..", "Set TMPDIR"),
        ("--debug", "leave out --debug"),
        ("--fault=NoCheckpointer", "never calls `fit` on a Brain that has a checkpointer"),
        ("--epochs=0", "trains too little"),
    ],
)
def test_more_refusals(argument, cause):
    assert cause in refusal(*RECIPE, argument)


def test_other_keys_can_be_redirected():
    assert_exact("--redirect=save_folder", *RECIPE, "--save_folder=results/save")
    assert "has no `nowhere`" in refusal("--redirect=nowhere", *RECIPE)


def test_a_check_that_is_ended_cleans_up(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "scratch")}
    # torch would keep this in TMPDIR.
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "cache")
    command = [sys.executable, "-m", "lowmem_ckpt", "check", *RECIPE]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as check:
        next(line for line in check.stderr if line.startswith("Resuming"))
        check.send_signal(signal.SIGTERM)
        assert "interrupted" in check.stderr.read()
    assert check.returncode == 130
