"""One trial: start a process that saves, kill it, and resume in another."""

import contextlib
import itertools
import multiprocessing
import random
import signal
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import isolation
from benchmarks.contenders import CHECKPOINTERS
from benchmarks.results import OURS
from benchmarks.soak.check import find_fault
from benchmarks.soak.training import KINDS, Training

_MAX_SAVES_BEFORE = 3


def run_trial(library: str, work_dir: Path, seed: str) -> str | None:
    """Return what was wrong after the kill, if anything."""
    checkpointer_class = CHECKPOINTERS[library].checkpointer_class()
    with tempfile.TemporaryDirectory(dir=work_dir) as name:
        folder = Path(name)
        finished = _save_until_killed(checkpointer_class, folder, seed)
        check = partial(find_fault, checkpointer_class, folder, finished, library == OURS)
        return isolation.call(check)


def _save_until_killed(checkpointer_class: Any, folder: Path, seed: str) -> dict[str, int]:
    """Return the last step of each kind that the process reported as saved."""
    chance = random.Random(f"kill {seed}")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    arguments = checkpointer_class, folder, seed, receiver, sender
    child = context.Process(target=_save_for_ever, args=arguments)
    child.start()
    sender.close()
    reports = []
    with receiver, contextlib.suppress(EOFError):
        try:
            for _ in range(chance.randint(1, _MAX_SAVES_BEFORE)):
                reports.append(receiver.recv())
            # Relative to the longest save so far, to reach every part of one on any disk.
            time.sleep(chance.random() * max(seconds for _, _, seconds in reports))
        finally:
            child.kill()
            child.join()
        while True:
            reports.append(receiver.recv())
    if child.exitcode != -signal.SIGKILL or not reports:
        raise isolation.Failed(f"the saving process ended by itself, with status {child.exitcode}")
    return {kind: step for kind, step, _ in reports}


def _save_for_ever(
    checkpointer_class: Any, folder: Path, seed: str, receiver: Connection, sender: Connection
) -> None:
    receiver.close()  # so that the pipe breaks, and ends this loop, should the parent die
    chance = random.Random(f"kinds {seed}")
    training = Training(checkpointer_class, folder)
    for step in itertools.count(1):
        kind = chance.choice(KINDS)
        started = time.perf_counter()
        training.save(step, kind)
        sender.send((kind, step, time.perf_counter() - started))
