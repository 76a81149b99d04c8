"""Forked processes, which start at once. Their tensors must be too small for OpenMP."""

import contextlib
import multiprocessing
import os
import signal

from tests.storage_calls import intercepted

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
