"""`DAMAGED.json`: what a reader found wrong, so that no other need find it again."""

import contextlib
import json
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.errors import BucketError

FILE_NAME = "DAMAGED.json"


class DamageLog:
    """A note holds until its file changes. Where a folder is read-only, memory stands in."""

    def __init__(self) -> None:
        self._unwritten: dict[Path, dict[str, Any]] = {}

    def read(self, folder: Path, has_file: bool) -> dict[str, str]:
        """Return the cause for each file that is still as it was when found damaged."""
        if not (has_file or self._unwritten):
            return {}
        return {name: note["cause"] for name, note in self._notes(folder, has_file).items()}

    def add(self, folder: Path, causes: Mapping[str, str]) -> None:
        new = {n: {"cause": cause, "file": _signature(folder / n)} for n, cause in causes.items()}
        self._store(folder, {**self._notes(folder), **new})

    def clear(self, folder: Path, names: Collection[str]) -> None:
        notes = self._notes(folder)
        kept = {name: notes[name] for name in notes if name.partition("/")[0] not in names}
        if kept != notes or not notes:
            self._store(folder, kept)

    def _notes(self, folder: Path, has_file: bool = True) -> dict[str, Any]:
        notes = self._unwritten.get(folder)
        with contextlib.suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
            if notes is None and has_file:
                notes = json.loads(storage.read(folder / FILE_NAME))
            return {
                name: {"cause": str(note["cause"]), "file": note["file"]}
                for name, note in (notes or {}).items()
                if note["file"] == _signature(folder / name)
            }
        return {}

    def _store(self, folder: Path, notes: dict[str, Any]) -> None:
        try:
            if notes:
                content = json.dumps(notes, indent=1).encode() + b"\n"
                # Several ranks may write at once.
                storage.replace(folder / FILE_NAME, content, draft_id=secrets.token_hex(4))
            else:
                storage.delete_file(folder / FILE_NAME)
            self._unwritten.pop(folder, None)
        except (BucketError, OSError):
            self._unwritten[folder] = notes


def _signature(path: Path) -> list[int] | None:
    status = storage.status(path)
    # A good copy that `cp -p` puts back has the same size and mtime. Only its ctime differs.
    return status and [status.size, status.mtime_ns, status.ctime_ns]
