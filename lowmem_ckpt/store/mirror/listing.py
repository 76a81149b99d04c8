"""One list of the checkpoints on the disk and in the mirror."""

import functools
from collections.abc import Container
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.store.mirror.dooms import Saves
from lowmem_ckpt.store.mirror.download import Mirrored, download
from lowmem_ckpt.store.mirror.records import Record
from lowmem_ckpt.store.mirror.remote import Remote, Survey
from lowmem_ckpt.store.names import Identity


class Listing:
    def __init__(
        self, root: Path, remote: Remote, buffer_size: int, unsent: Container[Identity]
    ) -> None:
        """The `unsent` replace what the mirror has under their names, whatever its time."""
        self._root, self._remote, self._buffer_size = root, remote, buffer_size
        self._unsent = unsent
        # What downloads have found, since this user may not be allowed to note it in the bucket.
        self._damage: dict[Record, dict[str, str]] = {}

    def merged(
        self, local: list[StoredCheckpoint], doomed: set[Identity], survey: Survey | None
    ) -> list[StoredCheckpoint]:
        aside = survey.rollbacks.aside if survey else {}
        local = [c for c in local if not (c.meta and Identity.of(c.path, c.meta) in aside)]
        found = {stored.path.name: stored for stored in local}
        sound, hidden = by_identity(local), Saves(doomed)
        by_slot = {identity.slot: identity for identity in sorted(sound)}
        by_time: dict[float, StoredCheckpoint | Record] = {i.unixtime: c for i, c in sound.items()}
        for token, record in reversed(survey.current().items()) if survey else ():
            rival = by_slot.get(record.identity.slot)
            if record.identity in hidden or record.identity in sound:
                continue
            if rival and self._is_newer(rival, record):
                continue
            damage = record.damage or self._damage.get(record, {})
            # A folder that the user has renamed is in the mirror under its old name too.
            twin = record if damage else by_time.setdefault(record.unixtime, record)
            if twin is not record and (twin.meta, twin.described) == (
                record.meta,
                record.described,
            ):
                continue
            # It takes the place of an older save under its name, and of nothing else.
            replaces = rival and not damage and sound[rival].path.name == record.name
            name = record.name if replaces or record.name not in found else f"{record.name}+{token}"
            if replaces or name not in found:
                path, origin = self._root / name, self._remote.url / record.name
                fetch = functools.partial(self._download, record, path)
                found[name] = Mirrored(path, origin, record, fetch)
                found[name].damage.update(damage)
        return [found[name] for name in sorted(found)]

    def missing(
        self, local: list[StoredCheckpoint], doomed: set[Identity], survey: Survey
    ) -> dict[Identity, StoredCheckpoint]:
        """Those that are to be uploaded."""
        mirrored = {record.identity.slot: record for record in survey.current().values()}
        unwanted = Saves(doomed)

        def is_missing(identity: Identity, stored: StoredCheckpoint) -> bool:
            record = mirrored.get(identity.slot)
            if identity in survey.rollbacks.aside:
                return False
            if record is None:
                return True
            if self._is_newer(identity, record):
                # Its save may not have known that the bucket has a good one under this name.
                return bool(not stored.flaws or record.flaws or record.damage)
            if record.identity != identity:
                return False
            # A file may have reached the disk only after the upload.
            lacking = record.described.keys() - record.files.keys() - record.inline.keys()
            return bool(record.damage) or any(storage.is_file(stored.path / n) for n in lacking)

        found = by_identity(local).items()
        return {i: c for i, c in found if i not in unwanted and is_missing(i, c)}

    def _is_newer(self, local: Identity, record: Record) -> bool:
        return local in self._unsent or local.unixtime > record.order

    def _download(self, record: Record, target: Path) -> None:
        try:
            download(self._remote, record, target, self._buffer_size)
        except CheckpointError as error:
            if error.damage:
                name = "/".join(error.damage.path.relative_to(self._remote.url).parts[1:])
                self._damage[record] = {name: error.damage.cause}
            raise


def by_identity(checkpoints: list[StoredCheckpoint]) -> dict[Identity, StoredCheckpoint]:
    """The sound ones. Of two copies, the one with the plain name comes first, and counts."""
    return {Identity.of(c.path, c.meta): c for c in reversed(checkpoints) if not c.damage}
