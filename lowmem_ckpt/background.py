"""The one save of this process that may still be going on. Every layer may import this module."""

import atexit
import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import logging
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable

logger = logging.getLogger(__name__)


class _Job(threading.Thread):
    def __init__(self, work: Callable[[], None], hurry: Callable[[], None]) -> None:
        super().__init__(name="lowmem_ckpt save")
        self._work: Callable[[], None] | None = work
        self.hurry = hurry
        self.error: BaseException | None = None
        # Ctrl-C inside `join` can make a thread count as ended while it runs.
        self.ended = threading.Event()

    def run(self) -> None:
        try:
            assert self._work
            self._work()
        except BaseException as error:
            # They would keep the host copy until the error is raised.
            traceback.clear_frames(error.__traceback__)
            logger.error("A save failed in the background: %r", error)
            self.error = error
        finally:
            self._work = None
            self.ended.set()


_jobs: list[_Job] = []


def is_possible() -> bool:
    return threading.main_thread().is_alive()


def start(work: Callable[[], None], hurry: Callable[[], None]) -> None:
    """Run `work` on a thread. `hurry` makes it stop waiting for its caller."""
    job = _Job(work, hurry)
    job.start()
    _jobs.append(job)


def wait() -> None:
    """Return once nothing is being saved. The error of a save is raised once."""
    for job in list(_jobs):
        if job is threading.current_thread():
            continue
        job.hurry()
        job.ended.wait()
        job.join()
        try:
            _jobs.remove(job)
        except ValueError:
            continue  # Another thread was first.
        if job.error:
            raise job.error


def _wait_at_exit() -> None:
    try:
        wait()
    except BaseException:
        traceback.print_exc()
        # Python ignores what is raised at exit, and a scheduler would take the job for a success.
        if multiprocessing.parent_process():
            _exit_with_failure()  # If it was forked, it runs no `atexit` handlers.
        atexit.register(_run_handlers_and_fail)


def _run_handlers_and_fail() -> None:
    """Registered last, this runs first. The other handlers must not be cut off."""
    atexit.unregister(_run_handlers_and_fail)
    atexit._run_exitfuncs()
    _exit_with_failure()


def _exit_with_failure() -> None:
    try:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


# Thread pools refuse work before `atexit` handlers run. This private hook is how they learn of
# the exit, and the latest to register runs first.
if is_possible():
    threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_jobs.clear)
