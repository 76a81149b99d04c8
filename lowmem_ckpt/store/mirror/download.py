"""A checkpoint that only the mirror has. It comes to the disk when one of its files is wanted."""

import contextlib
import hashlib
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.errors import replaced
from lowmem_ckpt.store import claims, copying, publishing
from lowmem_ckpt.store.checkpoint import PREFIX, StoredCheckpoint, files_of, unixtime_of
from lowmem_ckpt.store.mirror import beside
from lowmem_ckpt.store.mirror.records import Record
from lowmem_ckpt.store.mirror.remote import Remote
from lowmem_ckpt.store.mirror.view import View

logger = logging.getLogger(__name__)

STALL_SECONDS = 30.0
_ATTEMPTS = 5


class Files(MutableMapping[str, Path]):
    """The names are known at once. Whoever takes a path gets a real file."""

    def __init__(self, paths: dict[str, Path], fetch: Callable[[], None]) -> None:
        self._paths, self.fetch = paths, fetch

    def __getitem__(self, name: str) -> Path:
        path = self._paths[name]
        self.fetch()
        return path

    def __setitem__(self, name: str, path: Path) -> None:
        self._paths[name] = path

    def __delitem__(self, name: str) -> None:
        del self._paths[name]

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __eq__(self, other: object) -> bool:
        return self._paths == (other._paths if isinstance(other, Files) else other)

    def __repr__(self) -> str:
        return repr(self._paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def copy(self) -> dict[str, Path]:
        return dict(self)


class Mirrored(StoredCheckpoint):
    """`path` is where it will be."""

    def __init__(self, path: Path, origin: Path, record: Record, fetch: Callable[[], None]) -> None:
        super().__init__(path, names=())
        self.origin = origin
        names = {name.partition("/")[0] for name in (*record.files, *record.folders)}
        self.files = Files(files_of(path, sorted(names)), fetch)
        self.meta, self.unixtime = dict(record.meta), record.unixtime
        self.damage = dict(record.damage)
        self.flaws = list(record.flaws)


def fetch(files: Mapping[str, Path]) -> None:
    if isinstance(files, Files):
        files.fetch()


def download(remote: Remote, record: Record, target: Path, buffer_size: int) -> None:
    """Of the processes that want it on one disk, one downloads and the others wait."""
    root, name = target.parent, target.name.removeprefix(f"{PREFIX}+")
    turn = failures = 0
    while unixtime_of(target) != record.unixtime:
        token = hashlib.sha256(os.fsencode(f"{name} {record.unixtime} {turn}")).hexdigest()[:16]
        try:
            staged = publishing.Staged(root, name, token)
        except FileExistsError:
            turn += not _await_other(root, token)
            continue
        try:
            with contextlib.closing(staged):
                if unixtime_of(target) != record.unixtime:
                    _copy(remote, record, staged, buffer_size)
            return
        except FileNotFoundError:
            # Another process has cleared up after an earlier holder of the token, and was late.
            if (failures := failures + 1) == _ATTEMPTS:
                raise


def _await_other(root: Path, token: str) -> bool:
    """Return False if it makes no progress. A kill on another host shows in no other way."""
    folder, size, deadline = claims.hidden_folder(root, token), -1, 0.0
    logger.info("Waiting for another process, which is downloading to %s", folder)

    def watch() -> None:
        nonlocal size, deadline
        if (now := storage.size_of(folder)) != size:
            size, deadline = now, time.monotonic() + STALL_SECONDS
        elif time.monotonic() > deadline:
            raise TimeoutError

    with contextlib.suppress(TimeoutError):
        publishing.wait_for(root, token, watch)
        return True
    return False


def _copy(remote: Remote, record: Record, staged: publishing.Staged, buffer_size: int) -> None:
    view, survey, target = View(remote.bucket, buffer_size), remote.survey(), staged.choose_target()
    view.show(remote, survey)
    names = [name for name, (_, r) in survey.by_name().items() if r.identity == record.identity]
    # A later save may have the name by now, in either place.
    if not names or (unixtime_of(target) or 0) > record.order:
        raise replaced(remote.url / record.name)
    logger.info("Downloading %s to %s", remote.url / names[0], target)
    with storage.mounted(remote.url.bucket, view):
        copying.copy(StoredCheckpoint(remote.url / names[0]), staged, lambda count: None)
    if differences := beside.differences(target.parent, record.beside):
        warnings.warn(
            f"The files in {target.parent} are not those that {record.name} was saved beside: "
            f"{', '.join(differences)}. If the recipe has built a tokenizer or labels anew, they "
            "may not fit the model. Copy the original files there.",
            stacklevel=2,
        )
