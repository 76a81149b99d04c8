"""Starting and ending threads, with an interrupt at each line."""

import _thread
import contextlib
import itertools
import sys
import threading
import time

import pytest

from lowmem_ckpt import background
from lowmem_ckpt.threads import run_on_threads


@contextlib.contextmanager
def no_threads():
    """The system refuses each new thread, as it has no room for such a stack."""
    before = threading.stack_size(2**60)
    try:
        with pytest.raises(RuntimeError):
            threading.Thread().start()
        yield
    finally:
        threading.stack_size(before)


def test_no_thread_outlives_an_interrupt_at_any_line():
    before = set(threading.enumerate())
    steps = []

    def work():
        for _ in range(3):
            steps.append(time.sleep(0.001))

    def trace(frame, event, _):
        if event == "line" and next(lines) == chosen:
            raise KeyboardInterrupt
        return trace

    for chosen in itertools.count():  # noqa: B007 (`trace` reads it)
        lines, earlier = itertools.count(), sys.gettrace()
        steps.clear()
        try:
            sys.settrace(trace)
            run_on_threads(work, 3, stop=lambda: None)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        count = len(steps)
        assert count in (0, 9) and set(threading.enumerate()) == before
        time.sleep(0.003)
        assert len(steps) == count
    assert chosen > 20 and len(steps) == 9


@pytest.mark.parametrize("refusing", [(_thread, "start_new_thread"), (threading.Thread, "start")])
def test_the_work_is_done_where_no_thread_can_start(monkeypatch, refusing):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(*refusing, refuse)
    calls = []
    run_on_threads(lambda: calls.append(1), 3, stop=lambda: None)
    assert calls == [1]


def test_an_upload_on_the_callers_thread_goes_on_after_an_interrupt():
    rounds = []

    def work():
        rounds.append(threading.current_thread())
        if len(rounds) == 1:
            raise KeyboardInterrupt

    worker = background.Worker(work)
    with no_threads():
        with pytest.raises(KeyboardInterrupt):
            worker.wake()
        worker.wait()
    assert rounds == [threading.current_thread()] * 2


def test_an_error_is_raised_on_the_callers_thread():
    with pytest.raises(ZeroDivisionError):
        run_on_threads(lambda: 1 / 0, 2, stop=lambda: None)
