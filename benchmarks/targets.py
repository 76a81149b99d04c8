"""Holds the results against what lowmem_ckpt sets out to reach."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmarks.contenders import PEERS
from benchmarks.results import FLOOR, MIB, OUR_FORMATS, OURS, SPEECHBRAIN, ScenarioResult
from benchmarks.scenarios import LIST, LOAD, SAVE, SCENARIOS, Scenario

MAX_FLOOR_RATIO = 1.5
HOST_ALLOWANCE = 64 * MIB

MET, MISSED, NOT_MEASURED = "met", "MISSED", "not measured"
_DUTIES = {LOAD: "restores the state", SAVE: "saves the state", LIST: "lists every checkpoint"}
_Finding = tuple[str, str]  # a status, and the figures behind it


@dataclass(frozen=True)
class Verdict:
    scenario: str
    target: str
    status: str
    figures: str


def evaluate(results: Mapping[str, ScenarioResult]) -> list[Verdict]:
    return [
        Verdict(name, target, *finding)
        for name, result in results.items()
        for target, finding in _findings(SCENARIOS[name], result)
    ]


def _findings(scenario: Scenario, result: ScenarioResult) -> Iterator[tuple[str, _Finding]]:
    for name, outcome in result.outcomes.items():
        # A peer may fail to run. These may not, or a crash would pass for success.
        crashed = outcome.error and name in (*OUR_FORMATS, SPEECHBRAIN, FLOOR)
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
    if scenario.min_speedup:
        target = f"at least {scenario.min_speedup:g}x SpeechBrain's speed"
        yield target, _speedup(result, name, scenario.min_speedup)
    if scenario.races_peers:
        yield "ahead of every peer", _lead(scenario, result, name)
        yield f"at most {MAX_FLOOR_RATIO:g}x the floor's time", _floor_ratio(result, name)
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


def _speedup(result: ScenarioResult, name: str, minimum: float) -> _Finding:
    ours, theirs = result.valid(name), result.valid(SPEECHBRAIN)
    if not (ours and theirs):
        return _lacking(result, name, SPEECHBRAIN)
    ratio = theirs.seconds / ours.seconds
    figures = f"{ratio:.2f}x: {ours.seconds:.3f} s against {theirs.seconds:.3f} s"
    return _status(ratio >= minimum), figures


def _lead(scenario: Scenario, result: ScenarioResult, name: str) -> _Finding:
    peers = [peer for peer in PEERS if peer in scenario.contenders]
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


def _floor_ratio(result: ScenarioResult, name: str) -> _Finding:
    ours, floor = result.valid(name), result.valid(FLOOR)
    if not (ours and floor):
        return _lacking(result, name, FLOOR)
    ratio = ours.seconds / floor.seconds
    figures = f"{ratio:.2f}x: {ours.seconds:.3f} s against {floor.seconds:.3f} s"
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
