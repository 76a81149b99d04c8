"""A save clears what dead savers left, and nothing of a live one."""

import os
import shutil
import signal
import socket
import sys
import threading
import time

import pytest

from tests.crashes.processes import FORK, PATIENCE, die, exit_code, kill_before, running
from tests.crashes.training import (
    Training,
    assert_next_save_tidies,
    contents,
    leftovers,
    listed_steps,
    resumed_step,
    save_notes,
)
from tests.storage_calls import LOOKS, calls_of, injecting, intercepted


@pytest.fixture(params=["locks", "no locks"])
def any_file_system(request):
    has_locks = request.param == "locks"
    with injecting(lambda call, perform: perform() if has_locks else None, "acquire"):
        yield


def save_with(root, step, in_the_middle, name=None):
    def hook(notes, path):
        in_the_middle(path.parent)
        save_notes(notes, path)

    training = Training(root, step)
    training.checkpointer.custom_save_hooks["notes"] = hook
    training.save(name)


def kill_a_save(root):
    kill_before(lambda call: call.path.name == "notes.ckpt", root, Training(root, 1).save)
    assert leftovers(root)


def make_old(root):
    an_hour_ago = time.time() - 3600
    for path in root.rglob("*"):
        os.utime(path, (an_hour_ago, an_hour_ago))


class Pause:
    """Holds up another process or thread."""

    def __init__(self):
        # A process that is killed while it waits for an `Event` would hang whoever sets it.
        self._reached, self._over = FORK.Semaphore(0), FORK.Semaphore(0)

    def __call__(self, *_):
        self._reached.release()
        assert self._over.acquire(timeout=PATIENCE)

    def __enter__(self):
        assert self._reached.acquire(timeout=PATIENCE)

    def __exit__(self, *_):
        self._over.release()


def test_killed_save_is_cleared(root, any_file_system):
    kill_a_save(root)
    assert_next_save_tidies(root, None)


def test_killed_save_is_cleared_after_short_writes(root, any_file_system, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda file, data: write(file, data[:1]))
    kill_a_save(root)
    assert_next_save_tidies(root, None)


@pytest.mark.parametrize("clearer", ["a new process", "the child"])
def test_killed_save_is_cleared_while_its_child_lives(root, any_file_system, clearer):
    pause, done = Pause(), Pause()

    def child():
        pause()
        if clearer == "the child":
            Training(root, 2).save()
        done()

    def fork_and_die(_):
        if os.fork() == 0:
            try:
                child()
            finally:
                os._exit(0)
        die()

    with running(lambda: save_with(root, 1, fork_and_die)) as saver, pause:
        # With a timeout, `join` waits for a pipe that the child holds open.
        saver.join()
        assert saver.exitcode == -signal.SIGKILL
        assert leftovers(root)
        if clearer == "a new process":
            Training(root, 2).save()
    with done:
        assert (listed_steps(root), leftovers(root)) == ([2], [])


def test_save_of_a_live_process_is_left_alone(root, any_file_system):
    pause = Pause()
    with running(lambda: save_with(root, 1, pause)) as saver:
        with pause:
            Training(root, 2).save()
        assert exit_code(saver) == 0
    assert (listed_steps(root), leftovers(root), resumed_step(root)) == ([1, 2], [], 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc where there are no locks")
def test_slow_save_of_a_live_process_is_left_alone(root, any_file_system):
    pause = Pause()
    with running(lambda: save_with(root, 1, pause)) as saver:
        with pause:
            make_old(root)
            Training(root, 2).save()
        assert exit_code(saver) == 0
    assert listed_steps(root) == [1, 2]


def test_save_of_another_thread_is_left_alone(root, any_file_system):
    pause = Pause()
    thread = threading.Thread(target=save_with, args=(root, 1, pause))
    thread.start()
    with pause:
        Training(root, 2).save()
        # Closing any descriptor of a file drops the locks of the whole process.
        with running(Training(root, 3).save) as other:
            assert exit_code(other) == 0
    thread.join()
    assert (listed_steps(root), leftovers(root)) == ([1, 2, 3], [])


@pytest.mark.parametrize("names", [(None, None), ("latest", None), ("latest", "latest")], ids=str)
def test_another_process_saves_before_each_call(root, names):
    def start():
        shutil.rmtree(root, ignore_errors=True)
        Training(root, 0).save(names[0])

    def serve():
        while True:
            request.recv()
            Training(root, 2).save(names[1])
            request.send("saved")

    start()
    training = Training(root, 1)
    calls = [c for c in calls_of(root, lambda: training.save(names[0])) if c.name not in LOOKS]
    ask, request = FORK.Pipe()
    with running(serve):
        request.close()
        for number, call in enumerate(calls):
            print("Overtaken before", call)
            start()
            countdown = list(range(number + 1))

            def overtake(call, perform, countdown=countdown):
                if call.name not in LOOKS and countdown and countdown.pop() == 0:
                    ask.send("save")
                    assert ask.poll(PATIENCE) and ask.recv() == "saved"
                return perform()

            with intercepted(root, overtake):
                training.save(names[0])
            expected = {(None, None): [[0, 1, 2]], ("latest", None): [[1, 2]]}
            assert listed_steps(root) in expected.get(names, [[1], [2]])
            assert resumed_step(root) in (1, 2)
            assert leftovers(root) == []


def test_leftover_of_another_host_is_cleared_once_idle(root, any_file_system, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        kill_a_save(root)
    theirs = contents(root)
    Training(root, 2).save()
    assert theirs.items() <= contents(root).items()
    make_old(root)
    assert_next_save_tidies(root, None)


@pytest.mark.parametrize("name", [None, "latest"])
@pytest.mark.parametrize("moment", ["in a hook that makes its folder", "before a rename"])
def test_save_that_was_taken_for_dead_fails_and_changes_nothing(root, name, moment):
    """Another host sees no lock, and clears a save that has been idle for too long."""
    Training(root, 0).save("None")
    Training(root, 1).save(name)
    before = contents(root)

    def clear():
        for path in root.glob(".saving-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def hook(folder):
        if moment == "in a hook that makes its folder":
            clear()
            folder.mkdir()

    def before_call(call, perform):
        if moment == "before a rename" and call.name == "rename":
            clear()
        return perform()

    with intercepted(root, before_call), pytest.raises(OSError):
        save_with(root, 2, hook, name)
    assert contents(root) == before


def test_files_of_the_user_are_no_leftovers(root):
    names = [".saving-money", ".hidden", "CKPT+notes~", "log.txt"]
    root.mkdir()
    for name in names:
        (root / name).write_text("mine")
    Training(root, 1).save()
    assert leftovers(root) == sorted(names)
