"""Parses the command line, and turns errors into one line and an exit status."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from lowmem_ckpt import supported
from lowmem_ckpt.cli import commands
from lowmem_ckpt.cli.output import FINDING, MISUSE, one_line, warn
from lowmem_ckpt.errors import CheckpointError, UnsupportedVersionError, UsageError
from lowmem_ckpt.storage.urls import Url
from lowmem_ckpt.store.mirror.view import reading_buckets

PROGRAM = "lowmem-ckpt"
# What a shell reports for a program that these signals end.
_INTERRUPTED, _BROKEN_PIPE = 130, 141
_WITHOUT_TORCH = {"list", "migrate", "prune", "rollback"}
_MISUSES = (UsageError, UnsupportedVersionError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSE, f"{self.prog}: {one_line(message)} (see --help)\n")


class _Version(argparse.Action):
    """argparse's own would look the versions up for every command, and wrap the line."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # type: ignore[override]
        others = f"{supported.TORCH.describe()}, {supported.SPEECHBRAIN.describe()}"
        print(f"{PROGRAM} {supported.VERSION} ({others})")
        parser.exit()


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def main(arguments: Sequence[str] | None = None) -> int:
    # A name that the terminal's encoding lacks is no reason to stop.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    logger, handler = logging.getLogger("lowmem_ckpt"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        _require_libraries(options)
        given = (
            v
            for value in vars(options).values()
            for v in (value if isinstance(value, list) else [value])
        )
        with reading_buckets(value for value in given if isinstance(value, Url)):
            status = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes at exit.
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.close()
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        print(f"{PROGRAM} {options.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        is_expected = isinstance(error, (*_MISUSES, CheckpointError, OSError))
        if sys.flags.dev_mode and not is_expected:
            raise
        text = error if is_expected else f"{error!r} (`python -X dev -m lowmem_ckpt` shows where)"
        print(f"{PROGRAM} {options.command}: {one_line(text)}", file=sys.stderr)
        return MISUSE if isinstance(error, _MISUSES) else FINDING
    finally:
        logger.removeHandler(handler)


def _require_libraries(options: argparse.Namespace) -> None:
    if options.command in ("check", "run"):
        # The recipe runs in a new Python, which may find a checkout where this one would not.
        script = options.script[:1] if options.command == "run" and not options.is_module else []
        folders = [os.path.dirname(os.path.abspath(path)) for path in script] or [os.getcwd()]
        supported.TORCH.require(folders)
        supported.SPEECHBRAIN.require(folders)
    elif options.command not in _WITHOUT_TORCH:
        supported.TORCH.require()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Work with SpeechBrain checkpoints and recipes.")
    parser.add_argument(
        "--version", action=_Version, nargs=0, help="show ours, torch's and SpeechBrain's"
    )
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
