"""Read every byte of a checkpoint, or of all in a folder, and name each damaged file.

Damage is noted in the checkpoint, so that a resume skips it, and a note on a file that passes is
lifted. A file that was edited and is valid is no finding.
"""

import argparse
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.store import flaws
from lowmem_ckpt.tools import verify

EXAMPLE = "lowmem-ckpt verify results/save"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        type=commands.path,
        metavar="PATH",
        help="a checkpoint, a folder of them, a file",
    )
    add("--read-only", action="store_true", help="note nothing in the checkpoints")
    add("--json", action="store_true", help="print an array of objects")


def run(options: argparse.Namespace) -> int:
    targets = [target for path in options.paths for target in verify.targets_in(path)]
    with output.progress(
        "Verifying", sum(storage.size_of(target.path) for target in targets)
    ) as count:
        verifier = verify.Verifier(count)
        results = [verify.verify(target, verifier, options.read_only) for target in targets]
    reports = list(filter(None, results))
    passed = sum(report["ok"] for report in reports)
    if options.json:
        output.print_json(reports)
    else:
        for report in reports:
            _print(report)
        if len(reports) > 1:
            print(f"{passed:,} of {len(reports):,} passed.")
    return output.OK if reports and passed == len(reports) else output.FINDING


def _print(report: dict[str, Any]) -> None:
    files = report["files"]
    if report["ok"]:
        unchecked = sum(file["status"] == "unchecked" for file in files)
        caveat = f", {unchecked:,} without a checksum" if unchecked else ""
        count = output.counted(len(files), "file")
        print(output.one_line(f"{report['path']} is ok ({count}{caveat})."))
    for file in files:
        if file["cause"]:
            print(output.one_line(f"{file['path']} is {file['status']}: {file['cause']}."))
    for flaw in flaws.decode(report["flaws"]):
        path = report["path"]
        print(output.one_line(f"{path.parent if path.name == flaw.file else path}/{flaw}."))
