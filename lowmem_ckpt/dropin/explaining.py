"""Tells the user what a load takes and why, or why it takes nothing. One rank speaks for all."""

import contextlib
import difflib
import logging
import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechbrain.utils.checkpoints import ckpt_recency
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt.dropin.purpose import Purpose
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import CheckpointError, printable
from lowmem_ckpt.storage.urls import absolute, is_url
from lowmem_ckpt.store import rollbacks
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.retention import Order, is_average
from lowmem_ckpt.tools.choosing import why_none
from lowmem_ckpt.tools.position import position_of

logger = logging.getLogger(__name__)

_UNITS = {"day": 24 * 3600, "hour": 3600, "minute": 60}


def announce(stored: StoredCheckpoint, reason: str) -> None:
    # Files are read for this line, so it is made only where it will show.
    if not (logger.isEnabledFor(logging.INFO) and if_main_process()):
        return
    position, facts = position_of(stored), []
    if is_average(stored):
        facts.append("an average")
    if position.epoch is not None:
        is_whole = stored.meta.get("end-of-epoch", True)
        facts.append(f"epoch {position.epoch}{'' if is_whole else ' (unfinished)'}")
    if position.step is not None:
        facts.append(f"step {position.step}")
    if position.learning_rate is not None:
        facts.append(f"learning rate {position.learning_rate:.4g}")
    if stored.unixtime is not None:
        facts.append(f"saved {_age(time.time() - stored.unixtime)}")
    why, where = reason and f" ({reason})", f": {', '.join(facts)}." if facts else ""
    logger.info("Loading a checkpoint from %s%s%s", stored.path, why, where)


def _age(seconds: float) -> str:
    if seconds < -60:
        return "at a time that this machine's clock has yet to reach"
    for unit, length in _UNITS.items():
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}s ago"
    count = max(1, round(seconds))
    return f"{count} second{'s' * (count > 1)} ago"


@dataclass
class Account:
    """Of one call of `recover_if_possible`."""

    order: Order
    has_predicate: bool
    purpose: Purpose

    def of_choice(self, chosen: StoredCheckpoint, scanned: Sequence[StoredCheckpoint]) -> None:
        order, count = self.order, max(1, len(scanned))
        if order.by is ckpt_recency:
            reason = f"the latest of {count}" if count > 1 else "the only one"
        elif callable(order.by):
            reason = f"the best of {count} by importance_key"
        else:
            value = chosen.meta.get(order.by)
            shown = f"{value:.6g}" if isinstance(value, float) else value
            extreme = "lowest" if order.lowest_first else "highest"
            reason = f"the best of {count}, with the {extreme} {order.by}, {shown}"
        if self.has_predicate:
            reason += ", as far as ckpt_predicate accepts them"
        if unfit := sum(bool(s.damage or s.flaws) for s in scanned if s is not chosen):
            reason += f", not counting {unfit} with damage or a flaw"
        announce(chosen, printable(reason))

    def of_loaded(self, objects: Iterable[Any]) -> None:
        purpose = self.purpose
        # Outside a Brain, a load by a metric is for a test.
        if purpose.evaluates or not (purpose.trains or self.order.by is ckpt_recency):
            return
        counters = [c for c in purpose.counters or objects if isinstance(c, EpochCounter)]
        if counters and all(counter.current >= counter.limit for counter in counters):
            report_finished(
                f"the checkpoint has finished epoch {counters[0].current}, and the epoch counter's "
                f"limit is {counters[0].limit}. To go on, raise that limit (number_of_epochs in "
                "most recipes)."
            )

    def of_none(self, root: Path, scanned: Sequence[StoredCheckpoint]) -> None:
        if not if_main_process():
            return
        folder, sound = absolute(root), [stored for stored in scanned if not stored.damage]
        outcome = " The test uses the weights as they are." if self.purpose.evaluates else ""
        if sound:
            cause = _unfit(sound, self.order)
            logger.warning("No checkpoint in %s is loaded: %s%s", folder, cause, outcome)
        elif hint := why_none(folder):
            logger.warning("There is no checkpoint to load in %s. %s%s", folder, hint, outcome)
        else:
            logger.info("There is no checkpoint to load yet in %s.%s", folder, outcome)


def _unfit(sound: Sequence[StoredCheckpoint], order: Order) -> str:
    if any(map(order.applies_to, sound)):
        return f"ckpt_predicate accepts none of the {len(sound)}."
    keys = sorted({printable(str(key)) for stored in sound for key in stored.meta})
    option = "min_key" if order.lowest_first else "max_key"
    return (
        f'none has the {option} "{order.by}" in its meta. They have {", ".join(keys)}.'
        f"{suggestion(str(order.by), keys)}"
    )


def suggestion(typed: str, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), by_lower, n=1)
    return f' Did you mean "{by_lower[close[0]]}"?' if close else ""


def report_finished(cause: str) -> None:
    if if_main_process():
        logger.warning("Nothing is left to train: %s", cause)


def way_back(good: Path) -> str:
    command = f"lowmem-ckpt rollback {shlex.quote(str(good))}"
    with contextlib.suppress(CheckpointError, OSError):
        if not is_url(good) and rollbacks.read(good.parent)[0].has_request(good.name):
            command += " --again"
    return f"To go on from the last good checkpoint, and set the later ones aside, run `{command}`."
