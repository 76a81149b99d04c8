"""Measure the time and memory of loading, saving and listing, for lowmem_ckpt and its peers.

Writes results.json, report.md and memory.png. The exit status is 1 if a target is missed or a
value is wrong. Needs Linux.
"""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks import machine, report, studies, targets
from benchmarks.contenders import CONTENDERS
from benchmarks.runner import Settings, run_scenarios
from benchmarks.scenarios import ACTIONS, SCENARIOS


def main() -> int:
    options = _parse_options()
    can_plot = find_spec("matplotlib") is not None
    if options.plot and not can_plot:
        print("No plot: matplotlib is not installed.", file=sys.stderr)
    settings = Settings(
        options.contenders, options.rounds, options.scale, options.device, options.plot and can_plot
    )
    output: Path = options.output
    work_dir: Path = options.work_dir or output
    for folder in (output, work_dir):
        folder.mkdir(parents=True, exist_ok=True)

    description = machine.describe(settings.device)
    scenarios = [scenario for name, scenario in SCENARIOS.items() if name in options.scenarios]
    results = run_scenarios(scenarios, settings, work_dir)
    chosen = [name for name in studies.NAMES if name in options.scenarios]
    studied = {name: studies.run_study(name, settings, work_dir) for name in chosen}
    verdicts = targets.evaluate(results) + [v for study in studied.values() for v in study.verdicts]

    data = {
        "machine": description,
        "settings": asdict(settings),
        **{
            action: {n: asdict(r) for n, r in results.items() if SCENARIOS[n].action == action}
            for action in ACTIONS
        },
        **{name: study.data for name, study in studied.items()},
        "targets": [asdict(verdict) for verdict in verdicts],
    }
    (output / "results.json").write_text(json.dumps(data, indent=1) + "\n")
    text = report.render(description, settings, results, verdicts)
    text += "".join(f"\n{study.text.strip()}\n" for study in studied.values())
    (output / "report.md").write_text(text)
    print(text)
    (output / "memory.png").unlink(missing_ok=True)  # an older run's would pass for this one's
    for result in results.values():
        if result.traces:
            from benchmarks import plot

            plot.draw(result, output / "memory.png")

    statuses = [verdict.status for verdict in verdicts]
    kinds = targets.MET, targets.MISSED, targets.NOT_MEASURED
    print("Targets: " + ", ".join(f"{statuses.count(kind)} {kind.lower()}" for kind in kinds))
    return int(targets.MISSED in statuses)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    scenarios = [*SCENARIOS, *studies.NAMES]
    for flag, names in (("--scenarios", scenarios), ("--contenders", list(CONTENDERS))):
        text = f"any of {', '.join(names)} (default: all)"
        add(flag, nargs="+", choices=names, default=names, metavar="NAME", help=text)
    add("--rounds", type=int, default=5, help="those about memory take one (default: %(default)s)")
    add("--scale", type=float, default=1.0, help="factor on every size but wav2vec2's")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the state lives")
    add("--no-plot", dest="plot", action="store_false", help="skip memory.png and its extra runs")
    add("--output", type=Path, default="results/benchmark", help="default: %(default)s")
    add("--work-dir", type=Path, help="holds checkpoints meanwhile (default: the output folder)")
    options = parser.parse_args()
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be positive")
    if sys.platform != "linux":
        parser.error("memory and the page cache are measured through Linux interfaces")
    return options


if __name__ == "__main__":
    sys.exit(main())
