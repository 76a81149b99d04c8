"""Run the CUDA tests, NCCL on one rank, the demo and the benchmark on this machine's GPU.

Writes report.md, results.json and log.txt. It goes on after a part has failed, and then exits
with status 1. A missed target of the benchmark is a failure too.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import devices, machine, markdown
from benchmarks.contenders import GPU_PEERS
from benchmarks.results import FLOORS, OUR_FORMATS, STAND_IN

PASSED = "passed"
_ROOT = Path(__file__).resolve().parents[1]
_NCCL_TESTS = "tests/cuda/test_nccl.py"
_SCENARIOS = {
    "loads": ("live", "fresh"),
    "saves": ("save",),
    "cases": ("small-live", "small-fresh", "cast", "background"),
    "buffers": ("buffers",),
}
_PARTS = ("tests", "nccl", "demo", *_SCENARIOS)
_DEFAULT_PARTS = ("tests", "nccl", "demo", "loads", "saves")
_LINES_SHOWN = 40


@dataclass
class Result:
    status: str
    seconds: float
    output: str


def main() -> int:
    options = _parse_options()
    deadline = time.monotonic() + 60 * options.minutes
    description = machine.describe("cuda")
    if description["GPU"] == "none":
        sys.exit("torch finds no GPU. To rehearse: python3 -m tests.stand_in make gpu-check")
    options.work_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=options.work_dir.resolve()) as name:
        commands = {part: _command(part, options, Path(name, part)) for part in options.parts}
        return run_parts(commands, description, Path(name), options.output, deadline)


def run_parts(
    commands: Mapping[str, Sequence[str]],
    description: Mapping[str, str],
    scratch: Path,
    output: Path,
    deadline: float,
) -> int:
    """Return the exit status. A part may leave a report.md and a results.json in `scratch/part`."""
    output.mkdir(parents=True, exist_ok=True)
    log = output / "log.txt"
    log.write_text("")
    results = {part: Result("NOT RUN", 0, "") for part in commands}
    # Written anew after each part, so that a run that is cut off leaves what it had.
    _write(description, results, scratch, output)
    for part, command in commands.items():
        if time.monotonic() >= deadline:
            break
        results[part] = result = _run(command, log, deadline)
        if result.status != PASSED:
            print("\n".join(result.output.splitlines()[-_LINES_SHOWN:]))
        print(f"{part}: {result.status} after {result.seconds:.0f} s", flush=True)
        _write(description, results, scratch, output)
    print(f"\n{_summary(results)}\n\nThe tables are in {output / 'report.md'}.")
    return int(any(result.status != PASSED for result in results.values()))


def _command(part: str, options: argparse.Namespace, folder: Path) -> list[str]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider"]
    if part == "tests":
        return [*pytest, "tests/cuda", f"--ignore={_NCCL_TESTS}"]
    if part == "nccl":
        return [*pytest, _NCCL_TESTS]
    if part == "demo":
        return [sys.executable, "recipes/demo/run.py", "--device", "cuda"]
    return [
        *(sys.executable, "-m", "benchmarks", "--device", "cuda", "--no-plot"),
        *("--scenarios", *_SCENARIOS[part], "--contenders", *OUR_FORMATS, *GPU_PEERS, *FLOORS),
        *("--rounds", str(options.rounds), "--scale", str(options.scale), "--output", str(folder)),
    ]


def _run(command: Sequence[str], log: Path, deadline: float) -> Result:
    started = time.monotonic()
    with log.open("a+", errors="replace") as file:
        print("$ python", *command[1:], file=file, flush=True)
        start = file.tell()
        process = subprocess.Popen(
            command,
            cwd=_ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            code = process.wait(deadline - started)
            status = f"FAILED with status {code}" if code else PASSED
        except subprocess.TimeoutExpired:
            status = "OUT OF TIME"
        finally:
            # Children that are left over would disturb the next part.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        file.seek(start)
        return Result(status, time.monotonic() - started, file.read().strip())


def _write(
    description: Mapping[str, str], results: Mapping[str, Result], scratch: Path, output: Path
) -> None:
    blocks = ["# GPU check", machine.in_words(description), _summary(results)]
    if devices.label("cuda") == STAND_IN:
        blocks.insert(1, "**This is a rehearsal on the stand-in. Nothing here ran on a GPU.**")
    data: dict[str, Any] = {part: asdict(result) for part, result in results.items()}
    for part, result in results.items():
        if (report := scratch / part / "report.md").exists():
            blocks.append(report.read_text().replace("# Benchmark", f"# Benchmark: {part}", 1))
            data[part]["benchmark"] = json.loads(report.with_name("results.json").read_text())
        elif result.output:
            blocks += [f"# Output: {part}", f"```\n{result.output}\n```"]
    (output / "report.md").write_text("\n\n".join(block.strip() for block in blocks) + "\n")
    (output / "results.json").write_text(json.dumps(data, indent=1) + "\n")


def _summary(results: Mapping[str, Result]) -> str:
    rows = [
        (part, result.status, result.output.rpartition("\n")[2].strip(), f"{result.seconds:.0f} s")
        for part, result in results.items()
    ]
    return markdown.table(("part", "result", "its last line", "time"), rows, text_columns=3)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    text = f"any of {', '.join(_PARTS)} (default: {' '.join(_DEFAULT_PARTS)})"
    add("--parts", nargs="+", choices=_PARTS, default=_DEFAULT_PARTS, metavar="PART", help=text)
    add("--minutes", type=float, default=9.5, help="then it stops (default: %(default)s)")
    add("--rounds", type=int, default=2, help="of the benchmark (default: %(default)s)")
    add("--scale", type=float, default=1.0, help="factor on the benchmark's sizes")
    add("--output", type=Path, default="results/gpu-check", help="default: %(default)s")
    add("--work-dir", type=Path, default="results", help="for checkpoints (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 1 or not (options.scale > 0 and options.minutes > 0):
        parser.error("--minutes, --rounds and --scale must be positive")
    return options


if __name__ == "__main__":
    sys.exit(main())
