"""A drop-in SpeechBrain checkpointer that resumes in place, with no second copy."""

import importlib
from typing import TYPE_CHECKING

from lowmem_ckpt import supported
from lowmem_ckpt.errors import (
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
    UnsafeCheckpointError,
)

if TYPE_CHECKING:
    from lowmem_ckpt.brain.brain import Brain
    from lowmem_ckpt.brain.installing import install
    from lowmem_ckpt.dropin.averaging import average_checkpoints
    from lowmem_ckpt.dropin.checkpointer import Checkpointer
    from lowmem_ckpt.dropin.hooks import (
        Checkpoint,
        ckpt_recency,
        mark_as_loader,
        mark_as_saver,
        mark_as_transfer,
        register_checkpoint_hooks,
    )
    from lowmem_ckpt.dropin.load import torch_recovery
    from lowmem_ckpt.dropin.pretrainer import Pretrainer, torch_parameter_transfer
    from lowmem_ckpt.dropin.save import torch_save
    from lowmem_ckpt.formats.trust import add_safe_globals
    from lowmem_ckpt.models.load import load_model
    from lowmem_ckpt.models.placement import plan_placement

__version__ = supported.VERSION

__all__ = [
    "Brain",
    "Checkpoint",
    "CheckpointError",
    "CheckpointMismatchError",
    "Checkpointer",
    "DamagedCheckpointError",
    "Pretrainer",
    "UnsafeCheckpointError",
    "add_safe_globals",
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
    "Brain": "brain.brain",
    "Checkpoint": "dropin.hooks",
    "Checkpointer": "dropin.checkpointer",
    "Pretrainer": "dropin.pretrainer",
    "add_safe_globals": "formats.trust",
    "average_checkpoints": "dropin.averaging",
    "ckpt_recency": "dropin.hooks",
    "install": "brain.installing",
    "load_model": "models.load",
    "mark_as_loader": "dropin.hooks",
    "mark_as_saver": "dropin.hooks",
    "mark_as_transfer": "dropin.hooks",
    "plan_placement": "models.placement",
    "register_checkpoint_hooks": "dropin.hooks",
    "torch_parameter_transfer": "dropin.pretrainer",
    "torch_recovery": "dropin.load",
    "torch_save": "dropin.save",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        supported.TORCH.require()
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
