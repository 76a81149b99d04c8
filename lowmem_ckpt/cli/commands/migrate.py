"""Rewrite SpeechBrain 0.5 recipes to use lowmem_ckpt, without `device`.

It prints a diff, and changes nothing without --write. What it leaves to you is listed by
file and line: an `error` is a file that cannot be read or written, a `todo` needs your
edit, and a `note` may need one. The exit status is 1 after an error, and with --check
also while a rewrite or a todo is left. Beside SpeechBrain 0.5, `device` stays.
"""

import argparse
import dataclasses
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from lowmem_ckpt import storage
from lowmem_ckpt.cli.output import FINDING, OK, counted, one_line, print_json, warn
from lowmem_ckpt.errors import UnsupportedVersionError, UsageError
from lowmem_ckpt.supported import SPEECHBRAIN

if TYPE_CHECKING:
    from lowmem_ckpt.migrate.rewriting import Result

EXAMPLE = "lowmem-ckpt migrate --write train.py hparams/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a folder, or a Python or YAML file"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="change the files")
    mode.add_argument("--check", action="store_true", help="exit with 1 if anything is left to do")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="skip files and folders such as 'results' or 'old/*.py'; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print diffs and findings as JSON")


def run(options: argparse.Namespace) -> int:
    from lowmem_ckpt.migrate.rewriting import is_supported, migrate

    paths = [Path(name) for name in options.paths]
    for name, path in zip(options.paths, paths, strict=True):
        # An empty name, as from an unset variable, would mean this folder.
        if not name or not storage.exists(path):
            raise UsageError(f"there is no file or folder '{name}'")
        if not storage.is_folder(path) and not is_supported(path):
            raise UsageError(f"{name} is neither a Python nor a YAML file")
    _say_what_it_needs()
    results = []
    for result in migrate(paths, options.exclude, write=options.write):
        results.append(result)
        if not options.json:
            _show(result, options)
    kinds = Counter(finding.kind for result in results for finding in result.findings)
    changed = sum(result.is_written if options.write else bool(result.diff) for result in results)
    if options.json:
        print_json([_as_json(result) for result in results if result.diff or result.findings])
    else:
        summary = [f"{counted(changed, 'file')} {'rewritten' if options.write else 'to rewrite'}"]
        summary += [counted(count, kind) for kind, count in sorted(kinds.items())]
        hint = " Apply the changes with --write." if changed and not options.write else ""
        print(f"{', '.join(summary)}.{hint}", file=sys.stderr)
    return FINDING if kinds["error"] or (options.check and (changed or kinds["todo"])) else OK


def _say_what_it_needs() -> None:
    from lowmem_ckpt.migrate.names import keeps_device

    try:
        SPEECHBRAIN.require()
    except UnsupportedVersionError as error:
        warn(str(error))  # The recipe may be meant for another machine.
    if keeps_device():
        warn(
            f"{SPEECHBRAIN.describe()} is installed, so `device` stays. Run this again after you "
            "have moved to 1.0 or later."
        )


def _show(result: "Result", options: argparse.Namespace) -> None:
    if result.is_written or (result.diff and options.check):
        print(one_line(f"{'rewrote' if result.is_written else 'would rewrite'} {result.path}"))
    elif result.diff and not options.write:
        _print_diff(result.diff)
    sys.stdout.flush()
    for finding in result.findings:
        place = f"{result.path}:{finding.line}" if finding.line else result.path
        print(one_line(f"{place}: {finding.kind}: {finding.message}"), file=sys.stderr)


def _print_diff(diff: bytes) -> None:
    """A pipe gets the exact bytes, to apply them. A terminal gets no control codes."""
    if hasattr(sys.stdout, "buffer") and not sys.stdout.isatty():
        sys.stdout.buffer.write(diff)
        return
    for line in diff.splitlines():
        text = line.decode(errors="backslashreplace")
        print("".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text))


def _as_json(result: "Result") -> dict[str, object]:
    return {
        "path": str(result.path),
        "diff": result.diff.decode(errors="backslashreplace"),
        "written": result.is_written,
        "findings": [dataclasses.asdict(finding) for finding in result.findings],
    }
