"""What every rank would otherwise spend seconds on importing."""

import importlib

for name in (
    "pytest",
    "speechbrain",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.distributed.tensor.parallel",
    "lowmem_ckpt.formats.dcp.plugin",
    "lowmem_ckpt.brain.brain",
    "lowmem_ckpt.dropin.checkpointer",
):
    importlib.import_module(name)
