"""Explanations, kept settings and a chosen checkpoint, on two ranks."""

import logging
import logging.handlers

import pytest
import torch
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import Checkpointer
from tests.dropin.recipe import BRAINS, Recipe, adam
from tests.sharded.ranks import on_ranks
from tests.support import mlp
from tests.torch_versions import needs_shards


def listen():
    logger, handler = logging.getLogger("lowmem_ckpt"), logging.handlers.BufferingHandler(1000)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    return lambda: " ".join(record.getMessage() for record in handler.buffer)


def steer(root, brain):
    heard = listen()
    Recipe(root, 2, BRAINS[brain]).fit()
    changed = adam(0.5, weight_decay=0.1)
    options = {"keep_settings": ["lr"], "evaluate_from": "CKPT+1"}
    recipe = Recipe(root, 2, BRAINS[brain], optimizer=changed, **options).fit()
    recipe.evaluate()
    is_first = torch.equal(recipe.model[0].bias, torch.load(root / "CKPT+1/model.ckpt")["0.bias"])
    return heard(), (is_first, recipe.group["lr"], recipe.group["weight_decay"])


@pytest.mark.parametrize("brain", BRAINS)
def test_one_rank_speaks_and_all_act(tmp_path, brain):
    (main, outcome), (other, others_outcome) = on_ranks(2, steer, tmp_path, brain)
    assert outcome == others_outcome == (True, 0.5, 0)
    for line in ("no checkpoint to load", "latest of 2", "Nothing is left", "named by", "0.1 here"):
        assert main.count(line) == 1
    assert not other


def change_sharded(root):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    heard, mesh = listen(), init_device_mesh("cpu", (2,))
    for rate in (0.1, 0.1, 0.3):
        optimizer = torch.optim.Adam(fully_shard(model := mlp(), mesh=mesh).parameters(), rate)
        live = {"model": model, "optimizer": optimizer, "counter": EpochCounter(9)}
        (checkpointer := Checkpointer(root, live)).recover_if_possible()
        optimizer.param_groups[0]["lr"] /= 2
        checkpointer.save_and_keep_only()
    return heard()


@needs_shards
def test_shards_tell_a_changed_rate_from_a_moved_one(tmp_path):
    main, _ = on_ranks(2, change_sharded, tmp_path)
    assert main.count("keep_settings") == 1
    assert "lr is 0.3 here and 0.1 in the checkpoint (which training has moved to 0.025)" in main
