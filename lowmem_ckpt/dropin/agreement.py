"""Lets ranks that all load settle on one checkpoint, and succeed or fail with it together.

A load is free of collectives unless it runs inside `required` or `if_all_come`.
"""

import collections
import contextlib
import hashlib
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from lowmem_ckpt import cleanup
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.torch_private import default_store

T = TypeVar("T")

# How long a rank waits to learn whether the others make the same call.
_ROLL_CALL_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class _Scope:
    # It covers the loads that restore this object. None stands for all loads.
    obj: object
    is_certain: bool


@dataclass(eq=False)
class _Attempt:
    has_met: bool = False
    # What ended it at the barrier: the excuses of other ranks, or an error.
    excuses: list[str] | None = None
    error: BaseException | None = None


_scopes: list[_Scope] = []
_attempts: list[_Attempt] = []
_roll_calls: collections.Counter[str] = collections.Counter()


def required(obj: object = None) -> contextlib.AbstractContextManager[None]:
    """Inside, every rank makes the same loads; or, with `obj`, the same loads that restore it."""
    return _listed(_Scope(obj, is_certain=True), _scopes)


def if_all_come(obj: object) -> contextlib.AbstractContextManager[None]:
    """Inside, a load that restores `obj` is probably made by every rank, but may be by one."""
    return _listed(_Scope(obj, is_certain=False), _scopes)


@contextlib.contextmanager
def _listed(item: T, items: list[T]) -> Iterator[None]:
    with cleanup.always(lambda: items.remove(item) if item in items else None):
        items.append(item)
        yield


def is_on(objects: Iterable[object]) -> bool:
    """Whether all ranks are about to load `objects`. Ask once for each load."""
    if _attempts or not ranks.can_talk():
        return False
    loaded = {id(None), *map(id, objects)}
    scopes = [scope for scope in _scopes if id(scope.obj) in loaded]
    return bool(scopes) and (any(scope.is_certain for scope in scopes) or _do_all_come())


def _do_all_come() -> bool:
    """Call the roll through the store, since a collective that a rank never joins cannot end."""
    stack = [(os.path.basename(f.f_code.co_filename), n) for f, n in traceback.walk_stack(None)]
    place = hashlib.sha256(ascii(stack).encode()).hexdigest()
    _roll_calls[place] += 1
    # torchrun keeps its store when it restarts the workers.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key, store = f"lowmem_ckpt/{restarts}/{place}/{_roll_calls[place]}", default_store()
    is_last = store.add(f"{key}/count", 1) == dist.get_world_size()
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    while not (is_last or store.check([key]) or time.monotonic() > deadline):
        time.sleep(0.01)
    # The first answer stands, so a rank that comes late does as the others did.
    return store.compare_set(key, "", "all" if is_last else "some") == b"all"


def attempt(
    load: Callable[[], object], excuse: Callable[[Exception], str | None] = lambda _: None
) -> list[str]:
    """Run `load` on every rank. Return the excuses of the ranks on which it failed.

    An error that has no excuse is raised: as it is on its own rank, and as a `CheckpointError` on
    the others.
    """
    failure: BaseException | None = None
    current = _Attempt()
    try:
        with _listed(current, _attempts):
            load()
            barrier()
    except BaseException as error:
        failure = error

    def outcome() -> str | None:
        if failure is None:
            return None
        if isinstance(failure, Exception) and (text := excuse(failure)):
            return text
        raise failure

    try:
        if current.error:
            raise current.error
        return list(filter(None, current.excuses or ranks.from_each(outcome)))
    finally:
        failure = current.error = None  # Their tracebacks hold this frame.


def barrier() -> None:
    """Inside an `attempt`, wait until every rank has got this far, and raise if one has failed.

    Only the first call waits, so that ranks need not have the same recoverables.
    """
    if not _attempts or _attempts[-1].has_met:
        return
    current = _attempts[-1]
    current.has_met = True
    try:
        excuses = ranks.from_each(lambda: None)
    except BaseException as error:
        current.error = error
        raise
    if any(excuses):
        current.excuses = excuses
        raise CheckpointError("Another rank could not load this checkpoint.")
