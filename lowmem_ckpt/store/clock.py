"""Dates a save. The latest has to count as the latest, even if a clock has stepped back."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.store import health
from lowmem_ckpt.store.checkpoint import PREFIX, unixtime_of

_STEP = 0.001
# The clocks of a cluster's nodes are never quite the same.
_NOTICEABLE = 1.0


def date_for(root: Path, needs: health.Needs, elsewhere: Iterable[float] = ()) -> float:
    """Return the time now, or one just after the newest sound checkpoint, here or `elsewhere`."""
    times = list(elsewhere)
    with contextlib.suppress(CheckpointError, OSError):
        names = [name for name in storage.listing(root) if name.startswith(PREFIX)]
        # The metas alone show the usual case, in a third of the time.
        if max((unixtime_of(root / name) or 0 for name in names), default=0) >= time.time():
            times += [c.meta["unixtime"] for c in health.scan(root, needs) if not c.damage]
    newest, now = max(filter(math.isfinite, times), default=-math.inf), time.time()
    if newest < now:
        return now
    if newest - now > _NOTICEABLE:
        warnings.warn(
            f"The newest checkpoint of {root} is dated later than this machine's clock. New ones "
            "are dated just after it, or they would count as older. Check the clocks.",
            stacklevel=2,
        )
    return max(newest + _STEP, math.nextafter(newest, math.inf))
