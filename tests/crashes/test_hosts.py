"""Several hosts save to one folder, on a mount whose locks do not reach from one to another."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from lowmem_ckpt import Checkpointer, CheckpointError
from lowmem_ckpt.store import owners
from tests.crashes.processes import FORK, PATIENCE, exit_code, running
from tests.crashes.test_leftovers import Pause, kill_a_save, make_old, save_with
from tests.crashes.training import Training, leftovers, listed_steps
from tests.sharded.ranks import on_ranks
from tests.storage_calls import LOOKS, calls_of, injecting, intercepted, is_of_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def refuse_lock(*_):
    raise OSError(errno.ENOSYS, "not implemented")


# As with Lustre's `localflock` or NFS's `local_lock`, and as with Lustre's `noflock`.
LOCKS = {"local": lambda *_: None, "none": refuse_lock}


@contextlib.contextmanager
def on_host(name, locks="local", boot=None):
    """Like NFS, it keeps what is written to a lock file to itself until a close."""
    write, close, cache = os.write, os.close, {}

    def write_to_cache(file, data):
        if not (path := os.readlink(f"/proc/self/fd/{file}")).endswith(".lock"):
            return write(file, data)
        cache[path] = cache.get(path, b"") + data
        return len(data)

    def flush_and_close(file):
        if data := cache.pop(os.readlink(f"/proc/self/fd/{file}"), None):
            write(file, data)
        close(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: name)
        patch.setattr(owners, "_boot", lambda: boot or f"boot-of-{name}")
        patch.setattr(fcntl, "lockf", LOCKS[locks])
        patch.setattr(os, "write", write_to_cache)
        patch.setattr(os, "close", flush_and_close)
        yield


@pytest.mark.parametrize("locks", LOCKS)
def test_another_host_saves_before_each_call(root, locks):
    def serve():
        with on_host("second", locks):
            while request.recv():
                Training(root, 2).save()
                request.send("saved")

    def overtake(call, perform):
        if call.name not in LOOKS and next(count) == number:
            ask.send("save")
            assert ask.poll(PATIENCE) and ask.recv() == "saved"
        return perform()

    training = Training(root, 1)
    calls = [call for call in calls_of(root, training.save) if call.name not in LOOKS]
    # Once the first file is written, nothing changes for the other host until the rename.
    moments = [n for n, call in enumerate(calls) if n < 8 or call.path.parent == root]
    ask, request = FORK.Pipe()
    with running(serve), on_host("first", locks):
        for number in moments:
            print("Overtaken before", calls[number])
            shutil.rmtree(root)
            root.mkdir()
            count = itertools.count()
            with intercepted(root, overtake):
                training.save()
            assert (listed_steps(root), leftovers(root)) == ([1, 2], [])


@pytest.mark.parametrize("locks", LOCKS)
def test_a_clone_with_the_same_name_is_left_alone(root, locks):
    def save_on_clone():
        with on_host("node", locks, boot="the-clone"):
            save_with(root, 1, pause)

    pause = Pause()
    Training(root, 0).save()
    with running(save_on_clone) as saver:
        with pause, on_host("node", locks):
            Training(root, 2).save()
        assert exit_code(saver) == 0
    assert (listed_steps(root), leftovers(root)) == ([0, 1, 2], [])


def test_a_leftover_from_before_a_restart_is_cleared_at_once(root, monkeypatch):
    with on_host("node", boot="the-earlier"):
        kill_a_save(root)
    monkeypatch.setattr(owners, "_boot_time", lambda: time.time() + 1)
    with on_host("node"):
        Training(root, 2).save()
    assert leftovers(root) == []


def follow_a_background_save(root, locks, trouble):
    """The main process writes only once the other host has looked at its lock file thrice."""
    looks, looked = itertools.count(1), root.with_name("looked")

    def write_late(call, perform):
        if is_of_tensors(call):
            deadline = time.monotonic() + PATIENCE
            while not looked.exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            if trouble == "a full disk":
                raise OSError(errno.ENOSPC, "no room")
        return perform()

    def look(call, perform):
        if call.path.suffix != ".lock":
            return perform()
        if next(looks) == 3:
            looked.touch()
        if trouble == "a clock that is behind":
            make_old(root)
        if trouble == "stale handles" and looked.exists():
            raise OSError(errno.ESTALE, "Stale file handle")
        return perform()

    rank = dist.get_rank()
    saver = Checkpointer(root, {"model": Training(root, 1).model}, background=True)
    calls = injecting(look, "open_lock") if rank else injecting(write_late, "create")
    with on_host(f"node-{rank}", locks), calls:
        saver.save_checkpoint({"step": 1})
        try:
            saver.wait()
        except (OSError, CheckpointError) as error:
            return "no room" in str(error) and "failed"
        finally:
            looked.touch()
        return [checkpoint.meta["step"] for checkpoint in saver.list_checkpoints()]


def follow_in_each_case(folder, cases):
    return [
        follow_a_background_save(Path(folder, str(number), "save"), *case)
        for number, case in enumerate(cases)
    ]


def test_a_rank_on_another_host_waits_for_a_background_save(tmp_path):
    troubles = (None, "a clock that is behind", "stale handles", "a full disk")
    cases = list(itertools.product(LOCKS, troubles))
    expected = {case: "failed" if "a full disk" in case else [1] for case in cases}
    for outcomes in on_ranks(2, follow_in_each_case, tmp_path, cases, per_node=1):
        assert dict(zip(cases, outcomes, strict=True)) == expected
