"""Each call of a save and a prune fails in turn, as do hooks."""

import contextlib
import errno
import os

import pytest

from tests.crashes.training import (
    NAMES,
    Training,
    assert_next_save_tidies,
    contents,
    leftovers,
    listed_steps,
    make_history,
    restore_copy,
    resumed_step,
)
from tests.storage_calls import LOOKS, calls_of, intercepted


class Fault:
    """Call `number` raises `error`, and so do the later ones for which it `lasts`."""

    def __init__(self, number, error, lasts=lambda call: False, is_late=False):
        self._left, self._error, self._lasts, self._is_late = number, error, lasts, is_late

    def __call__(self, call, perform):
        self._left -= 1
        if self._left >= 0 or (self._left < -1 and not self._lasts(call)):
            return perform()
        # A `close` that fails has closed the file all the same.
        if self._is_late or call.name == "close":
            with contextlib.suppress(OSError):
                perform()
        raise self._error()


def os_error(code):
    return lambda: OSError(code, os.strerror(code))


def needs_space(call):
    # NFS reports a full disk only when a file is synced or closed.
    is_flush = call.name in ("sync", "close") and call.path.is_file()
    return is_flush or call.name in ("create", "make_folder", "write")


class Trials:
    """Saves step 3 and prunes, each time from the same history."""

    def __init__(self, root, name):
        self._root, self._name, self._original = root, name, root.with_name("original")
        make_history(root, name)
        restore_copy(root, self._original)
        self._before = contents(root)
        assert resumed_step(root) == 2
        self._training = Training(root, 3)
        self.calls = calls_of(root, lambda: self._training.save(name))
        self.calls += calls_of(root, self._training.prune)
        # Once this sync has passed, the checkpoint counts as saved.
        self.commit = [(c.name, c.path) for c in self.calls].index(("sync", root))
        restore_copy(self._original, root)

    def is_dispensable(self, call):
        return call.name in LOOKS or (call.name, call.path) == ("make_folder", self._root)

    def run(self, fault):
        """Check what holds after any fault. Return the save's error, and if anything changed."""
        root, saved, error = self._root, None, None
        with intercepted(root, fault) as self.open_files:
            try:
                saved = self._training.save(self._name)
                self._training.prune()
            except (OSError, KeyboardInterrupt) as raised:
                error = None if saved else raised
        has_changed = contents(root) != self._before
        assert has_changed or not saved
        if has_changed:
            assert resumed_step(root) in ((3,) if saved else (2, 3))
            assert 0 in listed_steps(root)
            assert_next_save_tidies(root, self._name)
            restore_copy(self._original, root)
        return error, has_changed


@pytest.fixture(params=NAMES)
def trials(root, request):
    return Trials(root, request.param)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_one_call_fails(trials, code):
    for number, call in enumerate(trials.calls):
        # A lock that cannot be had is a result, which the tests of leftovers cover.
        if (code == errno.ENOSPC and call.name in LOOKS) or call.name == "acquire":
            continue
        print("Failing", call)
        error, has_changed = trials.run(Fault(number, os_error(code)))
        if error:
            assert (error.errno, has_changed, trials.open_files) == (code, False, {})
        elif number <= trials.commit:
            assert trials.is_dispensable(call), "the error was swallowed"


def test_disk_fills_up(trials):
    for number, call in enumerate(trials.calls):
        if call.name in ("create", "make_folder", "write", "sync"):
            print("Full from", call)
            error, has_changed = trials.run(Fault(number, os_error(errno.ENOSPC), needs_space))
            assert bool(error) == (number <= trials.commit)
            assert not error or (error.errno, has_changed) == (errno.ENOSPC, False)


def test_disk_fails_for_good(trials):
    for number, call in enumerate(trials.calls):
        if call.name not in LOOKS:
            print("Failing from", call)
            error, _ = trials.run(Fault(number, os_error(errno.EIO), lambda call: True))
            assert error or number > trials.commit


def test_ctrl_c(trials):
    """Python raises it when the call that was under way has returned."""
    for number, call in enumerate(trials.calls):
        if call.name not in LOOKS:
            print("Interrupted in", call)
            error, has_changed = trials.run(Fault(number, KeyboardInterrupt, is_late=True))
            if number <= trials.commit:
                assert (type(error), has_changed) == (KeyboardInterrupt, False)


def test_pruning_makes_room_on_a_full_disk(root):
    make_history(root, None)
    with intercepted(root, Fault(-1, os_error(errno.ENOSPC), needs_space)):
        Training(root).prune()
    assert (listed_steps(root), leftovers(root)) == ([0, 2], [])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
def test_hook_fails(root, name, kind):
    def hook(notes, path):
        path.write_text("half")
        raise kind("from the hook")

    make_history(root, name)
    before, training = contents(root), Training(root, 3)
    training.checkpointer.custom_save_hooks["notes"] = hook
    with pytest.raises(kind, match="from the hook"):
        training.checkpointer.save_and_keep_only(name=name)
    assert contents(root) == before
    assert_next_save_tidies(root, name)


def test_short_writes(root, monkeypatch):
    write, pwritev = os.write, os.pwritev
    monkeypatch.setattr(os, "write", lambda file, data: write(file, data[:3]))
    monkeypatch.setattr(
        os, "pwritev", lambda file, views, at: pwritev(file, [b"".join(views)[:7]], at)
    )
    Training(root, 1).save()
    assert (resumed_step(root), leftovers(root)) == (1, [])


def test_reused_name_keeps_no_stale_file(root):
    first = Training(root, 1)
    first.checkpointer.add_recoverable("dropped", first.model)
    first.save("latest")
    saved = Training(root, 2).save("latest")
    assert "dropped.ckpt" not in os.listdir(saved.path)
    assert (resumed_step(root), os.listdir(root)) == (2, ["CKPT+latest"])
