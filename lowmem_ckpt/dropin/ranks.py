"""Lets the ranks go on together or fail together, in a save and in a load.

A load is free of collectives unless it runs inside `all_load` or `if_all_come`.
"""

import collections
import contextlib
import datetime
import hashlib
import math
import os
import sys
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lowmem_ckpt import cleanup, interrupts
from lowmem_ckpt.dropin import versions
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.torch_private import default_store
from lowmem_ckpt.torch_versions import accelerator

T = TypeVar("T")

# How long a rank that has failed waits for the others to hear of it.
_PATIENCE = datetime.timedelta(seconds=5)
# What SpeechBrain gives its own group. gloo's half hour may not cover a large save on a slow disk.
_TIMEOUT = datetime.timedelta(hours=2)
# How long ranks try to reach each other by gloo. Well below NCCL's own limit of ten minutes.
_TRIAL_TIMEOUT = datetime.timedelta(minutes=2)
_MESSAGE_SIZE = 4096
_FAILED = b"!"

_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
# This rank's number among those that have proposed one.
_proposals: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()

# How long a rank waits to learn whether the others make the same call.
_ROLL_CALL_SECONDS = 5.0


def are_several() -> bool:
    """Whether other ranks may be loading too. They need not have formed a group yet."""
    if versions.has_group():
        return dist.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")


def can_talk() -> bool:
    """Whether there are other ranks, and SpeechBrain has not set this one to work alone."""
    return not versions.is_alone() and dist.get_world_size() > 1


def rank_and_count() -> tuple[int, int]:
    if versions.has_group():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def together(action: Callable[[], str | None]) -> str:
    """Run `action` on every rank, and return what it returned on rank 0.

    If it raises on any rank, it raises there as it is, and as a `CheckpointError` on the others.
    """
    return from_each(action)[0]


def from_each(action: Callable[[], str | None]) -> list[str]:
    """Like `together`, but return the text of every rank. It is cut after 4 KiB."""
    if versions.is_alone():
        return [action() or ""]
    group = side_group()
    earlier_error, put_back_counters = sys.exc_info()[1], versions.keep_counters()
    try:
        result = action() or ""
    except BaseException as error:
        with contextlib.suppress(Exception):
            put_back_counters()
            # The hook may have raised an error of its own for one in SpeechBrain's wrapper.
            for cause in cleanup.errors_since(earlier_error):
                frames = traceback.walk_tb(cause.__traceback__)
                if versions.make_up_collectives([frame.f_code for frame, _ in frames]):
                    break
            _, work = _announce(group, _FAILED + f"{type(error).__name__}: {error}".encode())
            # Others may be stuck in a collective of the hook's. Only our exit frees them.
            deadline = time.monotonic() + _PATIENCE.total_seconds()
            while not work.is_completed() and time.monotonic() < deadline:
                time.sleep(0.01)
        raise
    received, work = _announce(group, b" " + os.fsencode(result))
    work.wait()
    messages = [tensor.cpu().numpy().tobytes().rstrip(b"\0") for tensor in received]
    for rank, message in enumerate(messages):
        if message.startswith(_FAILED):
            raise CheckpointError(f"Rank {rank} failed with {message[1:].decode(errors='replace')}")
    return [os.fsdecode(message[1:]) for message in messages]


def exchange(value: T) -> list[T]:
    """Return the `value` of every rank."""
    if not can_talk():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=side_group())
    return values


def gather(value: T) -> list[T]:
    """Return the `value` of every rank on rank 0, and nothing on the others."""
    if not can_talk():
        return [value]
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None, group=side_group())
    return values


def broadcast(value: T) -> T:
    """Return the `value` of rank 0."""
    values = [value]
    if can_talk():
        dist.broadcast_object_list(values, src=0, group=side_group())
    return values[0]


def on_any(*flags: bool) -> list[bool]:
    """Return for each flag whether any rank has set it. This is cheap enough for every batch."""
    if not can_talk():
        return list(flags)
    group = side_group()
    votes = _sendable(torch.tensor(flags, dtype=torch.int32, device="cpu"), group)
    dist.all_reduce(votes, dist.ReduceOp.MAX, group=group)
    return list(map(bool, votes.tolist()))


def _sendable(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    if group is not None or "cpu:" in dist.get_backend_config():
        return tensor
    return tensor.to(accelerator())


def side_group() -> Any:
    """A gloo group of our own, or None for the default group where gloo does not work.

    NCCL would put each message on the GPU, and open buffers for every peer on rank 0. And in a
    group apart, a report cannot be taken for a hook's collective.
    """
    if dist.group.WORLD not in _side_groups:
        propose_side_group()
        with contextlib.ExitStack() as trial:
            works = "gloo" in dist.get_backend_config() or _try_gloo(trial)
            group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if works else None
        _side_groups[dist.group.WORLD] = group
    return _side_groups[dist.group.WORLD]


def propose_side_group() -> Callable[[], bool]:
    """Tell that this rank is about to form it. The result says whether all ranks are."""
    world, size = dist.group.WORLD, dist.get_world_size()
    if world in _side_groups:
        return lambda: True
    store, key = default_store(), store_key("side_group")
    if world not in _proposals:
        _proposals[world] = store.add(key, 1)
    # The store may have served an earlier default group.
    full = math.ceil(_proposals[world] / size) * size
    return lambda: store.add(key, 0) >= full


def start_barrier() -> Any:
    """Return the work. On the default group, a barrier could be taken for one of the recipe's."""
    group = side_group()
    return _announce(group, b" ")[1] if group is None else dist.barrier(group, async_op=True)


def store_key(name: str) -> str:
    # torchrun keeps its store when it restarts the workers.
    return f"lowmem_ckpt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}"


def _try_gloo(trial: contextlib.ExitStack) -> bool:
    """A cluster that is set up for NCCL alone may fail at this, perhaps on one node only."""
    try:
        group: Any = dist.new_group(backend="gloo", timeout=_TRIAL_TIMEOUT)
        trial.callback(dist.destroy_process_group, group)
        # It succeeds only if all have joined, so all ranks come to one answer.
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
    except RuntimeError as error:
        warnings.warn(
            "Not all ranks could be reached by gloo, so checkpoints are coordinated through the "
            "default group, which takes device memory. Set GLOO_SOCKET_IFNAME to the network "
            f"interface that joins the nodes. The error was: {error}",
            stacklevel=2,
        )
        return False
    return True


def _announce(group: Any, message: bytes) -> tuple[list[torch.Tensor], Any]:
    padded = bytearray(message[:_MESSAGE_SIZE].ljust(_MESSAGE_SIZE, b"\0"))
    sent = _sendable(torch.frombuffer(padded, dtype=torch.uint8), group)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    return received, dist.all_gather(received, sent, group=group, async_op=True)


guarded = interrupts.guard(versions.keep_counters)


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


def all_load(obj: object = None) -> contextlib.AbstractContextManager[None]:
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


def are_all_loading(objects: Iterable[object]) -> bool:
    """Whether all ranks are about to load `objects`. Ask once for each load."""
    if _attempts or not can_talk():
        return False
    loaded = {id(None), *map(id, objects)}
    scopes = [scope for scope in _scopes if id(scope.obj) in loaded]
    return bool(scopes) and (any(scope.is_certain for scope in scopes) or _do_all_come())


def _do_all_come() -> bool:
    """Call the roll through the store, since a collective that a rank never joins cannot end."""
    stack = [(os.path.basename(f.f_code.co_filename), n) for f, n in traceback.walk_stack(None)]
    place = hashlib.sha256(ascii(stack).encode()).hexdigest()
    _roll_calls[place] += 1
    key, store = store_key(f"{place}/{_roll_calls[place]}"), default_store()
    is_last = store.add(f"{key}/count", 1) == dist.get_world_size()
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    while not (is_last or store.check([key]) or time.monotonic() > deadline):
        time.sleep(0.01)
    # The first answer stands, so a rank that comes late does as the others did.
    return store.compare_set(key, "", "all" if is_last else "some") == b"all"


def attempt_together(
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
            meet_in_attempt()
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
        return list(filter(None, current.excuses or from_each(outcome)))
    finally:
        failure = current.error = None  # Their tracebacks hold this frame.


def meet_in_attempt() -> None:
    """Inside an `attempt`, wait until every rank has got this far, and raise if one has failed.

    Only the first call waits, so that ranks need not have the same recoverables.
    """
    if not _attempts or _attempts[-1].has_met:
        return
    current = _attempts[-1]
    current.has_met = True
    try:
        excuses = from_each(lambda: None)
    except BaseException as error:
        current.error = error
        raise
    if any(excuses):
        current.excuses = excuses
        raise CheckpointError("Another rank could not load this checkpoint.")
