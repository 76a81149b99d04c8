"""Flaws that one rank alone can see, and calls that one rank alone makes."""

import logging.handlers
import math
import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from speechbrain.utils.distributed import if_main_process, run_on_main

from lowmem_ckpt import Checkpointer, CheckpointError
from lowmem_ckpt.dropin import meeting
from tests.sharded.models import build
from tests.sharded.ranks import on_ranks
from tests.torch_versions import needs_shards


def listen():
    logging.getLogger("lowmem_ckpt").addHandler(handler := logging.handlers.BufferingHandler(99))
    return lambda: "\n".join(record.getMessage() for record in handler.buffer)


def save_flawed_shards(root):
    log, state = listen(), build()
    checkpointer = Checkpointer(root, state)
    checkpointer.save_and_keep_only({"loss": 0.5}, name="last", min_keys=["loss"])
    shard = next(state["model"].parameters()).detach().to_local()
    if dist.get_rank() == 1:
        shard.view(-1)[-1] = math.nan
    checkpointer.save_and_keep_only({"loss": 0.0}, name="last", min_keys=["loss"])
    assert checkpointer.recover_if_possible(min_key="loss").meta["loss"] == 0.5
    assert shard.isfinite().all()
    state["optimizer"].param_groups[0]["table"] = np.zeros(2)
    checkpointer.save_and_keep_only({"loss": 0.1}, name="last", min_keys=["loss"])
    return log()


@needs_shards
def test_a_flaw_in_sharded_state(tmp_path):
    log, _ = on_ranks(2, save_flawed_shards, tmp_path)
    assert "model.ckpt has non-finite weights" in log
    assert "optimizer.ckpt would not load: param_groups.0.table is of type ndarray" in log
    assert sorted(os.listdir(tmp_path)) == ["CKPT+last", "CKPT+last+flawed"]


def save_nan_on_own_disks(root):
    model = torch.nn.Linear(2, 2)
    checkpointer = Checkpointer(root / str(dist.get_rank()), {"model": model})
    for loss in (0.5, 0.0):
        checkpointer.save_and_keep_only({"loss": loss}, name="last", min_keys=["loss"])
        model.bias.data[0] = math.nan
    return [c.path.name for c in checkpointer.find_checkpoints(min_key="loss")]


def test_each_node_knows_of_a_flaw(tmp_path):
    names = on_ranks(2, save_nan_on_own_disks, tmp_path, per_node=1)
    assert names == [["CKPT+last", "CKPT+last+flawed"]] * 2


def come_late(root):
    """The others come only once rank 0 has spoken, so without that they would never come."""
    meeting.PATIENCE_SECONDS = 0.5 if if_main_process() else 1.5
    log, checkpointer = listen(), Checkpointer(root / "save", {"model": torch.nn.Linear(2, 2)})
    calls = [checkpointer.save_checkpoint] * 2 + [checkpointer.delete_checkpoints]
    if if_main_process():
        logging.getLogger("lowmem_ckpt").addHandler(logging.FileHandler(root / "log"))
    dist.barrier()
    for number, (call, late) in enumerate(zip(calls, [(1, 2), (2,), (1,)], strict=True)):
        while dist.get_rank() in late and (root / "log").read_text().count("waited") <= number:
            time.sleep(0.02)
        call()
    meeting.PATIENCE_SECONDS = 30
    run_on_main(checkpointer.save_checkpoint)
    checkpointer.save_checkpoint()
    return log()


def test_missing_ranks_are_named_and_slow_ones_do_not_fail(tmp_path):
    main, *others = on_ranks(3, come_late, tmp_path)
    first, second, third = main.splitlines()
    assert "in save_checkpoint() for ranks 1, 2." in first and "if_main_process" in first
    assert "in save_checkpoint() for rank 2." in second
    assert "in delete_checkpoints() for rank 1." in third
    assert others == ["", ""] and len(os.listdir(tmp_path / "save")) == 3


def leave_early(root):
    checkpointer = Checkpointer(root, {"model": torch.nn.Linear(2, 2)})
    checkpointer.save_checkpoint()
    dist.barrier()
    if not if_main_process():
        os._exit(0)
    with pytest.raises(CheckpointError, match=r"has exited .* `if if_main_process\(\):`"):
        checkpointer.save_checkpoint()
    return len(os.listdir(root))


def test_a_rank_that_has_left_is_explained(tmp_path):
    assert on_ranks(2, leave_early, tmp_path, may_die=True)[0] == 1
