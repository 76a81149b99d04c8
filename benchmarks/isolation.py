"""Runs a function in a process of its own.

Children are forked, which saves seconds of imports each. So the parent must run no torch
operation: a child would inherit a thread pool without its threads, and hang. Nor may it start CUDA.
"""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import host_memory
from benchmarks.results import Skipped

T = TypeVar("T")
_SAMPLE_SECONDS = 0.002
_ROOT = Path(__file__).resolve().parents[1]


class Failed(Exception):
    """The child raised an exception, or died."""


def preload(modules: Iterable[str]) -> None:
    """Import once what the children need."""
    for module in modules:
        # The child that needs a broken module meets the error again, and reports it.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(module)
    gc.freeze()  # or each child's first collection would copy the whole inherited heap


def call(function: Callable[[], T], samples: list[tuple[float, int]] | None = None) -> T:
    """Return `function()`. Meanwhile add the time and its resident bytes to `samples`, if given."""
    context: Any = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(function, sender))
    child.start()
    sender.close()
    try:
        while samples is not None and not receiver.poll(_SAMPLE_SECONDS):
            samples.append((time.perf_counter(), host_memory.resident(child.pid)))
        return _receive(receiver)
    except EOFError:
        child.join()
        raise Failed(f"the process died with status {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()


def call_anew(function: Callable[[], T], environment: Mapping[str, str]) -> T:
    """Return `function()` from a new interpreter, for variables that are read only at the start."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-c", f"import {__name__} as m; m._answer({theirs.fileno()})"]
        child = subprocess.Popen(command, cwd=_ROOT, env=environment, pass_fds=[theirs.fileno()])
    with ours, child:
        try:
            ours.send(function)
            return _receive(ours)
        except (EOFError, ConnectionError):
            raise Failed(f"the process died with status {child.wait()}") from None
        finally:
            child.kill()


def _answer(descriptor: int) -> None:
    connection = Connection(descriptor)
    _serve(connection.recv(), connection)


def _receive(connection: Connection) -> Any:
    answer = connection.recv()
    if isinstance(answer, Skipped | Failed):
        raise answer
    return answer


def _serve(function: Callable[[], object], sender: Connection) -> None:
    warnings.simplefilter("ignore")  # peers would repeat theirs in every round
    logging.getLogger("lowmem_ckpt.dropin.settings").disabled = True  # The rates differ by design.
    try:
        sender.send(function())
    except Skipped as reason:
        sender.send(reason)
    except ModuleNotFoundError as error:
        sender.send(Skipped(f"{error.name} is not installed"))
    except BaseException as error:  # DCP's own exception is no `Exception`
        traceback.print_exc()
        first_line = str(error).partition("\n")[0]
        sender.send(Failed(f"{type(error).__name__}: {first_line}"))
