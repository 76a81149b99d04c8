"""Runs a function on several forked ranks with gloo, and builds a workload sharded over them."""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from benchmarks import values
from benchmarks.workloads import State, Workload, adamw

T = TypeVar("T")
IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "lowmem_ckpt.formats.dcp.plugin",
    "lowmem_ckpt.dropin.checkpointer",
)


def on_ranks(count: int, function: Callable[[], T]) -> list[T]:
    """As with `isolation.call`, this process must have run no torch operation."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, fork) as pool:
        return list(pool.map(partial(_serve, Path(folder, "store"), count, function), range(count)))


def _serve(store: Path, count: int, function: Callable[[], T], rank: int) -> T:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=count)
    try:
        result = function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # the pool then ends the ranks that are waiting for this one
    dist.barrier()
    return result


def sharded(workload: Workload, scale: float, is_source: bool, is_live: bool = True) -> State:
    """Shard with FSDP2, layer by layer. A source holds noise, and a target stale values."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with torch.device("meta"):
        model = workload.architecture(scale)
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    state = State(model, adamw(model, lr=3e-4 if is_source else 1e-3, live=is_live))
    if is_source:
        values.fill_distinct(shards(state).values())
    for name, shard in shards(state).items():
        if not is_source:
            shard.fill_(values.STALE)
        elif not name.endswith(":step"):
            shard += dist.get_rank()  # so that another rank's shard would not pass for it
    return state


def shards(state: State) -> dict[str, torch.Tensor]:
    tensors: dict[str, Any] = state.tensors()
    return {name: t.to_local() if hasattr(t, "to_local") else t for name, t in tensors.items()}


def fingerprints(state: State) -> dict[str, str]:
    assert state.optimizer is not None
    found = {name: values.fingerprint(shard) for name, shard in shards(state).items()}
    return {**found, "learning rate": repr(state.optimizer.param_groups[0]["lr"])}
