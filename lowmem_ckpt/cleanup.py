"""Clean-up that an interrupt cannot skip. Every layer may import this module.

Ctrl-C can come just before a `try`, or inside its `finally`. So a clean-up is noted before the
thing that it undoes, and stays noted until it has finished. What an interrupt makes one block
skip, the block around it does. A clean-up must therefore be safe to run early, and twice.
"""

import contextlib
import functools
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

# Whoever keeps pressing Ctrl-C gets out of a clean-up that hangs.
_ATTEMPTS = 10


class _Noted(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []


_noted = _Noted()


class Block:
    def __init__(self, action: Callable[[], object], on_success: bool) -> None:
        self._action = action
        self._on_success = on_success
        self._attempts = 0

    def __enter__(self) -> None:
        _noted.blocks.append(self)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and not self._on_success:
            self._attempts = _ATTEMPTS
        self.finish()

    def finish(self) -> None:
        """Clean up after the blocks inside this one, and after it. Then raise what came up."""
        blocks = _noted.blocks
        errors: list[BaseException] = []
        while self in blocks:
            block = blocks[-1]
            try:
                block._attempts += 1
                if block._attempts <= _ATTEMPTS:
                    block._action()
                blocks.pop()
            except Exception as error:
                block._attempts = _ATTEMPTS
                errors = errors or [error]
            except BaseException as interrupt:
                errors = [interrupt]
        if errors:
            raise errors.pop()


def always(action: Callable[[], object]) -> Block:
    """Call `action` when the `with` block ends."""
    return Block(action, on_success=True)


def on_failure(action: Callable[[], object]) -> Block:
    """Call `action` if the `with` block raises, or is interrupted as it ends."""
    return Block(action, on_success=False)


@contextlib.contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute a value for the time of a `with` block."""
    with always(functools.partial(setattr, owner, name, getattr(owner, name))):
        setattr(owner, name, value)
        yield


def errors_since(earlier: BaseException | None) -> Iterator[BaseException]:
    """Yield the error that is being handled and those that led to it, back to `earlier`."""
    error = sys.exc_info()[1]
    while error is not None and error is not earlier:
        yield error
        error = error.__context__


def release_frames(earlier: BaseException | None) -> None:
    """Let go of all that those errors hold through the locals of the calls that they ended."""
    for error in errors_since(earlier):
        traceback.clear_frames(error.__traceback__)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    # An index is many objects and no cycle. With thousands of tensors, the full collections that
    # they set off would take a third of the time.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
