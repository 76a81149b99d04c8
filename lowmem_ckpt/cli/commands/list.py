"""List a folder's checkpoints, and mark the one that a resume would take.

That is the latest which is not known to be damaged or to have NaN weights. With a key, the best is
marked instead, which is the one that an evaluation by that key loads. No tensor data is read, so a
flipped bit shows only after a load or `verify` has found it.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.store import flaws, health
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.retention import LATEST, Order
from lowmem_ckpt.tools import choosing

EXAMPLE = "lowmem-ckpt list results/save --min-key WER"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=commands.path, metavar="DIR", help="the folder of checkpoints"
    )
    commands.add_keys(parser)
    parser.add_argument("--json", action="store_true", help="print an array of objects")


def run(options: argparse.Namespace) -> int:
    checkpoints = choosing.checkpoints_in(options.folder, may_be_empty=True)
    order = commands.order_of(options)
    ranked = choosing.best_first(checkpoints, order or LATEST)
    rows = [_describe(stored, stored in ranked[:1]) for stored in checkpoints]
    if options.json:
        output.print_json(rows)
    elif rows:
        _print(rows, {name for stored in checkpoints for name in health.essentials(stored)})
        for line in _choices(checkpoints, order, ranked):
            print(output.one_line(line))
    if not rows:
        print(output.one_line(choosing.none_in(options.folder)), file=sys.stderr)
    return output.FINDING if any(c.damage or c.flaws for c in checkpoints) else output.OK


def _describe(stored: StoredCheckpoint, is_taken: bool) -> dict[str, Any]:
    return {
        "name": stored.path.name,
        "path": stored.path,
        "unixtime": stored.meta.get("unixtime"),
        "size": storage.size_of(stored.path),
        "meta": stored.meta,
        "recoverables": sorted(stored.files),
        "resume": is_taken,
        "damage": stored.damage,
        "flaws": flaws.encode(stored.flaws),
    }


def _print(rows: list[dict[str, Any]], everything: set[str]) -> None:
    table = [["", "checkpoint", "time", "size", "notes", "meta"]]
    for row in rows:
        notes = ["damaged"] if row["damage"] else []
        notes += sorted({flaw["kind"] for flaw in row["flaws"]})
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
        for flaw in flaws.decode(row["flaws"]):
            print(output.one_line(f"{row['name']}/{flaw}."))


def _choices(
    checkpoints: list[StoredCheckpoint], order: Order | None, ranked: list[StoredCheckpoint]
) -> Iterator[str]:
    if order and ranked:
        yield f"* {ranked[0].path.name} is the best by {order.by}."
    if latest := choosing.best_first(checkpoints, LATEST) if order else ranked:
        yield f"{'' if order else '* '}A resume would take {latest[0].path.name}."
        if older := choosing.fuller_than(latest[0], checkpoints):
            needed = ", ".join(sorted(older[1]))
            yield f"A load that needs {needed} would take {older[0].path.name}."
    else:
        yield "None can be resumed."
    if later := choosing.passed_over(checkpoints):
        yield f"A load without {', '.join(sorted(later[1]))} would take {later[0].path.name}."
