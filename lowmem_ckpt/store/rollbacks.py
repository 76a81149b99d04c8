"""The notes of a run's rollbacks, and which checkpoints are set aside by them.

A note is written once, under a name that follows from its content, and the notes on one rollback
add up. So a disk and a mirror can each take the other's, in any order and without a lock.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import re
import secrets
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.store.names import Identity

VERSION = 1
# Beside the checkpoints. Apart from what is set aside, which users may delete.
FOLDER = "ROLLBACKS"
NOTE = re.compile(r"\d+-[0-9a-f]{8}\.[0-9a-f]{16}\.rollback")
# Stands for the time of a checkpoint whose meta cannot be read, and which may be any.
NO_TIME = -1.0

_DONE = ".done"


@dataclasses.dataclass(frozen=True)
class Rollback:
    """It sets aside all that is later than a time, and may bring back what another set aside."""

    number: int
    after: float
    # The id of that other, and the time up to which it brings back. An undo has no such limit.
    restores: str | None = None
    up_to: float | None = None
    # What users have asked for, so that the same request does nothing the next time.
    requests: frozenset[str] = frozenset()
    set_aside: frozenset[Identity] = frozenset()

    @functools.cached_property
    def id(self) -> str:
        """It is the same wherever the same rollback is made."""
        effect = json.dumps([self.after, self.restores, self.up_to]).encode()
        return f"{self.number}-{hashlib.sha256(effect).hexdigest()[:8]}"

    @property
    def is_undo(self) -> bool:
        return self.restores is not None and self.up_to is None

    def covers(self, identity: Identity) -> bool:
        return identity.unixtime > self.after or identity.unixtime == NO_TIME

    def adding(self, set_aside: Iterable[Identity], requests: Iterable[str] = ()) -> "Rollback":
        return dataclasses.replace(
            self, set_aside=self.set_aside.union(set_aside), requests=self.requests.union(requests)
        )

    def note(self) -> tuple[str, bytes]:
        """Return the name and the content."""
        lists = {"requests": sorted(self.requests), "set_aside": sorted(self.set_aside)}
        content = {"format_version": VERSION, **dataclasses.asdict(self), **lists}
        data = json.dumps(content).encode() + b"\n"
        return f"{self.id}.{hashlib.sha256(data).hexdigest()[:16]}.rollback", data


def decode(data: bytes, where: object) -> Rollback:
    try:
        content = json.loads(data)
        if (version := content["format_version"]) > VERSION:
            raise CheckpointError(
                f"{where} is in version {version} of its format, and this release of lowmem_ckpt "
                f"reads up to version {VERSION}. Upgrade it."
            )
        return Rollback(
            int(content["number"]),
            float(content["after"]),
            content["restores"] and str(content["restores"]),
            None if content["up_to"] is None else float(content["up_to"]),
            frozenset(map(str, content["requests"])),
            frozenset(Identity(str(name), float(time)) for name, time in content["set_aside"]),
        )
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        raise CheckpointError(
            f"{where} is damaged, so it is unknown what that rollback has set aside. Restore it "
            "from a copy, or delete it to forget the rollback."
        ) from None


class Log:
    """All rollbacks of a run, the first one first."""

    def __init__(self, notes: Iterable[Rollback] = ()) -> None:
        self.by_id: dict[str, Rollback] = {}
        for note in sorted(notes, key=lambda note: (note.number, note.id)):
            self.by_id[note.id] = self.by_id.get(note.id, note).adding(
                note.set_aside, note.requests
            )
        # What is set aside now, each with the id of the rollback that has done it.
        self.aside: dict[Identity, str] = {}
        for rollback in self:
            self.aside = _after(self.aside, rollback)

    def __iter__(self) -> Iterator[Rollback]:
        return iter(self.by_id.values())

    def __bool__(self) -> bool:
        return bool(self.by_id)

    @property
    def next_number(self) -> int:
        return max((rollback.number for rollback in self), default=0) + 1

    def in_force(self) -> list[Rollback]:
        undone = {rollback.restores for rollback in self if rollback.is_undo}
        return [rollback for rollback in self if not (rollback.is_undo or rollback.id in undone)]

    def has_request(self, request: str) -> bool:
        return any(request in rollback.requests for rollback in self.in_force())

    def beyond(self, other: "Log") -> list[Rollback]:
        return [rollback for rollback in self if rollback != other.by_id.get(rollback.id)]

    def judging(self, known_to: Mapping[Identity, Container[str]]) -> "Log":
        """Apply the rollbacks to further checkpoints, given the ids of those that each came after.

        No clock decides this, since the machine that rolls back is seldom the one that trains.
        """
        aside: dict[Identity, str] = {}
        judged = []
        for rollback in self:
            earlier = (i for i, known in known_to.items() if rollback.id not in known)
            judged.append(
                rollback.adding(i for i in earlier if rollback.covers(i) and i not in aside)
            )
            aside = _after(aside, judged[-1])
        return Log(judged)


def _after(aside: Mapping[Identity, str], rollback: Rollback) -> dict[Identity, str]:
    limit = math.inf if rollback.up_to is None else rollback.up_to
    staying = {i: by for i, by in aside.items() if by != rollback.restores or i.unixtime > limit}
    return staying | dict.fromkeys(rollback.set_aside, rollback.id)


def read(root: Path) -> tuple[Log, set[str]]:
    """Return the notes in a local folder, and the ids of those whose checkpoints were moved."""
    folder, names = root / FOLDER, []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = list(storage.listing(folder))
    files = {folder / name: storage.read(folder / name) for name in names if NOTE.fullmatch(name)}
    # Where not even a file can be renamed, a kill can leave it empty.
    notes = [decode(data, path) for path, data in files.items() if data]
    return Log(notes), {name.removesuffix(_DONE) for name in names if name.endswith(_DONE)}


def write(root: Path, rollbacks: Iterable[Rollback]) -> None:
    for rollback in rollbacks:
        _write_once(root, *rollback.note())


def mark_done(root: Path, log: Log) -> None:
    for rollback in log:
        _write_once(root, rollback.id + _DONE, b"")


def _write_once(root: Path, name: str, data: bytes) -> None:
    status = storage.status(path := root / FOLDER / name)
    if not status or status.size != len(data):
        storage.make_folders(path.parent)
        storage.sync_folder(root)
        # Several ranks may write at once.
        storage.replace(path, data, sync=True, draft_id=secrets.token_hex(4))
