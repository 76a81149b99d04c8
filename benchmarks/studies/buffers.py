"""How the time of a reload and of a save depends on `buffer_size`, for tuning on a GPU."""

import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import lowmem_ckpt
from benchmarks import checkpoint_files, devices, isolation, markdown
from benchmarks.contenders import Contender, LowmemCkpt
from benchmarks.measure_load import measure_load
from benchmarks.measure_save import measure_save
from benchmarks.results import MIB, Measurement, Outcome
from benchmarks.runner import Settings
from benchmarks.scenarios import SCENARIOS
from benchmarks.studies import Study
from benchmarks.targets import MET, MISSED, Verdict
from benchmarks.workloads import TRANSFORMER, WARM_UP

SIZES = ("8MiB", "32MiB", "128MiB", "512MiB")
_MAX_ROUNDS = 3


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(LowmemCkpt.imports)
    scale, device = settings.scale, settings.device
    saved, warm_up = (
        isolation.call(partial(checkpoint_files.write, LowmemCkpt, workload, scale, work_dir))
        for workload in (TRANSFORMER, WARM_UP)
    )

    def reload(**options: Any) -> Measurement:
        arguments = _with(options), SCENARIOS["live"], scale, device, saved, warm_up
        return isolation.call(partial(measure_load, *arguments))

    def save(**options: Any) -> Measurement:
        with tempfile.TemporaryDirectory(dir=work_dir) as folder:
            arguments = _with(options), TRANSFORMER, scale, device, Path(folder)
            return isolation.call(partial(measure_save, *arguments))

    actions: dict[str, Any] = {
        "reload": reload,
        "reload, `verify=False`": partial(reload, verify=False),
        "save and sync": save,
    }
    outcomes = {size: {name: Outcome() for name in actions} for size in SIZES}
    for size in SIZES * min(settings.rounds, _MAX_ROUNDS):
        for name, action in actions.items():
            outcomes[size][name].rounds.append(action(buffer_size=size))

    rows = [[size, *map(_cell, row.values())] for size, row in outcomes.items()]
    text = (
        f"## Sizes of the buffer\n\n{saved.state_bytes / MIB:,.0f} MiB of model and AdamW state, "
        f"on {devices.label(device)}. Each cell has the time and the extra host memory.\n\n"
    )
    problems = [o.problem for row in outcomes.values() for o in row.values() if o.problem]
    finding = (MISSED, problems[0]) if problems else (MET, f"from {SIZES[0]} to {SIZES[-1]}")
    return Study(
        text + markdown.table(["`buffer_size`", *actions], rows),
        [Verdict("buffers", "the right values at each size", *finding)],
        {size: {name: asdict(o) for name, o in row.items()} for size, row in outcomes.items()},
    )


def _with(options: dict[str, Any]) -> type[Contender]:
    class WithOptions(LowmemCkpt):
        @staticmethod
        def checkpointer_class() -> Any:
            return partial(lowmem_ckpt.Checkpointer, **options)

    return WithOptions


def _cell(outcome: Outcome) -> str:
    return f"{outcome.seconds:.3f} s, {outcome.worst('host_peak') / MIB:,.0f} MiB"
