import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from speechbrain.utils import checkpoints

import lowmem_ckpt
from benchmarks.buckets.soak import count_lost
from benchmarks.soak.check import LEFTOVERS, LOST, MIXED, NOTHING, find_fault
from benchmarks.soak.training import NAMED, TIMESTAMPED, Training

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")

WITH_A_FAULT_IN_THE_SECOND_RUN = """
import lowmem_ckpt
from benchmarks.soak.__main__ import main

print("status", main())
lowmem_ckpt.Checkpointer.load_checkpoint = lambda self, checkpoint: None
print("status", main())
"""


class Run:
    """A folder with the named checkpoint of step 1 and the timestamped one of step 2."""

    def __init__(self, checkpointer_class, folder):
        self.checkpointer_class, self.folder = checkpointer_class, folder
        training = Training(checkpointer_class, folder)
        training.save(1, NAMED)
        training.save(2, TIMESTAMPED)
        self.newer, self.older = (c.path for c in training.checkpointer.find_checkpoints())

    def fault(self):
        finished = {NAMED: 1, TIMESTAMPED: 2}
        return find_fault(self.checkpointer_class, self.folder, finished, must_tidy=True)


@pytest.fixture(params=[lowmem_ckpt, checkpoints], ids=["lowmem_ckpt", "speechbrain"])
def run(request, tmp_path):
    threads = torch.get_num_threads()
    yield Run(request.param.Checkpointer, tmp_path)
    torch.set_num_threads(threads)


def test_a_whole_folder_passes(run):
    assert run.fault() is None


@pytest.mark.parametrize("name", ["model", "optimizer", "counter", "notes"])
def test_a_file_of_another_save_is_a_mixture(run, name):
    shutil.copy(run.older / f"{name}.ckpt", run.newer)
    assert run.fault() == MIXED


def test_a_hooks_file_that_is_cut_short_is_a_mixture(run):
    (run.newer / "notes.ckpt").write_text("2\n2\n")
    assert run.fault() == MIXED


def test_an_empty_folder_resumes_nothing(run):
    shutil.rmtree(run.older)
    shutil.rmtree(run.newer)
    assert run.fault() == NOTHING


def test_a_resume_that_raises_resumes_nothing(run):
    for checkpoint in run.older, run.newer:
        (checkpoint / "model.ckpt").write_bytes(b"")
    assert run.fault() == NOTHING


@pytest.mark.parametrize("which", ["older", "newer"])
def test_a_finished_checkpoint_must_be_there(run, which):
    shutil.rmtree(getattr(run, which))
    assert run.fault() == LOST


def test_a_finished_checkpoint_that_is_not_resumed_must_be_whole_too(run):
    shutil.copy(run.newer / "model.ckpt", run.older)
    assert run.fault() == LOST


def test_anything_but_checkpoints_is_a_leftover(run):
    (run.folder / ".stray").touch()
    assert run.fault() == LEFTOVERS


def test_the_command_kills_counts_and_fails_with_lowmem_ckpt(tmp_path):
    options = "--kills", "2", "--work-dir", tmp_path
    process = subprocess.run(
        [sys.executable, "-c", WITH_A_FAULT_IN_THE_SECOND_RUN, *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    lines = [s for s in process.stdout.splitlines() if s.startswith(("| lowmem_ckpt", "status"))]
    assert lines == [
        "| lowmem_ckpt | 2 | 0 | 0 | 0 | 0 | 0 |",
        "status 0",
        "| lowmem_ckpt | 2 | 2 | 2 | 0 | 0 | 0 |",
        "status 1",
    ], process.stderr
    assert "| SpeechBrain | 2 |" in process.stdout
    assert not any(tmp_path.iterdir())


def test_the_soak_of_the_mirror_counts_a_checkpoint_that_nothing_outdoes():
    best, latest = {"unixtime": 1, "loss": 1}, {"unixtime": 3, "loss": 5}
    acknowledged = [best, {"unixtime": 2, "loss": 9}, latest, named := {"unixtime": 2}]
    assert count_lost(acknowledged, [best, latest, named]) == 0
    assert (
        count_lost(acknowledged, [latest, named]) == count_lost(acknowledged, [best, latest]) == 1
    )
