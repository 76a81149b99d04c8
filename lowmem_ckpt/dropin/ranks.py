"""Lets the ranks go on together, or fail together."""

import contextlib
import datetime
import os
import sys
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from speechbrain.utils import distributed

from lowmem_ckpt import interrupts
from lowmem_ckpt.errors import CheckpointError

T = TypeVar("T")

# How long a rank that has failed waits for the others to hear of it.
_PATIENCE = datetime.timedelta(seconds=5)
# What SpeechBrain gives its own group. gloo's half hour may not cover a large save on a slow disk.
_TIMEOUT = datetime.timedelta(hours=2)
# How long ranks try to reach each other by gloo. Well below NCCL's own limit of ten minutes.
_TRIAL_TIMEOUT = datetime.timedelta(minutes=2)
_MESSAGE_SIZE = 4096
_FAILED = b"!"

_MAIN_PROCESS_ONLY = distributed.main_process_only(print).__code__
_RUN_ON_MAIN = distributed.run_on_main.__code__
_side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()

# While one of these is above 0, SpeechBrain skips its collectives.
_COUNTERS = ("MAIN_PROC_ONLY", "NODE_ONCE_ONLY")


def are_several() -> bool:
    """Whether other ranks may be loading too. They need not have formed a group yet."""
    if distributed.is_distributed_initialized():
        return dist.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")


def can_talk() -> bool:
    """Whether there are other ranks, and SpeechBrain has not set this one to work alone."""
    return not distributed.ddp_prevent_block() and dist.get_world_size() > 1


def rank_and_count() -> tuple[int, int]:
    if distributed.is_distributed_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def together(action: Callable[[], str | None]) -> str:
    """Run `action` on every rank, and return what it returned on rank 0.

    If it raises on any rank, it raises there as it is, and as a `CheckpointError` on the others.
    """
    return from_each(action)[0]


def from_each(action: Callable[[], str | None]) -> list[str]:
    """Like `together`, but return the text of every rank. It is cut after 4 KiB."""
    if distributed.ddp_prevent_block():
        return [action() or ""]
    group = _group()
    earlier_error = sys.exc_info()[1]
    try:
        result = action() or ""
    except BaseException as error:
        with contextlib.suppress(Exception):
            _make_up_collectives(error, earlier_error)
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
    dist.all_gather_object(values, value, group=_group())
    return values


def gather(value: T) -> list[T]:
    """Return the `value` of every rank on rank 0, and nothing on the others."""
    if not can_talk():
        return [value]
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None, group=_group())
    return values


def broadcast(value: T) -> T:
    """Return the `value` of rank 0."""
    values = [value]
    if can_talk():
        dist.broadcast_object_list(values, src=0, group=_group())
    return values[0]


def on_any(*flags: bool) -> list[bool]:
    """Return for each flag whether any rank has set it. This is cheap enough for every batch."""
    if not can_talk():
        return list(flags)
    group = _group()
    votes = _sendable(torch.tensor(flags, dtype=torch.int32, device="cpu"), group)
    dist.all_reduce(votes, dist.ReduceOp.MAX, group=group)
    return list(map(bool, votes.tolist()))


def _sendable(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    if group is not None or "cpu:" in dist.get_backend_config():
        return tensor
    return tensor.to(torch.accelerator.current_accelerator())


def _group() -> Any:
    """A gloo group of our own, or None for the default group where gloo does not work.

    NCCL would put each message on the GPU, and open buffers for every peer on rank 0. And in a
    group apart, a report cannot be taken for a hook's collective.
    """
    if dist.group.WORLD not in _side_groups:
        with contextlib.ExitStack() as trial:
            works = "gloo" in dist.get_backend_config() or _try_gloo(trial)
            group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if works else None
        _side_groups[dist.group.WORLD] = group
    return _side_groups[dist.group.WORLD]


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


def _make_up_collectives(error: BaseException | None, earlier_error: BaseException | None) -> None:
    """SpeechBrain's main-only wrappers end in collectives, which an exception skips."""
    if error is None or error is earlier_error:
        return
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if _MAIN_PROCESS_ONLY not in codes:
        # The hook may have raised an error of its own for that one.
        _make_up_collectives(error.__context__, earlier_error)
        return
    position = codes.index(_MAIN_PROCESS_ONLY)
    if codes[position + 1 : position + 2] != [distributed.ddp_broadcast.__code__]:
        distributed.ddp_broadcast(None)
        if codes[position - 1] is _RUN_ON_MAIN:
            distributed.ddp_barrier()


def _keep_counters() -> Callable[[], None]:
    counts = {name: getattr(distributed, name) for name in _COUNTERS}
    return lambda: vars(distributed).update(counts)


guarded = interrupts.guard(_keep_counters)
