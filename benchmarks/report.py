"""The results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.contenders import CONTENDERS
from benchmarks.devices import SIMULATED
from benchmarks.results import FLOOR, GIB, MIB, OURS, SPEECHBRAIN, ScenarioResult
from benchmarks.runner import Settings
from benchmarks.scenarios import SCENARIOS
from benchmarks.targets import Verdict

_Results = Mapping[str, ScenarioResult]


def render(
    machine: Mapping[str, str], settings: Settings, results: _Results, verdicts: Sequence[Verdict]
) -> str:
    main = {name: result for name, result in results.items() if SCENARIOS[name].races_peers}
    simulated = {name: result for name, result in results.items() if result.device == SIMULATED}
    others = {name: result for name, result in results.items() if name not in main | simulated}
    blocks = ["# Load benchmark", _method(settings)]
    for name, result in main.items():
        blocks += [f"## {SCENARIOS[name].title}", _size(result) + ", warm page cache."]
        blocks += [_comparison(result), _lazy_note(result)]
    blocks.append(_live_floor_note(results))
    if others:
        blocks += ["## Other cases", _other_cases(others)]
    if simulated:
        blocks += ["## Extra device memory", _device_memory(simulated)]
    if problems := _problems(results):
        blocks += ["## Without figures", problems]
    rows = [(v.scenario, v.target, v.status, v.figures) for v in verdicts]
    blocks += ["## Targets", _table(("scenario", "target", "result", "figures"), rows, 4)]
    blocks += ["## Machine", "; ".join(f"{key}: {value}" for key, value in machine.items()) + "."]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _method(settings: Settings) -> str:
    text = (
        f"Device: {settings.device}. Each load ran in its own process and its values were checked. "
        f"Times are the best of up to {settings.rounds} interleaved rounds. Memory is the worst, "
        "counted above the start of the load, mapped pages of files included."
    )
    if settings.scale != 1:
        text += f" **Sizes are scaled by {settings.scale:g}; the targets are meant for scale 1.**"
    return text


def _comparison(result: ScenarioResult) -> str:
    figures = {"host_peak": "extra host memory", "host_kept": "kept afterwards"}
    if result.device != "cpu":
        figures["device_peak"] = "extra device memory"
    rows = []
    for name in result.outcomes:
        memory = [_memory(result, name, figure) for figure in figures]
        rows.append((CONTENDERS[name].label, _time(result, name), _speedup(result, name), *memory))
    return _table(("loader", "time", "speed over SpeechBrain", *figures.values()), rows)


def _lazy_note(result: ScenarioResult) -> str:
    early = [
        f"{CONTENDERS[name].label} returned after {outcome.fastest.seconds_before_touch:.3f} s"
        for name in result.outcomes
        if (outcome := result.valid(name)) and outcome.fastest.seconds_before_touch
    ]
    if not early or result.device != "cpu":
        return ""
    return (
        "Lazy loaders leave the optimizer on a mapping of the file. Their time includes one "
        f"write to each of its pages, as the first step would make: {'; '.join(early)}."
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


def _other_cases(results: _Results) -> str:
    header = ["case", "state", OURS, "SpeechBrain", "floor", "speed over SpeechBrain"]
    header += ["extra host memory", "SpeechBrain's"]
    rows = [
        (
            SCENARIOS[name].title,
            _size(result),
            *(_time(result, contender) for contender in (OURS, SPEECHBRAIN, FLOOR)),
            _speedup(result, OURS),
            *(_memory(result, contender, "host_peak") for contender in (OURS, SPEECHBRAIN)),
        )
        for name, result in results.items()
    ]
    return _table(header, rows, 2)


def _device_memory(results: _Results) -> str:
    rows = [
        (
            SCENARIOS[name].title,
            _size(result),
            _bytes(result.missing_bytes),
            *(_memory(result, contender, "device_peak") for contender in (OURS, SPEECHBRAIN)),
        )
        for name, result in results.items()
    ]
    return _table(("case", "state", "missing state", OURS, "SpeechBrain"), rows, 2)


def _problems(results: _Results) -> str:
    return "\n".join(
        f"- {scenario}, {CONTENDERS[name].label}: {outcome.problem}"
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


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
