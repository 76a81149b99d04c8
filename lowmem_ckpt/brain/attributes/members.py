"""What there is inside one object, and how it is set. All special cases of that are here."""

import contextlib
import datetime
import enum
import functools
import os
import re
import sys
import time
import types
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from speechbrain.dataio.dataloader import LoopedLoader
from speechbrain.utils.checkpoints import Checkpointer
from torch.utils.data import DataLoader

from lowmem_ckpt.brain import private, snapshots
from lowmem_ckpt.brain.attributes import values
from lowmem_ckpt.brain.batches import Batches
from lowmem_ckpt.dropin import ranks, versions
from lowmem_ckpt.torch_versions import GradScaler

# A longer container of objects holds data, such as a corpus.
_MAX_ITEMS = 1000
# Their objects talk to the world, or are machinery. No training depends on their attributes.
_CLOSED = (sys.stdlib_module_names - {"argparse", "collections", "types", "test"}) | frozenset([
    "clearml", "comet_ml", "datasets", "h5py", "lowmem_ckpt", "mlflow", "neptune", "pandas",
    "pyarrow", "rich", "tensorboard", "tensorboardX", "tokenizers", "torch", "tqdm", "wandb",
])  # fmt: skip
_OPEN_IN_TORCH = ("torch.nn.", "torch.optim.", "torch.utils.data.", "torch.ao.")
_OF_A_LOADER = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator")

_OF_THIS_PROCESS = re.compile(r"(.*_)?(device|world_size|pid|host(name)?|job_id|gpu)(_?ids?)?")
_OF_A_PATH = re.compile(r"(.*_)?(path|dir|folder|file(name)?)")
_OF_A_CLOCK = re.compile(r"time|clock|stamp|start|begin|last|since|tic|toc|^_?t\d?$")
_CLOCKS = (time.monotonic, time.perf_counter)
_CLOCKS_AT_IMPORT = [clock() for clock in _CLOCKS]
_A_WEEK = 7 * 24 * 3600


class Access(str, enum.Enum):
    ATTRIBUTE = "attribute"
    ITEM = "item"
    BUFFER = "buffer"
    CHILD = "child"
    CELL = "cell"
    # These stand for what is no member. The key of the first two is a parameter's name.
    IS_TRAINED = "requires_grad"
    HAS_GRADIENT = "grad"
    MODE = "training"
    STEERING = "train_sampler"
    NONE = "none"


class Role(enum.Enum):
    STATE = enum.auto()
    # A state dict has it.
    SAVED = enum.auto()
    # The checkpointer should have it, and only the user can say whether it is meant to.
    PARAMETER = enum.auto()


Member = tuple[str, Access, Any, Role, Any]


@dataclass
class Rules:
    brain: Any
    counter: object
    # The sampler that `fit` has begun with.
    sampler: object
    # By id: the recoverables that hooks of their own save, with their names.
    owners: dict[int, str]
    # The ids of the optimizers and modules whose state dicts are saved, and of their parameters.
    saved: set[int]
    # The ids of the modules whose mode SpeechBrain sets.
    switched: set[int]
    # False for a search that keeps to what a loader is made of.
    goes_everywhere: bool = True
    with_saved_buffers: bool = False


def can_enter(obj: Any) -> bool:
    kind: Any = type(obj)
    if isinstance(obj, dict | list | tuple) or kind in values.CONTAINERS:
        return len(obj) <= _MAX_ITEMS and not isinstance(obj, set | frozenset)
    return _is_open(kind)


@functools.lru_cache(maxsize=4096)
def _is_open(kind: type) -> bool:
    if issubclass(kind, types.FunctionType | types.MethodType | functools.partial | LoopedLoader):
        return True
    is_closed = (
        type,
        types.ModuleType,
        torch.Tensor,
        GradScaler,
        torch.jit.ScriptModule,
        Checkpointer,
    )
    # Its attributes are a part of its position, and the rest cannot be saved.
    is_iterator = hasattr(kind, "__next__") and kind.__module__.startswith("torch.")
    if is_iterator or issubclass(kind, is_closed):
        return False
    module = str(kind.__module__)
    return module.partition(".")[0] not in _CLOSED or module.startswith(_OPEN_IN_TORCH)


def of(obj: Any, rules: Rules) -> Iterator[Member]:
    if not rules.goes_everywhere and (obj is rules.brain or id(obj) in rules.switched):
        return
    if isinstance(obj, torch.nn.Module):
        yield from _of_module(obj, rules)
    elif isinstance(obj, dict):
        role = Role.SAVED if id(obj) in rules.saved else Role.STATE
        for key, value in obj.items():
            if type(key) in values.SCALARS or isinstance(key, enum.Enum):
                yield f"[{key!a}]", Access.ITEM, key, role, value
    elif isinstance(obj, list | tuple) or type(obj) in values.CONTAINERS:
        access = Access.NONE if isinstance(obj, tuple) else Access.ITEM
        yield ".<length>", Access.NONE, None, Role.STATE, len(obj)
        yield from ((f"[{n}]", access, n, Role.STATE, item) for n, item in enumerate(obj))
    elif isinstance(obj, types.FunctionType | types.MethodType | functools.partial):
        yield from _of_function(obj)
    elif isinstance(obj, LoopedLoader):
        inner = obj.loader.loader if isinstance(obj.loader, Batches) else obj.loader
        yield ".loader", Access.NONE, None, Role.STATE, inner
    elif isinstance(obj, DataLoader):
        yield from ((f".{n}", Access.NONE, n, Role.STATE, getattr(obj, n)) for n in _OF_A_LOADER)
    elif obj is rules.brain:
        yield from _of_brain(obj, rules)
    elif isinstance(obj, torch.optim.Optimizer):
        # One that is no recoverable shows by having begun to step.
        if id(obj) not in rules.saved:
            yield ".state", Access.NONE, None, Role.STATE, bool(getattr(obj, "state", None))
        yield from _attributes(obj, {"state", "defaults"})
    else:
        yield from _attributes(obj, {"current"} if obj is rules.counter else set())


def _attributes(obj: Any, left_out: set[str] | frozenset[str]) -> Iterator[Member]:
    found = getattr(obj, "__dict__", {})
    kind: Any = type(obj)
    slots, derived = _declared(kind)
    if slots:
        found = {**found, **{name: getattr(obj, name) for name in slots if hasattr(obj, name)}}
    # They come into being in another order after a restart.
    for name in sorted(found.keys() - left_out - derived, key=str):
        if type(found[name]) not in weakref.ProxyTypes:  # A dead one raises at any question.
            yield f".{name}", Access.ATTRIBUTE, name, Role.STATE, found[name]


@functools.lru_cache(maxsize=4096)
def _declared(kind: type) -> tuple[list[str], set[str]]:
    """Return the names of its slots, and of the attributes that need no saving by us."""
    declared = {name: value for cls in kind.__mro__ for name, value in vars(cls).items()}
    slots = [n for n, v in declared.items() if isinstance(v, types.MemberDescriptorType)]
    cached = {n for n, v in declared.items() if isinstance(v, functools.cached_property)}
    derived = cached | snapshots.attributes_covered(kind) | private.DERIVED_ATTRIBUTES
    return [name for name in slots if not name.startswith("__")], derived


def _of_module(module: torch.nn.Module, rules: Rules) -> Iterator[Member]:
    parameters, buffers, unsaved, children, hooks = private.parts_of(module)
    for name, child in children.items():
        yield f"[{name}]" if name.isdigit() else f".{name}", Access.CHILD, name, Role.STATE, child
    for name, parameter in parameters.items():
        if parameter is not None:
            if id(parameter) not in rules.saved:
                yield f".{name}", Access.NONE, name, Role.PARAMETER, parameter
            is_trained = parameter.requires_grad
            yield f".{name}.requires_grad", Access.IS_TRAINED, name, Role.STATE, is_trained
            if parameter.is_leaf and parameter.grad is not None:
                yield (
                    f".{name}.grad",
                    Access.HAS_GRADIENT,
                    name,
                    Role.STATE,
                    parameter.grad.is_sparse,
                )
    for name, buffer in buffers.items():
        if name in unsaved or id(module) not in rules.saved:
            yield f".{name}", Access.BUFFER, name, Role.STATE, buffer
        elif rules.with_saved_buffers:
            yield f".{name}", Access.BUFFER, name, Role.SAVED, buffer
    for number, hook in enumerate(hooks):
        yield f".<hook {number}>", Access.NONE, None, Role.STATE, hook
    if id(module) not in rules.switched:
        yield ".training", Access.ATTRIBUTE, "training", Role.STATE, module.training
    else:
        yield (
            ".training",
            Access.MODE,
            None,
            Role.STATE,
            module.training == rules.brain.modules.training,
        )
    # Weight norm and pruning compute these anew for each forward.
    derived = {name.rpartition("_")[0] for name in parameters if name.endswith(("_v", "_orig"))}
    yield from _attributes(
        module, private.MODULE_INTERNALS | derived if derived else private.MODULE_INTERNALS
    )


def _of_function(function: Any) -> Iterator[Member]:
    if isinstance(function, functools.partial):
        parts = {"func": function.func, "args": function.args, "keywords": function.keywords}
    elif isinstance(function, types.MethodType):
        parts = {"__self__": function.__self__}
    else:
        parts, cells = (
            {},
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True),
        )
        is_closed = str(function.__globals__.get("__name__")).partition(".")[0] in _CLOSED
        for number, (name, cell) in enumerate(() if is_closed else cells):
            with contextlib.suppress(ValueError):  # It is empty.
                yield f".<{name}>", Access.CELL, number, Role.STATE, cell.cell_contents
        yield from () if is_closed else _attributes(function, set())
    yield from ((f".{name}", Access.NONE, name, Role.STATE, part) for name, part in parts.items())


def _of_brain(brain: Any, rules: Rules) -> Iterator[Member]:
    # A nested `fit` that shuffles takes the place of this sampler, which then gets no more epochs.
    is_steering = brain.train_sampler is rules.sampler
    yield ".train_sampler", Access.STEERING, None, Role.STATE, is_steering
    for label, access, key, role, value in _attributes(brain, private.OF_THE_LOOP):
        yield label, Access.NONE if key in versions.run_options() else access, key, role, value


def put(obj: Any, access: Access, key: Any, value: Any, rules: Rules) -> None:
    if access is Access.ATTRIBUTE:
        object.__setattr__(obj, key, value)
    elif access is Access.ITEM:
        obj[key] = value
    elif access is Access.CELL:
        obj.__closure__[key].cell_contents = value
    elif access is Access.CHILD:
        setattr(obj, key, value)
    elif access is Access.BUFFER:
        _, buffers, unsaved, _, _ = private.parts_of(obj)
        obj.register_buffer(key, value, persistent=key in buffers and key not in unsaved)
    elif access is Access.IS_TRAINED:
        getattr(obj, key).requires_grad_(value)
    elif access is Access.HAS_GRADIENT:
        # An optimizer steps for a gradient of zeros, and not for None. `value` is "sparse".
        if (parameter := getattr(obj, key)).grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if value else zeros
    elif access is Access.MODE:
        obj.training = rules.brain.modules.training == value
    elif access is Access.STEERING:
        obj.train_sampler = rules.sampler if value else None


def remove(obj: Any, access: Access, key: Any) -> None:
    if access is Access.ATTRIBUTE:
        with contextlib.suppress(AttributeError):
            object.__delattr__(obj, key)
    elif access is Access.ITEM and isinstance(obj, Mapping):
        obj.pop(key, None)  # type: ignore[attr-defined]


def is_of_this_process(key: Any, value: Any) -> bool:
    """Whether it is a device, a rank, a path or a clock's reading. Those are never restored."""
    if isinstance(value, torch.device | os.PathLike | datetime.date):
        return True
    name = key.lower() if isinstance(key, str) else ""
    if isinstance(value, str):
        is_path = _OF_A_PATH.fullmatch(name) or (len(value) > 1 and os.path.isabs(value))
        return bool(is_path or _OF_THIS_PROCESS.fullmatch(name) or re.fullmatch(r"cuda:\d+", value))
    if type(value) not in (int, float):
        return False
    if any(abs(value - time.time() * unit) < _A_WEEK * unit for unit in (1, 1e3, 1e9)):
        return type(value) is float or bool(_OF_A_CLOCK.search(name))
    if type(value) is float and _OF_A_CLOCK.search(name):
        spans = zip(_CLOCKS_AT_IMPORT, _CLOCKS, strict=True)
        return any(first <= value <= clock() for first, clock in spans)
    if name.endswith("rank"):  # That of a matrix is state.
        return value in (ranks.rank_and_count()[0], versions.local_rank())
    return bool(_OF_THIS_PROCESS.fullmatch(name))


def kind_in_process(key: Any, value: Any) -> str | None:
    """For one that `is_of_this_process`: which of `own_values` a restart has in its place."""
    if type(value) is float:
        return min(
            ("time", "monotonic", "perf_counter"), key=lambda c: abs(getattr(time, c)() - value)
        )
    if isinstance(value, torch.device):
        return "cpu" if value.type == "cpu" else "device"
    return "rank" if type(value) is int and str(key).endswith("rank") else None


def own_values(brain: Any) -> dict[str, Any]:
    return {
        **{clock: getattr(time, clock)() for clock in ("time", "monotonic", "perf_counter")},
        "cpu": torch.device("cpu"),
        "device": torch.empty(0, device=brain.device).device,
        "rank": ranks.rank_and_count()[0],
    }
