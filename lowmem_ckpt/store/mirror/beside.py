"""The small files beside the checkpoints, such as tokenizers and label files.

They are not mirrored. On an empty disk a recipe builds them anew, and they may come out otherwise.
"""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.store import manifest
from lowmem_ckpt.store.mirror import run_id

_MAX_SIZE = 4 * 1024 * 1024
_MAX_FILES = 64
# What is hidden or ours, and the logs and results that change all the time.
_IGNORED = re.compile(
    rf"\..*|{run_id.FILE_NAME}|PREEMPTED|hyperparams\.yaml|events\.out\..*"
    r"|(.*[._-])?(log|[wcp]er)([._-].*)?"
)


def checksums(root: Path) -> dict[str, int]:
    listed = storage.listing(root).items()
    names = sorted(n for n, entry in listed if not (entry.is_folder or _IGNORED.fullmatch(n)))
    found = {name: _checksum(root / name) for name in names[:_MAX_FILES]}
    return {name: crc32 for name, crc32 in found.items() if crc32 is not None}


def differences(root: Path, saved: Mapping[str, int]) -> list[str]:
    present = storage.listing(root)
    return [
        f"{name} {'differs' if name in present else 'is missing'}"
        for name, crc32 in saved.items()
        if name not in present or _checksum(root / name) != crc32
    ]


def _checksum(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        if (status := storage.status(path)) and status.kind == "file" and status.size <= _MAX_SIZE:
            with storage.open_source(path) as source:
                return manifest.crc32_of(source)
    return None
