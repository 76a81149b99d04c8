"""Read every byte of a checkpoint, or of all in a folder, and name each damaged file.

Damage is noted in the checkpoint, so that a resume skips it, and a note on a file that passes is
lifted. A file that was edited and is valid is no finding.
"""

import argparse
from pathlib import Path
from typing import Any

from lowmem_ckpt.cli import output
from lowmem_ckpt.store import manifest
from lowmem_ckpt.store.survey import Found, size_of, survey_one
from lowmem_ckpt.tools import choosing, verify

EXAMPLE = "lowmem-ckpt verify results/save"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths", nargs="+", type=Path, metavar="PATH", help="a checkpoint, a folder of them, a file"
    )
    add("--read-only", action="store_true", help="note nothing in the checkpoints")
    add("--json", action="store_true", help="print an array of objects")


def run(options: argparse.Namespace) -> int:
    targets = [target for path in options.paths for target in _targets(path)]
    with output.progress("Verifying", sum(size_of(path) for path, _ in targets)) as count:
        verifier = verify.Verifier(count)
        results = [_verify(verifier, *target, options.read_only) for target in targets]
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


def _targets(path: Path) -> list[tuple[Path, Found | None]]:
    choosing.require_existing(path)
    if choosing.is_one_file(path):
        return [(path, None)]
    found = (
        [survey_one(path)] if choosing.is_one_checkpoint(path) else choosing.checkpoints_in(path)
    )
    return [(checkpoint.path, checkpoint) for checkpoint in found]


def _verify(
    verifier: verify.Verifier, path: Path, found: Found | None, is_read_only: bool
) -> dict[str, Any] | None:
    folder = path if found else path.parent
    verdicts = (
        verifier.checkpoint(found) if found else verifier.part(path, manifest.read(folder) or {})
    )
    if found and not found.is_still_there():
        output.warn(f"{path} was deleted or replaced while it was read.")
        return None
    if not is_read_only:
        verify.record(folder, verdicts)
    files = [
        {"path": folder / name, "status": verdict.status.value, "cause": verdict.cause}
        for name, verdict in verdicts.items()
    ]
    is_ok = not any(verdict.status.is_finding for verdict in verdicts.values())
    return {"path": path, "ok": is_ok, "files": files}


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
