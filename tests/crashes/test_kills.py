"""A saver is killed before each of its calls that can change the disk."""

import itertools

import pytest

from tests.crashes.processes import kill_at_each_call, kill_before
from tests.crashes.training import (
    NAMES,
    Training,
    assert_next_save_tidies,
    leftovers,
    listed_steps,
    make_history,
    resumed_step,
)


def assert_every_kill_is_survived(root, name, old):
    training = Training(root, 4)

    def save_and_prune():
        training.save(name)
        training.prune()

    steps, kinds = [], set()
    for call in kill_at_each_call(root, save_and_prune):
        kinds.add(call.name)
        steps.append(resumed_step(root))
        assert old is None or 0 in listed_steps(root)
        assert_next_save_tidies(root, name)
    # There is one moment at which the new state takes over.
    assert [step for step, _ in itertools.groupby(steps)] == [old, 4]
    return kinds


@pytest.mark.parametrize("name", NAMES)
def test_save_and_prune(root, name):
    make_history(root, name)
    kinds = assert_every_kill_is_survived(root, name, old=2)
    assert kinds == {
        "create", "acquire", "write", "set_mtime", "sync", "close",
        "make_folder", "rename", "delete",
    }  # fmt: skip


def test_first_save(root):
    root.mkdir()
    assert_every_kill_is_survived(root, None, old=None)


@pytest.mark.parametrize(
    ("is_fatal", "old"),
    [
        (lambda call: call.name == "rename" and call.target.name == "CKPT+latest", 2),
        (lambda call: call.name == "rename" and "~" in call.path.name, 3),
    ],
    ids=["between the renames", "before the replaced one goes"],
)
def test_save_that_clears_up_after_earlier_kills(root, is_fatal, old):
    make_history(root, "latest")
    kill_before(is_fatal, root, lambda: Training(root, 3).save("latest"))
    checkpointer = Training(root).checkpointer
    kill_before(
        lambda call: call.name == "delete" and call.path.is_dir(),
        root,
        lambda: checkpointer.delete_checkpoints(
            num_to_keep=0, ckpt_predicate=lambda c: c.meta["step"] == 1
        ),
    )
    assert len(leftovers(root)) >= 3
    training = Training(root, 4)
    for call in kill_at_each_call(root, lambda: training.save("latest")):
        # With nothing left to clear, the rest is a save like any other.
        is_clear = call.name == "create" and not leftovers(root)
        assert (resumed_step(root), listed_steps(root)[0]) == (old, 0)
        assert_next_save_tidies(root, "latest")
        if is_clear:
            break
