"""Deletes the checkpoints that a checkpointer has chosen, on every disk and in the mirror."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt import interrupts, storage
from lowmem_ckpt.dropin import distributed, ranks
from lowmem_ckpt.dropin.save import Save
from lowmem_ckpt.dropin.versions import if_main_process
from lowmem_ckpt.store import publishing
from lowmem_ckpt.store.mirror.syncing import Mirror
from lowmem_ckpt.store.names import Identity

logger = logging.getLogger(__name__)


class Deletion:
    """One call of `delete_checkpoints`."""

    def __init__(self, mirror: Mirror | None, verbosity: int) -> None:
        self._mirror, self._verbosity = mirror, verbosity
        self._deleted: list[tuple[str, float]] = []
        self._unlisted: set[Identity] = set()

    def carry_out(
        self, doomed: Sequence[Checkpoint], listed: Iterable[Checkpoint], save: Save | None
    ) -> None:
        """On the main process. With a `save`, this waits until that is published."""
        paths = [checkpoint.path for checkpoint in doomed]
        interrupts.report_if_interrupted(functools.partial(_describe_deleted, paths))
        in_mirror: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._mirror and doomed:
            kept = _identities(c for c in listed if c.path not in paths)
            self._unlisted.update(_identities(doomed) - kept)
            in_mirror = self._mirror.deleting(set(self._unlisted), kept)
        # Keys and predicates have run now, on this thread. Only the deleting waits.
        if save:
            save.supersedes.update(paths)
            absolute = [path.absolute() for path in paths]
            save.then(functools.partial(_delete, absolute, self._verbosity, in_mirror))
        else:
            self._deleted.extend((c.path.name, c.meta["unixtime"]) for c in doomed)
            _delete(paths, self._verbosity, in_mirror)

    def tell_other_ranks(self, root: Path) -> None:
        distributed.delete_copies(root, self._deleted)
        if self._mirror:
            # Until those have gone from the bucket, the other ranks must not list them either.
            of_main = ranks.broadcast(self._unlisted | self._mirror.doomed())
            self._mirror.doomed_elsewhere = set() if if_main_process() else of_main


def _describe_deleted(paths: list[Path]) -> str | None:
    gone = [str(path) for path in paths if not storage.exists(path, follow_links=False)]
    return f"Deleted: {', '.join(gone)}." if gone else None


def _delete(
    paths: list[Path], verbosity: int, in_mirror: contextlib.AbstractContextManager[None]
) -> None:
    with in_mirror:
        for path in paths:
            publishing.delete(path)
            logger.log(verbosity, "Deleted checkpoint in %s", path)


def _identities(checkpoints: Iterable[Checkpoint]) -> set[Identity]:
    return {Identity.of(checkpoint.path, checkpoint.meta) for checkpoint in checkpoints}
