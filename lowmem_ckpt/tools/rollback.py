"""Makes a run go on from an earlier checkpoint, or undoes that. Nothing is deleted."""

import contextlib
import logging
from dataclasses import dataclass, field
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError, UsageError, damaged
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.store import health, meta, publishing, rollbacks, shelves
from lowmem_ckpt.store.checkpoint import PREFIX, StoredCheckpoint
from lowmem_ckpt.store.mirror import run_id, view
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.store.retention import LATEST, Order
from lowmem_ckpt.store.rollbacks import Log, Rollback
from lowmem_ckpt.tools import choosing, experiments

logger = logging.getLogger(__name__)

_IN_THE_MIRROR = " If only the mirror has it, give the mirror's URL in the place of the folder."


@dataclass
class Outcome:
    folder: Path
    # False if the same request has been carried out before.
    has_acted: bool
    # The one that a resume takes now.
    resume: StoredCheckpoint | None
    # Each by its new path.
    set_aside: list[Path] = field(default_factory=list)
    brought_back: list[Path] = field(default_factory=list)


def roll_back(path: Path, order: Order | None, again: bool) -> Outcome:
    """`path` is a checkpoint or, with an `order`, a run's folder."""
    if order and (root := choosing.folder_of_run(path)):
        request = f"{'lowest' if order.lowest_first else 'highest'} {order.by}"
    else:
        if order:
            choosing.require_one(path)
        path, order = _named(path), None
        root = run_of(path)
        request = path.relative_to(root).as_posix()
    run = _Run(root)
    # Before the path is looked at, since training may have pruned that checkpoint by now.
    if not again and run.log.has_request(request):
        return run.finish()
    if order and order is not LATEST and run.has_mirror:
        raise UsageError(
            f"{root} has a mirror, which may hold better checkpoints. Give the mirror's URL in the "
            "place of the folder, or name one checkpoint."
        )
    _await_saves(root)
    target = choosing.best_in(root, order) if order else _checkpoint_at(path, run)
    _require_resumable(target, root)
    unixtime, number = float(target.meta["unixtime"]), run.log.next_number
    # One that was moved back by hand still counts as set aside.
    shelf = run.log.aside.get(Identity.of(target.path, target.meta))
    if target.path.parent == root and not shelf:
        rollback = Rollback(number, unixtime)
    elif earlier := run.log.by_id.get(shelf or target.path.parent.name):
        rollback = Rollback(number, earlier.after, earlier.id, unixtime)
    else:
        raise UsageError(f"{root} has no note of the rollback that set {target.path} aside.")
    outcome = run.finish(rollback.adding((), [request]))
    if not (outcome.resume and outcome.resume.unixtime == unixtime):
        raise CheckpointError(
            f"A resume would still not take {target.path}. If a job is training in {root}, stop "
            "it, and then run this with --again, or with --undo."
        )
    return outcome


def undo(root: Path) -> Outcome:
    """What was saved since the last rollback is set aside in its turn."""
    run = _Run(root)
    if any(rollback.is_undo for rollback in run.unfinished()):
        return run.finish()
    if not (in_force := run.log.in_force()):
        raise UsageError(f"There is no rollback to undo in {root}.")
    _await_saves(root)
    # Pass over those that have moved nothing, unless they may have done so in the mirror.
    acting = [r for r in in_force if r.set_aside or r.restores or run.has_mirror]
    last = (acting or in_force)[-1]
    since = [i for i in run.identities() if last.covers(i) and i not in run.log.aside]
    shelf = root / shelves.FOLDER / last.id
    if since and not any(stored.path.parent == shelf for stored in shelves.set_aside(root)):
        raise UsageError(
            f"{root} has nothing that the last rollback set aside, so there is nothing to go back "
            f"to.{_IN_THE_MIRROR if run.has_mirror else ''}"
        )
    return run.finish(Rollback(run.log.next_number, last.after, last.id))


class _Run:
    """A local folder, or a mirror."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._mirror = view.mirror_at(root) if is_url(root) else None
        if self._mirror:
            self.log = self._mirror[1].rollbacks
            self._done = set(self.log.by_id)
        elif is_url(root):
            raise UsageError(f"{root} is no mirror. In a bucket, only a mirror can be rolled back.")
        else:
            self.log, self._done = rollbacks.read(root)
        self.has_mirror = not self._mirror and storage.exists(root / run_id.FILE_NAME)

    def unfinished(self) -> list[Rollback]:
        return [rollback for rollback in self.log if rollback.id not in self._done]

    def identities(self) -> list[Identity]:
        if self._mirror:
            return [record.identity for record in self._mirror[1].committed.values()]
        return list(shelves.identities_in(self.root).values())

    def finish(self, *new: Rollback) -> Outcome:
        """Carry out a new rollback, and any that a kill has cut off."""
        if not (new or self.unfinished()):
            return Outcome(self.root, False, self._resumed())
        listed, aside = self._places()
        log = Log([*self.log, *new]).judging(dict.fromkeys(self.identities(), self._done))
        if self._mirror:
            self._mirror[0].note_rollbacks(self._mirror[1], log)
            storage.at(self.root).refresh(self.root)
        else:
            rollbacks.write(self.root, log.beyond(self.log))
            shelves.arrange(self.root, log)
        if self.has_mirror:
            logger.warning(
                "The mirror follows when a job next starts from %s. If that job may get another "
                "disk, run this command on the mirror's URL too.",
                self.root,
            )
        listed_now, aside_now = self._places()
        return Outcome(
            self.root,
            True,
            self._resumed(),
            [path for identity, path in aside_now.items() if identity not in aside],
            [path for identity, path in listed_now.items() if identity not in listed],
        )

    def _places(self) -> tuple[dict[Identity, Path], dict[Identity, Path]]:
        """Those that are listed, and those that are set aside, the oldest first."""

        def places(folders: list[Path]) -> dict[Identity, Path]:
            found = [item for folder in folders for item in shelves.identities_in(folder).items()]
            return {i: path for path, i in sorted(found, key=lambda item: item[1].unixtime)}

        return places([self.root]), places(shelves.shelves_of(self.root))

    def _resumed(self) -> StoredCheckpoint | None:
        return next(iter(choosing.best_first(health.scan(self.root), LATEST)), None)


def _named(path: Path) -> Path:
    """Return the path by which a resume knows it, which is not `.` or a link such as `best`."""
    if path.name.startswith(PREFIX):
        return path
    if not choosing.is_one_file(path) and storage.exists(path / meta.FILE_NAME):
        if (path := storage.resolve(path)).name.startswith(PREFIX):
            return path
        raise UsageError(f"No resume takes {path}, since its name does not start with {PREFIX}.")
    raise UsageError(choosing.none_at(path))


def run_of(path: Path) -> Path:
    """Return the folder that a checkpoint belongs to, even if it is set aside or has gone."""
    if not path.name.startswith(PREFIX):
        choosing.is_one_file(path)  # This raises if it does not exist.
        return path
    folder = path.parent
    return folder.parent.parent if folder.parent.name == shelves.FOLDER else folder


def _checkpoint_at(path: Path, run: _Run) -> StoredCheckpoint:
    if not storage.exists(path):
        namesakes = [c.path for c in shelves.set_aside(run.root) if c.path.name == path.name]
        if namesakes:
            raise UsageError(f"{path} has been set aside. To go on from it, name {namesakes[-1]}.")
        raise UsageError(f"{path} does not exist.{_IN_THE_MIRROR if run.has_mirror else ''}")
    if not storage.exists(path / meta.FILE_NAME):
        raise UsageError(choosing.none_at(path))
    return health.scan_one(path)


def _require_resumable(target: StoredCheckpoint, root: Path) -> None:
    target.require_known_format()
    for name, cause in target.damage.items():
        raise damaged(target.path / name, cause)
    if target.flaws:
        raise CheckpointError(f"{target.path}/{target.flaws[0]}. Choose an earlier checkpoint.")
    latest = choosing.best_first(health.scan(root), LATEST)[:1]
    if lacking := {n for c in latest for n in health.essentials(c)} - health.essentials(target):
        logger.warning(
            "%s has no %s. To train on without that, give the checkpointer "
            "allow_partial_load=True. Otherwise undo this, and choose another checkpoint.",
            *(target.path, ", ".join(sorted(lacking))),
        )


def _await_saves(root: Path) -> None:
    """One that is published afterwards would be the one that a resume takes."""
    with contextlib.suppress(FileNotFoundError):
        for token in experiments.saves_under_way(root):
            logger.warning("Waiting for a save in %s. Stop the job that trains there.", root)
            publishing.wait_for(root, token)
