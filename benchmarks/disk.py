"""Syncs what a contender left in the page cache, and waits for the disk to fall quiet."""

import os
import time
from pathlib import Path

_QUIET_SECONDS = 0.1


def sync(folder: Path, files: bool, folders: bool) -> None:
    """Sync the files below `folder`, or the folders that lead to them, or both."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        if folders if path.is_dir() else files:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def settle(folder: Path, patience: float) -> None:
    """Write back all that is pending. Then wait up to `patience` seconds for an idle disk."""
    os.sync()
    # The blocks of deleted files may still be being discarded.
    device = folder.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    deadline = time.monotonic() + patience
    while counters.exists() and time.monotonic() < deadline:
        before = counters.read_text()
        time.sleep(_QUIET_SECONDS)
        if counters.read_text() == before:
            return
