"""Mismatches, damage, failing ranks and refused options, with sharded state."""

import errno
import json
import os
import shutil
import types
import warnings

import pytest

pytest.importorskip("torch", "2.6")

import torch
import torch.distributed as dist
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.distributed import MainProcessContext, main_process_only
from speechbrain.utils.epoch_loop import EpochCounter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

import lowmem_ckpt
from lowmem_ckpt import (
    Checkpointer,
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
)
from tests.crashes.processes import die
from tests.sharded.models import Net, build, full, shard, train
from tests.sharded.ranks import DIED, failures_of, on_main, on_ranks
from tests.storage_calls import failing, is_of_tensors
from tests.support import assert_same, flip_bit


def save_twice(root):
    """Return the older state."""
    state = {**build(), "counter": EpochCounter(9)}
    for name in ("old", "new"):
        older = full(build()) if name == "old" else full({**state, "counter": 1})
        train(state)
        next(state["counter"])
        Checkpointer(root, state).save_checkpoint(name=name)
    return older


def spoil_a_shard_of_rank_1(root, name="new"):
    """Only that rank reads it."""
    folder = root / f"CKPT+{name}/optimizer.ckpt"
    saved = torch.load(folder / "shards.index")
    rows = saved["state"]["state"][0]["exp_avg"]
    (offset,) = rows[rows[:, 0] == 1][:, 1].tolist()
    flip_bit(folder / "__1_0.distcp", offset)


def a_mismatch_changes_nothing(root):
    save_twice(root)
    extra = Net(seed=1)
    extra.bias = torch.nn.Parameter(torch.zeros(3))
    wide = build(seed=1, hidden=10)
    for state, message in (
        (wide, r"block.0.weight is \[8, 6\] in the file and \[10, 6\]"),
        ({"model": shard(extra)}, "bias is in the model but not in the file"),
        ({**build(seed=1), "optimizer": wide["optimizer"]}, r"state.1.exp_avg is \[8, 6\]"),
    ):
        before = full(state)
        with pytest.raises(CheckpointMismatchError, match=f"(?s){message}.*Nothing was changed"):
            Checkpointer(root, state).recover_if_possible()
        assert_same(full(state), before)


def all_fall_back_from_damage_that_one_sees(root):
    older = save_twice(root)
    on_main(lambda: spoil_a_shard_of_rank_1(root))
    state, counter, loaded = build(seed=1), EpochCounter(9), []
    hooks = {"counter": lambda _, path, end_of_epoch: loaded.append(path.read_text())}
    checkpointer = Checkpointer(root, {**state, "counter": counter}, custom_load_hooks=hooks)
    with pytest.warns(UserWarning, match="__1_0.distcp is damaged: the data of 'state.0.exp_avg'"):
        assert checkpointer.recover_if_possible().path.name == "CKPT+old"
    assert_same({**full(state), "counter": 1}, older)
    assert loaded == ["1"]
    dist.barrier()
    damage = json.loads((root / "CKPT+new/DAMAGED.json").read_text())
    assert list(damage) == ["optimizer.ckpt/__1_0.distcp"]


def all_fall_back_from_a_lost_or_short_file(root):
    older = save_twice(root / "whole")
    for name, spoil in (
        ("__1_0.distcp", os.unlink),
        ("__0_0.distcp", lambda path: os.truncate(path, path.stat().st_size - 1)),
        ("shards.index", lambda path: flip_bit(path, 200)),
        (".metadata", lambda path: os.truncate(path, 99)),
        ("model.ckpt", lambda path: [file.unlink() for file in list(path.parent.iterdir())]),
    ):
        on_main(lambda: shutil.copytree(root / "whole", root / name))  # noqa: B023
        on_main(lambda: spoil(root / name / "CKPT+new/model.ckpt" / name))  # noqa: B023
        state = build(seed=1)
        with pytest.warns(UserWarning, match=name):
            Checkpointer(root / name, state).recover_if_possible()
        assert_same({**full(state), "counter": 1}, older)


def load_checkpoint_raises_on_all(root):
    save_twice(root)
    on_main(lambda: spoil_a_shard_of_rank_1(root))
    state = build(seed=1)
    checkpointer, before = Checkpointer(root, state, verify="first"), full(state)
    newest = checkpointer.find_checkpoint()
    dist.barrier()
    with pytest.raises(DamagedCheckpointError, match=r"(?s)__1_0.distcp is.*Nothing was changed"):
        checkpointer.load_checkpoint(newest)
    assert_same(full(state), before)
    with pytest.raises(DamagedCheckpointError, match='now mixed: "model", "optimizer"'):
        Checkpointer(root, state).load_checkpoint(newest)


def all_damaged_is_no_fresh_start(root):
    save_twice(root)
    on_main(lambda: [spoil_a_shard_of_rank_1(root, name) for name in ("old", "new")])
    with warnings.catch_warnings(), pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        warnings.simplefilter("ignore")
        Checkpointer(root, build()).recover_if_possible()


def a_full_disk_on_one_rank_fails_all_and_leaves_nothing(root):
    state = build()
    checkpointer = Checkpointer(root, state)
    is_full = dist.get_rank() == 1
    with (
        failing(errno.ENOSPC, "write", when=lambda call: is_full and is_of_tensors(call)),
        pytest.raises(OSError if is_full else CheckpointError, match="No space left"),
    ):
        checkpointer.save_checkpoint()
    dist.barrier()
    assert not os.listdir(root)
    dist.barrier()
    checkpointer.save_checkpoint()
    assert len(checkpointer.list_checkpoints()) == 1


def a_state_dict_that_fails_on_one_rank_fails_all(root):
    model = shard(Net())
    if dist.get_rank() == 1:
        model.register_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises((ZeroDivisionError, CheckpointError), match="division by zero"):
        Checkpointer(root, {"model": model}).save_checkpoint()


def ranks_with_other_tensors_are_refused(root):
    model = shard(Net())
    model.register_buffer(f"only_on_{dist.get_rank()}", torch.ones(2))
    with pytest.raises(CheckpointError, match="ranks 0 and 1 have other names"):
        Checkpointer(root, {"model": model}).save_checkpoint()


def a_pending_sum_is_refused(root):
    model, mesh = torch.nn.Module(), init_device_mesh("cpu", (2,))
    model.register_buffer("total", DTensor.from_local(torch.ones(3), mesh, [Partial()]))
    with pytest.raises(ValueError, match="partial placements"):
        Checkpointer(root, {"model": model}).save_checkpoint()


def one_rank_cannot_save_shards(root):
    model = shard(Net())
    with MainProcessContext(), pytest.raises(CheckpointError, match="every rank has to"):
        Checkpointer(root, {"model": model}).save_checkpoint()
    wrapper = types.SimpleNamespace(state_dict=model.state_dict)
    hooks = {"average": lowmem_ckpt.torch_save}
    with pytest.raises(CheckpointError, match=r"average\.ckpt holds DTensors"):
        Checkpointer(root, {"average": wrapper}, custom_save_hooks=hooks).save_checkpoint()
    hooks = {"model": main_process_only(lambda obj, path: torch.save(obj.state_dict(), path))}
    with pytest.raises(CheckpointError, match="hook has written the shards of one rank"):
        Checkpointer(root, {"model": model}, custom_save_hooks=hooks).save_checkpoint()


def one_rank_cannot_load_shards_or_supply_them(root):
    checkpointer = Checkpointer(root, {"model": (model := shard(Net()))})
    checkpointer.save_checkpoint()
    with MainProcessContext(), pytest.raises(CheckpointError, match="every rank has to load"):
        checkpointer.recover_if_possible()
    PlainCheckpointer(root, {"model": model}).save_checkpoint(name="plain")
    dist.barrier()
    with pytest.raises(CheckpointError, match=r"(?s)shards of one rank alone.*Nothing was changed"):
        checkpointer.recover_if_possible()


def options_that_cannot_work_are_refused_at_once(root):
    warnings.filterwarnings("ignore", "SpeechBrain's own averaging")
    for options in ({"background": True}, {"frozen": "link"}, {"frozen": "skip"}):
        model = Net()
        made_earlier = Checkpointer(root, {"model": model}, **options)
        shard(model)
        for call in (
            made_earlier.save_checkpoint,
            made_earlier.recover_if_possible,
            lambda: Checkpointer(root, {"model": model}, **options),  # noqa: B023
            lambda: Checkpointer(root, **options).add_recoverable("model", model),  # noqa: B023
        ):
            message = f'{next(iter(options))}=.* cannot be used with "model", which is sharded: .'
            with pytest.raises(ValueError, match=message):
                call()
    assert not os.listdir(root)


CHECKS = [
    a_mismatch_changes_nothing,
    all_fall_back_from_damage_that_one_sees,
    all_fall_back_from_a_lost_or_short_file,
    load_checkpoint_raises_on_all,
    all_damaged_is_no_fresh_start,
    a_full_disk_on_one_rank_fails_all_and_leaves_nothing,
    a_state_dict_that_fails_on_one_rank_fails_all,
    ranks_with_other_tensors_are_refused,
    a_pending_sum_is_refused,
    one_rank_cannot_save_shards,
    one_rank_cannot_load_shards_or_supply_them,
    options_that_cannot_work_are_refused_at_once,
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_of(CHECKS, 2, tmp_path_factory.mktemp("checks"))


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check, failures):
    assert check not in failures, failures[check]


def save_and_die(root, doomed, syncs):
    state = build()
    train(state)
    checkpointer = Checkpointer(root, state)
    checkpointer.save_checkpoint(name="earlier")
    earlier = full(state)
    train(state)
    if dist.get_rank() == doomed:
        outcomes = iter([*[lambda: None] * syncs, die])
        os.fsync = lambda _: next(outcomes)()
    # gloo tells of a lost peer with a RuntimeError.
    with pytest.raises(RuntimeError):
        checkpointer.save_and_keep_only(name="earlier")
    return earlier


# Rank 0 syncs a shard, `.metadata` and the index of each recoverable, and the others a shard.
@pytest.mark.parametrize(("doomed", "syncs"), [(1, 0), (1, 1), (0, 1), (0, 6)])
def test_a_rank_that_dies_in_a_save_leaves_the_earlier_checkpoint(tmp_path, doomed, syncs):
    results = on_ranks(2, save_and_die, tmp_path, doomed, syncs, may_die=True)
    assert [result is DIED for result in results] == [rank == doomed for rank in range(2)]
    state = build(None, seed=1)
    checkpointer = Checkpointer(tmp_path, state)
    assert checkpointer.list_checkpoints() == [checkpointer.recover_if_possible()]
    assert_same(full(state), results[1 - doomed])
    checkpointer.save_checkpoint(name="later")
    assert sorted(os.listdir(tmp_path)) == ["CKPT+earlier", "CKPT+later"]
