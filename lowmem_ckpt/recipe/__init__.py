"""SpeechBrain's interface. No other layer imports `speechbrain`."""

# These are SpeechBrain's own, so that hooks and checkpoints are shared with it.
from speechbrain.utils.checkpoints import (
    Checkpoint,
    ckpt_recency,
    mark_as_loader,
    mark_as_saver,
    mark_as_transfer,
    register_checkpoint_hooks,
)

from lowmem_ckpt.recipe.checkpointer import Checkpointer
from lowmem_ckpt.recipe.restore import torch_recovery
from lowmem_ckpt.recipe.save import torch_save

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "ckpt_recency",
    "mark_as_loader",
    "mark_as_saver",
    "mark_as_transfer",
    "register_checkpoint_hooks",
    "torch_recovery",
    "torch_save",
]
