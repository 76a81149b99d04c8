"""SpeechBrain's normalizers can learn from validation batches, which a restart gives them again."""

from collections.abc import Callable, Iterable

import torch
from speechbrain.processing.features import GlobalNorm, InputNormalization

# The first learns unless it is among the Brain's modules, and the second always.
_STATISTICS = {
    InputNormalization: ("count", "glob_mean", "glob_std"),
    GlobalNorm: ("weight", "running_mean", "running_std"),
}


def hold_statistics(recoverables: Iterable[object]) -> Callable[[], None]:
    """Return a function that puts their statistics back as they are now."""
    held = [
        (module, name, _copied(getattr(module, name)))
        for obj in recoverables
        if isinstance(obj, torch.nn.Module)
        for module in obj.modules()
        for kind, names in _STATISTICS.items()
        if isinstance(module, kind)
        for name in names
    ]

    def put_back() -> None:
        for module, name, value in held:
            setattr(module, name, value)

    return put_back


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
