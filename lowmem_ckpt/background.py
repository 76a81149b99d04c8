"""The save and the uploads that may still be going on. Every layer may import this module."""

import atexit
import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import contextlib
import functools
import logging
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from lowmem_ckpt.threads import Crew, uninterrupted, with_cleanup

logger = logging.getLogger(__name__)

# For the call that has woken a worker, to return before the two compete.
_HEAD_START = 0.005


class Abandoned(Exception):
    """Ends a job whose call was interrupted. Nobody is left to hear of it."""


class Job:
    """Runs `work` on a thread. `hurry` makes it stop waiting for its caller."""

    def __init__(self, work: Callable[[], None], hurry: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self.hurry = hurry
        self.error: BaseException | None = None
        self.thread: int | None = None
        self.crew = Crew(self._run, name="lowmem_ckpt save")

    def start(self) -> None:
        """If this is interrupted, call `dismiss`."""
        if not self.crew.start():
            self.crew.dismiss()
            self.hurry()
            self._run()
        # Only now, or a signal handler could wait for a thread that has yet to be started.
        _jobs.append(self)

    def dismiss(self) -> None:
        """Drop the work if it has not begun. Else wait for it, and forget its error."""
        self.hurry()
        self.crew.dismiss()
        self._work, self.hurry = None, _nothing
        with contextlib.suppress(ValueError):
            _jobs.remove(self)

    def _run(self) -> None:
        self.thread = threading.get_ident()
        try:
            assert self._work
            self._work()
        except Abandoned:
            pass
        except BaseException as error:
            # They would keep the host copy until the error is raised.
            traceback.clear_frames(error.__traceback__)
            logger.error("A save failed in the background: %r", error)
            self.error = error
        finally:
            self._work = self.thread = None
            self.hurry = _nothing  # Its owner may hold this job.


class Worker:
    """Uploads on a thread: `work` runs once more after each `wake`. A later round can make up for
    one that has failed, so only the error of the last is raised.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._crew: Crew | None = None
        self.is_due = self._has_failed = False
        self._error: Exception | None = None

    def wake(self) -> None:
        """Where no thread can start, or the exit would not wait for one, this returns when done."""
        self._begin()
        if not is_possible():
            self.outlast()

    @uninterrupted
    def _begin(self) -> None:
        with self._lock:
            self.is_due = True
            if self._crew:
                return
            self._crew = crew = Crew(self._run, name="lowmem_ckpt upload")
            _workers.add(self)
        if not crew.start():
            with_cleanup(self._run, functools.partial(self._end_without, crew))

    def _end_without(self, crew: Crew) -> None:
        with self._lock:
            if self._crew is crew:  # An interrupt has cut the round short.
                self._crew, self._has_failed = None, True
        crew.dismiss()

    def _run(self) -> None:
        time.sleep(_HEAD_START)
        while self._is_wanted():
            try:
                self._work()
                self._error, self._has_failed = None, False
            except Exception as error:
                traceback.clear_frames(error.__traceback__)
                logger.error("The mirror is not up to date: %s", error)
                self._error, self._has_failed = error, True

    def _is_wanted(self) -> bool:
        with self._lock:
            is_due, self.is_due = self.is_due, False
            if not is_due:
                self._crew = None
                if not self._error:
                    _workers.discard(self)
            return is_due

    def outlast(self) -> None:
        while crew := self._crew:
            crew.wait()

    def wait(self) -> None:
        """An error that is raised here is not raised again at exit."""
        if self._has_failed and not self._crew:
            self.wake()
        self.outlast()
        error, self._error = self._error, None
        _workers.discard(self)
        if error:
            raise error


_jobs: list[Job] = []
# Those that are at work, or have an error to raise.
_workers: set[Worker] = set()


def _nothing() -> None:
    pass


def is_possible() -> bool:
    """Whether the exit is still to come, and will wait for what is begun now."""
    return threading.main_thread().is_alive()


def is_busy() -> bool:
    return not all(job.crew.has_ended for job in _jobs)


def wait() -> None:
    """Return once nothing is being saved. The error of a save is raised once.

    An interrupt ends the wait, and not the save.
    """
    for job in list(_jobs):
        if job.thread == threading.get_ident():
            continue
        job.hurry()
        job.crew.wait()
        try:
            _jobs.remove(job)
        except ValueError:
            continue  # Another thread was first.
        if job.error:
            raise job.error


def outlast_uploads() -> None:
    """Their errors are left for the exit to raise."""
    for worker in list(_workers):
        worker.outlast()


def _outlast_interrupts() -> None:
    """The threads of a save die with the process, so Ctrl-C must not end this wait."""
    while is_busy():
        try:
            for job in list(_jobs):
                job.hurry()
                job.crew.wait()
        except KeyboardInterrupt:
            with contextlib.suppress(KeyboardInterrupt, OSError):
                os.write(2, b"A checkpoint is still being saved. The process ends after that.\n")


def _wait_at_exit() -> None:
    _outlast_interrupts()
    has_failed = False
    for finish in (wait, *(worker.wait for worker in list(_workers))):
        try:
            finish()
        except (Exception, KeyboardInterrupt):  # An upload can be cut off safely.
            traceback.print_exc()
            has_failed = True
    if has_failed:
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
atexit.register(_outlast_interrupts)  # An interrupt can make Python skip that hook.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_jobs.clear)
    os.register_at_fork(after_in_child=_workers.clear)
