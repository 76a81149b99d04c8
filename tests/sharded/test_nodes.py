"""Replicated state on nodes that have a disk each. A folder for each node stands in for it."""

import errno
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from speechbrain.utils.distributed import if_main_process
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import Brain, Checkpointer, CheckpointError, torch_versions
from tests.crashes.processes import die
from tests.sharded.agents import own_disk
from tests.sharded.models import build, full, train
from tests.sharded.ranks import failures_of, on_main, on_ranks
from tests.storage_calls import failing, is_of_tensors
from tests.support import assert_same

# Ranks 0 and 1 are on one node, and 2 and 3 on another.
SECOND_LEADER = 2


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def each_node_gets_a_whole_checkpoint(root):
    first, second = ({**build(None, seed), "counter": EpochCounter(9)} for seed in (0, 1))
    train(first)
    next(first["counter"])
    Checkpointer(own_disk(root), first).save_checkpoint(meta={"loss": 0.5})
    loaded = Checkpointer(own_disk(root), second, verify="first").recover_if_possible()
    assert loaded.meta["loss"] == 0.5 and loaded.path.parent == own_disk(root)
    assert second.pop("counter").current == first.pop("counter").current == 1
    assert_same(full(second), full(first))
    assert files_in(root / "node-0") == files_in(root / "node-1")
    assert os.listdir(own_disk(root)) == [loaded.path.name]


def what_only_the_main_process_writes_reaches_all(root):
    data = bytes(range(256)) * 20_000

    def save(_, path):
        if if_main_process():
            (path / "empty").mkdir(parents=True)
            (path / "large").write_bytes(data)
            (path / "blank").touch()
            (path / "link").symlink_to(path / "large")

    checkpointer = Checkpointer(own_disk(root), {"x": None}, custom_save_hooks={"x": save})
    checkpointer.save_checkpoint()
    path = checkpointer.find_checkpoint().paramfiles["x"]
    assert sorted(os.listdir(path)) == ["blank", "empty", "large", "link"]
    assert (path / "link").resolve() == path / "large" and (path / "large").read_bytes() == data


def every_node_keeps_the_same(root):
    checkpointer = Checkpointer(own_disk(root), build(None))
    for name, loss in (("a", 3), ("b", 1), ("c", 4), ("d", 2), ("d", 5)):
        checkpointer.save_and_keep_only(meta={"loss": loss}, name=name, min_keys=["loss"])
    assert sorted(os.listdir(own_disk(root))) == ["CKPT+b", "CKPT+d"]
    assert checkpointer.find_checkpoint().meta["loss"] == 5


def a_node_that_is_new_or_behind_catches_up(root):
    checkpointer = Checkpointer(own_disk(root), build(None))
    checkpointer.save_checkpoint(name="a")
    on_main(lambda: shutil.rmtree(root / "node-1"))
    checkpointer.save_and_keep_only(name="b")
    assert os.listdir(own_disk(root)) == ["CKPT+b"]


def a_shared_disk_is_written_once(root):
    with mock.patch("os.pwritev", side_effect=os.pwritev) as write:
        Checkpointer(root, build(None)).save_checkpoint(name="a")
    assert write.called == if_main_process()
    assert os.listdir(root) == ["CKPT+a"]


def a_full_disk_on_one_node_fails_all(root):
    checkpointer = Checkpointer(own_disk(root), build(None))
    checkpointer.save_checkpoint(name="a")
    is_full = dist.get_rank() == SECOND_LEADER
    with (
        failing(errno.ENOSPC, "write", when=lambda call: is_full and is_of_tensors(call)),
        pytest.raises(OSError if is_full else CheckpointError, match="No space left"),
    ):
        checkpointer.save_and_keep_only(name="b")
    dist.barrier()
    assert os.listdir(own_disk(root)) == ["CKPT+a"]


def what_needs_a_shared_disk_is_refused(root):
    with pytest.raises(CheckpointError, match=r'"model" is sharded, so .* all nodes share'):
        Checkpointer(own_disk(root), build()).save_checkpoint()
    with pytest.raises(ValueError, match="background=True cannot be used with a disk on each node"):
        Checkpointer(own_disk(root), build(None), background=True).save_checkpoint()
    dist.barrier()
    assert not os.listdir(own_disk(root))


def frozen_files_are_linked_on_each_disk(root):
    checkpointer = Checkpointer(
        own_disk(root), {"model": torch.nn.Linear(2, 2).requires_grad_(False)}, frozen="link"
    )
    checkpointer.save_checkpoint()
    checkpointer.save_checkpoint()
    assert checkpointer.recover_if_possible().paramfiles["model"].stat().st_nlink == 2


CHECKS = [
    each_node_gets_a_whole_checkpoint,
    what_only_the_main_process_writes_reaches_all,
    every_node_keeps_the_same,
    a_node_that_is_new_or_behind_catches_up,
    a_shared_disk_is_written_once,
    a_full_disk_on_one_node_fails_all,
    *([what_needs_a_shared_disk_is_refused] if torch_versions.HAS_SHARDS else []),
    frozen_files_are_linked_on_each_disk,
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_of(CHECKS, 4, tmp_path_factory.mktemp("checks"), per_node=2)


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_nodes(check, failures):
    assert check not in failures, failures[check]


def die_before_publishing(root, name):
    checkpointer = Checkpointer(own_disk(root), build(None))
    checkpointer.save_checkpoint(name="a")
    checkpointer.add_recoverables(build(None, seed=1))
    if not if_main_process():
        os.rename = lambda *_: die()
    with pytest.raises(RuntimeError):
        checkpointer.save_and_keep_only(name=name)


def resume_with_a_brain(root):
    state = build(None, seed=2)
    checkpointer = Checkpointer(own_disk(root), state, allow_partial_load=True)
    with pytest.warns(UserWarning, match="Rank 1 has no whole copy"):
        Brain(run_opts={"device": "cpu"}, checkpointer=checkpointer).on_fit_start()
    assert_same(full(state), full(build(None)))
    checkpointer.save_and_keep_only(name="c")
    assert os.listdir(own_disk(root)) == ["CKPT+c"]


@pytest.mark.parametrize("name", ["a", "b"])
def test_nothing_is_deleted_until_every_node_has_published(tmp_path, name):
    on_ranks(2, die_before_publishing, tmp_path, name, per_node=1, may_die=True)
    on_ranks(2, resume_with_a_brain, tmp_path, per_node=1)
