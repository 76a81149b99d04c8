"""Holds the results against what lowmem_ckpt sets out to reach."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.contenders import GPU_PEERS, PEERS
from benchmarks.results import (
    FLOOR,
    FLOORS,
    MIB,
    OUR_FORMATS,
    OURS,
    PINNED_COPIES,
    SPEECHBRAIN,
    STAND_IN,
    ScenarioResult,
)
from benchmarks.scenarios import LIST, LOAD, SAVE, SCENARIOS, Scenario

MAX_FLOOR_RATIO = 1.25  # which is 80% of its speed
HOST_ALLOWANCE = 64 * MIB

MET, MISSED, NOT_MEASURED = "met", "MISSED", "not measured"
_NO_GPU = NOT_MEASURED, "the stand-in says nothing about a GPU's speed"
_DUTIES = {LOAD: "restores the state", SAVE: "saves the state", LIST: "lists every checkpoint"}
_Finding = tuple[str, str]  # a status, and the figures behind it


@dataclass(frozen=True)
class Verdict:
    scenario: str
    target: str
    status: str
    figures: str

    @classmethod
    def of(cls, scenario: str, target: str, is_met: bool, figures: str) -> "Verdict":
        return cls(scenario, target, MET if is_met else MISSED, figures)


def evaluate(results: Mapping[str, ScenarioResult]) -> list[Verdict]:
    return [
        Verdict(name, target, *finding)
        for name, result in results.items()
        for target, finding in _findings(SCENARIOS[name], result)
    ]


def _findings(scenario: Scenario, result: ScenarioResult) -> Iterator[tuple[str, _Finding]]:
    for name, outcome in result.outcomes.items():
        # A peer may fail to run. These may not, or a crash would pass for success.
        crashed = outcome.error and name in (*OUR_FORMATS, SPEECHBRAIN, *FLOORS)
        if crashed or any(load.wrong_values for load in outcome.rounds):
            duty = f"{scenario.label(name)} {_DUTIES[scenario.action]}"
            yield duty, (MISSED, str(outcome.problem))
    for name in scenario.ours:
        # The second format counts where it was chosen to run.
        if name == OURS or name in result.outcomes:
            prefix = "" if name == OURS else "as safetensors, "
            for target, finding in _targets(scenario, result, name):
                yield prefix + target, finding


def _targets(
    scenario: Scenario, result: ScenarioResult, name: str
) -> Iterator[tuple[str, _Finding]]:
    for target, finding in _speed_targets(scenario, result, name):
        yield target, _NO_GPU if result.device == STAND_IN else finding
    if scenario.bounds_host_memory:
        missing = result.missing_bytes if result.device == "cpu" else 0
        target = f"host: at most {HOST_ALLOWANCE // MIB} MiB"
        yield (
            target + (" beyond the missing state" if missing else ""),
            _host(result, name, missing),
        )
    if result.device != "cpu":
        target = "device: the missing state only" if scenario.fresh else "device: 0 bytes"
        yield target, _device(result, name)


def _speed_targets(
    scenario: Scenario, result: ScenarioResult, name: str
) -> Iterator[tuple[str, _Finding]]:
    on_cpu = result.device == "cpu"
    if minimum := (on_cpu and scenario.min_cpu_speedup) or scenario.min_speedup:
        yield f"at least {minimum:g}x SpeechBrain's speed", _speedup(result, name, minimum)
    if not scenario.races_peers:
        return
    yield "ahead of every peer", _lead(scenario, result, name, PEERS)
    yield f"at most {MAX_FLOOR_RATIO:g}x the floor's time", _floor_ratio(result, name, FLOOR)
    if not on_cpu:
        yield "ahead of SpeechBrain, safetensors and DCP", _lead(scenario, result, name, GPU_PEERS)
        if PINNED_COPIES in scenario.contenders:
            target = f"at least {1 / MAX_FLOOR_RATIO:.0%} of the speed of raw pinned copies"
            yield target, _floor_ratio(result, name, PINNED_COPIES)


def _speedup(result: ScenarioResult, name: str, minimum: float) -> _Finding:
    ours, theirs = result.valid(name), result.valid(SPEECHBRAIN)
    if not (ours and theirs):
        return _lacking(result, name, SPEECHBRAIN)
    ratio = theirs.seconds / ours.seconds
    figures = f"{ratio:.2f}x: {ours.seconds:.3f} s against {theirs.seconds:.3f} s"
    return _status(ratio >= minimum), figures


def _lead(scenario: Scenario, result: ScenarioResult, name: str, among: Sequence[str]) -> _Finding:
    peers = [peer for peer in among if peer in scenario.contenders]
    ours = result.valid(name)
    times = {peer: outcome.seconds for peer in peers if (outcome := result.valid(peer))}
    if not (ours and times):
        return _lacking(result, name, *peers)
    best = min(times, key=times.__getitem__)
    figures = f"{ours.seconds:.3f} s against {times[best]:.3f} s for {scenario.label(best)}"
    is_ahead = ours.seconds < times[best]
    if is_ahead and len(times) < len(peers):
        return NOT_MEASURED, f"{figures}, but {_lacking(result, *peers)[1]}"
    return _status(is_ahead), figures


def _floor_ratio(result: ScenarioResult, name: str, floor_name: str) -> _Finding:
    ours, floor = result.valid(name), result.valid(floor_name)
    if not (ours and floor):
        return _lacking(result, name, floor_name)
    ratio = ours.seconds / floor.seconds
    figures = f"{ratio:.2f}x the time: {ours.seconds:.3f} s against {floor.seconds:.3f} s"
    return _status(ratio <= MAX_FLOOR_RATIO), figures


def _host(result: ScenarioResult, name: str, missing: int) -> _Finding:
    if not (ours := result.valid(name)):
        return _lacking(result, name)
    extra = ours.worst("host_peak") - missing
    figures = f"{extra / MIB:.1f} MiB" + (f" beyond {missing / MIB:.1f} MiB" if missing else "")
    return _status(extra <= HOST_ALLOWANCE), figures


def _device(result: ScenarioResult, name: str) -> _Finding:
    if not (ours := result.valid(name)):
        return _lacking(result, name)
    peak, missing = ours.worst("device_peak"), result.missing_bytes
    figures = f"{peak:,} bytes" + (f" for {missing:,} missing" if missing else "")
    return _status(peak <= missing), figures


def _status(is_met: bool) -> str:
    return MET if is_met else MISSED


def _lacking(result: ScenarioResult, *needed: str) -> _Finding:
    return NOT_MEASURED, "no figures for " + ", ".join(n for n in needed if not result.valid(n))
