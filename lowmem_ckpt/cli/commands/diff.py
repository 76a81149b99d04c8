"""Show what has changed from A to B: keys, shapes, weights, meta and optimizer settings.

Each is a checkpoint, a file, a model in the hub's layout, or a run's folder with an option that
chooses in it. The tensors that have moved most come first, by |B - A| / |A|.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.tools.position import Position

if TYPE_CHECKING:
    from lowmem_ckpt.tools.diff import Diff, Row

EXAMPLE = "lowmem-ckpt diff results/save/CKPT+best results/save --latest --only model"

_SHOWN = 20
_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", type=commands.path, metavar="A", help="a checkpoint, a file or a run's folder")
    add("b", type=commands.path, metavar="B", help="another")
    commands.add_choice(parser)
    commands.add_names(parser, "--only", "the recoverables to compare, an optimizer with its state")
    add("--all", action="store_true", help=f"print more than {_SHOWN} lines of each kind")
    add("--json", action="store_true", help="print an object")


def run(options: argparse.Namespace) -> int:
    a, b = commands.chosen(options.a, options), commands.chosen(options.b, options)
    from lowmem_ckpt.tools.diff import diff

    with output.progress("Comparing", None) as on_progress:
        result = diff(a, b, options.only, on_progress)
    if options.json:
        output.print_json(vars(result))
    else:
        _print(result, None if options.all else _SHOWN)
    return output.OK


def _print(result: "Diff", limit: int | None) -> None:
    def section(
        title: str, rows: "list[Row]", cells: "Callable[[Row], list[str]]", head: Sequence[str] = ()
    ) -> None:
        if rows:
            print(f"\n{title}")
            table = [[_name(row), *cells(row)] for row in rows[:limit]]
            output.print_table([*filter(None, [head]), *table], range(1, len(head) - 1), indent=2)
        if len(rows) > len(rows[:limit]):
            print(f"  and {len(rows) - _SHOWN:,} more (see --all)")

    output.print_table(
        (
            label,
            side["path"],
            output.position_text(Position(side["epoch"], side["step"], side["learning_rate"])),
        )
        for label, side in (("A", result.a), ("B", result.b))
    )
    meta = [row for row in result.meta if row["key"] != "unixtime"]
    changes = {
        "Meta": meta,
        "Optimizer settings": result.settings,
        "Other values": result.values,
        "Reshaped": result.reshaped,
        "Another dtype": result.recast,
    }
    for title, rows in changes.items():
        section(title, rows, _change)
    for title, rows in (("Added", result.added), ("Removed", result.removed)):
        section(title, rows, lambda row: [row["dtype"] or "", str(row["shape"] or "")])
    head = ["", "relative", "distance", "largest", ""]
    section("Moved, largest first", result.moved, _figures, head)
    section("In all", result.totals, _total, head)
    section("Not compared", result.not_compared, lambda row: [row["cause"]])
    if not any([*changes.values(), result.added, result.removed, result.moved]):
        print(f"\n{'Nothing else' if result.not_compared else 'Nothing'} was found to differ.")


def _name(row: "Row") -> str:
    return "/".join(filter(None, (row.get("recoverable"), row.get("key"))))


def _change(row: "Row") -> list[str]:
    sides = [row.get(side, "(absent)") for side in "ab"]
    before, after = (f"{value:.6g}" if isinstance(value, float) else str(value) for value in sides)
    # The difference may lie in the digits that were left out.
    before, after = map(repr, sides) if before == after else (before, after)
    return [f"{_shortened(before)} -> {_shortened(after)}"]


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH // 2]} ... {text[-_WIDTH // 2 :]}"


def _figures(row: "Row", *notes: Any) -> list[str]:
    relative = "from 0" if row["relative"] is None else f"{row['relative']:.3g}"
    if row["non_finite"]:
        notes = (*notes, f"{output.counted(row['non_finite'], 'value')} NaN or infinite")
    return [relative, f"{row['distance']:.3g}", f"{row['largest']:.3g}", "; ".join(notes)]


def _total(row: "Row") -> list[str]:
    return _figures(row, f"{row['moved']:,} of {output.counted(row['tensors'], 'tensor')} moved")
