"""Runs the scenarios: writes each workload's files once, and interleaves the rounds."""

import contextlib
import itertools
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import checkpoint_files, devices, host_memory, isolation, listing
from benchmarks.checkpoint_files import Saved
from benchmarks.contenders import CHECKPOINTERS, CONTENDERS
from benchmarks.measure_load import measure_load
from benchmarks.measure_save import measure_save
from benchmarks.results import (
    FLOORS,
    GIB,
    MIB,
    OUR_FORMATS,
    OURS_AS_SAFETENSORS,
    PINNED_COPIES,
    STAND_IN,
    Measurement,
    Outcome,
    ScenarioResult,
    Skipped,
    Trace,
)
from benchmarks.scenarios import LIST, LISTED_CHECKPOINTS, SAVE, Scenario
from benchmarks.workloads import WARM_UP, Workload

_TRACE_ATTEMPTS = 3
_TRACE_SLACK = 1.5


@dataclass(frozen=True)
class Settings:
    contenders: Sequence[str]
    rounds: int
    scale: float
    device: str
    plot: bool


def run_scenarios(
    scenarios: Sequence[Scenario], settings: Settings, work_dir: Path
) -> dict[str, ScenarioResult]:
    work_dir = work_dir.resolve()
    results = _run_here([s for s in scenarios if not s.on_stand_in], settings, work_dir)
    if others := [scenario for scenario in scenarios if scenario.on_stand_in]:
        results |= _run_on_stand_in(others, replace(settings, device="cuda"), work_dir)
    return {scenario.name: results[scenario.name] for scenario in scenarios}


def _run_on_stand_in(
    scenarios: Sequence[Scenario], settings: Settings, work_dir: Path
) -> dict[str, ScenarioResult]:
    try:
        return devices.on_stand_in(partial(_run_here, scenarios, settings, work_dir))
    except Skipped as reason:
        outcome = Outcome(skipped=str(reason))
    except isolation.Failed as error:
        outcome = Outcome(error=str(error))
    return {
        scenario.name: ScenarioResult(STAND_IN, dict.fromkeys(_chosen(scenario, settings), outcome))
        for scenario in scenarios
    }


def _chosen(scenario: Scenario, settings: Settings) -> list[str]:
    chosen = set(settings.contenders) - ({PINNED_COPIES} if settings.device == "cpu" else set())
    return [name for name in scenario.contenders if name in chosen]


def _run_here(
    scenarios: Sequence[Scenario], settings: Settings, work_dir: Path
) -> dict[str, ScenarioResult]:
    for scenario in scenarios:
        devices.preload(settings.device)
        isolation.preload(
            ["torch._dynamo"]  # every optimizer imports it, which takes over a second
            + [
                module
                for name in _chosen(scenario, settings)
                for module in CONTENDERS[name].imports
            ]
            + [*scenario.workload.imports]
        )
    results = {}
    for _, same_workload in itertools.groupby(scenarios, lambda scenario: scenario.workload):
        with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=work_dir) as folder:
            runner = _Runner(settings, Path(folder))
            for scenario in same_workload:
                results[scenario.name] = runner.run(scenario)
    return results


class _Runner:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings = settings
        self._folder = folder
        self._saved: dict[tuple[Workload, str], Saved] = {}
        self._listed: dict[Path, dict[str, str]] = {}
        self._listed_count = math.ceil(LISTED_CHECKPOINTS * settings.scale)

    def run(self, scenario: Scenario) -> ScenarioResult:
        names = _chosen(scenario, self._settings)
        device = "cpu" if scenario.action == LIST else self._settings.device
        result = ScenarioResult(devices.label(device), {name: Outcome() for name in names})
        for name in names:
            with self._noting_problems(scenario, name, result):
                self._prepare(scenario, name, result)

        rounds = min(self._settings.rounds, scenario.max_rounds or self._settings.rounds)
        for number in range(rounds):
            # Rotated, so that nobody is always first.
            for name in names[number:] + names[:number]:
                if not result.outcomes[name].problem:
                    with self._noting_problems(scenario, name, result):
                        taken = self._round(scenario, name, device)
                        result.outcomes[name].rounds.append(taken)
                        figures = f"{taken.seconds:.3f} s, {taken.host_peak / MIB:+.0f} MiB"
                        _log(scenario, name, f"{figures} (round {number + 1} of {rounds})")

        if scenario.plotted and self._settings.plot:
            for name in names:
                if name not in (*FLOORS, OURS_AS_SAFETENSORS) and result.valid(name):
                    with self._noting_problems(scenario, name, result):
                        best = result.outcomes[name].seconds
                        result.traces[name] = self._typical_trace(scenario, name, device, best)
        return result

    def _prepare(self, scenario: Scenario, name: str, result: ScenarioResult) -> None:
        """Write the files that the rounds will read, and note the size of the case."""
        workload = scenario.workload
        if scenario.action == LIST:
            result.checkpoint_count = self._listed_count
            self._folder_to_list(scenario, self._listed_count)
            return
        self._require_memory(workload, name)
        if scenario.action == SAVE:
            self._require_disk_space(workload)
            size = partial(workload.size, self._settings.scale)
            if not result.tensor_count:
                result.state_bytes, result.tensor_count = isolation.call(size)
            return
        self._files(WARM_UP, name)
        saved = self._files(workload, name)
        result.state_bytes, result.tensor_count = saved.state_bytes, saved.tensor_count
        result.missing_bytes = saved.moment_bytes if scenario.fresh else 0

    def _round(self, scenario: Scenario, name: str, device: str) -> Measurement:
        if scenario.action == LIST:
            return self._list(scenario, name)
        if scenario.action == SAVE:
            return self._save(scenario, name, device)
        load = self._load(scenario, name, device)
        if CONTENDERS[name].lazy and device == "cpu":
            read = self._load(scenario, name, device, only_read=True)
            load.seconds_if_only_read = read.seconds
            load.wrong_values = load.wrong_values or read.wrong_values
        return load

    def _files(self, workload: Workload, name: str) -> Saved:
        contender, scale = CONTENDERS[name], self._settings.scale
        key = workload, contender.format
        if key not in self._saved:
            self._require_disk_space(workload)
            write = partial(checkpoint_files.write, contender, workload, scale, self._folder)
            self._saved[key] = isolation.call(write)
        return self._saved[key]

    def _folder_to_list(self, scenario: Scenario, count: int) -> Path:
        folder = self._folder / f"{scenario.writer}-{count}"
        if folder not in self._listed:
            write = partial(listing.write, CHECKPOINTERS[scenario.writer], folder, count)
            self._listed[folder] = isolation.call(write)
        return folder

    def _require_disk_space(self, workload: Workload) -> None:
        needed = int(1.1 * workload.bytes_at(self._settings.scale))
        _require("disk space", needed, shutil.disk_usage(self._folder).free)

    def _require_memory(self, workload: Workload, name: str) -> None:
        copies = (
            1.1 if name in OUR_FORMATS else 3
        )  # the state, a peer's copy of it, and the page cache
        needed = int(copies * workload.bytes_at(self._settings.scale))
        _require("memory", needed, host_memory.available())

    def _list(self, scenario: Scenario, name: str) -> Measurement:
        folder = self._folder_to_list(scenario, self._listed_count)
        warm_up = self._folder_to_list(scenario, 1)
        arguments = CHECKPOINTERS[name], folder, self._listed[folder], warm_up
        return isolation.call(partial(listing.measure_listing, *arguments))

    def _save(self, scenario: Scenario, name: str, device: str) -> Measurement:
        # Removed from here, so that a contender that dies leaves nothing to the next one.
        with tempfile.TemporaryDirectory(dir=self._folder) as parent:
            arguments = CONTENDERS[name], scenario.workload, self._settings.scale, device
            return isolation.call(partial(measure_save, *arguments, Path(parent)))

    def _load(
        self,
        scenario: Scenario,
        name: str,
        device: str,
        samples: list[tuple[float, int]] | None = None,
        only_read: bool = False,
    ) -> Measurement:
        files = self._files(scenario.workload, name), self._files(WARM_UP, name)
        scale = self._settings.scale
        measure = partial(
            measure_load, CONTENDERS[name], scenario, scale, device, *files, only_read
        )
        return isolation.call(measure, samples)

    def _typical_trace(self, scenario: Scenario, name: str, device: str, seconds: float) -> Trace:
        """Retry a trace that took far longer than `seconds`, or the plot would belie the table."""
        traces = []
        for _ in range(_TRACE_ATTEMPTS):
            traces.append(self._trace(scenario, name, device))
            if traces[-1][-1][0] <= _TRACE_SLACK * seconds:
                break
        return min(traces, key=lambda trace: trace[-1][0])

    def _trace(self, scenario: Scenario, name: str, device: str) -> Trace:
        """Extra host memory over time, in a run of its own: sampling would disturb the timing."""
        samples: list[tuple[float, int]] = []
        load = self._load(scenario, name, device, samples)
        if load.wrong_values:
            raise isolation.Failed(f"wrong values in {load.wrong_values[0]} while tracing")
        return [(0.0, 0)] + [
            (round(moment - load.started_at, 4), resident - load.resident_at_start)
            for moment, resident in samples
            if 0 < moment - load.started_at <= load.seconds
        ]

    @contextlib.contextmanager
    def _noting_problems(
        self, scenario: Scenario, name: str, result: ScenarioResult
    ) -> Iterator[None]:
        outcome = result.outcomes[name]
        try:
            yield
        except Skipped as reason:
            outcome.skipped = str(reason)
        except isolation.Failed as error:
            # Reports get published, so they name no folder of the machine.
            message = str(error).replace(f"{self._folder}/", "")
            outcome.error = message.replace(sys.prefix, "<environment>")
        if outcome.problem:
            _log(scenario, name, outcome.problem)


def _require(resource: str, needed: int, free: int) -> None:
    if needed > free:
        raise Skipped(f"needs {needed / GIB:.1f} GiB of {resource}; {free / GIB:.1f} GiB are free")


def _log(scenario: Scenario, name: str, message: str) -> None:
    print(f"{scenario.name:15}{name:25}{message}", file=sys.stderr, flush=True)
