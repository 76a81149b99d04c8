"""The system calls of one resume, counted by strace, beside SpeechBrain's."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from benchmarks import isolation, markdown
from benchmarks.results import OURS, SPEECHBRAIN, Skipped
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import MET, MISSED, Verdict

_COUNTS = (1, 50, 500)
_MAX_RATIO = 1.5
_PR_SET_PTRACER = 0x59616D61
_MARK = "/lowmem_ckpt-benchmark-mark"
# One line for each call. A call that another thread cuts into has a second, which starts with "<".
_CALL = re.compile(r"^\d+ +\w+\(", re.MULTILINE)


def run(settings: Settings, work_dir: Path) -> Study:
    if not shutil.which("strace"):
        raise Skipped("strace is not installed")
    counts = sorted({max(1, round(count * min(1, settings.scale))) for count in _COUNTS})
    trace = work_dir / "trace"
    isolation.preload(["lowmem_ckpt.dropin.checkpointer"])
    isolation.call(partial(_save, work_dir, counts))
    isolation.call(partial(_resume_between_marks, work_dir, counts, trace))
    # Each part ends with the start of a mark's own call.
    found = [len(_CALL.findall(part)) - 1 for part in trace.read_text().split(_MARK)[1::2]]
    data = {n: {OURS: found[2 * at], SPEECHBRAIN: found[2 * at + 1]} for at, n in enumerate(counts)}
    rows, verdicts = [], []
    for count, calls in data.items():
        ratio = calls[OURS] / calls[SPEECHBRAIN]
        rows.append([f"{count:,}", f"{calls[OURS]:,}", f"{calls[SPEECHBRAIN]:,}", f"{ratio:.2f}x"])
        target = f"{count:,} in the folder: at most {_MAX_RATIO}x SpeechBrain's calls"
        status = MET if ratio <= _MAX_RATIO else MISSED
        verdicts.append(Verdict("system_calls", target, status, f"{ratio:.2f}x"))
    header = ["checkpoints in the folder", "lowmem_ckpt", "SpeechBrain", "ratio"]
    text = f"## System calls of a resume\n\n{markdown.table(header, rows)}"
    return Study(text, verdicts, {str(count): calls for count, calls in data.items()})


def _checkpointer(name: str, work_dir: Path, count: int) -> Checkpointer:
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(128)).sum().backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    kind = lowmem_ckpt.Checkpointer if name == OURS else Checkpointer
    return kind(work_dir / f"{name}-{count}", {**objects, "counter": EpochCounter(9)})


def _save(work_dir: Path, counts: list[int]) -> None:
    for count in counts:
        for name in (OURS, SPEECHBRAIN):
            checkpointer = _checkpointer(name, work_dir, count)
            for _ in range(count):
                checkpointer.save_checkpoint()


def _resume_between_marks(work_dir: Path, counts: list[int], trace: Path) -> None:
    with _traced(trace):
        for count in counts:
            for name in (OURS, SPEECHBRAIN):
                # The first resume imports what it needs.
                _checkpointer(name, work_dir, counts[0]).recover_if_possible()
                checkpointer = _checkpointer(name, work_dir, count)
                os.access(_MARK, os.F_OK)
                checkpointer.recover_if_possible()
                os.access(_MARK, os.F_OK)


@contextlib.contextmanager
def _traced(trace: Path) -> Iterator[None]:
    """Attach strace to this process. Tracing a new one would take ten seconds for its imports."""
    # Where Yama is on, as on Ubuntu, a process has to allow its own child to trace it.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getpid()), 0, 0, 0)
    command = ["strace", "-f", "-o", str(trace), "-p", str(os.getpid())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            assert strace.stderr
            if "attached" not in strace.stderr.readline():
                raise Skipped("strace cannot trace here")
            yield
        finally:
            strace.terminate()
            strace.communicate()
