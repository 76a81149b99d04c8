"""Find out whether a recipe resumes exactly, and if not, why.

It runs a few short epochs in a scratch folder, as `lowmem-ckpt run` would: straight through, and
again with interruptions. The recipe's output folder and mirror are left alone. The status is 0 for
exact, 1 if it resumes wrongly, 2 if it cannot be checked, and 3 if it is not repeatable at all.
"""

import argparse
import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lowmem_ckpt import storage
from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.cli.commands.run import installing_variables
from lowmem_ckpt.errors import UsageError, printable

if TYPE_CHECKING:
    from lowmem_ckpt.check.checking import Report
    from lowmem_ckpt.check.comparing import Value

EXAMPLE = "lowmem-ckpt check train.py hparams.yaml --data_folder=data"

_STATUSES = {"exact": output.OK, "resumes wrongly": output.FINDING, "not repeatable": 3}
_VALUES_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] SCRIPT YAML [ARGUMENT ...]"
    add = parser.add_argument
    count: dict[str, Any] = {"type": commands.count, "metavar": "N"}
    add("--epochs", default=4, help="the most epochs to run (default: 4)", **count)
    add("--steps", default=3, help="the most optimizer steps in an epoch (default: 3)", **count)
    add("--ranks", default=1, help="run on N processes, as under torchrun", **count)
    add(
        "--redirect",
        action="append",
        default=[],
        metavar="KEY",
        help="a key of the YAML to point into the scratch folder, besides output_folder",
    )
    add("--verbose", action="store_true", help="show what the recipe prints")
    add("--json", action="store_true", help="print an object")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="with all that follows it")


def run(options: argparse.Namespace) -> int:
    from lowmem_ckpt.check import launching
    from lowmem_ckpt.check.checking import Check
    from lowmem_ckpt.check.messages import Recipe

    script, *arguments = _command_of(options)
    recipe = Recipe(
        script, arguments, options.redirect, options.epochs, options.steps, options.ranks
    )
    note = b"`lowmem-ckpt check` runs a recipe here. Once it has ended, this folder can go.\n"
    with (
        _interrupted_by_sigterm(),
        storage.temporary_file("README", [note]) as readme,
        launching.two_launchers({**os.environ, **installing_variables()}) as launchers,
        output.status_line() as (announce, advance),
    ):
        for launcher in launchers:
            launcher.echo = (lambda line: announce(printable(line))) if options.verbose else None
        report = Check(recipe, readme.parent, launchers, announce, advance).run()
    if options.json or "--json" in options.script:
        output.print_json(_as_json(report))
    else:
        for line in _lines(report, options.ranks):
            print(output.one_line(line))
    return _STATUSES[report.verdict.value]


def _command_of(options: argparse.Namespace) -> list[str]:
    # People put --json last, and no recipe takes it.
    command = [word for word in options.script if word not in ("--", "--json")]
    if len(command) < 2 or command[1].startswith("-"):
        raise UsageError("name the script and then its YAML file (see --help)")
    for file in command[:2]:
        if not storage.is_file(file):
            raise UsageError(f"{file} {'is no file' if storage.exists(file) else 'does not exist'}")
    if options.steps < 2:
        raise UsageError("--steps must be 2 or more, so that an epoch has a middle.")
    if "LOCAL_RANK" in os.environ:
        raise UsageError("start it without torchrun, and give it --ranks.")
    return command


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Or the recipe would run on, and its checkpoints would stay."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _lines(report: "Report", ranks: int) -> Iterator[str]:
    yield from (f"Exact after {interruption}." for interruption in report.survived)
    if report.failed:
        yield f"Not exact: the recipe resumes wrongly after {report.failed}."
    elif report.difference:
        yield "Not repeatable: two runs differ with no interruption, so no resume can be judged."
    if found := report.difference:
        rank = f" on rank {found.rank}" if ranks > 1 else ""
        yield f"First difference: {found.value}, at {found.moment}{rank}."
        if found.suspects:
            yield f"Also different there: {_listed(found.suspects)}."
    if report.error:
        yield report.error
    if report.remedy:
        yield f"Remedy: {report.remedy}"
    if report.leftovers:
        yield f"Not restored, but with no effect in this short run: {_listed(report.leftovers)}."
    yield from (f"The Brain warned: {warning}" for warning in report.warnings)
    if not report.remedy:
        yield (
            f"Exact: losses, weights and optimizers are equal bit for bit over {report.batches:,} "
            f"batches in {output.counted(report.epochs, 'epoch')}, under `lowmem-ckpt run` or "
            "with `lowmem_ckpt.Brain`."
        )


def _listed(values: "list[Value]") -> str:
    more = len(values) - _VALUES_SHOWN
    return ", ".join(map(str, values[:_VALUES_SHOWN])) + (f" and {more:,} more" * (more > 0))


def _as_json(report: "Report") -> dict[str, Any]:
    found = report.difference
    return {
        "verdict": report.verdict.value,
        "epochs": report.epochs,
        "batches": report.batches,
        "survived": list(map(str, report.survived)),
        "failed": report.failed and str(report.failed),
        "difference": found
        and {
            **dataclasses.asdict(found.value),
            **found.moment._asdict(),
            "rank": found.rank,
            "suspects": list(map(dataclasses.asdict, found.suspects)),
        },
        "error": report.error,
        "remedy": report.remedy,
        "not_restored": list(map(dataclasses.asdict, report.leftovers)),
        "warnings": report.warnings,
    }
