"""Waits for all ranks at the start of a call that needs them, and names those that stay away.

A rank that never comes cannot be told from one that is slow, so no wait ends in an error here.
"""

import contextlib
import logging
import time
from collections.abc import Callable

import torch.distributed as dist

from lowmem_ckpt import cleanup
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.torch_private import default_store

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
# Most waits are shorter, and so cost the store nothing.
_QUIET_SHARE = 1 / 30
_MAX_NAMED = 16

_WHY = (
    "Every rank has to make this call, since the ranks run hooks and report errors together. Under "
    "`if if_main_process():` the others never do. Remove that condition, since only the main "
    "process writes anyway, or use `run_on_main`."
)


def meet(call: str) -> None:
    """`call` is the method's name, for the message."""
    if not ranks.can_talk():
        return
    # To form the group is a collective too, and one that cannot be watched.
    has_reported = not _watch(call, ranks.propose_side_group())
    work = ranks.start_barrier()
    has_reported = has_reported or not _watch(call, work.is_completed)
    try:
        work.wait()
    except RuntimeError as error:
        raise CheckpointError(
            f"Another rank has exited or timed out before it called {call}(). {_WHY} The error "
            f"was: {error}"
        ) from error
    if has_reported:
        with contextlib.suppress(RuntimeError):
            default_store().set(_key(dist.get_rank()), "")
        logger.info("All ranks have called %s() now.", call)


def _watch(call: str, have_all_come: Callable[[], bool]) -> bool:
    """Return whether they have come in time. If not, this rank stays marked as waiting."""
    if _poll(have_all_come, PATIENCE_SECONDS * _QUIET_SHARE):
        return True
    store, own = default_store(), _key(dist.get_rank())
    with cleanup.on_failure(lambda: store.set(own, "")):
        store.set(own, call)
        have_come = _poll(have_all_come, PATIENCE_SECONDS)
    if have_come:
        store.set(own, "")
    else:
        _report(call, have_all_come)
    return have_come


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.05, 0.0001 + waited / 20))
    return True


def _report(call: str, have_all_come: Callable[[], bool]) -> None:
    store = default_store()

    def is_waiting(rank: int) -> bool:
        return bool(store.check([_key(rank)]) and store.get(_key(rank)) == call.encode())

    # One of those that wait speaks for all.
    if any(map(is_waiting, range(dist.get_rank()))):
        return
    missing = [rank for rank in range(dist.get_world_size()) if not is_waiting(rank)]
    # The last may have come just now, and those that waited have gone on.
    if missing and not have_all_come():
        more = f" and {len(missing) - _MAX_NAMED} more" if len(missing) > _MAX_NAMED else ""
        names = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing[:_MAX_NAMED]))}{more}"
        logger.warning(
            "Rank %d has waited %.0f seconds in %s() for %s. %s It goes on waiting, in case the "
            "others are only slow.",
            *(dist.get_rank(), PATIENCE_SECONDS, call, names, _WHY),
        )


def _key(rank: int) -> str:
    return ranks.store_key(f"waiting/{rank}")
