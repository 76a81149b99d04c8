"""The results as Markdown."""

import math
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import devices
from benchmarks.contenders import CONTENDERS
from benchmarks.machine import in_words
from benchmarks.markdown import table
from benchmarks.results import (
    FLOOR,
    GIB,
    MIB,
    OURS,
    OURS_AS_SAFETENSORS,
    SPEECHBRAIN,
    STAND_IN,
    ScenarioResult,
)
from benchmarks.runner import Settings
from benchmarks.scenarios import LIST, SAVE, SCENARIOS, Scenario
from benchmarks.targets import Verdict

_Results = Mapping[str, ScenarioResult]
_SAVE_CONDITIONS = (
    "into an empty folder. Files and folders that a contender does not sync itself are synced "
    "for it, on the clock. Each save was read back afterwards."
)


def render(
    machine: Mapping[str, str], settings: Settings, results: _Results, verdicts: Sequence[Verdict]
) -> str:
    main = {name: result for name, result in results.items() if SCENARIOS[name].races_peers}
    on_stand_in = {name: r for name, r in results.items() if SCENARIOS[name].on_stand_in}
    listings = {name: result for name, result in results.items() if SCENARIOS[name].action == LIST}
    shown = main | on_stand_in | listings
    others = {name: result for name, result in results.items() if name not in shown}
    blocks = ["# Benchmark", _method(settings)]
    for name, result in main.items():
        scenario = SCENARIOS[name]
        conditions = _SAVE_CONDITIONS if scenario.action == SAVE else "warm page cache."
        blocks += [f"## {scenario.title}", f"{_size(result)}, {conditions}"]
        blocks += [_comparison(scenario, result), _lazy_note(result)]
        if name == "fresh":
            blocks.append(_live_floor_note(results))
    if others:
        blocks += ["## Other cases", _other_cases(others)]
    if listings:
        blocks += ["## Listing", "`list_checkpoints()`, warm page cache.", _listings(listings)]
    if on_stand_in:
        blocks += ["## Extra device memory", _device_memory(on_stand_in)]
    if problems := _problems(results):
        blocks += ["## Without figures", problems]
    rows = [(v.scenario, v.target, v.status, v.figures) for v in verdicts]
    blocks += ["## Targets", table(("scenario", "target", "result", "figures"), rows, 4)]
    blocks += ["## Machine", in_words(machine)]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _method(settings: Settings) -> str:
    text = (
        f"Device: {devices.label(settings.device)}. "
        "Each run had its own process and its values were checked. "
        f"Times are the best of up to {settings.rounds} interleaved rounds. Memory is the worst, "
        "counted above the start of the clock, mapped pages of files included."
    )
    if devices.label(settings.device) == STAND_IN:
        text += " **CUDA is the stand-in, so no time here is a GPU's.**"
    if settings.scale != 1:
        text += f" **Sizes are scaled by {settings.scale:g}; the targets are meant for scale 1.**"
    return text


def _comparison(scenario: Scenario, result: ScenarioResult) -> str:
    figures = {"host_peak": "extra host memory", "host_kept": "kept afterwards"}
    if result.device != "cpu":
        figures["device_peak"] = "extra device memory"
    rows = []
    for name in result.outcomes:
        memory = [_memory(result, name, figure) for figure in figures]
        rows.append((scenario.label(name), _time(result, name), _speedup(result, name), *memory))
    return table(("contender", "time", "speed over SpeechBrain", *figures.values()), rows)


def _lazy_note(result: ScenarioResult) -> str:
    figures = []
    for name in result.outcomes:
        outcome = result.valid(name)
        if outcome and outcome.fastest.seconds_if_only_read:
            read = min(load.seconds_if_only_read or math.inf for load in outcome.rounds)
            figures.append(
                f"{CONTENDERS[name].label} returned after "
                f"{outcome.fastest.seconds_before_touch:.3f} s, and takes {read:.3f} s in all "
                "if each page is only read"
            )
    if not figures:
        return ""
    return (
        "Lazy loaders leave the optimizer on a mapping of the file. Their time includes one "
        f"write to each of its pages, as the first step would make: {'; '.join(figures)}."
    )


def _live_floor_note(results: _Results) -> str:
    ours = results["fresh"].valid(OURS) if "fresh" in results else None
    floor = results["live"].valid(FLOOR) if "live" in results else None
    if not (ours and floor):
        return ""
    return (
        "For a fresh optimizer the floor allocates the missing state on the clock. Against the "
        f"live floor, which allocates nothing, {OURS} takes {ours.seconds / floor.seconds:.2f}x."
    )


def _by_format(results: _Results) -> Iterator[tuple[str, str, ScenarioResult]]:
    for name, result in results.items():
        yield SCENARIOS[name].title, OURS, result
        if OURS_AS_SAFETENSORS in result.outcomes:
            yield f"{SCENARIOS[name].title}, as safetensors", OURS_AS_SAFETENSORS, result


def _other_cases(results: _Results) -> str:
    header = ["case", "state", OURS, "SpeechBrain", "floor", "speed over SpeechBrain"]
    header += ["extra host memory", "SpeechBrain's"]
    rows = [
        (
            title,
            _size(result),
            *(_time(result, contender) for contender in (ours, SPEECHBRAIN, FLOOR)),
            _speedup(result, ours),
            *(_memory(result, contender, "host_peak") for contender in (ours, SPEECHBRAIN)),
        )
        for title, ours, result in _by_format(results)
    ]
    return table(header, rows, 2)


def _listings(results: _Results) -> str:
    rows = [
        (
            SCENARIOS[name].title,
            f"{result.checkpoint_count:,}",
            *(_time(result, contender) for contender in (OURS, SPEECHBRAIN)),
            _speedup(result, OURS),
        )
        for name, result in results.items()
    ]
    return table(("folder", "checkpoints", OURS, "SpeechBrain", "speed over SpeechBrain"), rows)


def _device_memory(results: _Results) -> str:
    rows = [
        (
            title,
            _size(result),
            _bytes(result.missing_bytes),
            *(_memory(result, contender, "device_peak") for contender in (ours, SPEECHBRAIN)),
        )
        for title, ours, result in _by_format(results)
    ]
    return table(("case", "state", "missing state", OURS, "SpeechBrain"), rows, 2)


def _problems(results: _Results) -> str:
    return "\n".join(
        f"- {scenario}, {SCENARIOS[scenario].label(name)}: {outcome.problem}"
        for scenario, result in results.items()
        for name, outcome in result.outcomes.items()
        if outcome.problem
    )


def _time(result: ScenarioResult, name: str) -> str:
    outcome = result.valid(name)
    return f"{outcome.seconds:.3f} s" if outcome else "-"


def _speedup(result: ScenarioResult, name: str) -> str:
    outcome, baseline = result.valid(name), result.valid(SPEECHBRAIN)
    return f"{baseline.seconds / outcome.seconds:.1f}x" if outcome and baseline else "-"


def _memory(result: ScenarioResult, name: str, figure: str) -> str:
    outcome = result.valid(name)
    return _bytes(outcome.worst(figure)) if outcome else "-"


def _size(result: ScenarioResult) -> str:
    size, count = result.state_bytes, result.tensor_count
    amount = f"{size / GIB:.2f} GiB" if size >= GIB else _bytes(size)
    return f"{amount} in {count:,} tensor{'' if count == 1 else 's'}" if count else "-"


def _bytes(count: int) -> str:
    return f"{round(count / MIB):,} MiB"
