"""Makes a rollback hold in both places, whether it was made on the disk or in the mirror."""

import dataclasses
import logging
from collections.abc import Container
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import BucketError
from lowmem_ckpt.store import rollbacks, shelves
from lowmem_ckpt.store.mirror.remote import Remote, Survey
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.store.rollbacks import Log

logger = logging.getLogger(__name__)


class Agreement:
    """Each place applies a rollback that is new to it to the checkpoints that it alone has."""

    def __init__(self, root: Path, remote: Remote) -> None:
        self._root, self._remote = root, remote
        # The ids of the rollbacks that this process has seen, once it has looked.
        self._seen: Container[str] | None = None
        self._seen_at_save: Container[str] | None = None
        # A job that trains on after a rollback goes on from what was set aside, as do its saves.
        self._saves: dict[Identity, Container[str]] = {}

    def before_save(self) -> None:
        self._seen_at_save = self._seen

    def saved(self, identity: Identity) -> None:
        if self._seen_at_save is not None:
            self._saves[identity] = self._seen_at_save

    def reach(self, survey: Survey, must_write: bool) -> Survey:
        """Return a survey with all rollbacks. A reader goes on if the bucket refuses the notes."""
        if not (survey.rollbacks or storage.exists(self._root / rollbacks.FOLDER)):
            self._seen = ()
            return survey
        # The checkpoints first, or one from after a rollback could be found without its note.
        here = shelves.identities_in(self._root) if storage.exists(self._root) else {}
        ours, done = rollbacks.read(self._root)
        on_disk, mirrored = set(here.values()), {r.identity for r in survey.committed.values()}
        log = Log([*ours, *survey.rollbacks]).judging(
            {
                **dict.fromkeys(on_disk - mirrored, done),
                **dict.fromkeys(mirrored - on_disk, survey.rollbacks.by_id),
                **dict.fromkeys(mirrored & on_disk, done.union(survey.rollbacks.by_id)),
                **self._saves,
            }
        )
        self._seen = set(log.by_id)
        is_behind = log.beyond(ours) or log.by_id.keys() - done
        if is_behind and (not storage.exists(self._root) or _can_write(self._root)):
            rollbacks.write(self._root, log.beyond(ours))
            shelves.arrange(self._root, log)
        if log.by_id.keys() - ours.by_id.keys():
            logger.warning("%s follows a rollback of its mirror %s.", self._root, self._remote.url)
        try:
            # Without an id it has no checkpoints, and may yet become another run's.
            if survey.run_id:
                return self._remote.note_rollbacks(survey, log)
        except BucketError as error:
            if must_write:
                raise
            logger.warning("%s The rollback in %s does not hold there yet.", error, self._root)
        return dataclasses.replace(survey, rollbacks=log)


def _can_write(folder: Path) -> bool:
    return storage.at(folder).can_write(folder)
