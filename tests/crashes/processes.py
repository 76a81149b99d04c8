"""Forked processes, which start at once. Their tensors must be too small for OpenMP."""

import contextlib
import itertools
import multiprocessing
import os
import signal

from tests.crashes.training import restore_copy
from tests.storage_calls import LOOKS, calls_of, intercepted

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
    """Yield after each kill, and start each time from what `root` holds now."""

    def counts(call):
        return call.name in names if names else call.name not in LOOKS

    original = root.with_name("original")
    restore_copy(root, original)
    for number, call in enumerate(list(filter(counts, calls_of(root, action)))):
        restore_copy(original, root)
        count = itertools.count()
        kill_before(lambda c, n=number, i=count: counts(c) and next(i) == n, root, action)
        print("Killed before", call)
        yield call
