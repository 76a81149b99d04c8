"""`load_model` from the folders that several ranks wrote, and into sharded models."""

import pytest
import torch

from lowmem_ckpt import Checkpointer, DamagedCheckpointError, load_model
from tests.sharded.models import Net, build, full, shard
from tests.sharded.ranks import on_ranks
from tests.support import assert_same
from tests.torch_versions import needs_shards


def empty():
    with torch.device("meta"):
        return Net()


def save_and_load_shards(root):
    state, words = build(), torch.tensor([1, 2])
    Checkpointer(root, state).save_checkpoint(name="a")
    for model in (shard(empty()), shard(Net(seed=1))):
        assert load_model(model, root / "CKPT+a") == ([], [])
        assert torch.equal(model(words), state["model"](words))
    return full(state["model"])


@needs_shards
def test_a_sharded_checkpoint_loads_on_its_ranks_and_in_one_process(tmp_path):
    expected, _ = on_ranks(2, save_and_load_shards, tmp_path)
    folder = tmp_path / "CKPT+a"
    for path in (folder, folder / "model.ckpt"):
        model = empty()
        assert load_model(model, path) == ([], [])
        assert_same(model.state_dict(), expected)
        assert model.head.weight is model.embedding.weight
    (folder / "model.ckpt/__1_0.distcp").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"__1_0.distcp. is missing"):
        load_model(empty(), folder)
