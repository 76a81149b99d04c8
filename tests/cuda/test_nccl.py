"""One rank whose default group takes CUDA tensors only.

That is NCCL on a GPU. On the stand-in it is torch's fake backend, which stages objects on the
device as NCCL does, and sends nothing.
"""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers it)

from lowmem_ckpt import Checkpointer
from tests.cuda.support import GPU, device_memory, state_on_device
from tests.support import assert_same, load, mlp, train


@pytest.fixture(
    params=[
        pytest.param("nccl", marks=pytest.mark.real_gpu),
        pytest.param("fake", marks=pytest.mark.stand_in),
    ]
)
def group(request, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.cuda.set_device(GPU)
    dist.init_process_group(f"cuda:{request.param}", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with device_memory() as used:
            dist.broadcast_object_list(["text"])
        assert used.peak > 0
        yield
    finally:
        dist.destroy_process_group()


def test_a_save_and_a_load_take_no_device_memory(tmp_path, group):
    saved, model = mlp().to(GPU), mlp().to(GPU)
    checkpointer = Checkpointer(tmp_path, {"model": saved})
    with device_memory() as used:
        checkpointer.save_checkpoint()
        checkpointer.save_and_keep_only()
        load(tmp_path, model=model)
    assert used.peak == 0
    assert_same(model.state_dict(), saved.state_dict())


def test_sharded_state_takes_no_device_memory(tmp_path, group):
    def build():
        model = mlp().to(GPU)
        fully_shard(model, mesh=mesh)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def shards(model, optimizer):
        return [tensor.to_local() for tensor in (*model.parameters(), *state_on_device(optimizer))]

    mesh = init_device_mesh("cuda", (1,))
    saved, resumed = build(), build()
    train(**saved)
    with device_memory() as used:
        checkpoint = Checkpointer(tmp_path, saved).save_checkpoint()
    assert used.peak == 0 and checkpoint.paramfiles["model"].is_dir()
    with device_memory() as used:
        load(tmp_path, **resumed)
    assert used.peak == sum(t.to_local().nbytes for t in state_on_device(resumed["optimizer"]))
    assert_same(shards(**resumed), shards(**saved))
