"""`list --recursive` over many experiments, beside a loop over SpeechBrain's checkpointer."""

import json
import math
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from speechbrain import Brain
from speechbrain.dataio.dataloader import SaveableDataLoader
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter

from benchmarks import isolation, markdown, page_cache, values
from benchmarks.contenders import CHECKPOINTERS
from benchmarks.results import OURS, SPEECHBRAIN
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import Verdict
from benchmarks.workloads import TRANSFORMER

MAX_SECONDS = 2
_EXPERIMENTS, _CHECKPOINTS = 100, 10
_STEPS_PER_EPOCH = 500
_MAX_ROUNDS = 3
# A listing reads no tensor data, so only the number of tensors has to be that of a real model.
_NARROWEST = 0
_OTHER_FILES = ("env.log", "hyperparams.yaml", "log.txt", "train_log.txt", "save/train.csv")
_ROOT = Path(__file__).resolve().parents[2]


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(CHECKPOINTERS[OURS].imports)
    count = math.ceil(_EXPERIMENTS * settings.scale)
    rows, data = [], {}
    verdicts: list[Verdict] = []
    for writer in (OURS, SPEECHBRAIN):
        folder, case = work_dir / writer, f"written by {CHECKPOINTERS[writer].label}"
        expected = isolation.call(partial(_write, writer, folder, count))
        wrong, imports_torch = _check(folder, expected)
        times: dict[str, list[float]] = {OURS: [], SPEECHBRAIN: []}
        for _ in range(min(settings.rounds, _MAX_ROUNDS)):
            page_cache.warm(folder)
            started = time.perf_counter()
            _list(folder)
            times[OURS].append(time.perf_counter() - started)
            times[SPEECHBRAIN].append(isolation.call(partial(_loop, folder, len(expected))))
        shutil.rmtree(folder)
        best = min(times[OURS])
        sizes = f"{count:,} of {_CHECKPOINTS}"
        rows.append([case, sizes, *(f"{min(seconds):.2f} s" for seconds in times.values())])
        verdicts += [
            Verdict.of("experiments", f"{case}: {target}", is_met, figures)
            for target, is_met, figures in [
                ("gives each epoch, step and rate", not wrong, f"{len(wrong)} wrong"),
                ("imports no torch", not imports_torch, "it does" if imports_torch else "none"),
                (f"under {MAX_SECONDS} s", best < MAX_SECONDS, f"{best:.2f} s"),
            ]
        ]
        data[writer] = {"seconds": times, "wrong_values": wrong, "imports_torch": imports_torch}
    header = ["checkpoints", "experiments", "`list --recursive`, with Python's start"]
    header += ["SpeechBrain, the meta alone and without its imports"]
    return Study(f"## Many experiments\n\n{markdown.table(header, rows)}", verdicts, data)


def _write(writer: str, folder: Path, count: int) -> dict[str, str]:
    """Return the position of each checkpoint. Its meta does not tell it, as in most recipes."""
    first = folder / "model-0" / "1234"
    state, counter = TRANSFORMER.source(_NARROWEST), EpochCounter(_CHECKPOINTS)
    assert state.optimizer
    recoverables = {
        **state.recoverables,
        "counter": counter,
        "normalizer": torch.nn.BatchNorm1d(80),
        "scheduler": NewBobScheduler(initial_value=1.0),
        "dataloader-TRAIN": SaveableDataLoader([0]),
    }
    checkpointer = CHECKPOINTERS[writer].checkpointer_class()(first / "save", recoverables)
    brain = Brain({"model": state.model}, checkpointer=checkpointer, run_opts={"device": "cpu"})
    positions = {}
    for epoch in counter:
        brain.optimizer_step = epoch * _STEPS_PER_EPOCH
        state.optimizer.param_groups[0]["lr"] = rate = 1e-3 / epoch
        saved = checkpointer.save_checkpoint({"loss": 1 / epoch, "WER": 100 / (epoch + 2)})
        positions[saved.path.name] = repr((epoch, brain.optimizer_step, rate))
    for name in _OTHER_FILES:
        (first / name).write_text("text\n")
    for number in range(1, count):
        shutil.copytree(first, folder / f"model-{number}" / first.name)
    page_cache.evict(folder)  # leaves nothing to be written back during a measurement
    saves = folder.glob("*/*/save")
    return {str(save / name): found for save in saves for name, found in positions.items()}


def _list(folder: Path, *options: str, flags: tuple[str, ...] = ()) -> tuple[str, str]:
    command = [sys.executable, *flags, "-m", "lowmem_ckpt", "list", str(folder), "--recursive"]
    process = subprocess.run([*command, *options], cwd=_ROOT, capture_output=True, text=True)
    if process.returncode:
        raise isolation.Failed(f"list ended with status {process.returncode}")
    return process.stdout, process.stderr


def _check(folder: Path, expected: dict[str, str]) -> tuple[list[str], bool]:
    """Return the checkpoints that are listed wrongly, and whether torch is imported."""
    output, imports = _list(folder, "--json", flags=("-X", "importtime"))
    found = {
        row["path"]: repr((row["epoch"], row["step"], row["learning_rate"]))
        for row in json.loads(output)
    }
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    return values.differences(expected, found), "torch" in modules


def _loop(folder: Path, count: int) -> float:
    started = time.perf_counter()
    found = [c for save in folder.glob("*/*/save") for c in Checkpointer(save).list_checkpoints()]
    seconds = time.perf_counter() - started
    if len(found) != count:
        raise RuntimeError(f"SpeechBrain lists {len(found)} of {count} checkpoints")
    return seconds
