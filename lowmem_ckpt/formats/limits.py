"""What a file may ask of the parser. The largest public models use a fraction of each."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lowmem_ckpt import cleanup
from lowmem_ckpt.errors import UnsafeCheckpointError

# The pickle, and the zip directory. Tensor data has no limit.
MAX_INDEX_BYTES = 64 * 1024 * 1024
MAX_TENSORS = 250_000
MAX_NESTING = 100
# Pickle instructions, and values with every shared reference counted in full.
MAX_VALUES = 10_000_000
MAX_DIMENSIONS = 64
MAX_INT64 = 2**63 - 1

_are_lifted = ContextVar("are_lifted", default=False)
are_lifted = _are_lifted.get


@contextmanager
def lifted() -> Iterator[None]:
    """Let a torch file have as many tensors, and as long an index, as its size has room for."""
    with cleanup.always(functools.partial(_are_lifted.set, are_lifted())):
        _are_lifted.set(True)
        yield


def beyond(what: str, limit: int) -> UnsafeCheckpointError:
    return UnsafeCheckpointError(
        f"it has more than {limit:,} {what}, which is the limit. If it is a real checkpoint, "
        "split the object into several recoverables, or give it a load hook of its own."
    )
