"""List a folder's checkpoints, and mark the one that a resume would take.

That is the latest which is not known to be damaged, or the best by a key. No tensor data is read,
so a flipped bit shows only after a load or `verify` has found it.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from lowmem_ckpt.cli import output
from lowmem_ckpt.store.survey import Found, size_of
from lowmem_ckpt.tools import choosing

EXAMPLE = "lowmem-ckpt list results/save --min-key WER"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder of checkpoints")
    choosing.add_keys(parser)
    parser.add_argument("--json", action="store_true", help="print an array of objects")


def run(options: argparse.Namespace) -> int:
    checkpoints = choosing.checkpoints_in(options.folder, may_be_empty=True)
    ranked = choosing.best_first(checkpoints, choosing.order_of(options) or choosing.LATEST)
    rows = [_describe(found, found in ranked[:1]) for found in checkpoints]
    if options.json:
        output.print_json(rows)
    elif rows:
        _print(rows, {name for found in checkpoints for name in found.essentials})
    if not rows:
        print(output.one_line(choosing.none_in(options.folder)), file=sys.stderr)
    return output.FINDING if any(found.damage for found in checkpoints) else output.OK


def _describe(found: Found, is_taken: bool) -> dict[str, Any]:
    return {
        "name": found.path.name,
        "path": found.path,
        "unixtime": found.meta.get("unixtime"),
        "size": size_of(found.path),
        "meta": found.meta,
        "recoverables": sorted(found.files),
        "resume": is_taken,
        "damage": found.damage,
    }


def _print(rows: list[dict[str, Any]], everything: set[str]) -> None:
    table = [["", "checkpoint", "time", "size", "notes", "meta"]]
    for row in rows:
        notes = ["damaged"] if row["damage"] else []
        if not row["meta"].get("end-of-epoch", True):
            notes.append("mid-epoch")
        if lacking := sorted(everything.difference(row["recoverables"])):
            notes.append(f"no {', '.join(lacking)}")
        table.append(
            [
                "*" if row["resume"] else "",
                row["name"],
                output.time_text(row["unixtime"]) if row["meta"] else "",
                output.size_text(row["size"]),
                "; ".join(notes),
                output.meta_text(row["meta"]),
            ]
        )
    if not any(line[4] for line in table[1:]):
        table = [line[:4] + line[5:] for line in table]
    output.print_table(table, right=[3])
    print()
    for row in rows:
        for name, cause in sorted(row["damage"].items()):
            print(output.one_line(f"{row['name']}/{name} is damaged: {cause}."))
    taken = [row["name"] for row in rows if row["resume"]]
    print(
        output.one_line(f"* A resume would take {taken[0]}.") if taken else "None can be resumed."
    )
