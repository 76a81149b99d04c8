"""The FSDP2 recipe, with a tiny model. As a script, this runs it with a worker that is killed."""

import itertools
import os
import re
import runpy
import shutil
import signal
import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lowmem_ckpt import Checkpointer
from tests.sharded.agents import torchrun
from tests.sharded.ranks import PATIENCE, started
from tests.support import ROOT, assert_same

RECIPE = ROOT / "recipes/fsdp2"
# An epoch has 6 steps on two ranks. This is in the second, and a step after a checkpoint.
FATAL_STEP = 9


def arguments(folder, epochs=2):
    return [
        *(str(RECIPE / "hparams.yaml"), f"--output_folder={folder}", "--device=cpu"),
        *(f"--number_of_epochs={epochs}", "--batch_size=2", "--ckpt_interval_steps=2", "--lr=0.01"),
        *("--d_model=16", "--num_layers=2", "--melodies_per_split={train: 24, valid: 8}"),
        *("--noise_level=0.5", "--noprogressbar"),
    ]


def logged(folder):
    """The epoch and the two losses of each line."""
    lines = (folder / "train_log.txt").read_text().splitlines()
    return [[float(value) for value in re.findall(r": ([^ ,]+)", line)] for line in lines]


def last_state(folder, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    checkpoint, state = Checkpointer(folder / "save").find_checkpoint(max_key="epoch"), {}
    for name in ("model", "optimizer"):
        dcp_to_torch_save(checkpoint.paramfiles[name], tmp_path / "whole.pt")
        state[name] = torch.load(tmp_path / "whole.pt")
    return state


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    assert torchrun([2], RECIPE / "train.py", *arguments(folder)) == [0]
    return folder


def test_a_killed_worker_is_restarted_and_the_run_ends_the_same(uninterrupted, tmp_path):
    folder = tmp_path / "run"
    assert torchrun([2], __file__, *arguments(folder), restarts=1) == [0]
    assert "Loading a checkpoint from" in (folder / "log.txt").read_text()
    assert logged(folder) == logged(uninterrupted)
    assert_same(last_state(folder, tmp_path), last_state(uninterrupted, tmp_path))


def run_recipe(args):
    sys.argv = ["train.py", *args]
    runpy.run_path(str(RECIPE / "train.py"), run_name="__main__")


def test_it_goes_on_with_three_ranks_on_two_nodes_and_then_unsharded(uninterrupted, tmp_path):
    folder = shutil.copytree(uninterrupted, tmp_path / "run")
    assert torchrun([2, 1], RECIPE / "train.py", *arguments(folder, epochs=3)) == [0, 0]
    with started(run_recipe, arguments(folder, epochs=4)) as process:
        process.join(PATIENCE)
        assert process.exitcode == 0
    epochs, losses, _ = zip(*logged(folder), strict=True)
    assert epochs == (1, 2, 3, 4)
    assert max(losses[2:]) < losses[1] < losses[0]


ONE_NODE_FAILS = """
import os, pathlib, runpy, signal, sys
import torch

runpy.run_path(sys.argv[1])["join_ranks"](torch.device("cpu"))
failed = pathlib.Path(__file__).with_name("failed")
is_first = not failed.exists()
torch.distributed.barrier()
if is_first and os.environ["RANK"] == "1":
    failed.touch()
    sys.exit(1)
if is_first:
    signal.pause()  # As under NCCL, which does not notice.
failed.with_name("restarts-" + os.environ["TORCHELASTIC_RESTART_COUNT"]).touch()
"""


def test_nodes_meet_again_though_they_count_restarts_differently(tmp_path):
    (script := tmp_path / "script.py").write_text(ONE_NODE_FAILS)
    assert torchrun([1, 1], script, RECIPE / "train.py", restarts=1) == [0, 0]
    assert {path.name for path in tmp_path.glob("restarts-*")} == {"restarts-0", "restarts-1"}


if __name__ == "__main__":
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        steps = itertools.count(1)
        register_optimizer_step_post_hook(
            lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == FATAL_STEP else None
        )
    run_recipe(sys.argv[1:])
