"""Reads the epoch, the step and the learning rate from a checkpoint's meta and files."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from lowmem_ckpt import storage, text_files
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats import skimming
from lowmem_ckpt.formats.kinds import SHARD_INDEX
from lowmem_ckpt.storage.interface import START_SIZE, Source
from lowmem_ckpt.store.checkpoint import SUFFIX, StoredCheckpoint

T = TypeVar("T")

# What `EpochCounter`, `EpochCounterWithStopper` and `Brain` write.
_COUNT = re.compile(r"\s*(\d{1,18})\s*")
_STOPPER = re.compile(r"^current_epoch: (\d{1,18})\s*$", re.MULTILINE)
_BRAIN = re.compile(r"^optimizer_step: (\d{1,18})\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Position:
    """Each is None if it is unknown."""

    # Counted from 1. A checkpoint from the middle of an epoch has that epoch's number.
    epoch: int | None = None
    # The steps of the optimizer since the start of the run.
    step: int | None = None
    # Of the optimizer's first group.
    learning_rate: float | None = None


def read(stored: StoredCheckpoint) -> Position:
    """Go by the meta, or else by the files. One that is odd or damaged tells nothing."""
    epoch = _in_meta(stored.meta, ("epoch",), int)
    step = _in_meta(stored.meta, ("optimizer_step", "step"), int)
    rate = _in_meta(stored.meta, ("lr", "learning_rate"), float)
    names = [name for name in stored.files if name + SUFFIX not in stored.damage]
    if epoch is None:
        epoch = _epoch(stored, names)
    if step is None:
        step = _first(stored, _likeliest(names, "brain"), _number_by(_BRAIN.search))
    if rate is None:
        rate = _first(stored, _likeliest(names, "optimizer", "opt"), skimming.learning_rate)
    return Position(epoch, step, rate)


def _in_meta(meta: Mapping[Any, Any], keys: Iterable[str], kind: Callable[[Any], T]) -> T | None:
    by_lower_key = {str(key).lower(): value for key, value in meta.items()}
    for value in map(by_lower_key.get, keys):
        # YAML takes a typed `1e-3` for text.
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            if type(value) is not bool and kind(value) == float(value):  # type: ignore[arg-type]
                return kind(value)
    return None


def _epoch(stored: StoredCheckpoint, names: list[str]) -> int | None:
    count = _number_by(lambda text: _COUNT.fullmatch(text) or _STOPPER.search(text))
    # A data loader writes a bare number too, and so may a counter of something else.
    names = [name for name in names if not re.search("loader|step|batch", name.lower())]
    if named := [name for name in names if re.search("epoch|counter", name.lower())]:
        return _first(stored, _likeliest(named, "counter", "epoch"), count)
    numbers = {_first(stored, [name], count) for name in names} - {None}
    return numbers.pop() if len(numbers) == 1 else None


def _likeliest(names: Iterable[str], usual: str, part: str = "") -> list[str]:
    return sorted(names, key=lambda name: (name != usual, (part or usual) not in name.lower()))


def _number_by(find: Callable[[str], re.Match[str] | None]) -> Callable[[Source], int | None]:
    def number(source: Source) -> int | None:
        found = source.size < START_SIZE and find(text_files.decode(source.read(0, START_SIZE)))
        return int(found[1]) if found else None

    return number


def _first(
    stored: StoredCheckpoint, names: Iterable[str], take: Callable[[Source], T | None]
) -> T | None:
    for name in names:
        # Not from `stored.files`, which would download a checkpoint that only the mirror has.
        path = f"{stored.path}/{name}{SUFFIX}"
        with contextlib.suppress(CheckpointError, OSError, ValueError):
            if (status := storage.status(path)) and status.kind in ("file", "folder"):
                file = path if status.kind == "file" else f"{path}/{SHARD_INDEX}"
                with storage.open_source(file) as source:
                    if (found := take(source)) is not None:
                        return found
    return None
