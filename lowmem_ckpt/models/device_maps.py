"""Turns a `device_map` into a device for each weight, and lets `forward` cross devices."""

import importlib
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from lowmem_ckpt import torch_private, torch_versions
from lowmem_ckpt.models import hub
from lowmem_ckpt.models.placement import (
    Device,
    holds_for_parent,
    parse_budgets,
    parse_device,
    place_weights,
)
from lowmem_ckpt.models.weights import Weight, named_tensors
from lowmem_ckpt.state.module_check import walk

DeviceMap = Device | Mapping[str, Device] | None

_CPU = torch.device("cpu")
_AUTOMATIC = ("auto", "balanced")
# Of a device's free memory. The rest is left for activations.
_USABLE_SHARE = 0.9


class Layout:
    """Where each weight will live. Making one raises for all that could go wrong later."""

    def __init__(
        self,
        model: torch.nn.Module,
        weights: list[Weight],
        device_map: DeviceMap,
        max_memory: Mapping[Any, Any] | None,
    ) -> None:
        self._model = model
        if any(getattr(_hook_of(module), "offload", False) for module in model.modules()):
            raise ValueError(
                "accelerate has offloaded this model, and would put its old weights back. "
                "Load into a model without those hooks."
            )
        self.entries = _entries(model, weights, device_map, max_memory)
        if self.entries is None:
            present = {weight.first.device for weight in weights if not weight.first.is_meta}
            home = present.pop() if len(present) == 1 else _CPU
            self.devices = {w: home if w.first.is_meta else w.first.device for w in weights}
        else:
            self.devices = _devices(model, weights, self.entries)
        self._is_spread = self.entries is not None and len(set(self.devices.values())) > 1
        if self._is_spread:
            _hooks()
            self._forward_devices = _forward_devices(model, self.devices)

    def connect(self) -> None:
        """Make each module fetch its inputs, and return its outputs to where those came from.

        So a residual or any other code between modules sees one device, wherever the cuts are.
        """
        model = self._model
        if self.entries is None:
            return
        for module in model.modules():
            if _hook_of(module) is not None:
                _hooks().remove_hook_from_module(module)
        vars(model).pop("hf_device_map", None)
        if not self._is_spread:
            return
        hooks, unmoved = _hooks(), hub.unmoved_arguments(model)
        for module, device in self._forward_devices.items():
            hook = hooks.AlignDevicesHook(io_same_device=True, skip_keys=unmoved)
            hooks.add_hook_to_module(module, hook)
            # Given this earlier, it would place each tensor again and empty the device's cache.
            hook.execution_device = device
        # transformers' pipelines and Trainer look for this before they move a model.
        vars(model)["hf_device_map"] = dict(self.entries)


def _hook_of(module: torch.nn.Module) -> Any:
    return vars(module).get("_hf_hook")


def _hooks() -> Any:
    try:
        return importlib.import_module("accelerate.hooks")
    except ImportError as error:
        raise ImportError(
            "A model on several devices needs accelerate to run forward. "
            "Install it with: pip install 'lowmem_ckpt[accelerate]'"
        ) from error


def _entries(
    model: torch.nn.Module,
    weights: list[Weight],
    device_map: DeviceMap,
    max_memory: Mapping[Any, Any] | None,
) -> dict[str, Device] | None:
    if device_map in _AUTOMATIC or (device_map is None and max_memory is not None):
        budgets = _free_memory(weights) if max_memory is None else parse_budgets(max_memory)
        return place_weights(model, weights, budgets)
    if max_memory is not None:
        raise ValueError('max_memory is for device_map="auto". This device_map needs none.')
    if isinstance(device_map, Mapping):
        return {name: parse_device(device, "device_map") for name, device in device_map.items()}
    if isinstance(device_map, str) and device_map in ("sequential", "balanced_low_0"):
        raise ValueError(f'There is no device_map="{device_map}". Use "auto" with max_memory.')
    return None if device_map is None else {"": parse_device(device_map, "device_map")}


def _free_memory(weights: list[Weight]) -> dict[Device, int]:
    if (accelerator := torch_versions.accelerator()) is None:
        return {"cpu": sys.maxsize}
    kind = accelerator.type
    backend = torch_versions.device_module(kind)
    if not hasattr(backend, "mem_get_info"):
        raise ValueError(f'torch cannot tell how much memory "{kind}" has free. Pass max_memory.')
    held: Counter[torch.device] = Counter()
    for weight in weights:
        held[weight.first.device] += weight.nbytes
    budgets: dict[Device, int] = {
        index: int(_USABLE_SHARE * (backend.mem_get_info(index)[0] + held[torch.device(index)]))
        for index in range(backend.device_count())
    }
    return budgets | {"cpu": sys.maxsize}


def _existing(device: Device) -> torch.device:
    """Also settles which GPU a plain "cuda" means."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"This machine has no device {device!r}: {cause}") from None


def _devices(
    model: torch.nn.Module, weights: list[Weight], entries: dict[str, Device]
) -> dict[Weight, torch.device]:
    known = {prefix[:-1] for prefix, _ in walk(model)}.union(*(w.tensors for w in weights))
    if unknown := [name for name in entries if name not in known]:
        raise ValueError(f"device_map names {unknown[0]!r}, which is not in the model.")
    existing = {device: _existing(device) for device in set(entries.values())}

    def lookup(name: str) -> torch.device | None:
        while name and name not in entries:
            name = name.rpartition(".")[0]
        return existing[entries[name]] if name in entries else None

    devices = {}
    for weight in weights:
        names = {device: name for name in weight.tensors if (device := lookup(name))}
        if not names:
            raise ValueError(f"device_map gives no device for {next(iter(weight.tensors))!r}.")
        if len(names) > 1:
            places = " and ".join(f"{name!r} on {device}" for device, name in names.items())
            raise ValueError(f"device_map puts {places}, but they are tied.")
        (devices[weight],) = names
    return devices


def _forward_devices(
    model: torch.nn.Module, devices: dict[Weight, torch.device]
) -> dict[torch.nn.Module, torch.device]:
    """A module runs where its own tensors are, or else where all that are below it are."""
    by_name = {name: device for weight, device in devices.items() for name in weight.tensors}
    running: dict[torch.nn.Module, torch.device] = {}

    def visit(module: torch.nn.Module, prefix: str, is_held: bool) -> list[torch.device]:
        own = [by_name[prefix + name] for name in named_tensors(module, recurse=False)]
        below: list[torch.device] = []
        for name, child in torch_private.children(module).items():
            holds = holds_for_parent(module, name, child)
            (own if holds else below).extend(visit(child, f"{prefix}{name}.", is_held or holds))
        if len(set(own)) > 1 and not is_held:
            raise ValueError(f"device_map splits the tensors that {prefix[:-1]!r} itself uses.")
        found = list(dict.fromkeys(own + below))
        if not is_held and (own or len(found) == 1 or module is model):
            running[module] = found[0]
        return found

    visit(model, "", is_held=False)
    return running
