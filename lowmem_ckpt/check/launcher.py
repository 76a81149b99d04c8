"""A process that imports torch and SpeechBrain once, and starts each trial that it is sent."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
from multiprocessing import connection
from typing import Any

import torch

from lowmem_ckpt.check import messages, trial
from lowmem_ckpt.check.messages import PREEMPTED, Ended, Trial
from lowmem_ckpt.torch_versions import accelerator


def main() -> None:
    # A driver does not survive a fork, and neither do the system libraries of macOS.
    can_fork = sys.platform == "linux" and not accelerator()
    if can_fork:
        # The first optimizer imports for seconds.
        torch.optim.SGD([torch.zeros(1)], lr=1).zero_grad()
    gc.freeze()
    gc.enable()
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    while True:
        try:
            wanted: Trial = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        messages.send(wanted.mailbox, Ended(_run(context, wanted)))


def _run(context: Any, wanted: Trial) -> int:
    processes = [
        context.Process(target=trial.run, args=(wanted, variables))
        for variables in _variables_of_ranks(wanted.recipe.ranks)
    ]
    for process in processes:
        process.start()
    running, status = list(processes), 0
    while running and status in (0, PREEMPTED):
        # A child of the recipe can keep a sentinel open.
        connection.wait([process.sentinel for process in running], timeout=0.1)
        for process in [process for process in running if not process.is_alive()]:
            running.remove(process)
            if status in (0, PREEMPTED):
                status = process.exitcode or status
    for process in running:
        process.kill()
        process.join()
    return status


def _variables_of_ranks(count: int) -> list[dict[str, str]]:
    """What `torchrun --standalone` would set."""
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "GROUP_RANK": 0,
        "TORCHELASTIC_RUN_ID": "check",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1),
    }
    return [
        {name: str(value) for name, value in {**shared, "RANK": n, "LOCAL_RANK": n}.items()}
        for n in range(count)
    ]
