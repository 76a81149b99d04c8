"""Puts a checkpointer's checkpoints in order, by its arguments and by their flaws."""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from speechbrain.utils.checkpoints import Checkpoint, ckpt_recency

from lowmem_ckpt.dropin.explaining import way_back
from lowmem_ckpt.dropin.resume import Predicate
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.store.flaws import NON_FINITE, Flaw, non_finite
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.store.retention import LATEST, Order, is_average, rank

logger = logging.getLogger(__name__)

ImportanceKey = Callable[[Checkpoint], Any]


class KnownFlaws:
    """Those of the checkpoints last listed. SpeechBrain's `Checkpoint` has no place for them."""

    def __init__(self) -> None:
        self.listed: dict[Path, Sequence[Flaw]] = {}
        self._reported: set[Identity] = set()

    def of(self, checkpoint: Checkpoint) -> Sequence[Flaw]:
        return self.listed.get(checkpoint.path, ())

    def report_saved(self, checkpoint: Checkpoint, flaws: Sequence[Flaw]) -> None:
        for flaw in flaws:
            self._reported.add(Identity.of(checkpoint.path, checkpoint.meta))
            outcome = "ranks last, and " if flaw.kind == NON_FINITE else ""
            message = "%s/%s. This checkpoint %stakes the place of no good one."
            logger.warning(message, checkpoint.path, flaw, outcome)

    def report_ranked_last(
        self, ranked: Sequence[Checkpoint], listed: Sequence[Checkpoint]
    ) -> None:
        for checkpoint in ranked:
            for flaw in non_finite(self.of(checkpoint))[:1]:
                identity = Identity.of(checkpoint.path, checkpoint.meta)
                if identity not in self._reported and if_main_process():
                    self._reported.add(identity)
                    message = "%s/%s. This checkpoint ranks last.%s"
                    logger.warning(
                        message, checkpoint.path, flaw, self._way_back(checkpoint, listed)
                    )

    def _way_back(self, spoilt: Checkpoint, listed: Sequence[Checkpoint]) -> str:
        """There is no need for one if the run has got past it."""
        good = rank([c for c in listed if not (self.of(c) or is_average(c))], LATEST)
        if not good or ckpt_recency(good[0]) > ckpt_recency(spoilt):
            return ""
        return f" {way_back(good[0].path)}"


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
    listed: Sequence[Checkpoint], order: Order, predicate: Predicate | None, known: KnownFlaws
) -> list[Checkpoint]:
    _warn_of_unknown_key(listed, order)
    # The predicate may rely on the key.
    ranked = rank(filter(predicate, filter(order.applies_to, listed)), order, known.of)
    known.report_ranked_last(ranked, listed)
    return ranked


def _warn_of_unknown_key(listed: Sequence[Checkpoint], order: Order) -> None:
    if listed and not any(map(order.applies_to, listed)) and if_main_process():
        known = sorted({str(key) for checkpoint in listed for key in checkpoint.meta})
        warnings.warn(
            f"No checkpoint in {listed[0].path.parent} has {order.by!r} in its meta, so that key "
            f"selects none. The keys that exist are {known}.",
            stacklevel=4,
        )
