"""The guard against interrupts for the calls that run SpeechBrain's hooks."""

from collections.abc import Callable

from speechbrain.utils import distributed

from lowmem_ckpt import interrupts

# While one of these is above 0, SpeechBrain skips its collectives.
_COUNTERS = ("MAIN_PROC_ONLY", "NODE_ONCE_ONLY")


def _keep_counters() -> Callable[[], None]:
    counts = {name: getattr(distributed, name) for name in _COUNTERS}
    return lambda: vars(distributed).update(counts)


guarded = interrupts.guard(_keep_counters)
