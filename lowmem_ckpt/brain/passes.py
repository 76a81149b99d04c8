"""Iterates over a loader in such a way that a restart can find the same place."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lowmem_ckpt.brain import preemption, private, snapshots
from lowmem_ckpt.brain.attributes import restoring, saving
from lowmem_ckpt.brain.attributes.changes import Changes
from lowmem_ckpt.brain.attributes.scope import Scope
from lowmem_ckpt.brain.batches import Batches
from lowmem_ckpt.brain.snapshots import Snapshot, Snapshots
from lowmem_ckpt.brain.workers import States, Workers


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


@contextlib.contextmanager
def noting_loaders(brain: Any, made: list[tuple[Any, Any]]) -> Iterator[None]:
    """`fit` makes loaders of its datasets, and would show each only as its stage begins."""
    make, own = brain.make_dataloader, vars(brain).get("make_dataloader")

    def make_and_note(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        made.append((dataset, loader := make(dataset, *args, **kwargs)))
        return loader

    brain.make_dataloader = make_and_note
    try:
        yield
    finally:
        del brain.make_dataloader
        vars(brain).update({"make_dataloader": own} if own else {})


def batching_of(loader: Any) -> dict[str, int | None]:
    """What a count of batches depends on."""
    source = inner(loader)
    sampler = getattr(source, "batch_sampler", None)
    size = sampler.batch_size if isinstance(sampler, BatchSampler) else None
    dataset = getattr(source, "dataset", None)
    return {"batch_size": size, "batches": length_of(source), "examples": length_of(dataset)}


def length_of(obj: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(obj)
    return None


def open_loader(
    name: str, loader: Any, snapshots: Snapshots, scope: Scope, workers: Workers
) -> Iterator[Any]:
    with (
        workers.starting(loader, lambda: scope.generators_of(loader)),
        preemption.shielding_workers(loader),
        snapshots.starting_workers(name, loader),
    ):
        return iter(loader)


class _Pass:
    def __init__(self, iterator: Iterator[Any], taken: int) -> None:
        self._iterator, self.taken = iterator, taken
        self.has_ended = False

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._iterator)
        except StopIteration:
            self.has_ended = True
            raise
        self.taken += 1
        return batch


class Position:
    """In the training set: how the current pass began, and how many batches it has given."""

    def __init__(self, snapshots: Snapshots, scope: Scope) -> None:
        self._snapshots, self._scope = snapshots, scope
        self.restorer = restoring.Restorer(scope)
        self.start: Snapshot | None = None
        self._pass = _Pass(iter(()), 0)
        self._is_behind = False
        self.workers = Workers()
        # Of the iterator: how many batches it has skipped, and how many make a round of workers.
        self._skipped = self._round = 0

    @property
    def taken(self) -> int:
        return self._pass.taken

    def worker_states(self, goes_on: bool) -> States:
        """For a resume that `goes_on` with this pass, or else begins the next."""
        if self._pass.has_ended or not goes_on:
            return self.workers.states()
        # A stream is read again from its start.
        return self.workers.states(self._round and (self.taken - self._skipped) // self._round)

    def move_to(self, start: Snapshot | None, taken: int) -> None:
        """The next iterator will begin there."""
        self.start, self._pass = start, _Pass(iter(()), taken)
        self._is_behind = start is not None

    @contextlib.contextmanager
    def iterating(self, loader: Any, recoverables: list[object]) -> Iterator[Iterator[Any]]:
        source, is_behind = inner(loader), self._is_behind
        self._is_behind = False
        if is_behind and _finds_own_place(source, recoverables):
            self._go_on(source)
        # To read a looped stream up to here could take as long as all training so far.
        elif is_behind := is_behind and (source is loader or can_skip(source)):
            self._catch_up(source)
        if source is loader:
            yield self._pass if is_behind else self._begin(source)
            return
        if is_behind:
            loader.iterator = self._pass
        loader.loader = Batches(source, lambda: self._begin(source))
        try:
            yield iter(loader)
        finally:
            loader.loader = source

    def _open(self, loader: Any, skipped: int = 0) -> Iterator[Any]:
        self._skipped, self._round = skipped, loader.num_workers if can_skip(loader) else 0
        return open_loader("train_set", loader, self._snapshots, self._scope, self.workers)

    def _begin(self, loader: Any) -> _Pass:
        attributes = saving.take_order(self._scope).pack()
        self.restorer.overwritten = None
        self.start = {**self._snapshots.take(order_only=True), "attributes": attributes}
        self._pass = _Pass(self._open(loader), 0)
        return self._pass

    def _go_on(self, loader: Any) -> None:
        """An iterator draws a seed when it is made, and this one had been made before the save."""
        assert self.start is not None
        devices, generator = self._snapshots.devices, getattr(loader, "generator", None)
        now, own = snapshots.generator_states(devices), generator and generator.get_state()
        snapshots.set_generator_states(self.start["generators"], devices)
        self._pass = _Pass(self._open(loader), self.taken)
        self._round = 0
        snapshots.set_generator_states(now, devices)
        if generator:
            generator.set_state(own)

    def _catch_up(self, loader: Any) -> None:
        """Make the iterator at the same point of the random streams as before, and skip ahead."""
        assert self.start is not None
        now, taken, put_back = (
            self._snapshots.take(order_only=True),
            self.taken,
            restoring.hold(self._scope),
        )
        if "attributes" in self.start:
            self.restorer.rewind(Changes.unpack(self.start["attributes"]))
        self._snapshots.restore(self.start)
        skipped = 0
        if can_skip(loader):
            # Each worker has to get the batches that it would have got.
            private.skip_batches(loader, skipped := taken - taken % (loader.num_workers or 1))
        iterator = self._open(loader, skipped)
        collections.deque(itertools.islice(iterator, taken - skipped), maxlen=0)
        self._pass = _Pass(iterator, taken)
        put_back()
        self._snapshots.restore(now)


def _finds_own_place(loader: Any, recoverables: list[object]) -> bool:
    if isinstance(loader, SaveableDataLoader) and can_skip(loader):
        return False
    names = ("sampler", "batch_sampler", *(() if can_skip(loader) else ("dataset",)))
    parts = [loader, *(getattr(loader, name, loader) for name in names)]
    if isinstance(loader, SaveableDataLoader):  # It saves no place in a stream.
        parts = [part for part in parts if part is not loader]
    return bool({*map(id, parts)} & {*map(id, recoverables)})
