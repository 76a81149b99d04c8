"""Notes the signals that ask a job to stop, and keeps them from killing its loader workers."""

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
from typing import Any

from torch.utils.data import DataLoader

logger = logging.getLogger(__name__)

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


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
