"""Parses the command line, and turns errors into one line and an exit status."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from lowmem_ckpt.cli import commands
from lowmem_ckpt.cli.output import FINDING, MISUSE, UsageError, one_line
from lowmem_ckpt.errors import CheckpointError

PROGRAM = "lowmem-ckpt"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSE, f"{self.prog}: {one_line(message)} (see --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except (UsageError, CheckpointError, OSError) as error:
        print(f"{PROGRAM} {options.command}: {one_line(error)}", file=sys.stderr)
        return MISUSE if isinstance(error, UsageError) else FINDING


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Work with SpeechBrain checkpoints and recipes.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            found.name,
            help=description.partition("\n")[0],
            description=description,
            epilog=f"example:\n  {command.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
