"""Keeps Python's cycle collector out of a save or a load."""

import contextlib
import gc
from collections.abc import Iterator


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
