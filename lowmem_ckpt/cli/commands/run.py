"""Run an unedited script, with lowmem_ckpt in the place of SpeechBrain's checkpointing.

This process becomes `python SCRIPT ARGUMENT...`, and calls `install()` when the script imports
speechbrain. Under torchrun: torchrun --nproc-per-node 2 -m lowmem_ckpt run train.py hparams.yaml

With --evaluate, `fit` is skipped as under --test_only, `evaluate` loads that checkpoint, and no
checkpoint is saved or deleted.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.cli.commands import add_choice, choice_of, chosen, local_path
from lowmem_ckpt.cli.startup import sitecustomize
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.tools import choosing

EXAMPLE = "lowmem-ckpt run train.py hparams.yaml --device=cpu"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [-m] [--evaluate CKPT] SCRIPT [ARGUMENT ...]"
    # Or an option of the script's, such as `--m`, would be refused as an ambiguous one of ours.
    parser.allow_abbrev = False
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    parser.add_argument(
        "--evaluate",
        type=local_path,
        metavar="CKPT",
        help="only test this checkpoint, or the one that the next options choose in this folder",
    )
    add_choice(parser)
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="with all that follows it"
    )


def run(options: argparse.Namespace) -> int:
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not script:
        raise UsageError("name the script to run (see --help)")
    if not (options.is_module or storage.exists(script[0])):
        raise UsageError(f"{script[0]} does not exist")
    # A new interpreter gives the script its own `__main__`, signals and exit status. It also
    # reaches workers that are spawned, which import the script again.
    command = [
        sys.executable,
        *_interpreter_options(),
        "-m" if options.is_module else "--",
        *script,
    ]
    os.environ.pop(sitecustomize.EVALUATE_VARIABLE, None)
    if tested := _to_evaluate(options):
        os.environ[sitecustomize.EVALUATE_VARIABLE] = str(tested)
    os.environ.update(installing_variables())
    if sys.platform == "win32":  # There, `execv` returns to the shell at once.
        child = subprocess.Popen(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return child.wait()
    os.execv(sys.executable, command)


def _to_evaluate(options: argparse.Namespace) -> Path | None:
    if options.evaluate is None:
        if choice_of(options):
            raise UsageError("--min-key, --max-key and --latest need --evaluate FOLDER.")
        return None
    if choosing.is_one_file(options.evaluate):
        raise UsageError(f"{options.evaluate} is one file. Name the folder of a checkpoint.")
    path = chosen(options.evaluate, options)
    choosing.require_one(path)
    # The script may change its directory.
    return path.absolute()


def installing_variables() -> dict[str, str]:
    """With these, a Python calls `install()` when it imports speechbrain."""
    search_path = filter(None, [sitecustomize.FOLDER, os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(search_path), sitecustomize.PREFIX_VARIABLE: sys.prefix}


def _interpreter_options() -> list[str]:
    """What this Python was started with, such as the `-u` that torchrun adds."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1][1:].isalpha():
        options[-1] = options[-1].removesuffix("m").removesuffix("c")
    # The first two would make it ignore PYTHONPATH.
    return [option for option in options if option not in ("-E", "-I", "-", "--")]
