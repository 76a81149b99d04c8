"""SpeechBrain's ways to name the best checkpoint, in the terms of the store."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from speechbrain.utils.checkpoints import Checkpoint, ckpt_recency

from lowmem_ckpt.store.listing import Folder
from lowmem_ckpt.store.selection import Order, rank

ImportanceKey = Callable[[Checkpoint], Any]
Predicate = Callable[[Checkpoint], bool]


def as_checkpoint(folder: Folder) -> Checkpoint:
    return Checkpoint(folder.path, folder.meta, folder.files)


def order_of(
    importance_key: ImportanceKey | None, max_key: str | None, min_key: str | None
) -> Order:
    if importance_key and (max_key or min_key):
        raise ValueError("Give only one of importance_key, max_key and min_key.")
    # Recipes do pass both keys.
    if max_key:
        return Order(max_key)
    if min_key:
        return Order(min_key, lowest_first=True)
    return Order(importance_key or ckpt_recency)


def best_first(
    listed: Sequence[Checkpoint], order: Order, predicate: Predicate | None
) -> list[Checkpoint]:
    _warn_of_unknown_key(listed, order)
    # The predicate may rely on the key.
    return rank(filter(predicate, filter(order.applies_to, listed)), order)


def _warn_of_unknown_key(listed: Sequence[Checkpoint], order: Order) -> None:
    if listed and not any(map(order.applies_to, listed)):
        known = sorted({str(key) for checkpoint in listed for key in checkpoint.meta})
        warnings.warn(
            f"No checkpoint in {listed[0].path.parent} has {order.by!r} in its meta, so that key "
            f"selects none. The keys that exist are {known}.",
            stacklevel=4,
        )


def relevant_damage(
    folders: Sequence[Folder], order: Order, predicate: Predicate | None
) -> dict[Path, str]:
    """Return the cause for each damaged file of a checkpoint that might have been chosen."""
    causes = {}
    for folder in (folder for folder in folders if folder.damage):
        checkpoint = as_checkpoint(folder)
        if folder.meta is None or (
            order.applies_to(checkpoint) and (predicate or bool)(checkpoint)
        ):
            causes.update({folder.path / name: cause for name, cause in folder.damage.items()})
    return causes
