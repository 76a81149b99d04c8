"""Read every byte of a checkpoint, or of all in a folder, and name each damaged file.

Damage is noted in the checkpoint, so that a resume skips it, and a note on a file that passes is
lifted. A file that was edited and is valid is no finding.
"""

import argparse
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.store import flaws
from lowmem_ckpt.tools import experiments, space, verify

EXAMPLE = "lowmem-ckpt verify results/save"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    commands.add_folders(parser, "PATH", "a checkpoint, a folder of them, a file")
    commands.add_choice(parser)
    add("--read-only", action="store_true", help="note nothing in the checkpoints")
    add("--json", action="store_true", help="print an array of objects")


def run(options: argparse.Namespace) -> int:
    def targets_in(path: Path) -> list[verify.Target]:
        is_choice = commands.choice_of(options)
        return verify.targets_in(commands.chosen(path, options) if is_choice else path)

    paths = experiments.find(options.paths, True) if options.recursive else options.paths
    if options.recursive:
        groups, is_complete = commands.for_each(paths, targets_in, options)
    else:
        groups, is_complete = list(map(targets_in, paths)), True
    total = sum(storage.size_of(target.path) for group in groups for target in group)
    with output.progress("Verifying", total) as count:
        verifier = verify.Verifier(count)
        results = [[verify.verify(t, verifier, options.read_only) for t in g] for g in groups]
    by_group = [list(filter(None, group)) for group in results]
    reports = [report for group in by_group for report in group]
    if options.json:
        output.print_json(reports)
    else:
        for group in by_group:
            for report in group:
                _print(report)
            if len(by_group) > 1 and len(group) > 1:
                print(output.one_line(f"{group[0]['path'].parent}: {_summary(group)}"), end="\n\n")
        if len(reports) > 1:
            print(_summary(reports))
    is_ok = is_complete and reports and all(report["ok"] for report in reports)
    return output.OK if is_ok else output.FINDING


def _summary(reports: list[dict[str, Any]]) -> str:
    size = output.size_text(space.taken_by(report["path"] for report in reports))
    return (
        f"{sum(report['ok'] for report in reports):,} of {len(reports):,} passed. They take {size}."
    )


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
