"""Keeps a mirror up with a folder. Each round compares the two, so it makes up for any before."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from lowmem_ckpt import background, cleanup, storage
from lowmem_ckpt.errors import (
    BucketError,
    CheckpointError,
    Damage,
    DamagedCheckpointError,
    OtherRunError,
    damaged,
)
from lowmem_ckpt.store import health
from lowmem_ckpt.store.checkpoint import STAMPED, StoredCheckpoint, unixtime_of
from lowmem_ckpt.store.damage import DamageLog
from lowmem_ckpt.store.mirror import run_id
from lowmem_ckpt.store.mirror.agreement import Agreement
from lowmem_ckpt.store.mirror.dooms import Doom, Dooms, Saves
from lowmem_ckpt.store.mirror.listing import Listing, by_identity
from lowmem_ckpt.store.mirror.remote import Remote, Survey
from lowmem_ckpt.store.mirror.upload import upload
from lowmem_ckpt.store.names import Identity

logger = logging.getLogger(__name__)

# Before each further attempt, in seconds. obstore has retried each request by then.
PAUSES = (0.2, 1.0)
# So long a deletion waits for the first word from the bucket.
_FIRST_CONTACT_SECONDS = 3.0


class Mirror:
    """Every rank lists and downloads. Only one makes the calls that upload or delete."""

    def __init__(self, root: Path, remote: Remote, buffer_size: int) -> None:
        self._root, self._remote, self._buffer_size = root, remote, buffer_size
        self._needs = health.Needs()
        self._last: Survey | None = None
        self._own_id: str | None = None
        self._is_another_runs = False
        self._has_tried = False
        self._dooms = Dooms()
        # What the main process is about to delete, on the other ranks.
        self.doomed_elsewhere: set[Identity] = set()
        # What this process has saved under a given name, and has yet to upload whatever its time.
        self._unsent: dict[Identity, object] = {}
        self._listing = Listing(root, remote, buffer_size, self._unsent)
        self._agreement = Agreement(root, remote)
        self._log = DamageLog()
        # What an upload has found on the disk since the last save.
        self._refused: Damage | None = None
        self._has_collected = self._is_held = self._is_due = False
        self._worker = background.Worker(self._sync)

    def before_save(self) -> None:
        run_id.note_if_empty(self._root, self._remote.url, self._own_id)
        self._agreement.before_save()

    def start_from_scratch(self) -> None:
        """Another experiment with this mirror may start just now, and is not to be joined."""
        if self._last and self._last.run_id is None:
            self._own_id = self._own_id or run_id.new()

    def saved(self, identity: Identity, needs: health.Needs) -> None:
        self._refused = None
        self._agreement.saved(identity)
        if not STAMPED.fullmatch(identity.name):
            self._dooms.pardon(identity)
            self._unsent[identity] = object()
        self.catch_up(needs)

    def catch_up(self, needs: health.Needs) -> None:
        self._needs = needs
        self._wake()

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[None]:
        """No round begins inside, where it would compete with a call that training awaits."""
        with (
            cleanup.always(lambda: self._wake() if self._is_due else None),
            cleanup.setting(self, "_is_held", True),
        ):
            yield

    def _wake(self) -> None:
        self._is_due = True
        if not self._is_held:
            self._is_due = False
            self._worker.wake()

    @contextlib.contextmanager
    def deleting(self, doomed: Iterable[Identity], kept: Iterable[Identity]) -> Iterator[None]:
        """Delete them from the disk inside. They go from the mirror once it has the `kept`."""
        doom = Doom(set(doomed), set(kept))

        def release() -> None:
            doom.is_ready = True
            self._wake()

        with cleanup.always(release):
            self._dooms.add(doom)
            yield

    def doomed(self) -> set[Identity]:
        return self._dooms.doomed() | self.doomed_elsewhere

    def wait(self) -> None:
        if self._is_due:
            self._worker.wake()
        self._worker.wait()

    def times(self) -> list[float]:
        """Of the sound checkpoints that the bucket had when last seen."""
        return (
            [r.unixtime for r in self._last.current().values() if not r.damage]
            if self._last
            else []
        )

    def catch_up_if_behind(self, needs: health.Needs) -> None:
        """A kill may have cut an upload off. If none has, keys that only read must be enough."""
        local = health.scan(self._root, needs, self._log)
        if self._last and self._listing.missing(local, self.doomed(), self._last):
            self.catch_up(needs)

    # Listing

    def with_current(
        self, local: list[StoredCheckpoint], is_certain: bool
    ) -> list[StoredCheckpoint]:
        """Add those that only the mirror has. Unless `is_certain`, an earlier answer will do."""
        doomed = self.doomed()
        try:
            survey = self._survey()
            return self._listing.merged(self._with_restored(local, survey), doomed, survey)
        except BucketError as error:
            if is_certain or not self._last:
                raise
            logger.warning("%s Its checkpoints are listed as they were last seen.", error)
        return self._listing.merged(local, doomed, self._last)

    def _with_restored(
        self, local: list[StoredCheckpoint], survey: Survey
    ) -> list[StoredCheckpoint]:
        """The survey may have led to an undo on the disk, after `local` was listed."""
        if not (
            any(rollback.restores for rollback in survey.rollbacks) and storage.exists(self._root)
        ):
            return local
        known = {(stored.path, stored.unixtime): stored for stored in local}
        return [
            known.get((c.path, c.unixtime), c) for c in health.scan(self._root, None, self._log)
        ]

    def with_last_seen(
        self, local: list[StoredCheckpoint], needs: health.Needs
    ) -> list[StoredCheckpoint]:
        """This waits for no request, but for a short while for the very first."""
        if not self._has_tried:
            self._needs = needs
            self._worker.wake()
            deadline = time.monotonic() + _FIRST_CONTACT_SECONDS
            while not self._has_tried and time.monotonic() < deadline:
                time.sleep(0.002)
            self._has_tried = True
        if self._is_another_runs:
            self._survey()  # It raises, unless the user has settled that.
        return self._listing.merged(local, self.doomed(), self._last)

    def _survey(self, may_begin: bool = False) -> Survey:
        try:
            survey = run_id.join(self._root, self._remote, self._own_id, may_begin)
            self._is_another_runs = False
            return self._note(self._agreement.reach(survey, must_write=may_begin))
        except OtherRunError:
            self._is_another_runs, self._last = True, None
            raise
        finally:
            self._has_tried = True

    def _note(self, survey: Survey) -> Survey:
        if not self._last or survey.number > self._last.number:
            self._last = survey
        return survey

    # On the worker's thread

    def _sync(self) -> None:
        pauses = iter(PAUSES)
        while True:
            try:
                self._worker.is_due = False  # This step sees all that has happened so far.
                if not self._step():
                    break
                pauses = iter(PAUSES)
            except DamagedCheckpointError as error:
                # It is noted by now, so the next step goes on to the others.
                if not error.damage or error.damage == self._refused:
                    raise
                self._refused = error.damage
            except (BucketError, OSError):
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)
        if refused := self._refused:
            raise damaged(refused.path, f"{refused.cause}, so its checkpoint was not uploaded")

    def _step(self) -> bool:
        """Delete what is due, and upload until there is news. Return False if none was left."""
        earlier, unsent = self._dooms.pending(), dict(self._unsent)
        doomed = self._dooms.doomed()
        local = health.scan(self._root, self._needs, self._log)
        survey = self._survey(may_begin=bool(local))
        missing = self._listing.missing(local, doomed | self._dooms.doomed(), survey)
        try:
            survey = self._tidy(survey, earlier, local)
        except BucketError:
            # Keys that may not delete must not keep a checkpoint from being uploaded.
            if not missing:
                raise
        for identity in unsent.keys() - missing.keys():
            self._mark_sent(identity, unsent)
        if not missing:
            return False
        # Or the latest would always come first, and the oldest deletion wait for ever.
        awaited = next((doom.kept for doom in self._dooms.pending()), set())
        for identity in sorted(missing, key=lambda i: (i in awaited, i.unixtime), reverse=True):
            survey = self._upload(survey, missing[identity])
            self._mark_sent(identity, unsent)
            if self._worker.is_due or self._is_due:
                break
        return True

    def _tidy(self, survey: Survey, earlier: list[Doom], local: list[StoredCheckpoint]) -> Survey:
        current = survey.current()
        mirrored = Saves(record.identity for record in current.values() if not record.damage)
        on_disk = Saves(by_identity(local).keys() - survey.rollbacks.aside.keys())
        due, void = self._dooms.judge(earlier, mirrored, on_disk)
        doomed = Saves(identity for doom in due for identity in doom.doomed)
        if tokens := [token for token, record in current.items() if record.identity in doomed]:
            survey = self._note(self._remote.delete(survey, tokens))
        self._dooms.remove([*due, *void])
        if survey.has_leftovers() or (survey.committed and not self._has_collected):
            self._remote.collect()
        self._has_collected = True
        return survey

    def _mark_sent(self, identity: Identity, unsent: dict[Identity, object]) -> None:
        if self._unsent.get(identity) is unsent.get(identity):
            self._unsent.pop(identity, None)

    def _upload(self, survey: Survey, stored: StoredCheckpoint) -> Survey:
        try:
            survey = self._note(upload(self._remote, survey, stored, self._buffer_size))
            logger.info("Mirrored %s to %s", stored.path.name, self._remote.url)
        except (CheckpointError, OSError) as error:
            # Otherwise it was pruned meanwhile.
            if isinstance(error, BucketError) or unixtime_of(stored.path) == stored.unixtime:
                raise
        return survey
