"""The Slurm script on a real Slurm, with the `torchrun` beside this Python. See docs/slurm.md."""

import os
import sys
from pathlib import Path

import pytest

from tests.brain import train_until_signalled
from tests.slurm import worker
from tests.slurm.cluster import isolate, running, wait_until
from tests.support import ROOT

SCRIPT = ROOT / "recipes/slurm/requeue.sbatch"
ONE_RUN, STOPPED = ["started", "finished"], ["started", "saving", "saved"]
# Longer than torchrun waits by itself.
SLOW_SAVE = 35
STRAIGHT = """
import lowmem_ckpt, torch
lowmem_ckpt.install()
from tests.brain.train_until_signalled import train
torch.distributed.init_process_group("gloo")
train("whole", workers=1)
"""


@pytest.fixture(scope="module", params=["linuxproc", "pgid"])
def cluster(request):
    isolate()
    with running(request.param) as cluster:
        yield cluster


class Job:
    def __init__(self, cluster, folder, *options, arguments=(worker.__file__, 2), **env):
        self.cluster, self.folder = cluster, folder
        self.id = cluster.run(
            *("sbatch", "--parsable", "--output=output", *options, SCRIPT, *arguments),
            cwd=folder,
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            GLOO_SOCKET_IFNAME="lo",
            **env,
        )

    def events(self, task=0):
        file = self.folder / f"events-{task}"
        return file.read_text().split() if file.exists() else []

    def output(self):
        return (self.folder / "output").read_text()

    def wait_for(self, event, count=1, task=0):
        def has_come():
            has_ended = not self.cluster.run("squeue", "--noheader", f"--jobs={self.id}")
            found = self.events(task).count(event) >= count
            assert found or not has_ended, self.output()
            return found

        wait_until(has_come, self.output)

    def end(self):
        """Return its state and how often it was requeued, once it has left the queue."""
        wait_until(lambda: not self.cluster.run("squeue", "-h", f"--jobs={self.id}"), self.output)
        assert not list(self.folder.glob("preempted-*"))
        shown = self.cluster.show(self.id)
        return shown["JobState"], int(shown["Restarts"])

    def finish(self, status=0):
        (self.folder / "finish.new").write_text(str(status))
        (self.folder / "finish.new").rename(self.folder / "finish")
        return self.end()

    def warn(self, task=""):
        self.cluster.run("scancel", "--batch", "--signal=USR1", f"{self.id}{task}")


@pytest.fixture
def submit(cluster, tmp_path):
    yield lambda *options, **others: Job(cluster, tmp_path, *options, **others)
    cluster.drain()


def test_the_time_limit_requeues_again_and_again(submit):
    # With the script's own 300 s, the warning comes within a minute or so.
    job = submit("--time=7")
    job.wait_for("started", 3)
    assert job.finish() == ("COMPLETED", 2)
    assert job.events() == STOPPED * 2 + ONE_RUN


@pytest.mark.parametrize("how", [[], ["--full", "--signal=TERM"]], ids=["plain", "full"])
def test_scancel_saves_and_does_not_requeue(cluster, submit, how):
    job = submit(arguments=(worker.__file__, 2 if how else SLOW_SAVE))
    job.wait_for("started")
    cluster.run("scancel", *how, job.id)
    assert job.end() == ("FAILED" if how else "CANCELLED", 0)
    assert job.events() == STOPPED, job.output()


def test_scancel_during_the_save_is_final(cluster, submit):
    job = submit(arguments=(worker.__file__, 5))
    job.wait_for("started")
    job.warn()
    job.wait_for("saving")
    cluster.run("scancel", job.id)
    assert job.end() == ("CANCELLED", 0)
    assert job.events() == STOPPED, job.output()


def test_scontrol_requeue_saves_first(cluster, submit):
    job = submit()
    job.wait_for("started")
    cluster.run("scontrol", "requeue", job.id)
    job.wait_for("started", 2)
    assert job.finish() == ("COMPLETED", 1)
    assert job.events() == STOPPED + ONE_RUN, job.output()


@pytest.mark.parametrize(
    ("partition", "is_in_fit"), [("plain", True), ("graceful", True), ("graceful", False)]
)
def test_preemption(cluster, submit, tmp_path, partition, is_in_fit):
    if not is_in_fit:
        (tmp_path / "outside-fit").touch()
    job = submit(f"--partition={partition}")
    job.wait_for("started")
    urgent = "--partition=urgent", "--nodes=2", "--cpus-per-task=4", "--wrap=true"
    cluster.run("sbatch", *urgent, cwd=tmp_path)
    job.wait_for("started", 2)
    assert job.finish() == ("COMPLETED", 1)
    assert job.events() == (STOPPED if is_in_fit else ["started"]) + ONE_RUN, job.output()


def test_a_task_of_an_array_requeues_only_itself(cluster, submit):
    job = submit("--array=0-1")
    for task in (0, 1):
        job.wait_for("started", task=task)
    assert cluster.show(f"{job.id}_1")["JobId"] == job.id
    job.warn("_1")
    job.wait_for("started", 2, task=1)
    job.finish()
    assert (job.events(0), job.events(1)) == (ONE_RUN, STOPPED + ONE_RUN)


def test_a_save_that_takes_too_long_is_ended_and_requeued(submit):
    job = submit(arguments=(worker.__file__, 1000), SECONDS_TO_SAVE="2")
    job.wait_for("started")
    job.warn()
    job.wait_for("started", 2)
    assert job.finish() == ("COMPLETED", 1)
    assert job.events() == ["started", "saving", *ONE_RUN]


def test_a_failure_is_not_requeued(submit):
    job = submit()
    job.wait_for("started")
    assert job.finish(3) == ("FAILED", 0)


def test_the_workers_get_the_cpus_and_the_environment(submit, tmp_path):
    report = 'scontrol show step "$SLURM_JOB_ID.0" > step; echo "$LOWMEM_CKPT_MARKER" > marker'
    job = submit(
        "--cpus-per-task=3",
        "--export=PATH,SLURM_CONF",
        arguments=("--no-python", "sh", "-c", report + '; echo "$SLURM_CPUS_PER_TASK" > cpus'),
    )
    assert job.end() == ("COMPLETED", 0), job.output()
    assert " CPUs=3 " in (tmp_path / "step").read_text()
    assert (tmp_path / "cpus").read_text() == "3\n"
    assert (tmp_path / "marker").read_text() == f"{tmp_path}/preempted-{job.id}\n"


def test_a_recipe_on_two_nodes_ends_as_if_never_stopped(submit, tmp_path):
    recipe = "-m", "lowmem_ckpt", "run", train_until_signalled.__file__, "stopped"
    job = submit("--nodes=2", arguments=recipe)
    wait_until((tmp_path / "ready").exists, job.output)
    job.warn()
    assert job.end() == ("COMPLETED", 1), job.output()
    assert "Preempted in epoch 2" in job.output()
    (tmp_path / "straight.py").write_text(STRAIGHT)
    assert submit("--nodes=2", arguments=("straight.py",)).end() == ("COMPLETED", 0), job.output()
    stopped, whole = (max(tmp_path.glob(f"{run}/CKPT*")) for run in ("stopped", "whole"))
    for name in ("model.ckpt", "optimizer.ckpt"):
        assert (stopped / name).read_bytes() == (whole / name).read_bytes()
