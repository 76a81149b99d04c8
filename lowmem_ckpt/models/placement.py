"""Decides which device each module goes to, from sizes and `max_memory` alone."""

import contextlib
import logging
import math
import numbers
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.models import hub
from lowmem_ckpt.models.weights import Weight, find_weights, named_tensors, real_bytes
from lowmem_ckpt.state.module_check import walk
from lowmem_ckpt.streaming.options import parse_size

Device = int | str | torch.device

_ZERO = re.compile(r"0+\.?0*\s*([kmgt]i?)?b?", re.IGNORECASE)

logger = logging.getLogger(__name__)

Kind = str | type[torch.nn.Module]

# On its fast path, it reads its children's weights without calling them.
_WHOLE_BY_DEFAULT = (torch.nn.TransformerEncoderLayer,)
# These only hold tensors for their parent.
_HOLDERS = (torch.nn.ParameterList, torch.nn.ParameterDict)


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


@dataclass
class _Unit:
    """What goes to one device together. A module is known by the prefix of its keys."""

    prefixes: list[str]
    nbytes: int

    def describe(self) -> str:
        name = f'"{self.prefixes[0][:-1]}"' if self.prefixes[0] else "The model itself"
        return f"{name} ({_amount(self.nbytes)})"


def plan_placement(
    model: torch.nn.Module,
    max_memory: Mapping[Any, int | float | str],
    *,
    no_split: Kind | Iterable[Kind] | None = None,
) -> dict[str, Device]:
    """Spread a model over devices, in order, so that the fullest is as empty as it can be.

    Only sizes are looked at: the model may be on `meta`, and the devices need not exist.
    Tied weights stay together, and so does each module of a `no_split` class, given as a class
    or its name. What does not fit goes to "cpu" if that has a budget, or raises `ValueError`.

    >>> model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
    >>> plan_placement(model, {0: "1MiB", 1: "1MiB"})
    {'0': 0, '1': 0, '2': 1, '3': 1}
    >>> plan_placement(model, {0: "3.5KiB", "cpu": "1GiB"})
    {'0': 0, '1': 0, '2': 0, '3': 'cpu'}
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"plan_placement places a torch.nn.Module, not a {type(model).__name__}")
    budgets = parse_budgets(max_memory)
    weights = find_weights(model, named_tensors(model))
    return place_weights(model, weights, budgets, no_split)


def place_weights(
    model: torch.nn.Module,
    weights: list[Weight],
    budgets: Mapping[Device, int],
    no_split: Kind | Iterable[Kind] | None = None,
) -> dict[str, Device]:
    units = _units(model, weights, _whole_kinds(model, no_split))
    devices = _assign(units, budgets)
    by_prefix = {
        prefix: device
        for unit, device in zip(units, devices, strict=True)
        for prefix in unit.prefixes
    }
    return _shortest_map(model, "", by_prefix, next(iter(devices or budgets)))


def holds_for_parent(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> bool:
    """Whether `forward` uses a child's tensors without calling it, so no hook could fetch them."""
    return (
        isinstance(child, _HOLDERS)
        or name == "parametrizations"
        or isinstance(parent, torch.nn.MultiheadAttention)
    )


def _whole_kinds(model: torch.nn.Module, no_split: Kind | Iterable[Kind] | None) -> set[Kind]:
    if no_split is None:
        return {*_WHOLE_BY_DEFAULT, *hub.unsplittable_classes(model)}
    kinds = [no_split] if isinstance(no_split, str | type) else list(no_split)
    present = {kind for module in model.modules() for kind in _kinds(module)}
    for kind in kinds:
        if not isinstance(kind, str | type):
            raise TypeError(f"no_split takes classes or their names, not a {type(kind).__name__}")
        if kind not in present:
            logger.warning("no_split names %r, but the model has no module of that class.", kind)
    return set(kinds)


def _kinds(module: torch.nn.Module) -> list[Kind]:
    return [kind for base in type(module).__mro__ for kind in (base, base.__name__)]


def _units(model: torch.nn.Module, weights: list[Weight], whole: set[Kind]) -> list[_Unit]:
    """Join the modules that cannot be parted. Each unit stands where its first module does."""
    modules = dict(walk(model))
    position = {prefix: index for index, prefix in enumerate(modules)}
    leaders = {prefix: prefix for prefix in modules}

    def leader(prefix: str) -> str:
        while leaders[prefix] != prefix:
            prefix = leaders[prefix]
        return prefix

    def join(prefixes: Iterable[str]) -> None:
        first, *others = sorted(set(map(leader, prefixes)), key=position.__getitem__)
        leaders.update(dict.fromkeys(others, first))

    for prefix, module in modules.items():
        is_whole = not whole.isdisjoint(_kinds(module))
        for name, child in torch_private.children(module).items():
            if is_whole or holds_for_parent(module, name, child):
                join([prefix, *(inner for inner, _ in walk(child, f"{prefix}{name}."))])
    sizes = {prefix: _unregistered_bytes(module) for prefix, module in modules.items()}
    for weight in weights:
        owners = [name[: name.rfind(".") + 1] for name in weight.tensors]
        join(owners)
        sizes[owners[0]] += weight.nbytes

    units: dict[str, _Unit] = {}
    for prefix in modules:
        unit = units.setdefault(leader(prefix), _Unit([], 0))
        unit.prefixes.append(prefix)
        unit.nbytes += sizes[prefix]
    return [unit for unit in units.values() if unit.nbytes]


def _unregistered_bytes(module: torch.nn.Module) -> int:
    """Quantized layers save packed weights and scales that are no parameters or buffers."""
    own, saved = torch_private.own_tensors(module), torch_private.own_state(module)
    return real_bytes([value for key, value in saved.items() if key not in own])


def _assign(units: list[_Unit], budgets: Mapping[Device, int]) -> list[Device]:
    cpu = next((device for device in budgets if is_cpu(device) and budgets[device]), None)
    others = {device: size for device, size in budgets.items() if size and not is_cpu(device)}
    limits = list(others.values())
    # One module that is too large for any device must not take all after it to the CPU.
    largest = max(limits, default=0)
    chosen = [i for i, unit in enumerate(units) if cpu is None or unit.nbytes <= largest]
    sizes = [units[index].nbytes for index in chosen]
    fitting = count_fitting(sizes, limits)
    counts = balance(sizes[:fitting], limits)
    row = [device for device, count in zip(others, counts, strict=True) for _ in range(count)]
    placed = dict(zip(chosen, row, strict=False))

    spilled = [unit for index, unit in enumerate(units) if index not in placed]
    if not spilled:
        return row
    if cpu is None:
        raise _shortfall(units, others or {next(iter(budgets)): 0}, can_spill=True)
    if sum(unit.nbytes for unit in spilled) > budgets[cpu]:
        raise _shortfall(spilled, {cpu: budgets[cpu]}, can_spill=False)
    return [placed.get(index, cpu) for index in range(len(units))]


def _shortfall(units: list[_Unit], budgets: dict[Device, int], can_spill: bool) -> ValueError:
    sizes, limits = [unit.nbytes for unit in units], list(budgets.values())
    unit = units[count_fitting(sizes, limits)]
    if len(limits) > 1 and unit.nbytes > max(limits):
        lack = f"it needs {_amount(unit.nbytes - max(limits))} more than the largest budget"
    else:
        missing = sum(sizes[count_fitting(sizes, limits[:-1]) :]) - limits[-1]
        lack = f"for it and the rest, device {list(budgets)[-1]} needs {_amount(missing)} more"
    advice = ', or give "cpu" a budget' if can_spill else ""
    return ValueError(f"{unit.describe()} does not fit: {lack}. Raise max_memory{advice}.")


def _amount(nbytes: int) -> str:
    exact = f"{nbytes:,} bytes"
    return exact if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB = {exact}"


def _shortest_map(
    module: torch.nn.Module, prefix: str, by_prefix: Mapping[str, Device], nearby: Device
) -> dict[str, Device]:
    """Name the largest modules that are on one device. Tensors of a split one stand by name.

    A module without tensors goes with the one before it, which is `nearby`.
    """
    devices = {by_prefix[inner] for inner, _ in walk(module, prefix) if inner in by_prefix}
    if len(devices) <= 1:
        return {prefix[:-1]: devices.pop() if devices else nearby}
    entries = {
        prefix + name: by_prefix.get(prefix, nearby)
        for name in named_tensors(module, recurse=False)
    }
    for name, child in torch_private.children(module).items():
        nearby = next(reversed(entries.values()), nearby)
        entries.update(_shortest_map(child, f"{prefix}{name}.", by_prefix, nearby))
    return entries


def count_fitting(sizes: Sequence[int], budgets: Sequence[int]) -> int:
    """Count the leading sizes that the budgets can hold, in order.

    >>> count_fitting([4, 4, 4, 4], [9, 5])
    3
    """
    return _reaches([0, *accumulate(sizes)], budgets)[-1]


def balance(sizes: Sequence[int], budgets: Sequence[int]) -> list[int]:
    """Return how many sizes each budget gets. They must fit, and no budget may be 0.

    The largest share of a budget is as small as it can be. Within that, the runs are even.

    >>> balance([8, 1, 1, 1, 1], [10, 10, 10])
    [1, 2, 2]
    """
    totals = [0, *accumulate(sizes)]
    limits = _tightest_limits(totals, budgets)
    reaches = _reaches(totals, limits)
    costs = [0.0]
    starts = []
    for budget, limit, reach in zip(budgets, limits, reaches[1:], strict=True):
        costs, best_starts = _add_run(totals, costs, budget, limit, reach)
        starts.append(best_starts)
    counts, end = [], len(sizes)
    for best_starts in reversed(starts):
        counts.append(end - best_starts[end])
        end = best_starts[end]
    return counts[::-1]


def _reaches(totals: list[int], limits: Sequence[int]) -> list[int]:
    """Return where the runs end if each takes all that it can, after a leading 0."""
    ends = [0]
    for limit in limits:
        ends.append(bisect_right(totals, totals[ends[-1]] + limit) - 1)
    return ends


def _tightest_limits(totals: list[int], budgets: Sequence[int]) -> list[int]:
    """Shrink all budgets by one factor, as far as everything still fits."""
    # Two different shares are at least one of these steps apart, so the search is exact.
    steps = max(budgets, default=1) ** 2
    low, high = 0, steps
    while low < high:
        middle = (low + high) // 2
        if _reaches(totals, [b * middle // steps for b in budgets])[-1] == len(totals) - 1:
            high = middle
        else:
            low = middle + 1
    return [budget * high // steps for budget in budgets]


def _add_run(
    totals: list[int], before: list[float], budget: int, limit: int, reach: int
) -> tuple[list[float], list[int]]:
    """For each end up to `reach`, find the least cost with one more run, and that run's start.

    A run costs size² / budget, whose sum is least where all shares are equal. The best start
    then never falls as the end rises, so each end that is solved halves the search for the rest.
    """
    costs, starts = [0.0] * (reach + 1), [0] * (reach + 1)
    pending = [(0, reach, 0, len(before) - 1)]
    while pending:
        first_end, last_end, first_start, last_start = pending.pop()
        if first_end > last_end:
            continue
        end = (first_end + last_end) // 2
        # Of equal costs the latest start wins, which leaves the later budgets unused.
        costs[end], starts[end] = min(
            (
                (before[start] + size * size / budget, start)
                for start in range(min(last_start, end), first_start - 1, -1)
                if (size := totals[end] - totals[start]) <= limit
            ),
            key=lambda option: option[0],
        )
        pending.append((first_end, end - 1, first_start, starts[end]))
        pending.append((end + 1, last_end, starts[end], last_start))
    return costs, starts
