"""Notes the signals that ask a job to stop, and then saves, writes a marker and exits."""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NoReturn

from speechbrain.core import INTRA_EPOCH_CKPT_FLAG
from torch.utils.data import DataLoader

from lowmem_ckpt import background, storage
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.errors import CheckpointError

logger = logging.getLogger(__name__)

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]

# EX_TEMPFAIL of sysexits.h: try again later.
EXIT_STATUS = 75
META_FLAG = "brain_preemption_ckpt"
MARKER_NAME = "PREEMPTED"
MARKER_VARIABLE = "LOWMEM_CKPT_MARKER"


class Listener:
    """Inside, a signal is only noted. One that nobody has answered is raised again at the end."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._signals: list[signal.Signals] = []

    def __enter__(self) -> "Listener":
        if threading.current_thread() is not threading.main_thread() or _listening:
            return self
        for number in _SIGNALS:
            if signal.getsignal(number) is signal.SIG_DFL:
                self._signals.append(number)
            else:
                logger.warning("%s is handled elsewhere, so it saves no checkpoint.", number.name)
        _watch_forks()
        _is_training(os.getpid()).value = True
        _listening[:] = self._signals
        for number in self._signals:
            signal.signal(number, self._note)
            if hasattr(signal, "siginterrupt"):
                signal.siginterrupt(number, False)  # Not every library retries a system call.
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._signals:
            return
        for number in self._signals:
            if signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL)
        _listening.clear()
        _is_training(os.getpid()).value = False
        if kind is None and self.received:
            signal.raise_signal(self.received)

    def ignore_at_exit(self) -> None:
        """`torchrun` signals the other ranks when one exits, which would change their status."""
        for number in self._signals:
            atexit.register(signal.signal, number, signal.SIG_IGN)

    def _note(self, number: int, _: object) -> None:
        self.received = signal.Signals(number)


_listening: list[signal.Signals] = []
_forking = threading.local()


@functools.cache
def _is_training(pid: int) -> Any:
    """Shared with the workers. Afterwards they have to obey: an exiting parent waits for them."""
    return multiprocessing.RawValue("b", False)


def _leave_unless(is_training: Any, *_: object) -> None:
    if not is_training.value:
        os._exit(0)  # torch raises in the parent for any other end.


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_set_up_child)


def _block() -> None:
    """A worker sets torch's deadly handler as it starts, so it is born with the signals blocked."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _listening) if _listening else None
    _forking.is_training = _is_training(os.getpid()) if _listening else None


def _unblock() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _set_up_child() -> None:
    numbers, is_training = _listening[:], _forking.is_training
    _listening.clear()
    if not numbers:
        return
    for number in numbers:
        signal.signal(number, signal.SIG_DFL)
    callers = traceback.walk_stack(sys._getframe())
    if not any(frame.f_globals.get("__name__") == DataLoader.__module__ for frame, _ in callers):
        _unblock()  # Any other child, such as a pool's, is as it would be without us.
        return

    def absorb() -> None:
        while True:
            _leave_unless(is_training, signal.sigwait(numbers))

    threading.Thread(target=absorb, name="lowmem_ckpt signals", daemon=True).start()


@dataclass
class _WorkerInit:
    numbers: list[signal.Signals]
    is_training: Any
    is_spawned: bool
    users: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        for number in self.numbers:
            signal.signal(number, functools.partial(_leave_unless, self.is_training))
        if self.is_spawned:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.numbers)
        if self.users:
            self.users(worker_id)


@contextlib.contextmanager
def shielding_workers(loader: Any) -> Iterator[None]:
    """Workers that start inside are shielded even if they are not forked from this process."""
    if not (_listening and isinstance(loader, DataLoader) and loader.num_workers):
        yield
        return
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    is_spawned = method == "spawn" and hasattr(signal, "pthread_sigmask")
    users = loader.worker_init_fn
    loader.worker_init_fn = _WorkerInit(_listening[:], _is_training(os.getpid()), is_spawned, users)
    try:
        with _blocked_for_spawning() if is_spawned else contextlib.nullcontext():
            yield
    finally:
        loader.worker_init_fn = users


@contextlib.contextmanager
def _blocked_for_spawning() -> Iterator[None]:
    """A spawned worker spends seconds on imports before it can set a handler."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _listening)
    try:
        # This helper has to survive too. Starting it unblocks SIGTERM.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, _listening)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_flagged(checkpoint: Any) -> bool:
    return META_FLAG in checkpoint.meta


class Preemption:
    """The checkpoint, the marker and the exit status of a run that is asked to stop."""

    def __init__(self, checkpointer: Any) -> None:
        self._checkpointer = checkpointer
        default = Path(checkpointer.checkpoints_dir, MARKER_NAME)
        self._marker = Path(os.environ.get(MARKER_VARIABLE) or default).absolute()
        # Whether an earlier preemption has left a checkpoint.
        self._has_earlier = False

    @contextlib.contextmanager
    def superseding(self) -> Iterator[None]:
        """Delete an earlier preemption's checkpoint after the next save, or when training is over.

        That has to be before the recipe prunes. It would count among those to keep, and a
        predicate could look for a metric in its meta.
        """
        if storage.is_folder(self._marker):
            raise ValueError(f"{MARKER_VARIABLE} must name a file, but {self._marker} is a folder.")
        storage.delete_file(self._marker)
        checkpointer = self._checkpointer
        (self._has_earlier,) = ranks.on_any(any(map(_is_flagged, checkpointer.list_checkpoints())))
        if not self._has_earlier:
            yield
            return
        save, was_shadowed = checkpointer.save_checkpoint, "save_checkpoint" in vars(checkpointer)

        @functools.wraps(save)
        def save_and_supersede(*args: Any, **kwargs: Any) -> Any:
            checkpoint = save(*args, **kwargs)
            self._delete_earlier()
            return checkpoint

        checkpointer.save_checkpoint = save_and_supersede
        try:
            yield
        finally:
            if was_shadowed:
                checkpointer.save_checkpoint = save
            else:
                del checkpointer.save_checkpoint
        # Or `evaluate` would take it for the latest, and load weights from the middle of the run.
        self._delete_earlier()

    def leave_for_later(self) -> None:
        """Keep the earlier checkpoint, since this `fit` has not got as far as that."""
        self._has_earlier = False

    def _delete_earlier(self) -> None:
        if self._has_earlier:
            self._checkpointer.delete_checkpoints(
                num_to_keep=0, ckpt_predicate=_is_flagged, verbosity=logging.DEBUG
            )
            ranks.together(lambda: None)  # Beside SpeechBrain 0.5, deleting waits for no rank.
            # After a save by one rank alone, it must still do next time what the others do.
            self._has_earlier = ranks.are_several() and not ranks.can_talk()

    def save_and_exit(self, epoch: int, end_of_epoch: bool) -> NoReturn:
        """All ranks call this."""
        self._has_earlier = False
        self._checkpointer.save_and_keep_only(
            meta={"epoch": epoch, INTRA_EPOCH_CKPT_FLAG: True, META_FLAG: True},
            end_of_epoch=end_of_epoch,
            ckpt_predicate=_is_flagged,
            importance_keys=[],  # SpeechBrain would append to its default.
        )
        # `torchrun` ends all ranks when one exits, so none leaves before all is on disk.
        ranks.together(background.wait)
        ranks.together(lambda: self._write_marker(epoch))
        ranks.together(self._wait_for_mirror)
        if if_main_process():
            logger.warning("Preempted in epoch %s. Start the same command again to resume.", epoch)
        raise SystemExit(EXIT_STATUS)

    def _wait_for_mirror(self) -> None:
        # The error has been logged, and the job must be started again all the same.
        with contextlib.suppress(CheckpointError, OSError):
            if hasattr(self._checkpointer, "wait"):
                self._checkpointer.wait()

    def _write_marker(self, epoch: int) -> None:
        # On each node, since the job's script need not run on that of rank 0.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            storage.make_folders(self._marker.parent)
            storage.write(self._marker, f"epoch {epoch}\n".encode())
