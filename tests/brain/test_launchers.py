"""Signals to a real `torchrun`, and the Slurm script with stand-ins for Slurm's commands.

tests/slurm/check.py runs the script on a real Slurm.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import lowmem_ckpt
from tests.brain import train_until_signalled
from tests.brain.runs import PREEMPTED
from tests.sharded.ranks import LOOPBACK, PATIENCE, on_ranks
from tests.support import ROOT

SCRIPT = ROOT / "recipes/slurm/requeue.sbatch"
LOCAL = "--local-addr=127.0.0.1"
RECIPE = [LOCAL, "-m", "lowmem_ckpt", "run", train_until_signalled.__file__, "runs/save"]
REQUEUE = "requeue Incomplete 42"
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> scontrol.log; fi',
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
}


@contextlib.contextmanager
def launched(folder, command, variables=None, **stand_ins):
    (folder / "bin").mkdir()
    for name, body in {**STAND_INS, **stand_ins}.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    # The script reads only the first line.
    (folder / "bin/torchrun").write_text(f"#!{sys.executable}\n")
    (folder / "bin/torchrun").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {
        **os.environ,
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "OMP_NUM_THREADS": "1",
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NODELIST": "node",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_SUBMIT_DIR": str(folder),
        "PROCESSES_PER_NODE": "2",
        "RENDEZVOUS_PORT": str(port),
        **(variables or {}),
    }
    with open(folder / "output", "w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(PATIENCE)


@pytest.fixture
def folder(tmp_path_factory, tmp_path):
    """Only checkpoints go to `tmp_path`, since programs may be barred from running there."""
    folder = tmp_path_factory.mktemp("a job")
    (folder / "runs").symlink_to(tmp_path)
    return folder


def wait_until_ready(folder, process, sign="ready"):
    deadline = time.monotonic() + PATIENCE
    while not (folder / sign).exists():
        assert process.poll() is None, (folder / "output").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def requeues(folder):
    log = folder / "scontrol.log"
    return log.read_text().splitlines() if log.exists() else []


def assert_resumes_exactly(folder):
    (preempted,) = [
        c
        for c in lowmem_ckpt.Checkpointer(folder / "runs/save").list_checkpoints()
        if "epoch" in c.meta
    ]
    assert "optimizer_step: 5" in preempted.paramfiles["brain"].read_text()
    for expected, resumed in on_ranks(2, train_whole_and_resume, folder):
        assert resumed == expected


def train_whole_and_resume(folder):
    expected = train_until_signalled.train(folder / "runs/whole")
    with lowmem_ckpt.install():
        return expected, train_until_signalled.train(folder / "runs/save", seed=7)


def test_sigterm_to_torchrun(folder):
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    with launched(folder, [*command, *RECIPE]) as torchrun:
        wait_until_ready(folder, torchrun)
        torchrun.terminate()
        torchrun.wait(PATIENCE)
    assert (folder / "runs/save/PREEMPTED").exists(), (folder / "output").read_text()
    assert_resumes_exactly(folder)


def test_the_slurm_script_saves_and_requeues_through_torchrun(folder):
    with launched(folder, ["bash", SCRIPT, *RECIPE]) as job:
        wait_until_ready(folder, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(PATIENCE) == PREEMPTED, (folder / "output").read_text()
    assert requeues(folder) == [REQUEUE]
    assert "saves no checkpoint" not in (folder / "output").read_text()
    assert_resumes_exactly(folder)


SAVES = 'sleep 0.2; touch "$LOWMEM_CKPT_MARKER"; exit 1'


def answering(action):
    return f"trap '{action}' USR1; touch ready; while :; do sleep 0.02; done"


@pytest.mark.parametrize(
    ("srun", "number", "status", "is_requeued"),
    [
        pytest.param("exit 0", None, 0, False, id="finished"),
        pytest.param("exit 3", None, 3, False, id="failed"),
        pytest.param(SAVES, None, PREEMPTED, True, id="only the workers were signalled"),
        pytest.param(answering(SAVES), signal.SIGTERM, PREEMPTED, False, id="cancelled"),
        pytest.param(answering("exit 1"), signal.SIGUSR1, 1, True, id="warned outside fit"),
        pytest.param("exit 143", None, 143, True, id="preempted outside fit"),
        pytest.param(answering("exit 0"), signal.SIGUSR1, 0, False, id="finished just in time"),
    ],
)
def test_when_the_slurm_script_requeues(folder, srun, number, status, is_requeued):
    Path(folder, "preempted-42").touch()  # Of an earlier start.
    with launched(folder, ["bash", SCRIPT], srun=srun) as job:
        if number:
            wait_until_ready(folder, job)
            job.send_signal(number)
        assert job.wait(PATIENCE) == status
    assert requeues(folder) == [REQUEUE] * is_requeued
    assert not (folder / "preempted-42").exists()


def test_sigterm_to_the_scripts_process_group_spares_srun(folder):
    with launched(folder, ["bash", SCRIPT], srun=answering(SAVES)) as job:
        wait_until_ready(folder, job)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(PATIENCE) == PREEMPTED


def test_a_task_of_an_array_passes_on_its_cpus_and_requeues_only_itself(folder):
    task = {"SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "0", "SLURM_CPUS_PER_TASK": "6"}
    srun = f'echo "$SRUN_CPUS_PER_TASK"; {SAVES}'
    with launched(folder, ["bash", SCRIPT], task, srun=srun) as job:
        assert job.wait(PATIENCE) == PREEMPTED
    assert (requeues(folder), (folder / "output").read_text()) == ([f"{REQUEUE}_0"], "6\n")


@pytest.mark.parametrize(("needed", "allowed", "status"), [(0.5, 100, PREEMPTED), (20, 1, 138)])
def test_torchrun_waits_as_long_as_it_is_told_through_any_signals(folder, needed, allowed, status):
    (folder / "torch.py").write_text("raise SystemExit('This file of the recipe hides a module.')")
    command = ["bash", SCRIPT, LOCAL, "--no-python", "sh", "-c", worker_that_needs(needed)]
    variables = {"SECONDS_TO_SAVE": str(allowed), "PROCESSES_PER_NODE": "1"}
    with launched(folder, command, variables) as job:
        wait_until_ready(folder, job)
        job.send_signal(signal.SIGUSR1)
        wait_until_ready(folder, job, "saving")
        for number in (signal.SIGTERM, signal.SIGUSR1) * 3:
            os.kill(int((folder / "saving").read_text()), number)
            time.sleep(0.01)
        assert job.wait(PATIENCE) == status, (folder / "output").read_text()
    assert requeues(folder) == [REQUEUE]


def worker_that_needs(seconds):
    """It writes the id of torchrun to `saving`. Like `fit`, it ignores further signals."""
    save = f'trap "" TERM USR1; echo $PPID > pid; mv pid saving; sleep {seconds}; {SAVES}'
    # torchrun listens once it has started its workers.
    return f"sleep 0.3; {answering(save)}"


def test_seconds_to_save_must_be_a_number(folder):
    with launched(folder, ["bash", SCRIPT], {"SECONDS_TO_SAVE": "5m"}) as job:
        assert job.wait(PATIENCE) == 2
    assert "SECONDS_TO_SAVE must be a whole number" in (folder / "output").read_text()
