"""Signals to a real `torchrun`, and the Slurm script with stand-ins for Slurm's commands."""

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
RECIPE = ["-m", "lowmem_ckpt", "run", train_until_signalled.__file__, "runs/save"]
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> scontrol.log; fi',
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run --local-addr=127.0.0.1 "$@"',
}


@contextlib.contextmanager
def launched(folder, command, **stand_ins):
    (folder / "bin").mkdir()
    for name, body in {**STAND_INS, **stand_ins}.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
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
    }
    with open(folder / "output", "w") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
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


def wait_until_ready(folder, process):
    deadline = time.monotonic() + PATIENCE
    while not (folder / "ready").exists():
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
        "torchrun",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    with launched(folder, [*command, *RECIPE]) as torchrun:
        wait_until_ready(folder, torchrun)
        assert int((folder / "ready").read_text()) == torchrun.pid
        torchrun.terminate()
        torchrun.wait(PATIENCE)
    assert (folder / "runs/save/PREEMPTED").exists(), (folder / "output").read_text()
    assert_resumes_exactly(folder)


def test_the_slurm_script_saves_and_requeues_through_torchrun(folder):
    with launched(folder, ["bash", SCRIPT, *RECIPE]) as job:
        wait_until_ready(folder, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(PATIENCE) == PREEMPTED, (folder / "output").read_text()
    assert requeues(folder) == ["requeue 42"]
    assert "saves no checkpoint" not in (folder / "output").read_text()
    assert_resumes_exactly(folder)


SAVES = 'sleep 0.2; touch "$LOWMEM_CKPT_MARKER"; exit 1'


def answering(action):
    return f"trap '{action}' USR1; touch ready; while :; do sleep 0.02; done"


@pytest.mark.parametrize(
    ("torchrun", "number", "status", "is_requeued"),
    [
        pytest.param("exit 0", None, 0, False, id="finished"),
        pytest.param("exit 3", None, 3, False, id="failed"),
        pytest.param(SAVES, None, PREEMPTED, True, id="only the workers were signalled"),
        pytest.param(answering(SAVES), signal.SIGTERM, PREEMPTED, False, id="cancelled"),
        pytest.param(answering("exit 1"), signal.SIGUSR1, 1, True, id="warned outside fit"),
        pytest.param(answering("exit 0"), signal.SIGUSR1, 0, False, id="finished just in time"),
    ],
)
def test_when_the_slurm_script_requeues(folder, torchrun, number, status, is_requeued):
    Path(folder, "preempted-42").touch()  # Of an earlier start.
    with launched(folder, ["bash", SCRIPT], torchrun=torchrun) as job:
        if number:
            wait_until_ready(folder, job)
            job.send_signal(number)
        assert job.wait(PATIENCE) == status
    assert requeues(folder) == ["requeue 42"] * is_requeued
    assert not (folder / "preempted-42").exists()
