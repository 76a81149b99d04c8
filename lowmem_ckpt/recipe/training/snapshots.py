"""Finds all that steers training outside the checkpointer, and takes or restores its state."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from speechbrain.dataio.dataloader import LoopedLoader
from speechbrain.dataio.sampler import DynamicBatchSampler
from torch.utils.data import DataLoader, Dataset, Sampler

from lowmem_ckpt.recipe.training import carriers, generators, plain, private

Snapshot = dict[str, Any]

LOADERS = ("train_set", "valid_set")
_DATA = (DataLoader, LoopedLoader, Sampler, Dataset)
# A longer container holds data, such as a vocabulary.
_MAX_ITEMS = 1000
_MAX_DEPTH = 64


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
            "generators": generators.global_states(self.devices),
            "objects": {**self._waiting, **{k: v for k, v in states.items() if v is not None}},
            "workers": sorted(running | self._had_workers),
        }

    def restore(self, snapshot: Snapshot) -> None:
        self._had_workers = set(snapshot["workers"])
        states = snapshot["objects"]
        if not generators.fits_devices(snapshot["generators"], self.devices):
            # They would be on another device than the batches. The augmenter draws new ones.
            states = {key: state for key, state in states.items() if not key.endswith(":masks")}
        self._set_objects(states)
        # Last, since an augmenter draws numbers as it finds its place.
        if self.is_own:
            generators.set_global_states(snapshot["generators"], self.devices)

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
                kind.set(obj, plain.revived(states[key], torch.device(self._brain.device)))

    def _carriers(self) -> list[tuple[str, carriers.Kind, Any]]:
        recoverables = self._brain.checkpointer.recoverables.values()
        saved = {id(obj) for obj in recoverables if isinstance(obj, torch.GradScaler)}
        return [
            (f"{path}:{kind.name}", kind, obj)
            for path, obj in self.objects()
            if id(obj) not in saved and (kind := carriers.kind_of(obj))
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
    if isinstance(obj, str | int | float | torch.Tensor | None) or id(obj) in seen:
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
        public = {name: value for name, value in vars(obj).items() if name not in _MODULE_INTERNALS}
        return [*obj.named_children(), *_by_name(public).items()]
    if isinstance(obj, _DATA):
        return list(_by_name(getattr(obj, "__dict__", {})).items())
    return []


_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
