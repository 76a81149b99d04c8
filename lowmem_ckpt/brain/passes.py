"""Iterates over a loader in such a way that a restart can find the same place."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from torch.utils.data import DataLoader, IterableDataset

from lowmem_ckpt.brain import preemption, private
from lowmem_ckpt.brain.snapshots import Snapshot, Snapshots


@dataclass
class Batches:
    """Stands in for a loader, which may or may not have a length."""

    loader: Any
    iterate: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


def inner(loader: Any) -> Any:
    """A pass over this one may last for many epochs of a `LoopedLoader`, or part of one."""
    return loader.loader if isinstance(loader, LoopedLoader) else loader


def can_skip(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def forget_position(loader: Any) -> None:
    """Take back what the loader's load hook has done."""
    if isinstance(loader, LoopedLoader):
        loader.step = 0
    elif isinstance(loader, SaveableDataLoader):
        private.skip_batches(loader, None)


def open_loader(name: str, loader: Any, snapshots: Snapshots) -> Iterator[Any]:
    with preemption.shielding_workers(loader), snapshots.starting_workers(name, loader):
        return iter(loader)


class _Pass:
    def __init__(self, iterator: Iterator[Any], taken: int) -> None:
        self._iterator, self.taken = iterator, taken

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self.taken += 1
        return batch


class Position:
    """In the training set: how the current pass began, and how many batches it has given."""

    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots
        self.start: Snapshot | None = None
        self._pass = _Pass(iter(()), 0)
        self._is_behind = False

    @property
    def taken(self) -> int:
        return self._pass.taken

    def move_to(self, start: Snapshot | None, taken: int) -> None:
        """The next iterator will begin there."""
        self.start, self._pass = start, _Pass(iter(()), taken)
        self._is_behind = start is not None

    @contextlib.contextmanager
    def iterating(self, loader: Any, recoverables: list[object]) -> Iterator[Iterator[Any]]:
        source = inner(loader)
        if self._is_behind and _can_catch_up(loader, recoverables):
            self._catch_up(source)
            if source is loader:
                yield self._pass
                return
            loader.iterator = self._pass
        self._is_behind = False
        if source is loader:
            yield self._begin(source)
            return
        loader.loader = Batches(source, lambda: self._begin(source))
        try:
            yield iter(loader)
        finally:
            loader.loader = source

    def _begin(self, loader: Any) -> _Pass:
        self.start = self._snapshots.take(order_only=True)
        self._pass = _Pass(open_loader("train_set", loader, self._snapshots), 0)
        return self._pass

    def _catch_up(self, loader: Any) -> None:
        """Make the iterator at the same point of the random streams as before, and skip ahead."""
        assert self.start is not None
        now, taken = self._snapshots.take(order_only=True), self.taken
        self._snapshots.restore(self.start)
        if can_skip(loader):
            private.skip_batches(loader, taken)
        iterator = open_loader("train_set", loader, self._snapshots)
        if not can_skip(loader):
            collections.deque(itertools.islice(iterator, taken), maxlen=0)
        self._pass, self._is_behind = _Pass(iterator, taken), False
        self._snapshots.restore(now)


def _can_catch_up(loader: Any, recoverables: list[object]) -> bool:
    source = inner(loader)
    if isinstance(source, SaveableDataLoader) and can_skip(source):
        return True
    # One that is saved finds its own place.
    parts = [source, *(getattr(source, n, source) for n in ("dataset", "sampler", "batch_sampler"))]
    if {*map(id, parts)} & {*map(id, recoverables)}:
        return False
    # To read a looped stream up to here could take as long as all training so far.
    return source is loader or can_skip(source)
