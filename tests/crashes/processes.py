"""Forked processes, which start at once. Their tensors must be too small for OpenMP."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal

from tests.storage_calls import LOOKS, intercepted

FORK = multiprocessing.get_context("fork")
# Only a hang takes this long.
PATIENCE = 60


@contextlib.contextmanager
def running(action):
    process = FORK.Process(target=action)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_before(is_fatal, root, action):
    """Run `action` in a process that is killed before the first call that `is_fatal`."""

    def doomed():
        with intercepted(root, lambda call, perform: die() if is_fatal(call) else perform()):
            action()

    with running(doomed) as process:
        assert exit_code(process) == -signal.SIGKILL


def kill_at_each_call(root, action, names=None):
    """Yield with `root` as a kill before each call leaves it, starting from what it holds now.

    A kill loses nothing that a call has done. So one process copies the folder before each call,
    and is killed after the last, since a fork takes longer than a save.
    """
    copies = root.with_name("before-each-call")
    shutil.rmtree(copies, ignore_errors=True)
    copies.mkdir()

    def doomed():
        calls = []

        def copy_first(call, perform):
            if call.name in names if names else call.name not in LOOKS:
                shutil.copytree(root, copies / str(len(calls)))
                calls.append(call)
            return perform()

        with intercepted(root, copy_first):
            action()
        (copies / "calls").write_bytes(pickle.dumps(calls))
        die()

    with running(doomed) as process:
        assert exit_code(process) == -signal.SIGKILL
    for number, call in enumerate(pickle.loads((copies / "calls").read_bytes())):
        shutil.rmtree(root)
        (copies / str(number)).rename(root)
        print("Killed before", call)
        yield call
