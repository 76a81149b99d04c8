"""Where in its run a checkpoint was saved. This imports no torch, and reads no tensor data."""

import contextlib

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.store import position
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.mirror import view
from lowmem_ckpt.store.position import Position

__all__ = ["Position", "position_of"]


def position_of(stored: StoredCheckpoint) -> Position:
    """This never raises for an odd or damaged file."""
    # In a mirror, each file would cost several requests.
    with contextlib.suppress(CheckpointError):
        if is_url(stored.path) and (record := view.record_at(stored.path)) and record.position:
            return record.position
    return position.read(stored)
