"""A folder of many small checkpoints, and one timed and checked listing. Both run in a child."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from speechbrain.nnet.schedulers import NewBobScheduler, NoamScheduler
from speechbrain.utils.checkpoints import Checkpoint
from speechbrain.utils.epoch_loop import EpochCounter

from benchmarks import page_cache, stopwatch, values
from benchmarks.contenders import SpeechBrain
from benchmarks.results import Measurement
from benchmarks.workloads import TINY


def write(writer: type[SpeechBrain], folder: Path, count: int) -> dict[str, str]:
    """Save `count` checkpoints, and return what a listing must find."""
    checkpointer = writer.checkpointer_class()(folder, _recoverables())
    metas = ({"epoch": n, "loss": 1 / n, "WER": 100 / (n + 2)} for n in range(1, count + 1))
    expected = _summary(map(checkpointer.save_checkpoint, metas))
    page_cache.evict(folder)  # leaves nothing to be written back during a measurement
    return expected


def measure_listing(
    contender: type[SpeechBrain], folder: Path, expected: dict[str, str], warm_up: Path
) -> Measurement:
    # Another folder first, so that lazy imports don't count and nothing can be remembered.
    contender.checkpointer_class()(warm_up, _recoverables()).list_checkpoints()
    checkpointer = contender.checkpointer_class()(folder, _recoverables())
    page_cache.warm(folder)
    found: list[Checkpoint] = []
    measurement = stopwatch.measure(lambda: found.extend(checkpointer.list_checkpoints()), "cpu", 0)
    measurement.wrong_values = values.differences(expected, _summary(found))
    return measurement


def _recoverables() -> dict[str, Any]:
    """With `CKPT.yaml` these make seven files, of the kinds that a recipe saves."""
    return {
        **TINY.source(1).recoverables,
        "normalizer": torch.nn.BatchNorm1d(80),
        "scheduler": NewBobScheduler(initial_value=1.0),
        "warm_up": NoamScheduler(lr_initial=1.0, n_warmup_steps=1000),
        "counter": EpochCounter(limit=1),
    }


def _summary(checkpoints: Iterable[Checkpoint]) -> dict[str, str]:
    return {c.path.name: f"{sorted(c.meta.items())} {sorted(c.paramfiles)}" for c in checkpoints}
