"""List checkpoints with their epoch, step and learning rate, and mark the one that a resume takes.

That is the latest which is not known to be damaged or to have NaN weights. With a key, the best is
marked instead, which is the one that an evaluation by that key loads. No tensor data is read, so a
flipped bit shows only after a load or `verify` has found it.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.store import flaws, health, shelves
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.retention import LATEST, Order
from lowmem_ckpt.tools import choosing, experiments, space
from lowmem_ckpt.tools.position import position_of

EXAMPLE = "lowmem-ckpt list results --recursive --min-key WER"


@dataclass
class _Experiment:
    folder: Path
    checkpoints: list[StoredCheckpoint]
    set_aside: list[StoredCheckpoint]
    sizes: dict[Path, int]
    size: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands.add_folders(parser, "DIR", "a folder of checkpoints")
    commands.add_keys(parser)
    parser.add_argument("--json", action="store_true", help="print an array of objects")


def run(options: argparse.Namespace) -> int:
    folders, order = experiments.find(options.paths, options.recursive), commands.order_of(options)
    found, is_complete = commands.for_each(folders, _read, options)
    everything = [stored for experiment in found for stored in experiment.checkpoints]
    choosing.require_key(everything, order or LATEST)
    rows = []
    for experiment in found:
        checkpoints = experiment.checkpoints
        has_key = any(map((order or LATEST).applies_to, checkpoints))
        ranked = choosing.best_first(checkpoints, order or LATEST) if has_key else []
        if not checkpoints:
            print(output.one_line(choosing.none_in(experiment.folder)), file=sys.stderr)
        elif options.json:
            rows += [_describe(c, experiment, c in ranked[:1]) for c in checkpoints]
        else:
            _print(experiment, order, ranked, commands.are_many(options))
    if options.json:
        output.print_json(rows)
    elif commands.are_many(options):
        counts = output.counted(len(found), "folder"), output.counted(len(everything), "checkpoint")
        print(f"{', '.join(counts)}, {output.size_text(sum(e.size for e in found))} in all.")
    has_findings = any(stored.damage or stored.flaws for stored in everything)
    return output.OK if is_complete and not has_findings else output.FINDING


def _read(folder: Path) -> _Experiment:
    listed = choosing.checkpoints_in(folder, may_be_empty=True)
    aside = shelves.set_aside(folder)
    return _Experiment(folder, listed, aside, *space.sizes_of(c.path for c in (*listed, *aside)))


def _describe(stored: StoredCheckpoint, experiment: _Experiment, is_taken: bool) -> dict[str, Any]:
    return {
        "name": stored.path.name,
        "path": stored.path,
        "folder": experiment.folder,
        "folder_size": experiment.size,
        "unixtime": stored.meta.get("unixtime"),
        **vars(position_of(stored)),
        "size": experiment.sizes[stored.path],
        "meta": stored.meta,
        "recoverables": sorted(stored.files),
        "resume": is_taken,
        "damage": stored.damage,
        "flaws": flaws.encode(stored.flaws),
    }


def _print(
    experiment: _Experiment, order: Order | None, ranked: list[StoredCheckpoint], has_heading: bool
) -> None:
    checkpoints = experiment.checkpoints
    summary = f"{output.counted(len(checkpoints), 'checkpoint')}, "
    if experiment.set_aside:
        summary += f"and {len(experiment.set_aside):,} set aside in {shelves.FOLDER}/, "
    summary = f"{experiment.folder}: {summary}{output.size_text(experiment.size)}"
    if has_heading:
        print(output.one_line(summary))
    everything = {name for stored in checkpoints for name in health.essentials(stored)}
    rows = [_cells(c, experiment.sizes[c.path], c in ranked[:1], everything) for c in checkpoints]
    labels = [label for label in rows[0] if not label or any(row[label] for row in rows)]
    numbers = [n for n, label in enumerate(labels) if label in ("epoch", "step", "lr", "size")]
    output.print_table([labels, *([row[label] for label in labels] for row in rows)], numbers)
    findings = [line for stored in checkpoints for line in _findings(stored)]
    lines = [*findings, *_choices(checkpoints, order, ranked)]
    print(*map(output.one_line, [*lines, ""] if has_heading else ["", summary, *lines]), sep="\n")


def _cells(
    stored: StoredCheckpoint, size: int, is_taken: bool, everything: set[str]
) -> dict[str, str]:
    notes = ["damaged"] if stored.damage else []
    notes += sorted({flaw.kind for flaw in stored.flaws})
    if not stored.meta.get("end-of-epoch", True):
        notes.append("mid-epoch")
    if lacking := sorted(everything.difference(stored.files)):
        notes.append(f"no {', '.join(lacking)}")
    return {
        "": "*" if is_taken else "",
        "checkpoint": stored.path.name,
        "time": output.time_text(stored.meta["unixtime"]) if stored.meta else "",
        **output.position_cells(position_of(stored)),
        "size": output.size_text(size),
        "notes": "; ".join(notes),
        "meta": output.meta_text(stored.meta),
    }


def _findings(stored: StoredCheckpoint) -> Iterator[str]:
    for name, cause in sorted(stored.damage.items()):
        yield f"{stored.path.name}/{name} is damaged: {cause}."
    for flaw in stored.flaws:
        yield f"{stored.path.name}/{flaw}."


def _choices(
    checkpoints: list[StoredCheckpoint], order: Order | None, ranked: list[StoredCheckpoint]
) -> Iterator[str]:
    if order and ranked:
        yield f"* {ranked[0].path.name} is the best by {order.by}."
    elif order:
        yield f"None that is sound has {order.by}."
    if latest := choosing.best_first(checkpoints, LATEST) if order else ranked:
        yield f"{'' if order else '* '}A resume would take {latest[0].path.name}."
        if older := choosing.fuller_than(latest[0], checkpoints):
            needed = ", ".join(sorted(older[1]))
            yield f"A load that needs {needed} would take {older[0].path.name}."
    else:
        yield "None can be resumed."
    if later := choosing.passed_over(checkpoints):
        yield f"A load without {', '.join(sorted(later[1]))} would take {later[0].path.name}."
