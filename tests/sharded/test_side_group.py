"""Beside a default group that is not gloo, as with NCCL, our collectives use a group of their own.

The default group here is gloo under another name. `tests/cuda` measures the device's memory.
"""

import datetime
import os
import warnings

import torch
import torch.distributed as dist
from speechbrain.utils.distributed import if_main_process

from lowmem_ckpt import Checkpointer
from lowmem_ckpt.dropin import ranks
from tests.sharded.agents import own_disk
from tests.sharded.ranks import on_ranks
from tests.support import Buffers


def join_by_another_backend(root):
    rank, count = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
    dist.init_process_group("other", (root / "store").as_uri(), rank=rank, world_size=count)


def collectives_of_the_default_group(root):
    """Save to a disk on each node, with a file that has to be sent, and prune."""

    def save_on_main(_, path):
        if if_main_process():
            path.write_text("from rank 0")

    recoverables = {"model": Buffers(values=torch.ones(3)), "note": None}
    checkpointer = Checkpointer(own_disk(root), recoverables, None, {"note": save_on_main})
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    before = backend._get_sequence_number_for_group()
    checkpointer.save_checkpoint()
    checkpointer.save_and_keep_only()
    assert ranks.on_any(dist.get_rank() == 1, False) == [True, False]
    assert ranks.gather(dist.get_rank()) == ([0, 1] if if_main_process() else [])
    (checkpoint,) = checkpointer.list_checkpoints()
    assert checkpoint.paramfiles["note"].read_text() == "from rank 0"
    return backend._get_sequence_number_for_group() - before


def save_beside_another_backend(root, rank_without_gloo=None):
    join_by_another_backend(root)
    if rank_without_gloo is not None:
        ranks._TRIAL_TIMEOUT = datetime.timedelta(seconds=1)
    if dist.get_rank() == rank_without_gloo:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = collectives_of_the_default_group(root)
    return count > 0, sum("GLOO_SOCKET_IFNAME" in str(warning.message) for warning in caught)


def test_nothing_passes_through_the_default_group(tmp_path):
    assert on_ranks(2, save_beside_another_backend, tmp_path, per_node=1) == [(False, 0)] * 2


def test_where_one_rank_cannot_use_gloo_all_warn_once_and_use_the_default_group(tmp_path):
    assert on_ranks(2, save_beside_another_backend, tmp_path, 1, per_node=1) == [(True, 1)] * 2
