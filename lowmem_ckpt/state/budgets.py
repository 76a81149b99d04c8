"""Devices and `max_memory`, as people write them."""

import contextlib
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import torch

from lowmem_ckpt.streaming.options import parse_size

Device = int | str | torch.device

_ZERO = re.compile(r"0+\.?0*\s*([kmgt]i?)?b?", re.IGNORECASE)


def parse_device(device: Any, where: str) -> Device:
    """Check how a device is written, not whether this machine has it. A number is a GPU's."""
    if isinstance(device, str) and device.strip().isdecimal():  # JSON has no other keys.
        return int(device)
    if isinstance(device, numbers.Integral) and not isinstance(device, bool) and int(device) >= 0:
        return int(device)
    if isinstance(device, str | torch.device):
        if str(device) in ("disk", "meta"):
            raise ValueError(f'{where} names "{device}", but all weights have to be in memory.')
        with contextlib.suppress(RuntimeError):
            torch.device(device)
            return device
    raise ValueError(f'{where} names {device!r}, which is no device like 0, "cuda:1" or "cpu".')


def is_cpu(device: Device) -> bool:
    return not isinstance(device, int) and torch.device(device).type == "cpu"


def parse_budgets(max_memory: Mapping[Any, Any]) -> dict[Device, int]:
    """Return the bytes for each device.

    >>> parse_budgets({0: "1KiB", "1": 2e3, "cuda:2": "0GB", "cpu": "1.5 kB"})
    {0: 1024, 1: 2000, 'cuda:2': 0, 'cpu': 1500}
    """
    if not isinstance(max_memory, Mapping) or not max_memory:
        raise ValueError(
            f'max_memory must be a dict like {{0: "20GiB", "cpu": "64GiB"}}, not {max_memory!r}'
        )
    budgets: dict[Device, int] = {}
    seen: dict[object, object] = {}
    for key, size in max_memory.items():
        device = parse_device(key, "max_memory")
        if (identity := _identity(device)) in seen:
            raise ValueError(f"max_memory names one device twice: {seen[identity]!r} and {key!r}.")
        seen[identity] = key
        budgets[device] = _parse_budget(key, size)
    return budgets


def _identity(device: Device) -> tuple[str, int]:
    if isinstance(device, int):
        return "cuda", device
    parsed = torch.device(device)
    return parsed.type, 0 if parsed.type == "cpu" else parsed.index or 0


def _parse_budget(device: object, size: Any) -> int:
    if isinstance(size, str):
        with contextlib.suppress(ValueError):
            return 0 if _ZERO.fullmatch(size.strip()) else parse_size(size)
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    # Whoever writes 0.9 means a share of the device, whose size is not known here.
    if is_number and (size == 0 or 1 <= size < math.inf):
        return int(size)
    raise ValueError(
        f'max_memory[{device!r}] must be a number of bytes or a size like "20GiB", not {size!r}'
    )
