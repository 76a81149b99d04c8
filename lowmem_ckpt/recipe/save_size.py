"""How much a save will write and has written, for its progress bar."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch


def expected_bytes(recoverables: Iterable[object]) -> int:
    """Estimate from the live tensors, since `state_dict()` may run hooks or collectives."""
    total = 0
    for obj in recoverables:
        values: list[object] = []
        if isinstance(obj, torch.nn.Module):
            values = [*obj.parameters(), *obj.buffers()]
        elif isinstance(obj, torch.optim.Optimizer):
            states = getattr(obj, "state", {}).values()
            values = [v for state in states if isinstance(state, dict) for v in state.values()]
        total += sum(
            value.numel() * value.element_size()
            for value in values
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        )
    return total


def bytes_written_since(folder: Path, start: float) -> int:
    """Add up the new files of the checkpoint in `folder` that was begun last."""
    with contextlib.suppress(OSError, ValueError):
        newest = max(folder.glob("CKPT*/CKPT.yaml"), key=os.path.getmtime).parent
        files = [path.stat() for path in newest.iterdir()]
        return sum(file.st_size for file in files if file.st_mtime >= start)
    return 0
