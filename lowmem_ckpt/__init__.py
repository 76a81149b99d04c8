"""A drop-in SpeechBrain checkpointer that resumes in place, with no second copy."""

import importlib
from typing import TYPE_CHECKING

from lowmem_ckpt.errors import (
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
    UnsafeCheckpointError,
)

if TYPE_CHECKING:
    from lowmem_ckpt.recipe.averaging import average_checkpoints
    from lowmem_ckpt.recipe.brain import Brain
    from lowmem_ckpt.recipe.checkpointer import Checkpointer
    from lowmem_ckpt.recipe.hooks import (
        Checkpoint,
        ckpt_recency,
        mark_as_loader,
        mark_as_saver,
        mark_as_transfer,
        register_checkpoint_hooks,
    )
    from lowmem_ckpt.recipe.installing import install
    from lowmem_ckpt.recipe.pretrainer import Pretrainer
    from lowmem_ckpt.recipe.restore import torch_recovery
    from lowmem_ckpt.recipe.save import torch_save
    from lowmem_ckpt.recipe.transfer import torch_parameter_transfer
    from lowmem_ckpt.state.placement import plan_placement
    from lowmem_ckpt.state.pretrained import load_model

__all__ = [
    "Brain",
    "Checkpoint",
    "CheckpointError",
    "CheckpointMismatchError",
    "Checkpointer",
    "DamagedCheckpointError",
    "Pretrainer",
    "UnsafeCheckpointError",
    "average_checkpoints",
    "ckpt_recency",
    "install",
    "load_model",
    "mark_as_loader",
    "mark_as_saver",
    "mark_as_transfer",
    "plan_placement",
    "register_checkpoint_hooks",
    "torch_parameter_transfer",
    "torch_recovery",
    "torch_save",
]

# Importing torch and SpeechBrain takes seconds, so each name waits for its first use.
_MODULES = {
    "Brain": "recipe.brain",
    "Checkpoint": "recipe.hooks",
    "Checkpointer": "recipe.checkpointer",
    "Pretrainer": "recipe.pretrainer",
    "average_checkpoints": "recipe.averaging",
    "ckpt_recency": "recipe.hooks",
    "install": "recipe.installing",
    "load_model": "state.pretrained",
    "mark_as_loader": "recipe.hooks",
    "mark_as_saver": "recipe.hooks",
    "mark_as_transfer": "recipe.hooks",
    "plan_placement": "state.placement",
    "register_checkpoint_hooks": "recipe.hooks",
    "torch_parameter_transfer": "recipe.transfer",
    "torch_recovery": "recipe.restore",
    "torch_save": "recipe.save",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
