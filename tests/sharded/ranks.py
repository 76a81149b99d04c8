"""Runs a function on several ranks. They are forked from a server that has made all imports."""

import contextlib
import datetime
import faulthandler
import functools
import gc
import multiprocessing.forkserver
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lowmem_ckpt import torch_versions
from tests.support import ROOT

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.sharded.preload"])
# Only a hang takes this long.
PATIENCE = 120
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
DIED = "died"


def on_ranks(count, function, *args, per_node=None, may_die=False):
    """Return each rank's result, or `DIED`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        start = functools.partial(_start, Path(folder), count, per_node or count, function, args)
        processes = [stack.enter_context(started(start, rank)) for rank in range(count)]
        for process in processes:
            process.join(PATIENCE)
        return results_in(folder, count, may_die)


def failures_of(checks, count, root, per_node=None):
    """Give each check a folder. They share ranks, whose first use of DTensors takes seconds."""
    failures, remaining = {}, list(checks)
    while remaining:
        try:
            on_ranks(count, _check_in_turn, remaining, root, per_node=per_node)
            break
        except AssertionError as error:
            failed, *remaining = [c for c in remaining if not (root / f"{c.__name__}.ok").exists()]
            failures[failed] = str(error)
    return failures


def _check_in_turn(checks, root):
    for check in checks:
        (root / check.__name__).mkdir(exist_ok=True)
        with warnings.catch_warnings():
            check(root / check.__name__)
        on_main((root / f"{check.__name__}.ok").touch)


def on_main(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def results_in(folder, count, may_die=False):
    files = [Path(folder, str(rank)) for rank in range(count)]
    outcomes = [pickle.loads(f.read_bytes()) if f.exists() else (None, DIED) for f in files]
    failures = [f"rank {rank}: {error}" for rank, (error, _) in enumerate(outcomes) if error]
    assert not failures, "\n".join([failures[0], *(f.splitlines()[-1] for f in failures[1:])])
    results = [result for _, result in outcomes]
    assert may_die or not any(result is DIED for result in results), "a rank died or hangs"
    return results


@contextlib.contextmanager
def started(function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)  # From elsewhere, the server would silently preload nothing.
        multiprocessing.forkserver.ensure_running()
    process = SERVER.Process(target=function, args=args)
    process.start()
    try:
        yield process
    finally:
        process.terminate()  # Unlike a kill, this lets torchrun take its workers along.
        process.join()


def _start(folder, count, per_node, function, args, rank):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank % per_node),
        GROUP_RANK=str(rank // per_node),
        WORLD_SIZE=str(count),
        GLOO_SOCKET_IFNAME=LOOPBACK,
    )
    serve(folder, (folder / "store").as_uri(), function, args)
    os._exit(0)


def serve(folder, init_method, function, args):
    """Be the rank that the environment names, and leave the outcome in `folder`."""
    gc.freeze()  # Or a collection would copy the whole inherited heap.
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(PATIENCE - 5)
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = datetime.timedelta(seconds=PATIENCE)
    # Under torchrun, torch picks the backend, as it does for `init_device_mesh`.
    is_implied = init_method == "env://" and not torch_versions.accelerator()
    dist.init_process_group(None if is_implied else "gloo", init_method, timeout, count, rank)
    try:
        outcome = None, function(*args)
        # Leaving would break the connections of a rank that is still receiving.
        with contextlib.suppress(RuntimeError):
            dist.barrier()
    except BaseException:
        outcome = traceback.format_exc(), None
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
