"""The random generators, and the objects whose state is no plain data or has a shorter form."""

import contextlib
import functools
import itertools
import json
import operator
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from speechbrain import Stage
from speechbrain.dataio.dataloader import LoopedLoader
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.processing.features import GlobalNorm
from speechbrain.utils.epoch_loop import EpochCounterWithStopper
from torch.utils.data import DataLoader, Dataset, Sampler

from lowmem_ckpt.brain import private
from lowmem_ckpt.dropin.versions import AddNoise, AddReverb, FastDropChunk, SpectrogramDrop
from lowmem_ckpt.torch_versions import GradScaler, accelerator, device_module

# Recipes keep statistics in dicts by stage.
_STAGE_KEYS = {stage: f"<{stage}>" for stage in Stage}
_STAGES = {key: stage for stage, key in _STAGE_KEYS.items()}
# In the dict that stands for a tensor on a device: that device's index, less the current one's.
_DEVICE_OFFSET = "<device offset>"

_MASK_ROWS_AT_ONCE = 32
_OF_SOUNDS = ("data_loader", "noise_data", "rir_data")
_OF_STOPPING = ("best_limit", "best_score", "should_stop", "limit_to_stop")

Snapshot = dict[str, Any]

LOADERS = ("train_set", "valid_set")
_DATA = (DataLoader, LoopedLoader, Sampler, Dataset)
# A longer container holds data, such as a vocabulary.
_MAX_ITEMS = 1000
_MAX_DEPTH = 64

# By sampler: its batches and their stored form, which takes long to make for a large corpus.
_plans: "weakref.WeakKeyDictionary[Any, tuple[list[Any], dict[str, Any]]]" = (
    weakref.WeakKeyDictionary()
)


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
        return {_DEVICE_OFFSET: device_offset(value.device), "values": values}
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
        return value["values"].to(beside(home, value[_DEVICE_OFFSET]))
    if type(value) is dict:
        return {_STAGES.get(key, key): revived(item, home) for key, item in value.items()}
    return value


def device_offset(device: torch.device) -> int:
    """From the current one. A backend with one device, such as MPS, need not say which that is."""
    return device.index - getattr(device_module(device), "current_device", lambda: 0)()


def beside(home: torch.device, offset: int) -> torch.device:
    index = (home.index or 0) + offset
    exists = 0 <= index < device_module(home).device_count()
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
        "numpy": packed(np.random.get_state(legacy=False)),
        "devices": {
            key: device_module(device).get_rng_state(device)
            for key, device in _by_key(devices).items()
        },
    }


def set_generator_states(states: dict[str, Any], devices: list[torch.device]) -> None:
    torch.set_rng_state(states["torch"])
    set_python_state(random, states["python"])
    np.random.set_state(unpacked(states["numpy"]))
    for key, device in _by_key(devices).items():
        if key in states["devices"]:
            device_module(device).set_rng_state(states["devices"][key], device)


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
    return packed(generator.getstate())


def set_python_state(generator: Any, state: torch.Tensor) -> None:
    version, words, next_gauss = unpacked(state)
    generator.setstate((version, tuple(words), next_gauss))


def numpy_state(generator: Any) -> torch.Tensor:
    if isinstance(generator, np.random.RandomState):
        return packed(generator.get_state(legacy=False))
    return packed(generator.bit_generator.state)


def set_numpy_state(generator: Any, state: torch.Tensor) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(unpacked(state))
    else:
        generator.bit_generator.state = unpacked(state)


def packed(state: object) -> torch.Tensor:
    """JSON in a tensor, so that a rank reads no more of a file than its own part."""
    text = json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def unpacked(state: torch.Tensor) -> Any:
    return json.loads(state.numpy().tobytes())


@dataclass(frozen=True)
class _StateKind:
    name: str
    types: Any
    # None where there is nothing to save.
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    # Whether the order of batches can depend on it.
    orders_batches: bool = False
    # The attributes that it stands for.
    covers: tuple[str, ...] = ()


def _state_kind_of(obj: object) -> _StateKind | None:
    return next((kind for kind in _KINDS if isinstance(obj, kind.types)), None)


def attributes_covered(cls: type) -> set[str]:
    return {name for kind in _KINDS if issubclass(cls, kind.types) for name in kind.covers}


def is_generator(obj: object) -> bool:
    # `isinstance` is slow with torch's class.
    is_random = type(obj) is torch.Generator or isinstance(obj, (random.Random, *_NUMPY))
    return is_random and not isinstance(obj, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.getstate()
        if isinstance(generator, random.Random)
        else generator.get_state(legacy=False)
    )


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _sampler_epoch(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return epoch if type(epoch) is int and hasattr(sampler, "set_epoch") else None


def _set_sampler_epoch(sampler: Any, epoch: int) -> None:
    if _sampler_epoch(sampler) not in (None, epoch):
        sampler.set_epoch(epoch)


def _batch_plan(sampler: Any) -> dict[str, Any]:
    """Unless it is given the epoch, this sampler permutes the order that it had before."""
    batches, (known, plan) = private.batch_plan(sampler), _plans.get(sampler, ([], {}))
    if not (plan and len(known) == len(batches) and all(map(operator.is_, known, batches))):
        plan = {
            "sizes": torch.from_numpy(np.fromiter(map(len, batches), np.int32)),
            "indices": torch.from_numpy(np.fromiter(itertools.chain(*batches), np.int32)),
        }
        _plans[sampler] = list(batches), plan
    return {"settings": private.batch_settings(sampler), **plan}


def _set_batch_plan(sampler: Any, state: dict[str, Any]) -> None:
    # A run that ran out of memory is resumed with smaller batches, and must get those.
    if state["settings"] == private.batch_settings(sampler):
        indices = iter(state["indices"].tolist())
        batches = [list(itertools.islice(indices, size)) for size in state["sizes"].tolist()]
        private.set_batch_plan(sampler, batches)


def _iterator_name(augmenter: Any) -> str:
    return "noise_data" if isinstance(augmenter, AddNoise) else "rir_data"


def _sound_position(augmenter: Any) -> dict[str, int] | None:
    if not hasattr(augmenter, "data_loader"):
        return None
    taken = private.batches_taken(getattr(augmenter, _iterator_name(augmenter)))
    return {"batch_size": augmenter.data_loader.batch_size, "taken": taken}


def _set_sound_position(augmenter: Any, state: dict[str, int]) -> None:
    if augmenter.csv_file is None:
        return
    if not hasattr(augmenter, "data_loader"):
        private.open_sound_loader(augmenter, state["batch_size"])
    private.skip_batches(augmenter.data_loader, state["taken"])
    setattr(augmenter, _iterator_name(augmenter), iter(augmenter.data_loader))


def _masks(augmenter: Any) -> dict[str, Any] | None:
    """Its masks take 64 MB for each second of sound, so keep only where they switch."""
    if augmenter.first:
        return None
    masks, edges = augmenter.dropped_masks, []
    for row in range(0, len(masks), _MASK_ROWS_AT_ONCE):
        part = masks[row : row + _MASK_ROWS_AT_ONCE]
        found = torch.diff(part, prepend=torch.ones_like(part[:, :1])).nonzero().cpu()
        found[:, 0] += row
        edges.append(found)
    return {"shape": list(masks.shape), "edges": torch.cat(edges), "on_cpu": masks.is_cpu}


def _set_masks(augmenter: Any, state: dict[str, Any]) -> None:
    device = None if state["on_cpu"] else accelerator()
    # Deterministic algorithms rule out CUDA's cumsum of floats. An overflow keeps the parity.
    masks = torch.zeros(state["shape"], dtype=torch.uint8, device=device or "cpu")
    masks[state["edges"].unbind(1)] = 1
    augmenter.dropped_masks = masks.cumsum_(1).add_(1).remainder_(2).to(torch.get_default_dtype())
    augmenter.sig_len, augmenter.first = masks.shape[1], False


def _set_replacement(augmenter: Any, replace: str) -> None:
    # It draws this once, and keeps it.
    if augmenter.replace == "random_selection":
        augmenter.replace = replace


def _set_step_count(normalizer: Any, count: int) -> None:
    normalizer.step_count = count


def _stopper(counter: Any) -> dict[str, Any]:
    state = {name: getattr(counter, name) for name in _OF_STOPPING}
    # NumPy's arrays and torch's subclasses have no plain form, but hold a single number here.
    return {
        name: plain_copy(value if type(value) is torch.Tensor else np.asarray(value).item())
        for name, value in state.items()
    }


def _set_stopper(counter: Any, state: dict[str, Any]) -> None:
    counter.best_limit, counter.best_score = state["best_limit"], state["best_score"]
    # More patience lets a run go on that had stopped.
    counter.should_stop = state["should_stop"] and counter.limit_to_stop <= state["limit_to_stop"]


def _python_state(generator: Any) -> torch.Tensor | None:
    has_state = not isinstance(generator, random.SystemRandom)
    return python_state(generator) if has_state else None


def _torch_state(generator: Any) -> dict[str, Any]:
    return {"device": generator.device.type, "state": generator.get_state()}


def _set_torch_state(generator: Any, state: dict[str, Any]) -> None:
    if generator.device.type == state["device"]:
        generator.set_state(state["state"])


def _set_scaler(scaler: Any, state: dict[str, Any]) -> None:
    scaler.load_state_dict(state)


_NUMPY = (np.random.Generator, np.random.RandomState)
# The names are stored. The first kind that matches counts.
_KINDS = [
    _StateKind("torch", torch.Generator, _torch_state, _set_torch_state, True),
    _StateKind("python", random.Random, _python_state, set_python_state, True),
    _StateKind("numpy", _NUMPY, numpy_state, set_numpy_state, True),
    _StateKind(
        "batches", DynamicBatchSampler, _batch_plan, _set_batch_plan, True, ("_batches", "_epoch")
    ),
    _StateKind("epoch", Sampler, _sampler_epoch, _set_sampler_epoch, True),
    _StateKind(
        "sounds", (AddNoise, AddReverb), _sound_position, _set_sound_position, covers=_OF_SOUNDS
    ),
    _StateKind(
        "masks", FastDropChunk, _masks, _set_masks, covers=("dropped_masks", "sig_len", "first")
    ),
    _StateKind("replace", SpectrogramDrop, lambda augmenter: augmenter.replace, _set_replacement),
    _StateKind("steps", GlobalNorm, lambda normalizer: normalizer.step_count, _set_step_count),
    _StateKind("stopper", EpochCounterWithStopper, _stopper, _set_stopper, covers=_OF_STOPPING),
    _StateKind("scaler", GradScaler, lambda scaler: scaler.state_dict() or None, _set_scaler),
]


class Snapshots:
    """An object is known by the path that leads to it, such as `hparams.augment.add_noise`."""

    def __init__(self, brain: Any, epoch_counter: object) -> None:
        self._brain, self._epoch_counter = brain, epoch_counter
        self._loaders: dict[str, Any] = {}
        # Restored states of loaders that `fit` has not shown yet.
        self._waiting: dict[str, Any] = {}
        # The loaders whose persistent workers were running before the restart.
        self._had_workers: set[str] = set()
        # False where the states are another rank's. Only those that all ranks share are restored.
        self.is_own = True

    @property
    def devices(self) -> list[torch.device]:
        if self._brain.data_parallel_backend:
            return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return [torch.device(self._brain.device)]

    def add_loader(self, name: str, loader: object) -> None:
        self._loaders[name] = loader
        waiting, self._waiting = self._waiting, {}
        if waiting:
            self._set_objects(waiting)

    def take(self, order_only: bool = False) -> Snapshot:
        """`order_only` leaves out what has no bearing on the order of batches."""
        states = {
            key: kind.get(obj)
            for key, kind, obj in self._carriers()
            if kind.orders_batches or not order_only
        }
        running = {
            name for name, loader in self._loaders.items() if private.has_persistent_workers(loader)
        }
        return {
            "generators": generator_states(self.devices),
            "objects": {**self._waiting, **{k: v for k, v in states.items() if v is not None}},
            "workers": sorted(running | self._had_workers),
        }

    def restore(self, snapshot: Snapshot) -> None:
        self._had_workers = set(snapshot["workers"])
        states = snapshot["objects"]
        if not fits_devices(snapshot["generators"], self.devices):
            # They would be on another device than the batches. The augmenter draws new ones.
            states = {key: state for key, state in states.items() if not key.endswith(":masks")}
        self._set_objects(states)
        # Last, since an augmenter draws numbers as it finds its place.
        if self.is_own:
            set_generator_states(snapshot["generators"], self.devices)

    @contextlib.contextmanager
    def starting_workers(self, name: str, loader: Any) -> Iterator[None]:
        """Persistent workers draw their seed once, so after a restart they must not draw again."""
        is_persistent = getattr(loader, "persistent_workers", False)
        if not (is_persistent and name in self._had_workers):
            yield
            return
        generator, loader.generator = loader.generator, torch.Generator()
        loader.generator.set_state((generator or torch.default_generator).get_state())
        try:
            yield
        finally:
            loader.generator = generator

    def _set_objects(self, states: Mapping[str, Any]) -> None:
        unseen = tuple(name for name in LOADERS if name not in self._loaders)
        self._waiting = {key: state for key, state in states.items() if key.startswith(unseen)}
        for key, kind, obj in self._carriers():
            if key in states and (self.is_own or kind.name in ("stopper", "scaler")):
                kind.set(obj, revived(states[key], torch.device(self._brain.device)))

    def _carriers(self) -> list[tuple[str, _StateKind, Any]]:
        recoverables = self._brain.checkpointer.recoverables.values()
        saved = {id(obj) for obj in recoverables if isinstance(obj, GradScaler)}
        return [
            (f"{path}:{kind.name}", kind, obj)
            for path, obj in self.objects()
            if id(obj) not in saved and (kind := _state_kind_of(obj))
        ]

    def objects(self) -> Iterator[tuple[str, Any]]:
        """Yield each object that training can reach, once, with its path."""
        brain = self._brain
        # With `set_epoch`, which only this sampler gets, a plan is made anew.
        sampler = getattr(brain.train_sampler, "sampler", None)
        seen = {id(sampler)} if isinstance(sampler, DynamicBatchSampler) else set()
        roots = {
            "epoch_counter": self._epoch_counter,
            "hparams": _by_name(vars(brain.hparams) if hasattr(brain, "hparams") else {}),
            "modules": brain.modules,
            "recoverables": _by_name(brain.checkpointer.recoverables),
            "brain": _by_name(vars(brain)),
            **self._loaders,
        }
        for name, root in roots.items():
            yield from _walk(name, root, seen, name in LOADERS, 0)


def forget_early_stopping(snapshot: Snapshot) -> None:
    snapshot["objects"].pop("epoch_counter:stopper", None)


def _by_name(items: Mapping[Any, Any]) -> dict[Any, Any]:
    """Attributes come into being in another order after a restart."""
    return dict(sorted(items.items(), key=lambda item: str(item[0])))


def _walk(
    path: str, obj: Any, seen: set[int], with_data: bool, depth: int
) -> Iterator[tuple[str, Any]]:
    if type(obj) in weakref.ProxyTypes or id(obj) in seen:
        return
    if isinstance(obj, str | int | float | torch.Tensor | None):
        return
    if depth > _MAX_DEPTH or (isinstance(obj, _DATA) and not with_data):
        return
    if depth or not isinstance(obj, dict):  # The id of a temporary root may be given out again.
        seen.add(id(obj))
    yield path, obj
    for name, child in _children(obj, depth):
        yield from _walk(f"{path}.{name}", child, seen, with_data, depth + 1)


def _children(obj: Any, depth: int) -> list[tuple[object, Any]]:
    if isinstance(obj, dict | list | tuple):
        if len(obj) > _MAX_ITEMS and depth:
            return []
        return list(obj.items() if isinstance(obj, dict) else enumerate(obj))
    if isinstance(obj, torch.nn.Module):
        public = {
            name: value for name, value in vars(obj).items() if name not in private.MODULE_INTERNALS
        }
        return [*obj.named_children(), *_by_name(public).items()]
    if isinstance(obj, _DATA):
        return list(_by_name(getattr(obj, "__dict__", {})).items())
    return []
