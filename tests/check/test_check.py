"""`lowmem-ckpt check`, on a recipe with planted faults. `sweep.py` has more cases."""

import socket

import pytest

from tests.check.support import RECIPE, assert_found, files_of, refusal
from tests.cli.commands import call, fails


def test_a_sound_recipe_is_exact_and_its_mirror_gets_no_request():
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        mirror = ["--mirror=s3://bucket/run", f"--storage_options={{endpoint: '{endpoint}'}}"]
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
    assert verdict.startswith("Exact: ") and "12 batches in 4 epochs" in verdict
    assert outcome.err.count("Resuming") == 4


def test_the_demo_is_exact():
    sizes = ["--dnn_neurons=8", "--batch_size=2", "--tones_per_split={train: 8, valid: 4, test: 2}"]
    report = call("check", "--epochs=1", "--json", *files_of("recipes/demo"), *sizes).json
    assert (report["verdict"], report["batches"], len(report["survived"])) == ("exact", 3, 2)


@pytest.mark.parametrize(
    ("fault", "path", "suspect", "remedy"),
    [
        ("UnsavedModule", "modules.head.weight", None, 'add_recoverable("head"'),
        ("GlobalWarmup", "loss", "STEPS", "global"),
        ("UnsavedOptimizer", "self.optimizer.state[", None, "holds `self.optimizer`"),
        ("WrongLoaderHook", "the batch", None, "load hook"),
    ],
)
def test_a_wrong_resume_is_named(fault, path, suspect, remedy):
    assert_found(fault, 1, "training batch 2", path, suspect, remedy)


def test_a_recipe_that_is_not_repeatable_is_told_apart():
    text = call("check", "--epochs=1", *RECIPE, "--fault=ClockSeed", status=3).out
    assert text.startswith("Not repeatable") and "self.noise" in text and "Seed every" in text


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--save_folder=results/save", "checkpointer in results/save cannot be redirected"),
        ("--fault=MovedCheckpointer", "checkpointer in elsewhere cannot be redirected"),
        ("--fault=ForeignCheckpointer", "of class object, which cannot be redirected"),
        ("--train_log=results/log.txt", "about to change results/log.txt"),
        ("--fault=SavesByName", "about to change results/first.pt"),
        ("--fault=Broken", "no interruption: ValueError: no such feature ("),
    ],
)
def test_what_cannot_be_checked_is_refused(argument, cause):
    assert cause in refusal(*RECIPE, argument)


def test_misuse():
    assert "name the script and then its YAML" in fails("check", RECIPE[0])
    assert "nowhere.yaml does not exist" in fails("check", RECIPE[0], "nowhere.yaml")
    assert "2 or more" in fails("check", "--steps=1", *RECIPE)
