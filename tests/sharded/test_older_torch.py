"""Before torch 2.6, sharded state is refused at once."""

import os

import pytest
import torch

import lowmem_ckpt
from lowmem_ckpt import Checkpointer, CheckpointError, torch_versions
from tests.sharded.ranks import on_ranks
from tests.support import assert_same, mlp, save_own, snapshot


def refuse_each_way(root):
    from torch.distributed._tensor import DeviceMesh, distribute_module

    torch_versions.HAS_SHARDS = False  # As it is already, on such a torch.
    path = save_own(root, first=mlp(), model=mlp()).paramfiles["model"]
    first, model = mlp(), distribute_module(mlp(), DeviceMesh("cpu", [0]))
    checkpointer, before = Checkpointer(root, {"first": first, "model": model}), snapshot(first)
    for action in (
        checkpointer.save_checkpoint,
        checkpointer.recover_if_possible,
        lambda: lowmem_ckpt.torch_parameter_transfer(model, path),
        lambda: lowmem_ckpt.load_model(model, path),
    ):
        with pytest.raises(CheckpointError) as raised:
            action()
        assert str(raised.value).startswith(
            f"Sharded state needs torch 2.6 or later, and torch {torch.__version__} is installed."
        )
    assert_same(first.state_dict(), before)
    assert os.listdir(root) == [path.parent.name]


def test_one_sentence_and_no_change(tmp_path):
    on_ranks(1, refuse_each_way, tmp_path)
