"""`DAMAGED.json`: what a load found wrong, so that a restart need not find it again."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lowmem_ckpt.errors import DamagedCheckpointError, finding_of
from lowmem_ckpt.store.durable import write_file
from lowmem_ckpt.threads import uninterrupted

FILE_NAME = "DAMAGED.json"


class DamageLog:
    """An entry holds until its file changes. Where a folder is read-only, memory stands in."""

    def __init__(self) -> None:
        self._unwritten: dict[Path, dict[str, Any]] = {}

    def read(self, folder: Path, has_file: bool = True) -> dict[str, str]:
        """Return the cause for each file that is still as it was when found damaged."""
        return {name: entry["cause"] for name, entry in self._entries(folder, has_file).items()}

    def add(self, folder: Path, name: str, cause: str) -> None:
        entry = {"cause": cause, "file": _signature(folder / name)}
        self._store(folder, {**self._entries(folder), name: entry})

    def clear(self, folder: Path, names: list[str]) -> None:
        entries = self._entries(folder)
        kept = {name: entries[name] for name in entries if name.partition("/")[0] not in names}
        if kept != entries or (not entries and (folder / FILE_NAME).exists()):
            self._store(folder, kept)

    def _entries(self, folder: Path, has_file: bool = True) -> dict[str, Any]:
        entries = self._unwritten.get(folder)
        with contextlib.suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
            if entries is None and has_file:
                entries = json.loads((folder / FILE_NAME).read_bytes())
            return {
                name: {"cause": str(entry["cause"]), "file": entry["file"]}
                for name, entry in (entries or {}).items()
                if entry["file"] == _signature(folder / name)
            }
        return {}

    @uninterrupted
    def _store(self, folder: Path, entries: dict[str, Any]) -> None:
        # Several ranks may write at once.
        draft = folder / f".{FILE_NAME}.{secrets.token_hex(4)}"
        try:
            if entries:
                write_file(draft, json.dumps(entries, indent=1).encode() + b"\n")
                os.replace(draft, folder / FILE_NAME)
            else:
                (folder / FILE_NAME).unlink(missing_ok=True)
            self._unwritten.pop(folder, None)
        except OSError:
            self._unwritten[folder] = entries
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def recording(folders: Iterable[Path]) -> Iterator[None]:
    """If the block raises for a damaged file in one of these checkpoints, note that there."""
    try:
        yield
    except DamagedCheckpointError as error:
        finding = finding_of(error)
        for folder in folders:
            if finding and finding.is_certain and folder in Path(finding.path).parents:
                name = Path(finding.path).relative_to(folder).as_posix()
                DamageLog().add(folder, name, finding.cause)
        raise


def _signature(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    # A good copy that `cp -p` puts back has the same size and mtime. Only its ctime differs.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
