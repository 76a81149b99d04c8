"""Lists, commits and deletes the checkpoints in a mirror. Any number of processes may at once.

An upload has a token. It puts a claim, then its parts, and then its record. A checkpoint is listed
while both its claim and its record are there, and a deletion takes the claim first.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lowmem_ckpt import cleanup
from lowmem_ckpt.errors import BucketError
from lowmem_ckpt.storage.bucket import Bucket, Object
from lowmem_ckpt.storage.urls import Url
from lowmem_ckpt.store import owners, rollbacks
from lowmem_ckpt.store.mirror import records
from lowmem_ckpt.store.mirror.records import Record
from lowmem_ckpt.store.rollbacks import Log, Rollback
from lowmem_ckpt.threads import in_parallel

FOLDER = "_mirror"
# An upload from another machine counts as dead after so long without a new part.
IDLE_SECONDS = 60 * 60

_RUN = "run"
_IN_INDEX = re.compile(r"([0-9a-f]{24})\.(claim|json)")
_READERS = 16
_ATTEMPTS = 100

# The uploads that this process is making.
_under_way: set[str] = set()


class Claim(NamedTuple):
    owner: str
    # The uploads whose parts this one may name in its record.
    pins: list[str]
    unixtime: float


@dataclasses.dataclass(frozen=True)
class Survey:
    """What one listing of the index has shown, by token."""

    # Of two surveys in one process, the later has the higher number.
    number: int
    run_id: str | None
    committed: dict[str, Record]
    unfinished: dict[str, Claim]
    # Records whose claim has gone.
    unclaimed: list[str]
    rollbacks: Log

    def slot_of(self, record: Record) -> tuple[str | None, object]:
        """Records in one slot replace each other. It starts with the shelf, if one is set aside."""
        return self.rollbacks.aside.get(record.identity), record.identity.slot

    def current(self, shelf: str | None = None) -> dict[str, Record]:
        """The records that no other has replaced: those that are listed, or those on a shelf."""
        latest = self._latest()
        return dict(sorted(latest[slot] for slot in latest if slot[0] == shelf))

    def replaced(self) -> list[str]:
        return sorted(self.committed.keys() - {token for token, _ in self._latest().values()})

    def _latest(self) -> dict[tuple[str | None, object], tuple[str, Record]]:
        ordered = sorted(self.committed.items(), key=lambda item: (item[1].order, item[0]))
        return {self.slot_of(record): (token, record) for token, record in ordered}

    @functools.cached_property
    def uses(self) -> collections.Counter[str]:
        """How often the records name each part."""
        return collections.Counter(p for record in self.committed.values() for p in record.parts())

    def has_leftovers(self) -> bool:
        return bool(self.unfinished or self.unclaimed or self.replaced())

    def by_name(self, shelf: str | None = None) -> dict[str, tuple[str, Record]]:
        """Two writers may have saved in the same second."""
        named: dict[str, tuple[str, Record]] = {}
        for token, record in self.current(shelf).items():
            named[f"{record.name}+{token}" if record.name in named else record.name] = token, record
        return named


class Remote:
    def __init__(self, url: Url, bucket: Bucket) -> None:
        self.url, self.bucket = url, bucket
        self._index, self._data = (url / FOLDER / "index").key, (url / FOLDER / "data").key
        self._records: dict[str, Record] = {}
        self._notes: dict[str, Rollback] = {}
        self._run: tuple[Object | None, str | None] = None, None
        self._numbers = itertools.count()

    def key_of(self, part: str) -> str:
        return f"{self._data}/{part}"

    def survey(self) -> Survey:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):  # Another process has deleted something.
                return self._survey()
        raise BucketError(f"The checkpoints in {self.url} change faster than they can be listed.")

    def _survey(self) -> Survey:
        number, index = next(self._numbers), self.bucket.objects(self._index)
        found = [match for match in map(_IN_INDEX.fullmatch, index) if match]
        claimed, recorded = ({m[1] for m in found if m[2] == end} for end in ("claim", "json"))
        known = self._records

        def read(token: str) -> Record:
            data = self.bucket.get(f"{self._index}/{token}.json")
            record = records.decode(data, self.url)
            return record or records.unreadable(token, [token, *read_claim(token).pins])

        def read_claim(token: str) -> Claim:
            name = f"{token}.claim"
            data, unixtime = self.bucket.get(f"{self._index}/{name}"), index[name].unixtime
            with contextlib.suppress(LookupError, TypeError, ValueError):
                content = json.loads(data)
                return Claim(str(content["owner"]), list(content["pins"]), unixtime)
            return Claim("", [], unixtime)

        known = {**known, **in_parallel(read, (claimed & recorded) - known.keys(), _READERS)}
        self._records = committed = {token: known[token] for token in claimed & recorded}
        unfinished = in_parallel(read_claim, claimed - recorded, _READERS)
        run_id = self._run_id(index.get(_RUN))
        log = Log(map(self._note, filter(rollbacks.NOTE.fullmatch, index)))
        return Survey(number, run_id, committed, unfinished, sorted(recorded - claimed), log)

    def _note(self, name: str) -> Rollback:
        if name not in self._notes:
            data = self.bucket.get(f"{self._index}/{name}")
            self._notes[name] = rollbacks.decode(data, self.url / FOLDER / "index" / name)
        return self._notes[name]

    def note_rollbacks(self, seen: Survey, log: Log) -> Survey:
        """Each takes effect with its one object."""
        for rollback in log.beyond(seen.rollbacks):
            name, data = rollback.note()
            self.bucket.put(f"{self._index}/{name}", data)
        return dataclasses.replace(seen, rollbacks=log)

    def _run_id(self, listed: Object | None) -> str | None:
        if listed != self._run[0]:
            data = self.bucket.get(f"{self._index}/{_RUN}") if listed else b""
            self._run = listed, data.decode(errors="replace").strip() or None
        return self._run[1]

    def propose_run_id(self, seen: Survey, run_id: str) -> Survey:
        """Another writer may be first."""
        if self.bucket.put_unless_there(f"{self._index}/{_RUN}", f"{run_id}\n".encode()):
            return dataclasses.replace(seen, run_id=run_id)
        return self.survey()

    @contextlib.contextmanager
    def claiming(
        self, seen: Survey, bases: Mapping[str, Record]
    ) -> Iterator[tuple[str, list[Record]]]:
        """Yield a token, and those of `bases` whose parts are now safe from deletion."""
        # A listing goes by name and takes time. With a later token than theirs, one that misses
        # the bases because they were deleted after this claim is sure to find the claim.
        tokens = [*seen.committed, *seen.unfinished]
        moment = max([time.time_ns() // 10**6, *(int(token[:12], 16) + 1 for token in tokens)])
        token = f"{moment:012x}{secrets.token_hex(6)}"
        pins = sorted({upload_of(part) for base in bases.values() for part in base.parts()})
        claim = json.dumps({"owner": owners.this_process(), "pins": pins}).encode()
        with cleanup.always(lambda: _under_way.discard(token)):
            _under_way.add(token)
            self.bucket.put(f"{self._index}/{token}.claim", claim)
            yield token, [base for earlier, base in bases.items() if self._has_claim(earlier)]

    def parts_of(self, token: str) -> dict[str, Object]:
        return self.bucket.objects(self.key_of(token))

    def commit(self, seen: Survey, token: str, record: Record) -> Survey:
        """After an error the checkpoint may be listed or not, and is whole if it is."""
        self.bucket.put(f"{self._index}/{token}.json", record.encode())
        if not self._has_claim(token):
            raise BucketError(f"{self.url}: another process has ended the upload of {record.name}.")
        self._records = {**self._records, token: record}
        committed = {**seen.committed, token: record}
        return dataclasses.replace(seen, number=next(self._numbers), committed=committed)

    def amend(self, seen: Survey, token: str, changed: Record) -> Survey:
        """Replace a record by one that names the same parts, or fewer."""
        with self.claiming(seen, {token: seen.committed[token]}) as (new_token, bases):
            return self.commit(seen, new_token, changed) if bases else self.survey()

    def delete(self, seen: Survey, tokens: Iterable[str]) -> Survey:
        """Their parts stay until `collect`."""
        slots = {seen.slot_of(seen.committed[token]) for token in tokens}
        gone = {token for token, record in seen.committed.items() if seen.slot_of(record) in slots}
        # What they have replaced goes first, or it would be listed again.
        replaced = gone.intersection(seen.replaced())
        self._unlist(sorted(replaced))
        self._unlist(sorted(gone - replaced))
        left = {token: record for token, record in seen.committed.items() if token not in gone}
        return dataclasses.replace(
            seen, number=next(self._numbers), committed=left, unclaimed=[*seen.unclaimed, *gone]
        )

    def _unlist(self, tokens: Sequence[str]) -> None:
        self.bucket.delete([f"{self._index}/{token}.claim" for token in tokens])

    def collect(self) -> None:
        """Delete what no listed checkpoint and no live upload needs."""
        # The parts first: each was put after its claim, so the survey shows that or its end.
        parts, survey = self.bucket.objects(self._data), self.survey()
        latest: dict[str, float] = collections.defaultdict(float)
        for part, found in parts.items():
            latest[upload_of(part)] = max(latest[upload_of(part)], found.unixtime)
        dead = [t for t, claim in survey.unfinished.items() if _is_dead(t, claim, latest[t])]
        if dead or survey.replaced():
            # A dead one may have committed since, and it must not lose its claim then.
            survey = self.survey() if dead else survey
            self._unlist([*(t for t in dead if t in survey.unfinished), *survey.replaced()])
            survey = self.survey()
        pinned = {pin for t, claim in survey.unfinished.items() for pin in (t, *claim.pins)}
        pinned.update(pin for record in survey.committed.values() for pin in record.may_use or ())
        unused = [part for part in parts if not survey.uses[part] and upload_of(part) not in pinned]
        self.bucket.delete(list(map(self.key_of, unused)))
        # Last, since they show that there is something to collect. A listing is no snapshot, and
        # may have passed the place of a claim just before a quick upload.
        claimed = in_parallel(self._has_claim, survey.unclaimed, _READERS)
        self.bucket.delete([f"{self._index}/{t}.json" for t in claimed if not claimed[t]])

    def _has_claim(self, token: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self.bucket.get(f"{self._index}/{token}.claim")
            return True
        return False


def upload_of(part: str) -> str:
    return part.partition("/")[0]


def _is_dead(token: str, claim: Claim, latest_part: float) -> bool:
    if token in _under_way:
        return False
    has_ended = owners.has_ended(claim.owner)
    is_idle = time.time() - max(claim.unixtime, latest_part) > IDLE_SECONDS
    return is_idle if has_ended is None else has_ended
