"""A small model with all that makes sharding awkward, and the ways to shard it."""

import torch
import torch.distributed as dist
from torch import nn

from lowmem_ckpt.formats.dcp.dtensors import is_dtensor
from lowmem_ckpt.supported import torch_is_at_least

# FSDP2 calls these on the CPU too, whose streams lack them in torch 2.6.
for _name in ("record_event", "wait_event"):
    if hasattr(torch.cpu, "Stream") and not hasattr(torch.cpu.Stream, _name):
        setattr(torch.cpu.Stream, _name, lambda *_: None)

WORDS = 7


class Net(nn.Module):
    """Seven rows are uneven on two to four ranks, and one row leaves empty shards."""

    def __init__(self, seed=0, hidden=8):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(WORDS, 6)
        self.block = nn.Sequential(nn.Linear(6, hidden), nn.Tanh(), nn.Linear(hidden, 6))
        self.gate = nn.Linear(6, 1)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.head = nn.Linear(6, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(6))

    def forward(self, words):
        hidden = self.frozen(self.block(self.embedding(words) + self.shift))
        return self.head(hidden * self.gate(hidden).sigmoid())


def shard(model, how="fsdp"):
    if not how:  # This much works on every torch.
        return model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    count = dist.get_world_size()
    if how in ("fsdp", "tp"):
        data = tensor = init_device_mesh("cpu", (count,))
    else:
        mesh = init_device_mesh("cpu", (count // 2, 2), mesh_dim_names=("outer", "inner"))
        data, tensor = (mesh, None) if how == "hsdp" else (mesh["outer"], mesh["inner"])
    if how in ("tp", "fsdp+tp"):
        parallelize_module(model.block, tensor, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if how in ("fsdp", "hsdp", "fsdp+tp"):
        # On the CPU, torch 2.6 takes a second gathering for a change, and refuses the backward.
        options = {} if torch_is_at_least("2.7") else {"reshard_after_forward": False}
        fully_shard(model.block, mesh=data, **options)
        fully_shard(model, mesh=data, **options)
    return model


def build(how="fsdp", seed=0, make_optimizer=torch.optim.AdamW, hidden=8):
    model = shard(Net(seed, hidden), how)
    return {"model": model, "optimizer": make_optimizer(model.parameters(), lr=0.01 * (seed + 1))}


def train(state, steps=range(2)):
    """Every rank takes the same batch, so the losses do not depend on their number."""
    losses = []
    for step in steps:
        words = torch.randint(WORDS, (5,), generator=torch.Generator().manual_seed(step))
        loss = nn.functional.cross_entropy(state["model"](words), words.roll(1))
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def full(value):
    """Gather the state of objects, for comparison."""
    if hasattr(value, "state_dict"):
        return full(value.state_dict())
    if isinstance(value, dict):
        return {key: full(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(full, value))
    if is_dtensor(value):
        value = value.full_tensor()
    return value.clone() if isinstance(value, torch.Tensor) else value
