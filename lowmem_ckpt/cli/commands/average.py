"""Average the best or the latest checkpoints, into a new checkpoint or a file.

An OUTPUT that ends in .ckpt, .pt, .pth, .bin or .safetensors is a file with one recoverable.
Any other is a new checkpoint CKPT+NAME, or the folder in which to make CKPT+average. That also
gets the other files of the first checkpoint, so that the recipe's checkpointer can load it.
"""

import argparse
from pathlib import Path

from lowmem_ckpt.cli import output
from lowmem_ckpt.errors import UsageError, damaged
from lowmem_ckpt.store.survey import Found, size_of, survey_one
from lowmem_ckpt.tools import choosing

EXAMPLE = "lowmem-ckpt average results/save --best 5 --min-key WER --output model.ckpt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources", nargs="+", type=Path, metavar="PATH", help="a folder of checkpoints, or each one"
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--latest", type=choosing.count, metavar="N", help="take the N latest")
    which.add_argument("--best", type=choosing.count, metavar="N", help="take the N best by a key")
    choosing.add_keys(parser)
    add("-o", "--output", type=Path, required=True, help="a file, a checkpoint or a folder")
    choosing.add_names(parser, "--only", "the recoverables to average (default: all modules)")
    choosing.add_names(parser, "--without", "those to leave out, such as the optimizer")
    add("--force", action="store_true", help="replace OUTPUT")
    add("--json", action="store_true", help="print an object")


def run(options: argparse.Namespace) -> int:
    sources = _choose(options)
    choosing.require_known([*options.only, *options.without], sources[0].files, sources[0].path)
    if both := set(options.only) & set(options.without):
        raise UsageError(f'"{both.pop()}" is in both --only and --without.')
    from lowmem_ckpt.tools.average import average

    result = average(sources, options.output, options.only, options.without, options.force)
    size = size_of(result.path)
    if options.json:
        output.print_json({**vars(result), "size": size, "sources": [s.path for s in sources]})
        return output.OK
    count = output.counted(len(sources), "checkpoint")
    print(output.one_line(f"Averaged {', '.join(result.averaged)} of {count}:"))
    output.print_table([(s.path, output.meta_text(s.meta)) for s in sources], indent=2)
    if result.copied:
        print(output.one_line(f"Copied from the first: {', '.join(result.copied)}."))
    print(output.one_line(f"Wrote {result.path} ({output.size_text(size)})."))
    return output.OK


def _choose(options: argparse.Namespace) -> list[Found]:
    order = choosing.order_for_best(options) or choosing.LATEST
    count = options.best or options.latest
    candidates = [found for path in options.sources for found in _candidates(path, count)]
    # A link such as `CKPT+best` must not count twice.
    by_folder: dict[Path, Found] = {}
    for found in sorted(candidates, key=lambda found: found.path.is_symlink()):
        by_folder.setdefault(found.path.resolve(), found)
    distinct = [found for found in candidates if found in by_folder.values()]
    for found in distinct:
        if found.may_be_whole and not count:
            found.damage = {}  # Whoever names it wants the files that it has.
    damage = [
        damaged(found.path / name, cause)
        for found in distinct
        for name, cause in found.damage.items()
    ]
    if not count:
        if damage:
            raise damage[0]
        return distinct
    # A loss that is NaN comes from weights that would spoil the mean.
    ranked = [found for found in choosing.best_first(distinct, order) if order.has_rank(found)]
    if not ranked:
        raise damage[0] if damage else UsageError("There is no checkpoint to choose from.")
    for found in distinct:
        for name, cause in found.damage.items():
            output.warn(f"{found.path} is left out: {name} is damaged: {cause}.")
    if len(ranked) < count:
        output.warn(f"{count} checkpoints were asked for, and there are only {len(ranked)}.")
    return ranked[:count]


def _candidates(path: Path, count: int | None) -> list[Found]:
    choosing.require_existing(path)
    if choosing.is_one_file(path):
        raise UsageError(f"{path} is one file. Name checkpoints, and their recoverable in --only.")
    if choosing.is_one_checkpoint(path):
        return [survey_one(path)]
    checkpoints = choosing.checkpoints_in(path)
    if not count:
        raise UsageError(f"Choose among the checkpoints in {path} with --latest N or --best N.")
    return [found for found in checkpoints if not found.is_average]
