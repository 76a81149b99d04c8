"""The states of random generators, as tensors and plain values."""

import json
import random
from typing import Any

import numpy as np
import torch


def global_states(devices: list[torch.device]) -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "python": python_state(random),
        "numpy": _packed(np.random.get_state(legacy=False)),
        "devices": {
            key: torch.get_device_module(device).get_rng_state(device)
            for key, device in _by_key(devices).items()
        },
    }


def set_global_states(states: dict[str, Any], devices: list[torch.device]) -> None:
    torch.set_rng_state(states["torch"])
    set_python_state(random, states["python"])
    np.random.set_state(_unpacked(states["numpy"]))
    for key, device in _by_key(devices).items():
        if key in states["devices"]:
            torch.get_device_module(device).set_rng_state(states["devices"][key], device)


def fits_devices(states: dict[str, Any], devices: list[torch.device]) -> bool:
    return states["devices"].keys() == _by_key(devices).keys()


def _by_key(devices: list[torch.device]) -> dict[str, torch.device]:
    """By position, since a rank may get another device index after a restart."""
    return {
        f"{device.type}/{position}": device
        for position, device in enumerate(devices)
        if hasattr(getattr(torch, device.type, None), "get_rng_state")
    }


def python_state(generator: Any) -> torch.Tensor:
    return _packed(generator.getstate())


def set_python_state(generator: Any, state: torch.Tensor) -> None:
    version, words, next_gauss = _unpacked(state)
    generator.setstate((version, tuple(words), next_gauss))


def numpy_state(generator: Any) -> torch.Tensor:
    if isinstance(generator, np.random.RandomState):
        return _packed(generator.get_state(legacy=False))
    return _packed(generator.bit_generator.state)


def set_numpy_state(generator: Any, state: torch.Tensor) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(_unpacked(state))
    else:
        generator.bit_generator.state = _unpacked(state)


def _packed(state: object) -> torch.Tensor:
    """JSON in a tensor, so that a rank reads no more of a file than its own part."""
    text = json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _unpacked(state: torch.Tensor) -> Any:
    return json.loads(state.numpy().tobytes())
