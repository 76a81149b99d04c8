"""Show a checkpoint's recoverables, and their tensors with dtypes and sizes.

Only the indexes are read, so this is quick for any size, and needs no model code.
"""

import argparse
from typing import Any

from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.store import flaws
from lowmem_ckpt.tools.position import Position

EXAMPLE = "lowmem-ckpt show results/save/CKPT+best --only model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=commands.path, metavar="CKPT", help="a checkpoint, one file, or a run's folder"
    )
    commands.add_choice(parser)
    commands.add_names(parser, "--only", "the recoverables to show")
    parser.add_argument("--summary", action="store_true", help="do not list each tensor")
    parser.add_argument("--json", action="store_true", help="print an object")


def run(options: argparse.Namespace) -> int:
    from lowmem_ckpt.tools.show import show

    shown = show(commands.chosen(options.path, options), options.only)
    for part in shown["recoverables"] if options.summary else ():
        del part["tensors"]
    if options.json:
        output.print_json(shown)
    else:
        _print(shown)
        for flaw in flaws.decode(shown["flaws"]):
            print(output.one_line(f"{flaw}."))
    return output.FINDING if shown["damage"] or shown["flaws"] else output.OK


def _print(shown: dict[str, Any]) -> None:
    path, meta, parts, damage = (shown[key] for key in ("path", "meta", "recoverables", "damage"))
    if meta:
        moment = "at the end of" if meta["end-of-epoch"] else "in the middle of"
        saved = f"saved {output.time_text(meta['unixtime'])}, {moment} an epoch"
        print(output.one_line(f"{path}, {saved}"))
        position = Position(shown["epoch"], shown["step"], shown["learning_rate"])
        for text in filter(None, [output.position_text(position), output.meta_text(meta)]):
            print(output.one_line(text))
        print()
    header = ["recoverable", "format", "size", "tensors", "elements", "dtypes"]
    output.print_table([header, *map(_summary, parts)], right=[2, 3, 4])
    for part in parts:
        if part.get("tensors"):
            print(f"\n{output.one_line(part['path'].name)}")
            output.print_table(map(_tensor, part["tensors"]), right=[3], indent=2)
    notes = [
        *(
            f'{part["path"].name} was saved with frozen="skip", and leaves out '
            f"{output.counted(len(part['left_out']), 'tensor')}."
            for part in parts
            if part["left_out"]
        ),
        *(part["refusal"] for part in parts if part["refusal"]),
        *(f"{path / name} is damaged: {cause}." for name, cause in damage.items()),
    ]
    if notes:
        print("", *map(output.one_line, notes), sep="\n")


def _summary(part: dict[str, Any]) -> list[str]:
    dtypes = ", ".join(f"{name} {output.size_text(size)}" for name, size in part["dtypes"].items())
    counts = [f"{part[key]:,}" if part["dtypes"] else "" for key in ("tensor_count", "elements")]
    name = part["name"] + (" (rest)" if part["is_rest"] else "")
    return [name, part["format"], output.size_text(part["size"]), *counts, dtypes]


def _tensor(tensor: dict[str, Any]) -> list[object]:
    tie = "" if tensor["tied_to"] is None else f"tied to {tensor['tied_to']}"
    return [tensor["key"], tensor["dtype"], tensor["shape"], output.size_text(tensor["size"]), tie]
