"""A checkpoint from two ranks stays loadable. Never change the files in `stored/`."""

import shutil
from pathlib import Path

import pytest
import torch
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import Checkpointer, DamagedCheckpointError
from tests.sharded.models import full
from tests.sharded.ranks import on_ranks
from tests.support import assert_same
from tests.torch_versions import needs_shards

WEIGHTS = {
    "0.weight": torch.tensor([[0.0, 1], [2, 3], [4, 5]]),
    "0.bias": torch.tensor([6.0, 7, 8]),
    "1.weight": torch.tensor([[9.0, 10, 11]]),
}


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored")


def load(root, ranks=None):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1, bias=False))
    if ranks:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer, counter = torch.optim.Adam(model.parameters()), EpochCounter(9)
    live = {"model": model, "optimizer": optimizer, "counter": counter}
    checkpoint = Checkpointer(root, live, verify="first").recover_if_possible()
    assert checkpoint.meta == {"unixtime": 1.0, "end-of-epoch": True, "loss": 0.25}
    assert_same(full(model), WEIGHTS)
    for key, parameter in model.named_parameters():
        moments = {"exp_avg": WEIGHTS[key] / 2, "exp_avg_sq": WEIGHTS[key] / 4}
        assert_same(full(optimizer.state[parameter]), {"step": torch.tensor(4.0), **moments})
    assert (optimizer.param_groups[0]["lr"], counter.current) == (0.125, 3)


def test_it_loads_in_one_process(root, caplog):
    load(root)
    assert "edited" not in caplog.text


@needs_shards
def test_it_loads_on_three_ranks(root):
    on_ranks(3, load, root, 3)


def test_its_checksums_are_understood(root):
    path = root / "CKPT+stored/model.ckpt/__1_0.distcp"
    last_row, other = (torch.tensor([4.0, value]).numpy().tobytes() for value in (5, 6))
    path.write_bytes(path.read_bytes().replace(last_row, other))
    with pytest.raises(DamagedCheckpointError, match=r"__1_0\.distcp .* '0\.weight'"):
        load(root)
