"""Decides which device each module goes to, from sizes alone."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.state import hub_models
from lowmem_ckpt.state.budgets import Device, is_cpu, parse_budgets
from lowmem_ckpt.state.partition import balance, count_fitting
from lowmem_ckpt.state.weights import Weight, find_weights, named_tensors, real_bytes, walk

logger = logging.getLogger(__name__)

Kind = str | type[torch.nn.Module]

# On its fast path, it reads its children's weights without calling them.
_WHOLE_BY_DEFAULT = (torch.nn.TransformerEncoderLayer,)
# These only hold tensors for their parent.
_HOLDERS = (torch.nn.ParameterList, torch.nn.ParameterDict)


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
        return {*_WHOLE_BY_DEFAULT, *hub_models.unsplittable_classes(model)}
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
