"""Runs the user's script in this process, which has run no recipe before."""

import multiprocessing
import os
import runpy
import sys
import traceback
from typing import NoReturn

import numpy as np

# Under `lowmem-ckpt run`'s environment this installs our classes, so it precedes their import.
import speechbrain  # noqa: F401
import torch

from lowmem_ckpt import storage
from lowmem_ckpt.brain.installing import install
from lowmem_ckpt.check import messages
from lowmem_ckpt.check.messages import Failure, Refusal, Trial
from lowmem_ckpt.check.observer import Observer
from lowmem_ckpt.check.redirecting import Redirection


def run(trial: Trial, variables: dict[str, str]) -> None:
    def leave(status: int, message: object = None) -> NoReturn:
        """No `except` of the recipe can hold this up."""
        if message is not None:
            messages.send(trial.mailbox, message)
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(status)

    _forget_launcher(trial, variables)
    install()
    redirection = Redirection(trial, refuse=lambda text: leave(2, Refusal(text)))
    try:
        sys.argv = [trial.recipe.script, *redirection.apply()]
        Observer(trial, redirection.require_known, leave).watch_brains()
        runpy.run_path(trial.recipe.script, run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        leave(1, Failure(_describe(error, sys.path[0])))


def _forget_launcher(trial: Trial, variables: dict[str, str]) -> None:
    """Be as `python train.py` would be."""
    os.chdir(trial.working_folder)
    os.environ.update(variables)
    if threads := variables.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    sys.path[0] = str(storage.resolve(trial.recipe.script).parent)
    multiprocessing.set_start_method(None, force=True)
    # Python seeds its own generator anew after a fork.
    torch.default_generator.seed()
    np.random.seed()


def _describe(error: Exception, recipe_folder: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if os.path.abspath(frame.filename).startswith(recipe_folder)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
