"""Each module is a command: a docstring, `EXAMPLE`, `add_arguments(parser)` and `run(options)`.

All are imported for every command, so each imports torch and the like only inside `run`.
Here are the arguments that they share.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from lowmem_ckpt.cli import output
from lowmem_ckpt.errors import CheckpointError, UsageError
from lowmem_ckpt.storage.urls import is_url, path_of
from lowmem_ckpt.store.checkpoint import SUFFIX
from lowmem_ckpt.store.retention import LATEST, Order
from lowmem_ckpt.tools import choosing

T = TypeVar("T")


def path(text: str) -> Path:
    """It may be a URL in a bucket."""
    try:
        return path_of(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def local_path(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError("it has to be a local path, and no URL")
    return Path(text)


def add_folders(parser: argparse.ArgumentParser, metavar: str, help: str) -> None:
    parser.add_argument("paths", nargs="+", type=path, metavar=metavar, help=help)
    parser.add_argument(
        "-r", "--recursive", action="store_true", help="take each folder of checkpoints below"
    )


def are_many(options: argparse.Namespace) -> bool:
    return options.recursive or len(options.paths) > 1


def for_each(
    folders: Sequence[Path], work: Callable[[Path], T], options: argparse.Namespace
) -> tuple[list[T], bool]:
    """Return the results, and whether none is lacking. An error in one does not stop the rest."""
    results, errors = [], []
    for folder in folders:
        try:
            results.append(work(folder))
        except (CheckpointError, OSError, UsageError) as error:
            if not are_many(options):
                raise
            errors.append((folder, error))
    last = None if results else errors.pop()[1]
    for folder, cause in errors:
        output.warn(f"{folder} is left out: {cause}")
    if last:
        raise last
    return results, not errors


def add_keys(parser: argparse.ArgumentParser, with_latest: bool = False) -> None:
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument("--min-key", metavar="KEY", help="best is the lowest KEY in the meta")
    keys.add_argument("--max-key", metavar="KEY", help="best is the highest KEY in the meta")
    if with_latest:
        keys.add_argument("--latest", action="store_true", help="take the latest of a run's folder")


def add_choice(parser: argparse.ArgumentParser) -> None:
    """Add the options by which `chosen` takes a checkpoint from a run's folder."""
    add_keys(parser, with_latest=True)


def choice_of(options: argparse.Namespace) -> Order | None:
    return LATEST if options.latest else order_of(options)


def chosen(path: Path, options: argparse.Namespace) -> Path:
    """Return the checkpoint that the options choose in a run's folder. Any other path stays."""
    order, folder = choice_of(options), choosing.folder_of_run(path)
    if folder and order:
        return choosing.best_in(folder, order).path
    if folder:
        raise UsageError(
            f"{folder} holds checkpoints. Name one, such as "
            f"{choosing.checkpoints_in(folder)[-1].path}, or choose with --latest, --min-key or "
            "--max-key."
        )
    if order:
        choosing.require_one(path)
    return path


def add_names(parser: argparse.ArgumentParser, option: str, help: str) -> None:
    parser.add_argument(
        option, nargs="+", action="extend", default=[], type=_name, metavar="NAME", help=help
    )


def _name(text: str) -> str:
    """People also type the name of its file."""
    return text.removesuffix("/").removesuffix(SUFFIX)


def count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 up")
    return int(text)


def order_of(options: argparse.Namespace) -> Order | None:
    if options.min_key is not None:
        return Order(options.min_key, lowest_first=True)
    return None if options.max_key is None else Order(options.max_key)


def order_for_best(options: argparse.Namespace) -> Order | None:
    order = order_of(options)
    if options.best and not order:
        raise UsageError("--best needs --min-key or --max-key.")
    if order and not options.best:
        raise UsageError("--min-key and --max-key need --best N.")
    return order
