"""The random states of a loader's workers. The batches themselves are not touched.

After each batch, a worker leaves its states in shared memory. Workers take batches in turn, so a
resume starts them with their states after the last full round, and reads at most one round again.
"""

import contextlib
import pickle
import random
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from lowmem_ckpt.brain import private, snapshots
from lowmem_ckpt.brain.attributes import values

# For each worker, packed. None for one that starts from its seed.
States = list[Any]


@dataclass
class _Reporter:
    """It travels to the workers with the dataset, so `generators` become the workers' own."""

    collate: Callable[[Any], Any]
    init: Callable[[int], None] | None
    generators: list[Any]
    first_states: States
    # For each worker: how many batches it has made, and its states after the last few.
    counts: torch.Tensor
    ring: torch.Tensor

    def start(self, worker: int) -> None:
        if self.init:
            self.init(worker)
        if (packed := self.first_states[worker]) is not None:
            of_torch, of_python, of_numpy, *others = _unpack(packed)
            torch.set_rng_state(of_torch)
            random.setstate(of_python)
            np.random.set_state(of_numpy)
            for generator, state in zip(self.generators, others, strict=False):
                snapshots.set_generator_state(generator, state)

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        if info := get_worker_info():
            counts, data = self.counts.numpy(), _dump(self.generators)
            row = self.ring.numpy()[info.id, counts[info.id] % self.ring.shape[1]]
            memoryview(row)[: len(data)] = data
            counts[info.id] += 1
        return batch


# Persistent workers outlast a call of `fit`.
_reporters: "weakref.WeakKeyDictionary[Any, _Reporter]" = weakref.WeakKeyDictionary()


def _dump(generators: list[Any]) -> bytes:
    states = [torch.get_rng_state().numpy(), random.getstate(), np.random.get_state(legacy=False)]
    return pickle.dumps([*states, *map(snapshots.generator_state, generators)])


def _pack(row: torch.Tensor) -> Any:
    """Only our own workers write the ring, so it can be unpickled. A checkpoint gets plain data."""
    of_torch, *others = pickle.loads(row.numpy().tobytes())
    encoded = values.encode([torch.from_numpy(of_torch), *others], data := bytearray())
    return [snapshots.packed(encoded), torch.frombuffer(data, dtype=torch.uint8)]


def _unpack(packed: Any) -> list[Any]:
    return values.decode(snapshots.unpacked(packed[0]), memoryview(packed[1].numpy()), None)


class Workers:
    """Those of one loader."""

    def __init__(self) -> None:
        self._reporter: _Reporter | None = None
        self._at_start: States = []
        self._counts_at_start: list[int] = []
        self._is_persistent = False
        # Whether workers have been started without the reporter.
        self.is_blind = False
        # From a checkpoint, for the workers that start next.
        self.restored: States | None = None

    @contextlib.contextmanager
    def starting(self, loader: Any, generators: Callable[[], list[Any]]) -> Iterator[None]:
        """Make the loader's iterator inside."""
        restored, self.restored = self.restored, None
        if not (isinstance(loader, DataLoader) and loader.num_workers):
            yield
            return
        self._is_persistent = loader.persistent_workers
        if private.has_persistent_workers(loader):
            self._reporter = reporter = _reporters.get(loader)
            self.is_blind |= reporter is None
            if reporter:
                self._at_start, self._counts_at_start = (
                    reporter.first_states,
                    [0] * loader.num_workers,
                )
                self._at_start, self._counts_at_start = self.states(), reporter.counts.tolist()
            yield
            return
        count, own = loader.num_workers, generators()
        self._at_start = restored if restored and len(restored) == count else [None] * count
        self._counts_at_start = [0] * count
        # A worker is ahead by what it prefetches, and one round.
        shape = count, (loader.prefetch_factor or 2) + 3, 2 * len(_dump(own))
        shared = (
            torch.zeros(count, dtype=torch.int64, device="cpu"),
            torch.zeros(shape, dtype=torch.uint8, device="cpu"),
        )
        collate, init = loader.collate_fn, loader.worker_init_fn
        reporter = _Reporter(
            collate, init, own, self._at_start, *(t.share_memory_() for t in shared)
        )
        self._reporter, loader.collate_fn, loader.worker_init_fn = (
            reporter,
            reporter,
            reporter.start,
        )
        if self._is_persistent:
            _reporters[loader] = reporter
        try:
            yield
        finally:
            loader.collate_fn, loader.worker_init_fn = collate, init

    def states(self, rounds: int | None = None) -> States:
        """After so many rounds of this iterator, or else as the next iterator will find them."""
        if not self._reporter or self.restored:
            return self.restored or []
        if rounds is None and not self._is_persistent:
            return []
        ring, states = self._reporter.ring, []
        for worker, start in enumerate(self._counts_at_start):
            count = int(self._reporter.counts[worker]) if rounds is None else start + rounds
            if count > self._reporter.counts[worker]:
                self.is_blind = True
                return []
            row = ring[worker, (count - 1) % ring.shape[1]]
            states.append(_pack(row) if count > start else self._at_start[worker])
        return states
