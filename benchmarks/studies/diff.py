"""The `diff` command, beside loading both checkpoints with torch."""

import contextlib
import io
import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import isolation, markdown, page_cache, stopwatch
from benchmarks.results import MIB, Measurement, Outcome
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, Verdict
from benchmarks.workloads import TRANSFORMER, WARM_UP, WEIGHTS, Workload
from lowmem_ckpt.cli.main import main

_CASES = {"weights": WEIGHTS, "transformer with AdamW": TRANSFORMER}
_SIDES = ("CKPT+a", "CKPT+b")
_MAX_ROUNDS = 3
# From A to B, the nth tensor grows by n times this share.
_GROWTH = 1e-3


def _ours(folder: Path) -> list[float]:
    """Unless it is named, an optimizer's state would not be read."""
    names = sorted(path.stem for path in (folder / _SIDES[0]).glob("*.ckpt"))
    arguments = ["diff", *(str(folder / side) for side in _SIDES), "--json", "--only", *names]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := main(arguments):
            raise RuntimeError(f"diff ended with status {status}")
    return [row["relative"] for row in json.loads(output.getvalue())["moved"]]


def _load(folder: Path, mmap: bool = False) -> list[Any]:
    return [
        {path.stem: torch.load(path, mmap=mmap) for path in sorted((folder / side).glob("*.ckpt"))}
        for side in _SIDES
    ]


def _script(folder: Path) -> list[float]:
    pairs = zip(*map(_tensors, _load(folder, mmap=True)), strict=True)
    return sorted((float((b - a).norm() / a.norm()) for a, b in pairs), reverse=True)


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    """All but the optimizer's steps."""
    if isinstance(state, dict):
        for value in state.values():
            yield from _tensors(value)
    elif isinstance(state, torch.Tensor) and state.dim():
        yield state


_OURS, _LOAD = "`diff`", "`torch.load` of both, and no comparison"
_CONTENDERS = {_OURS: _ours, _LOAD: _load, "`torch.load(mmap=True)` and norms": _script}


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["lowmem_ckpt.tools.diff"])
    rows, data = [], {}
    verdicts: list[Verdict] = []
    folder, warm_up = work_dir / "save", work_dir / "warm-up"
    isolation.call(partial(_write, WARM_UP, 1, warm_up))
    for case, workload in _CASES.items():
        nbytes, count = isolation.call(partial(_write, workload, settings.scale, folder))
        outcomes = {name: Outcome() for name in _CONTENDERS}
        for _ in range(min(settings.rounds, _MAX_ROUNDS)):
            for name, outcome in outcomes.items():
                measure = partial(_measure, name, folder, warm_up, nbytes, count)
                outcome.rounds.append(isolation.call(measure))
        shutil.rmtree(folder)
        rows.append([f"{case}: {nbytes / MIB:,.0f} MiB", *(o.summary for o in outcomes.values())])
        ours, theirs = outcomes[_OURS], outcomes[_LOAD]
        targets = {
            f"at most {HOST_ALLOWANCE // MIB} MiB": ours.worst("host_peak") <= HOST_ALLOWANCE,
            "faster than loading both": ours.seconds < theirs.seconds,
        }
        figures = f"{ours.summary} against {theirs.summary}"
        verdicts += [
            Verdict.of("diff", f"{case}: {target}", is_met and not ours.problem, figures)
            for target, is_met in targets.items()
        ]
        data[case] = {name: asdict(outcome) for name, outcome in outcomes.items()}
    table = markdown.table(["each checkpoint", *_CONTENDERS], rows)
    return Study(f"## diff\n\n{table}", verdicts, data)


def _write(workload: Workload, scale: float, folder: Path) -> tuple[int, int]:
    """Return the bytes of one checkpoint, and how many tensors have moved."""
    from speechbrain.utils.checkpoints import Checkpointer

    state = workload.source(scale)
    checkpointer = Checkpointer(folder, state.recoverables)
    checkpointer.save_checkpoint(name="a")
    tensors = list(_tensors(state.tensors()))
    for number, tensor in enumerate(tensors, 1):
        tensor.mul_(1 + number * _GROWTH)
    checkpointer.save_checkpoint(name="b")
    page_cache.evict(folder)  # leaves nothing to be written back during a measurement
    return sum(tensor.nbytes for tensor in tensors), len(tensors)


def _measure(name: str, folder: Path, warm_up: Path, nbytes: int, count: int) -> Measurement:
    contender, found = _CONTENDERS[name], list[Any]()
    contender(warm_up)  # So that lazy imports do not count.
    page_cache.warm(folder)
    measurement = stopwatch.measure(lambda: found.extend(contender(folder)), "cpu", 2 * nbytes)
    if name != _LOAD:
        measurement.wrong_values = [
            f"row {row + 1}"
            for row in range(max(count, len(found)))
            if row >= len(found)
            or not math.isclose(found[row], (count - row) * _GROWTH, abs_tol=_GROWTH / 2)
        ]
    return measurement
