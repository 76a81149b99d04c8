"""Threads that Ctrl-C cannot lose. Every layer may import this module.

An interrupt inside `Thread.start`, `Thread.join` or `Event.wait` can leave a lock held, or a thread
running that nobody knows of. Only the main thread is interrupted, so a bare thread makes those
calls, and the caller takes single steps that are safe to repeat.
"""

import _thread
import collections
import contextlib
import functools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from lowmem_ckpt.cleanup import always, on_failure

C = TypeVar("C", bound=Any)
P = ParamSpec("P")
T = TypeVar("T")

# Windows delivers Ctrl-C only between two waits.
_WAIT_SECONDS = 0.1


def with_cleanup(action: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Like `try` and `finally`, but an interrupt cannot skip `cleanup`, which may run twice."""
    try:
        try:
            return action()
        finally:
            cleanup()
    finally:
        cleanup()


class Crew:
    """Calls `work` once on each of up to `count` threads. Any call may be interrupted."""

    def __init__(self, work: Callable[[], object], count: int = 1, name: str = "lowmem_ckpt"):
        self._work: Callable[[], object] | None = work
        self._count = count
        self._name = name
        # Whether the work runs. One atomic `setdefault` settles the race of `start` and `dismiss`.
        self._decision: dict[str, bool] = {}
        self._end = threading.Lock()
        self._end.acquire()
        self.has_ended = False
        self.errors: list[BaseException] = []

    def start(self) -> bool:
        """Return False if Python starts no more threads, as when it exits."""
        if sys.is_finalizing():  # Before Python 3.12, the thread would start and never run.
            return False
        try:
            _thread.start_new_thread(self._supervise, ())
        except RuntimeError:
            return False
        return True

    def wait(self) -> None:
        """Return once the threads that `start` has begun are gone."""
        while not self.has_ended:
            if self._end.acquire(timeout=_WAIT_SECONDS):
                self._end.release()

    def dismiss(self) -> None:
        """Drop work that has not begun, and wait for the rest. An interrupt is raised after it."""
        interrupts: list[BaseException] = []
        while not self.has_ended:
            try:
                if self._decision.setdefault("runs", False):
                    self.wait()
                else:
                    self._work, self.has_ended = None, True
            except BaseException as interrupt:
                interrupts[:] = [interrupt]
        if interrupts:
            raise interrupts.pop()

    def _supervise(self) -> None:
        if not self._decision.setdefault("runs", True):
            return
        try:
            self._run_threads()
        finally:
            self._work, self.has_ended = None, True
            self._end.release()

    def _run_threads(self) -> None:
        finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        threads = [
            threading.Thread(target=self._run, args=(finished,), name=self._name, daemon=True)
            for _ in range(self._count)
        ]
        try:
            for thread in threads:
                thread.start()
        except RuntimeError:
            if threads[0].ident is None:  # The system's last thread was this one.
                self._run(finished)
        except BaseException as error:
            self.errors.append(error)
        # `join` would enter this bare thread in `threading.enumerate()` for good.
        for _ in (thread for thread in threads if thread.ident is not None):
            finished.get()
        while any(thread.is_alive() for thread in threads):
            time.sleep(0)

    def _run(self, finished: "queue.SimpleQueue[None]") -> None:
        try:
            assert self._work
            self._work()
        except BaseException as error:
            self.errors.append(error)
        finally:
            finished.put(None)


def run_on_threads(work: Callable[[], object], count: int, stop: Callable[[], object]) -> None:
    """Share `work` among `count` threads, or do it here if none can start. Raise its first error.

    When this returns or raises, none of them runs. `stop` asks them to end early.
    """
    crew = Crew(work, count)

    def run() -> None:
        if crew.start():
            crew.wait()
        else:
            work()

    def end() -> None:
        stop()
        crew.dismiss()

    try:
        with_cleanup(run, end)
        if crew.errors:
            raise crew.errors[0]
    finally:
        crew.errors.clear()  # Their tracebacks hold the crew.


def in_parallel(work: Callable[[C], T], items: Iterable[C], count: int) -> dict[C, T]:
    """Return the result for each item. After an error no further one is begun."""
    left, results = collections.deque(items), {}

    def run() -> None:
        with on_failure(left.clear):
            while True:
                try:
                    item = left.popleft()
                except IndexError:
                    return
                results[item] = work(item)

    if min(count, len(left)) > 1:
        run_on_threads(run, min(count, len(left)), stop=left.clear)
    else:
        run()
    return results


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate short work that an interrupt must come before or after. It runs on a thread."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _thread.get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        results: list[T] = []
        run_on_threads(lambda: results.append(function(*args, **kwargs)), 1, lambda: None)
        return results.pop()

    return call


@contextlib.contextmanager
def closing_surely(open_it: Callable[[], C]) -> Iterator[C]:
    """Like `contextlib.closing`, for what stays open if it is lost, such as a bare descriptor."""
    opened: list[C] = []
    with always(uninterrupted(lambda: opened and opened.pop().close())):
        uninterrupted(lambda: opened.append(open_it()))()
        yield opened[0]
