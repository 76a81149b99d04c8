"""What each public call does before it lets an interrupt, such as Ctrl-C, reach its caller.

An interrupt can cut short any `with` block, also in torch or the standard library. So the call
notes the process's settings when it starts, and puts them back itself.
"""

import contextlib
import functools
import gc
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from lowmem_ckpt import background, cleanup, torch_private

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
# Notes some settings, and returns a function that puts them back.
Keeper = Callable[[], Callable[[], object]]

UNCHANGED = "Nothing was changed."


class _Running(threading.local):
    call: "_Call | None" = None


_running = _Running()


def guard(*keepers: Keeper, outcome: str = UNCHANGED) -> Callable[[F], F]:
    """Decorate a public call. `outcome` is logged unless `report_if_interrupted` gives one."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if _running.call:
                return _running.call.nest(functools.partial(function, *args, **kwargs))
            call = _Call(function.__name__, (_keep_settings, *keepers), outcome)
            try:
                try:
                    _running.call = call
                    with call.block:
                        result = function(*args, **kwargs)
                    _running.call = None
                    return result
                except BaseException:
                    call.fail()
                    raise
            except BaseException:
                call.fail()  # An interrupt may have cut the first one short.
                raise

        return cast(F, guarded)

    return decorate


def end_if_interrupted(end: Callable[[], object]) -> None:
    """Have `end` stop what the innermost guarded call has begun, up to that call's last line.

    It may run twice.
    """
    if _running.call:
        _running.call.enders.append(end)


def report_if_interrupted(describe: Callable[[], str | None]) -> None:
    """Have `describe` say what has changed, if anything.

    It lives as long as the outermost guarded call, so it must hold no recoverable.
    """
    if _running.call:
        _running.call.reporters.append(describe)


class _Call:
    def __init__(self, name: str, keepers: Sequence[Keeper], outcome: str) -> None:
        self._name, self._outcome = name, outcome
        self._earlier_error = sys.exc_info()[1]
        self._restorers = [keep() for keep in keepers]
        self._has_recovered = False
        self.enders: list[Callable[[], object]] = []
        self.reporters: list[Callable[[], str | None]] = []
        # The outermost block, which cleans up for those that were cut short.
        self.block = cleanup.always(lambda: None)

    def nest(self, inner: Callable[[], Any]) -> Any:
        """What a call from a hook or a signal handler has left running is not ours to end."""
        count = len(self.enders)
        try:
            result = inner()
        except Exception:
            del self.enders[count:]
            raise
        del self.enders[count:]
        return result

    def fail(self) -> None:
        _running.call = None
        self.block.finish()
        errors = cleanup.errors_since(self._earlier_error)
        if not self._has_recovered and not all(isinstance(error, Exception) for error in errors):
            with cleanup.on_failure(self._recover):
                self._recover()

    def _recover(self) -> None:
        _unlock_logging()  # First, since a thread that we wait for may want to log.
        for end in reversed(self.enders):
            end()
        changes = dict.fromkeys(filter(None, [describe() for describe in self.reporters]))
        # This closes files that nothing had taken yet, and ends generators that stood for a block.
        cleanup.release_frames(self._earlier_error)
        for restore in self._restorers:
            restore()
        report = list(changes) or [self._outcome]
        if background.is_busy():
            report.append("An earlier save goes on in the background.")
        logger.warning("%s was interrupted. %s", self._name, " ".join(report))
        self._has_recovered = True
        self.enders.clear()


def _keep_settings() -> Callable[[], None]:
    collects, has_grad, filters = gc.isenabled(), torch.is_grad_enabled(), warnings.filters
    restore_modes = torch_private.keep_function_modes()

    def restore() -> None:
        restore_modes()
        torch.set_grad_enabled(has_grad)
        (gc.enable if collects else gc.disable)()
        warnings.filters = filters

    return restore


def _unlock_logging() -> None:
    """A log call that was cut short keeps its locks, and the next thread to log would hang."""
    names = [name for name in [*logging.root.manager.loggerDict] if name.startswith("lowmem_ckpt")]
    locks = [logging._lock]  # type: ignore[attr-defined]
    handlers = [handler for name in ("", *names) for handler in logging.getLogger(name).handlers]
    locks += [handler.lock for handler in (*handlers, logging.lastResort) if handler]
    for lock in filter(None, locks):
        with contextlib.suppress(RuntimeError):  # It refuses once this thread does not hold it.
            while True:
                lock.release()
