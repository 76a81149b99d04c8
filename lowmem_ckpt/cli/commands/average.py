"""Average the best or the latest checkpoints, into a new checkpoint or a file.

An OUTPUT that ends in .ckpt, .pt, .pth, .bin or .safetensors is a file with one recoverable.
Any other is a new checkpoint CKPT+NAME, or the folder in which to make CKPT+average. That also
gets the other files of the first checkpoint, so that the recipe's checkpointer can load it.
Without N, each of several runs' folders stands for its latest checkpoint, or its best by a key.
"""

import argparse

from lowmem_ckpt import storage
from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.retention import LATEST
from lowmem_ckpt.tools import choosing

EXAMPLE = "lowmem-ckpt average results/save --best 5 --min-key WER --output model.ckpt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        type=commands.path,
        metavar="PATH",
        help="a folder of checkpoints, or each one",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--latest",
        type=commands.count,
        nargs="?",
        const=True,
        metavar="N",
        help="take the N latest",
    )
    which.add_argument("--best", type=commands.count, metavar="N", help="take the N best by a key")
    commands.add_keys(parser)
    add(
        "-o",
        "--output",
        type=commands.local_path,
        required=True,
        help="a file, a checkpoint or a folder",
    )
    commands.add_names(parser, "--only", "the recoverables to average (default: all modules)")
    commands.add_names(parser, "--without", "those to leave out, such as the optimizer")
    add("--force", action="store_true", help="replace OUTPUT")
    add("--json", action="store_true", help="print an object")


def _sources(options: argparse.Namespace) -> list[StoredCheckpoint]:
    is_counted = options.best or type(options.latest) is int
    if len(options.sources) > 1 and commands.choice_of(options) and not is_counted:
        if options.latest and commands.order_of(options):
            raise UsageError("Choose by --latest or by a key, and not by both.")
        return choosing.to_average(
            [commands.chosen(p, options) for p in options.sources], LATEST, None
        )
    if options.latest is True:
        raise UsageError("--latest needs the number of checkpoints to average.")
    order = commands.order_for_best(options) or LATEST
    return choosing.to_average(options.sources, order, options.best or options.latest)


def run(options: argparse.Namespace) -> int:
    sources = _sources(options)
    from lowmem_ckpt.tools.average import average

    with output.progress("Averaging", None) as on_progress:
        result = average(
            sources, options.output, options.only, options.without, options.force, on_progress
        )
    size = storage.size_of(result.path)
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
