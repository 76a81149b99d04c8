"""Choose where the demo runs: on a GPU, else on the tests' stand-in for one, else on the CPU."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

# The stand-in is in the repository, and is not installed with the package.
sys.path.append(str(Path(__file__).resolve().parents[2]))
from tests import stand_in

STAND_IN = "stand-in"
_ON_STAND_IN = (
    "CUDA on a stand-in, NOT a GPU. torch's own CUDA code allocates and copies, and the CPU "
    "computes."
)


@dataclass(frozen=True)
class Device:
    # As torch knows it.
    name: str
    description: str
    is_stand_in: bool = False
    # For the processes that use it.
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)


def choose(wanted: str | None) -> Device:
    """Raise `ValueError` if the device that is asked for cannot be had."""
    if wanted == "cpu":
        return Device("cpu", "the CPU, as asked.")
    has_gpu = not stand_in.is_active() and torch.cuda.is_available()
    if wanted == STAND_IN or (wanted is None and not has_gpu):
        try:
            return Device("cuda:0", _ON_STAND_IN, True, stand_in.environment())
        except stand_in.Unavailable as reason:
            if wanted:
                raise ValueError(str(reason)) from None
            return Device("cpu", f"the CPU, since there is no GPU and {reason}.")
    name = "cuda:0" if wanted in (None, "cuda") else str(wanted)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in gpus:
        raise ValueError(f"there is no {wanted!r}: choose {', '.join([*gpus, STAND_IN])} or cpu")
    if not has_gpu:  # The whole demo was started on the stand-in.
        return Device(name, _ON_STAND_IN, True)
    return Device(name, f"CUDA on a GPU, {torch.cuda.get_device_name(name)}.")
