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
    from lowmem_ckpt.recipe import (
        Checkpoint,
        Checkpointer,
        ckpt_recency,
        mark_as_loader,
        mark_as_saver,
        mark_as_transfer,
        register_checkpoint_hooks,
        torch_recovery,
        torch_save,
    )

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointMismatchError",
    "Checkpointer",
    "DamagedCheckpointError",
    "UnsafeCheckpointError",
    "ckpt_recency",
    "mark_as_loader",
    "mark_as_saver",
    "mark_as_transfer",
    "register_checkpoint_hooks",
    "torch_recovery",
    "torch_save",
]


def __getattr__(name: str) -> object:
    # Importing torch and SpeechBrain takes seconds, so it waits for the first use.
    if name in __all__:
        return getattr(importlib.import_module("lowmem_ckpt.recipe"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
