"""How much host memory each tensor adds to a load or a save: the slope between two counts."""

import gc
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import lowmem_ckpt
from benchmarks import isolation, markdown, stopwatch, values
from benchmarks.results import FORMATS, MIB, Measurement
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import MET, MISSED, Verdict
from benchmarks.workloads import State, adamw, add_state

MAX_BYTES = 1024
_COUNTS = (12_000, 100_000)
# torch's `load_state_dict` takes time in proportion to a module's children times its keys.
_CHILDREN = 10
# So few that the buffers, which fill with the data, add next to nothing.
_ELEMENTS = 4


@dataclass(frozen=True)
class _Case:
    label: str
    has_optimizer: bool
    saves: bool = False
    fresh: bool = False

    @property
    def tensors_in_layer(self) -> int:
        """It has two parameters, and AdamW has three tensors for each of those."""
        return 8 if self.has_optimizer else 2


# Each save writes the files for the loads after it. The weights alone are the harder case, since
# all their tensors are in one recoverable.
_CASES = (
    _Case("save of weights", has_optimizer=False, saves=True),
    _Case("reload of weights", has_optimizer=False),
    _Case("save with AdamW", has_optimizer=True, saves=True),
    _Case("reload with AdamW", has_optimizer=True),
    _Case("resume with AdamW", has_optimizer=True, fresh=True),
)


@dataclass(frozen=True)
class Point:
    tensors: int
    measurement: Measurement
    # What it takes to hold the state that a fresh optimizer lacks, with no checkpointer.
    missing_bytes: int = 0

    @property
    def extra(self) -> int:
        return self.measurement.host_peak - self.missing_bytes


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["lowmem_ckpt.dropin.checkpointer"])
    points: dict[tuple[_Case, str], list[Point]] = {(c, f): [] for c in _CASES for f in FORMATS}
    for (case, format), found in points.items():
        for count in _COUNTS:
            layers = math.ceil(count * settings.scale / case.tensors_in_layer)
            folder = work_dir / f"{format}-{count}-{case.has_optimizer}"
            measurement = isolation.call(partial(_measure, case, layers, format, folder))
            missing = isolation.call(partial(_missing_bytes, layers)) if case.fresh else 0
            found.append(Point(layers * case.tensors_in_layer, measurement, missing))
    rows = [
        (
            case.label,
            format,
            *(f"{point.extra / MIB:,.1f} MiB for {point.tensors:,}" for point in found),
            f"{_slope(*found):,.0f} bytes",
        )
        for (case, format), found in points.items()
    ]
    header = ("case", "format", "few tensors", "many tensors", "for each further tensor")
    text = (
        "## Host memory for each tensor\n\nThe rise of the resident peak. For a resume, it is "
        "what goes beyond the missing state. Saves have no target.\n\n"
    )
    verdicts = [
        verdict(f"{c.label}, {f}", *found) for (c, f), found in points.items() if not c.saves
    ]
    data = {f"{c.label}, {f}": list(map(asdict, found)) for (c, f), found in points.items()}
    return Study(text + markdown.table(header, rows, text_columns=2), verdicts, data)


def verdict(label: str, few: Point, many: Point) -> Verdict:
    slope = _slope(few, many)
    wrong = few.measurement.wrong_values + many.measurement.wrong_values
    figures = f"WRONG VALUES in {wrong[0]}" if wrong else f"{slope:,.0f} bytes"
    status = MET if slope <= MAX_BYTES and not wrong else MISSED
    return Verdict("per_tensor", f"{label}: at most {MAX_BYTES:,} bytes a tensor", status, figures)


def _slope(few: Point, many: Point) -> float:
    return (many.extra - few.extra) / max(1, many.tensors - few.tensors)


def _measure(case: _Case, layers: int, format: Any, folder: Path) -> Measurement:
    def checkpointer(folder: Path, state: State) -> Any:
        return lowmem_ckpt.Checkpointer(folder, state.recoverables, format=format)

    # A tiny one first, so that lazy imports do not count.
    warm_up = folder.with_name(f"{folder.name}-{case.label}")
    checkpointer(warm_up, _state(replace(case, saves=True, fresh=False), 1)).save_checkpoint()
    checkpointer(warm_up, _state(case, 1)).recover_if_possible()

    state = _state(case, layers)
    ready = checkpointer(folder, state)
    action = ready.save_checkpoint if case.saves else ready.recover_if_possible
    measurement = stopwatch.measure(action, "cpu", 0)
    found = [set(tensor.view(-1).tolist()) for tensor in _tensors(state)]
    if found != [{number} for number in range(layers * case.tensors_in_layer)]:
        measurement.wrong_values = [f"{case.label}, of {layers:,} layers"]
    return measurement


def _missing_bytes(layers: int) -> int:
    optimizer = adamw(_model(layers), lr=0, live=False)
    adamw(_model(1), lr=0, live=True)
    return stopwatch.measure(partial(add_state, optimizer), "cpu", 0).host_kept


def _state(case: _Case, layers: int) -> State:
    """Nothing here is freed again: a load could fill such holes in the heap unseen."""
    gc.disable()  # or it would take most of the time
    model = _model(layers)
    lr = 3e-4 if case.saves else 1e-3
    state = State(model, adamw(model, lr, live=not case.fresh) if case.has_optimizer else None)
    with torch.no_grad():
        for number, tensor in enumerate(_tensors(state)):
            tensor.fill_(number if case.saves else values.STALE)
    gc.enable()
    return state


def _tensors(state: State) -> Iterator[torch.Tensor]:
    for parameter in state.model.parameters():
        yield parameter
        if state.optimizer:
            yield from (t for _, t in sorted(state.optimizer.state.get(parameter, {}).items()))


def _model(layers: int) -> nn.Module:
    modules: list[nn.Module] = [nn.LayerNorm(_ELEMENTS) for _ in range(layers)]
    while len(modules) > 1:
        starts = range(0, len(modules), _CHILDREN)
        modules = [nn.Sequential(*modules[start : start + _CHILDREN]) for start in starts]
    return modules[0]
