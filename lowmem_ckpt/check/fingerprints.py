"""Describes all that a recipe can reach, in a form that another process can compare."""

import collections
import contextlib
import enum
import functools
import itertools
import logging
import numbers
import os
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from speechbrain.utils.checkpoints import Checkpointer
from zlib_ng import zlib_ng

from lowmem_ckpt.brain.private import MODULE_INTERNALS
from lowmem_ckpt.check.messages import Fingerprints, Kind, Owner

_CHUNK_BYTES = 16 * 1024**2
# The search is broad first, so these limits leave out what lies deep in a dataset.
_MAX_VALUES, _MAX_ITEMS, _MAX_BYTES = 20_000, 1_000, 1024**2
_MAX_TEXT = 40

_SEQUENCES = (list, tuple, collections.deque)
_SCALARS = (numbers.Number, str, bytes, enum.Enum, type(None), np.generic, os.PathLike)
_OPAQUE = (types.ModuleType, logging.Logger, Checkpointer)
# The bookkeeping of loaders and of a resume.
_SKIPPED_PREFIXES = ("__", "_lowmem", "_speechbrain", "_iterator", "_abc_", "_exec_order")

Named = tuple[str, Any]


class Survey:
    """The values and objects that can be reached from `roots`, each under its shortest path."""

    def __init__(self, roots: Iterable[Named], max_bytes: float = _MAX_BYTES) -> None:
        self.values: Fingerprints = {}
        self.trainable: list[Named] = []
        self._max_bytes = max_bytes
        queue = collections.deque(roots)
        seen: dict[int, object] = {}
        while queue and len(self.values) + len(seen) < _MAX_VALUES:
            path, obj = queue.popleft()
            # Not `isinstance`, which would make a lazy module import itself.
            if issubclass(type(obj), _OPAQUE):
                continue
            if (text := self._fingerprint(obj)) is not None:
                self.values[path] = text
            elif id(obj) not in seen:
                seen[id(obj)] = obj
                if isinstance(obj, torch.nn.Module | torch.optim.Optimizer):
                    self.trainable.append((path, obj))
                # Another thread may be changing it.
                with contextlib.suppress(RuntimeError):
                    queue.extend((path + step, part) for step, part in _parts(obj))

    def _fingerprint(self, obj: Any) -> str | None:
        if isinstance(obj, _SCALARS):
            return _of_scalar(obj)
        if isinstance(obj, torch.Tensor):
            return of_tensor(obj, self._max_bytes)
        if isinstance(obj, np.ndarray):
            is_read = obj.nbytes <= self._max_bytes and not obj.dtype.hasobject
            return _checksum(obj.tobytes() if is_read else str(obj.shape).encode())
        if (state := _random_state(obj)) is not None:
            return _checksum(state)
        if isinstance(obj, (*_SEQUENCES, set, frozenset)):
            items = list(itertools.islice(obj, _MAX_ITEMS))
            if all(isinstance(item, _SCALARS) for item in items):
                return _shortened(f"[{', '.join(map(_of_scalar, items))}]", f"{len(obj)} items, ")
        return None


def of_generators(device: torch.device) -> Fingerprints:
    states = {
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "Python's generator": repr(random.getstate()).encode(),
        "NumPy's generator": _random_state(np.random) or b"",
    }
    if device.type == "cuda":
        states["the GPU's generator"] = torch.cuda.get_rng_state(device).numpy().tobytes()
    return {name: _checksum(state) for name, state in states.items()}


def of_trained(found: list[Named], recoverables: list[Any]) -> dict[Owner, Fingerprints]:
    """The weights and optimizers among `found`. What several share counts for the first."""
    saved = {id(obj) for obj in recoverables}
    for module in recoverables:
        if isinstance(module, torch.nn.Module):
            saved.update(map(id, (*module.modules(), *module.parameters(), *module.buffers())))
    result: dict[Owner, Fingerprints] = collections.defaultdict(dict)
    names: dict[int, str] = {}

    def add_weight(owner: str, path: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in names:
            names[id(tensor)] = path
            result[Owner(owner, Kind.WEIGHTS, id(tensor) in saved)][path] = of_tensor(tensor)

    covered: set[int] = set()
    for path, module in found:
        if isinstance(module, torch.nn.Module) and id(module) not in covered:
            covered.update(map(id, module.modules()))
            persistent = module.state_dict(keep_vars=True)
            buffers = [(key, buffer) for key, buffer in module.named_buffers() if key in persistent]
            for key, tensor in (*module.named_parameters(), *buffers):
                add_weight(path, f"{path}.{key}", tensor)
    for path, optimizer in found:
        if not isinstance(optimizer, torch.optim.Optimizer):
            continue
        parts: list[Named] = []
        for number, group in enumerate(optimizer.param_groups):
            prefix = f"{path}.param_groups[{number}]"
            parts += [(f"{prefix}[{k!r}]", v) for k, v in group.items() if k != "params"]
            for index, parameter in enumerate(group["params"]):
                own_path = f"{prefix}['params'][{index}]"
                add_weight(own_path, own_path, parameter)
                state = optimizer.state.get(parameter, {})
                parts.append((f"{path}.state[{names[id(parameter)]}]", state))
        values = result[Owner(path, Kind.OPTIMIZER, id(optimizer) in saved)]
        for part in parts:
            values.update(of_value(*part))
    return dict(result)


def of_value(path: str, value: object) -> Fingerprints:
    return Survey([(path, value)], max_bytes=float("inf")).values


def of_tensor(tensor: torch.Tensor, max_bytes: float = float("inf")) -> str:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        return "a tensor that cannot be read"
    tensor = tensor.detach()
    tensor = getattr(tensor, "to_local", lambda: tensor)()
    if tensor.numel() * tensor.element_size() > max_bytes:
        return f"a tensor of {list(tensor.shape)}"
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return of_tensor(sparse.indices()) + of_tensor(sparse.values())
    if tensor.is_quantized or (type(tensor) is not torch.Tensor and tensor.is_floating_point()):
        with contextlib.suppress(NotImplementedError, RuntimeError):
            tensor = tensor.dequantize()
    if tensor.numel() == 1:
        return _of_scalar(tensor.item())
    checksum = 0
    for chunk in _chunks(tensor):
        dense = chunk.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
        if dense.stride(0) != 1:  # One element counts as contiguous at any stride.
            dense = dense.clone(memory_format=torch.contiguous_format)
        checksum = zlib_ng.crc32(dense.view(torch.uint8).numpy().data, checksum)
    return f"#{checksum:08x}"


def recipe_globals() -> Iterator[Named]:
    """The globals of the script, and of the modules that lie beside it."""
    for name, module in _recipe_modules(len(sys.modules)):
        prefix = "" if name == "__main__" else f"{name}."
        yield from ((prefix + key, value) for key, value in _attributes(module))


@functools.lru_cache(maxsize=1)
def _recipe_modules(_count_of_modules: int) -> list[Named]:
    modules = list(sys.modules.items())
    return sorted((name, m) for name, m in modules if name != "__mp_main__" and _is_of_recipe(m))


def _is_of_recipe(module: object) -> bool:
    if not issubclass(type(module), types.ModuleType):
        return False
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return isinstance(file, str) and _is_recipe_file(file)


@functools.cache
def _is_recipe_file(file: str) -> bool:
    script = os.path.abspath(sys.modules["__main__"].__file__ or "")
    file, package = os.path.abspath(file), os.path.dirname(os.path.dirname(__file__))
    is_library = "-packages" in file or file.startswith((package, os.path.dirname(os.__file__)))
    return file == script or (file.startswith(os.path.dirname(script) + os.sep) and not is_library)


def _parts(obj: Any) -> Iterator[Named]:
    if isinstance(obj, torch.optim.Optimizer):
        return
    if isinstance(obj, dict):
        for key, value in itertools.islice(obj.items(), _MAX_ITEMS):
            if isinstance(key, _SCALARS):
                yield f"[{key!r}]", value
        return
    if isinstance(obj, _SEQUENCES):
        yield from ((f"[{n}]", item) for n, item in enumerate(itertools.islice(obj, _MAX_ITEMS)))
        return
    if isinstance(obj, types.FunctionType):
        if not _is_recipe_file(obj.__code__.co_filename):
            return
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                yield f".<closure>.{name}", cell.cell_contents
        yield ".__defaults__", obj.__defaults__
    elif isinstance(obj, type) and not _is_of_recipe(sys.modules.get(obj.__module__)):
        return
    attributes = _attributes(obj)
    if isinstance(obj, torch.nn.Module):
        attributes = [(name, value) for name, value in attributes if name not in MODULE_INTERNALS]
        attributes += [*obj.named_children(), *obj.named_buffers(recurse=False)]
    yield from ((f".{name}", value) for name, value in attributes)


def _attributes(obj: object) -> list[Named]:
    try:
        found: Mapping[str, Any] = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return []
    # Sorted, since a resume may set them in another order.
    names = sorted(name for name in found if not str(name).startswith(_SKIPPED_PREFIXES))
    return [(name, found[name]) for name in names]


def _random_state(obj: Any) -> bytes | None:
    if isinstance(obj, torch.Generator):
        return obj.get_state().numpy().tobytes()
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return repr(obj.getstate()).encode()
    if isinstance(obj, np.random.Generator):
        return repr(obj.bit_generator.state).encode()
    if obj is np.random or isinstance(obj, np.random.RandomState):
        return repr(of_value("", obj.get_state(legacy=False))).encode()
    return None


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """So that a tensor on a device is never on the host as a whole."""
    nbytes = tensor.numel() * tensor.element_size()
    if nbytes <= _CHUNK_BYTES:
        yield from [tensor] if nbytes else []
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(1, len(tensor) * _CHUNK_BYTES // nbytes)):
            yield from _chunks(part)


def _of_scalar(value: Any) -> str:
    # A NumPy number may come back from a checkpoint as Python's.
    return _shortened(repr(value.item() if isinstance(value, np.generic) else value))


def _shortened(text: str, summary: str = "") -> str:
    return text if len(text) <= _MAX_TEXT else summary + _checksum(text.encode(errors="replace"))


def _checksum(data: bytes) -> str:
    return f"#{zlib_ng.crc32(data):08x}"
