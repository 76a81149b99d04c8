"""An upload is not lost where no thread can start, or where the exit would not wait for one."""

import threading

import pytest

from tests.crashes.processes import exit_code
from tests.crashes.training import Training
from tests.sharded.ranks import started
from tests.test_threads import no_threads


def save_without_threads(kind, root):
    with no_threads():
        for step in (0, 1):
            Training(root / "old", step, kind).checkpointer.save_and_keep_only({"step": step})
        assert Training(root / "new", 5, kind).resume() == 1


def save_after_the_main_thread(kind, root):
    def save():
        threading.main_thread().join()
        Training(root, 1, kind).checkpointer.save_and_keep_only({"step": 1})

    threading.Thread(target=save).start()


@pytest.mark.parametrize("save", [save_without_threads, save_after_the_main_thread])
def test_the_mirror_gets_the_checkpoint(bucket, tmp_path, save):
    with started(save, bucket.kind, tmp_path) as process:
        assert (exit_code(process), bucket.steps()) == (0, [1])
