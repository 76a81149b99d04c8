"""Each module is a command: a docstring, `EXAMPLE`, `add_arguments(parser)` and `run(options)`.

All are imported for every command, so each imports torch and the like only inside `run`.
Here are the arguments that they share.
"""

import argparse
from pathlib import Path

from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.storage.urls import is_url, path_of
from lowmem_ckpt.store.checkpoint import SUFFIX
from lowmem_ckpt.store.retention import Order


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


def add_keys(parser: argparse.ArgumentParser) -> None:
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument("--min-key", metavar="KEY", help="best is the lowest KEY in the meta")
    keys.add_argument("--max-key", metavar="KEY", help="best is the highest KEY in the meta")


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
