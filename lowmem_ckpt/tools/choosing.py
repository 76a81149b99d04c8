"""How commands find checkpoints, and choose the best or the latest."""

import argparse
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.formats.kinds import is_sharded_folder
from lowmem_ckpt.store import checkpoint, meta
from lowmem_ckpt.store.retention import Order, rank
from lowmem_ckpt.store.survey import Found, survey

LATEST = Order("unixtime")


def add_keys(parser: argparse.ArgumentParser) -> None:
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument("--min-key", metavar="KEY", help="best is the lowest KEY in the meta")
    keys.add_argument("--max-key", metavar="KEY", help="best is the highest KEY in the meta")


def add_names(parser: argparse.ArgumentParser, option: str, help: str) -> None:
    parser.add_argument(
        option, nargs="+", action="extend", default=[], type=_name, metavar="NAME", help=help
    )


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


def best_first(checkpoints: Sequence[Found], order: Order) -> list[Found]:
    """Rank those that are not damaged, and have the key."""
    readable = [found for found in checkpoints if found.meta]
    if readable and not any(map(order.applies_to, readable)):
        keys = sorted({str(key) for found in readable for key in found.meta})
        raise UsageError(
            f'No checkpoint has "{order.by}" in its meta. They have {", ".join(keys)}.'
        )
    try:
        return rank([found for found in readable if not found.damage], order)
    except TypeError:
        raise UsageError(f'The values of "{order.by}" cannot be compared.') from None


def require_existing(path: Path) -> None:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")


def is_one_file(path: Path) -> bool:
    return not path.is_dir() or is_sharded_folder(path)


def is_one_checkpoint(path: Path) -> bool:
    """A folder with a recoverable's file counts too, such as an export or a pretrained model."""
    names = os.listdir(path)
    if meta.FILE_NAME in names:
        return True
    has_checkpoints = any(name.startswith(f"{checkpoint.PREFIX}+") for name in names)
    return not has_checkpoints and bool(checkpoint.files_of(path, names))


def checkpoints_in(path: Path, may_be_empty: bool = False) -> list[Found]:
    require_existing(path)
    if not path.is_dir():
        raise UsageError(f"{path} is a file. Name the folder that holds the checkpoints.")
    if (path / meta.FILE_NAME).exists():
        raise UsageError(f"{path} is one checkpoint. Name the folder that holds it.")
    checkpoints = survey(path)
    if not (checkpoints or may_be_empty):
        raise UsageError(none_in(path))
    return checkpoints


def none_in(path: Path) -> str:
    deeper = next(path.glob(f"*/{checkpoint.PREFIX}*/{meta.FILE_NAME}"), None)
    return f"{path} holds no checkpoints." + (f" {deeper.parent.parent} does." if deeper else "")


def _name(text: str) -> str:
    """People also type the name of its file."""
    return text.removesuffix("/").removesuffix(checkpoint.SUFFIX)


def require_known(names: Sequence[str], known: Collection[str], where: object) -> None:
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f'There is no "{unknown[0]}" in {where}, only {", ".join(sorted(known))}.')
