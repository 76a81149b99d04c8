"""Values and the states of random generators, in forms that a file holds without naming a class."""

import functools
import json
import random
from typing import Any

import numpy as np
import torch
from speechbrain import Stage

# Recipes keep statistics in dicts by stage.
_STAGE_KEYS = {stage: f"<{stage}>" for stage in Stage}
_STAGES = {key: stage for stage, key in _STAGE_KEYS.items()}
# In the dict that stands for a tensor on a device: that device's index, less the current one's.
_DEVICE_OFFSET = "<device offset>"


class NotPlainError(TypeError):
    pass


def plain_copy(value: Any, depth: int = 0, *, scalars_only: bool = False) -> Any:
    """Return a copy on the CPU, with NumPy's scalars as Python's."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.bool_ | np.integer | np.float16 | np.float32 | np.float64):
        return value.item()
    if kind is torch.Tensor and not (scalars_only and value.numel() > 1):
        values = value.detach().to("cpu", copy=True)
        if value.is_cpu:
            return values
        return {_DEVICE_OFFSET: value.device.index - _current_index(value.device), "values": values}
    if depth < 16:  # It may contain itself.
        copy = functools.partial(plain_copy, depth=depth + 1, scalars_only=scalars_only)
        if kind in (list, tuple):
            return kind(map(copy, value))
        if kind is dict and all(type(key) in (str, int, Stage) for key in value):
            return {_STAGE_KEYS.get(key, key): copy(item) for key, item in value.items()}
    raise NotPlainError(kind.__name__)


def revived(value: Any, home: torch.device) -> Any:
    """Return a result of `copy_of` with the keys that it had, and its tensors on their devices.

    A rank may have another GPU now, or none. So `home` takes the place of its former device.
    """
    if type(value) in (list, tuple):
        return type(value)(revived(item, home) for item in value)
    if type(value) is dict and _DEVICE_OFFSET in value:
        return value["values"].to(_beside(home, value[_DEVICE_OFFSET]))
    if type(value) is dict:
        return {_STAGES.get(key, key): revived(item, home) for key, item in value.items()}
    return value


def _current_index(device: torch.device) -> int:
    """A backend with one device, such as MPS, need not say which is current."""
    return getattr(torch.get_device_module(device), "current_device", lambda: 0)()


def _beside(home: torch.device, offset: int) -> torch.device:
    index = (home.index or 0) + offset
    exists = 0 <= index < torch.get_device_module(home).device_count()
    return torch.device(home.type, index) if offset and exists else home


def are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and torch.equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    return bool(first == second)


def generator_states(devices: list[torch.device]) -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "python": python_state(random),
        "numpy": _packed(np.random.get_state(legacy=False)),
        "devices": {
            key: torch.get_device_module(device).get_rng_state(device)
            for key, device in _by_key(devices).items()
        },
    }


def set_generator_states(states: dict[str, Any], devices: list[torch.device]) -> None:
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
