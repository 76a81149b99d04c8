"""Chooses the best checkpoint that turns out to be whole, on one rank or on all together."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt import cleanup
from lowmem_ckpt.dropin import divergence, explaining, ranks
from lowmem_ckpt.dropin.load import Loader, reporting_changes
from lowmem_ckpt.errors import (
    BucketError,
    CheckpointError,
    Damage,
    DamagedCheckpointError,
    replaced,
)
from lowmem_ckpt.state.sharded import is_sharded
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.store import retention
from lowmem_ckpt.store.checkpoint import StoredCheckpoint, unixtime_of
from lowmem_ckpt.store.flaws import UNLOADABLE
from lowmem_ckpt.store.mirror import download
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.store.retention import LATEST

Predicate = Callable[[Checkpoint], bool]

# A trainer would have to outrun this reader so many times in a row.
_MAX_RACES = 100
_DATA_LOADERS = (SaveableDataLoader, LoopedLoader)


def as_checkpoint(stored: StoredCheckpoint) -> Checkpoint:
    return Checkpoint(stored.path, stored.meta, stored.files)


def load_named(loader: Loader, checkpoint: Checkpoint, reason: str = "") -> None:
    """Load one checkpoint. Where it goes into sharded state, all ranks raise or none."""

    def load() -> None:
        download.fetch(checkpoint.paramfiles)
        stored = loader.read(checkpoint)
        explaining.announce(stored, reason)
        loader.load(checkpoint, stored)

    def damage(error: Exception) -> str | None:
        return error.problem or str(error) if isinstance(error, DamagedCheckpointError) else None

    with reporting_changes(loader), agreeing(loader):
        if not (_has_shards(loader) and ranks.are_all_loading(())):
            load()
        elif findings := ranks.attempt_together(load, damage):
            # Of one class on all ranks, or a recipe's handler would run on only some.
            raise DamagedCheckpointError(findings[0])


def agreeing(loader: Loader) -> contextlib.AbstractContextManager[None]:
    """No rank can use sharded state alone, so all are loading, and can fall back together."""
    return ranks.all_load() if _has_shards(loader) else contextlib.nullcontext()


def _has_shards(loader: Loader) -> bool:
    return any(is_sharded(recoverable.obj) for recoverable in loader.recoverables)


class Resume:
    """One call of `recover_if_possible`, on a rank that knows nothing of the others.

    It goes through `find` and `load`, the checkpointer's methods, which subclasses override.
    Those come back to `scan` and `load` here.
    """

    def __init__(
        self,
        loader: Loader,
        root: Path,
        scan: Callable[[Path], list[StoredCheckpoint]],
        is_candidate: Predicate,
        find: Callable[[Predicate], Checkpoint | None],
        load: Callable[[Checkpoint], None],
        account: explaining.Account,
    ) -> None:
        self._account = account
        self._loader, self._root, self._scan = loader, root, scan
        self._is_candidate, self._find, self._load = is_candidate, find, load
        self._data_loaders = {
            r.name: r.obj for r in loader.recoverables if isinstance(r.obj, _DATA_LOADERS)
        }
        self._scans: dict[Path, list[StoredCheckpoint]] = {}
        self._failed: set[Path] = set()
        self._causes: dict[Path, str] = {}
        self._warned: set[Path] = set()
        self._suspects: list[tuple[StoredCheckpoint, Damage]] = []
        self._races = 0
        # None while it is being found.
        self.chosen: Checkpoint | None = None
        # The names of the recoverables that its loads have touched.
        self.changed: Sequence[str] = ()

    def run(self) -> Checkpoint | None:
        with reporting_changes(self):
            while chosen := self._next():
                with cleanup.setting(self, "chosen", chosen):
                    if not self._try(chosen):
                        continue
                # The same objects could read this one, so the fault was in the others' files.
                for stored, damage in self._suspects:
                    stored.record(damage)
                self._comment_on(chosen)
                return chosen
            if self._causes:
                raise _all_damaged(self._causes, self._loader.caveat)
            if self.changed:
                raise CheckpointError(
                    "The checkpoint was deleted during the load, as were all others."
                )
        self._account.of_none(self._root, self._scanned(self._root))
        return None

    def _comment_on(self, loaded: Checkpoint) -> None:
        recoverables = self._loader.recoverables
        if self._loader.purpose.trains:
            scanned = self._scans.get(self._root, ())
            divergence.warn_if_diverged(self._stored(loaded), scanned, recoverables)
        self._account.of_loaded([recoverable.obj for recoverable in recoverables])

    def scan(self, root: Path) -> list[StoredCheckpoint]:
        """What `find` lists is kept for the load, so that a folder is read once."""
        self._scans[root] = self._scan(root)
        return self._scans[root]

    def _scanned(self, root: Path) -> list[StoredCheckpoint]:
        return self._scans[root] if root in self._scans else self.scan(root)

    def load(self, loader: Loader, chosen: Checkpoint) -> None:
        loader.on_optimizer = self._loader.on_optimizer
        if not self.chosen or chosen is not self.chosen:  # A subclass has put another in its place.
            load_named(loader, chosen)
            return
        stored = self._stored(chosen)
        if stored.unixtime != chosen.meta["unixtime"]:
            raise replaced(stored.path)
        self._account.of_choice(stored, self._scans.get(self._root, ()))
        with cleanup.always(lambda: self._add_changes(loader.changed)):
            loader.load(chosen, stored)

    def _stored(self, chosen: Checkpoint) -> StoredCheckpoint:
        scanned = (s for scan in self._scans.values() for s in scan if s.path == chosen.path)
        return next(scanned, None) or self._loader.read(chosen)

    def _add_changes(self, names: Iterable[str]) -> None:
        self.changed = list(dict.fromkeys([*self.changed, *names]))

    def _next(self) -> Checkpoint | None:
        """A download that fails has changed nothing, so any rank can go on to the next alone."""
        while (chosen := self._best()) and isinstance(chosen.paramfiles, download.Files):
            try:
                chosen.paramfiles.fetch()
            except CheckpointError as error:
                if isinstance(error, BucketError):
                    raise
            # Now it is listed as damaged, or not at all, or like any other on the disk.
            self._races += 1
            if self._races > _MAX_RACES:
                raise replaced(chosen.path)
        return chosen

    def _best(self) -> Checkpoint | None:
        self._scans.clear()
        chosen = self._find(lambda c: c.path not in self._failed)
        for stored in self._scanned(self._root):
            if stored.damage and (not stored.meta or self._is_candidate(as_checkpoint(stored))):
                seen = {stored.origin / name: cause for name, cause in stored.damage.items()}
                self._causes = {**seen, **self._causes}
        if chosen and chosen.path in self._failed:  # A subclass's choice.
            raise _all_damaged(self._causes, self._loader.caveat)
        return chosen

    def _try(self, chosen: Checkpoint) -> bool:
        self._prepare(chosen)
        try:
            self._load(chosen)
        except Exception as error:
            if not self._note(chosen, error):
                self._point_to_good_one(chosen, error)
                raise
            # The other ranks may not have seen what this one has. And a data loader would keep
            # its place in the epoch of the checkpoint that failed.
            damage = _damage_in(error)
            is_recorded = damage is not None and damage.is_certain
            has_moved = self._data_loaders.keys() & self.changed
            if (is_recorded and ranks.are_several()) or has_moved:
                if is_recorded and isinstance(error, CheckpointError):
                    error.problem = f"{error.problem or error} A restart will skip it."
                raise
            return False
        return True

    def _point_to_good_one(self, chosen: Checkpoint, error: Exception) -> None:
        """Nothing falls back unasked: this one may load with one more line, and is further on."""
        scanned = [s for s in self._scans.get(self._root, ()) if not s.damage]
        flaws = [flaw for s in scanned if s.path == chosen.path for flaw in s.flaws]
        if isinstance(error, CheckpointError) and any(flaw.kind == UNLOADABLE for flaw in flaws):
            advice = f"Its save has found that {flaws[0]}."
            for good in retention.rank([s for s in scanned if not s.flaws], LATEST)[:1]:
                advice += f" The last one that loads is {good.origin}. "
                advice += explaining.way_back(good.origin)
            error.problem = f"{error.problem or error}\n{advice}"

    def _prepare(self, chosen: Checkpoint) -> None:
        if lacking := [name for name in self.changed if name not in chosen.paramfiles]:
            raise DamagedCheckpointError(
                f"{_list(self._causes)}\nThe next best checkpoint, {chosen.path}, has no file to "
                f"overwrite {lacking} with."
            )
        for path in self._causes.keys() - self._warned:
            warnings.warn(
                f"{path} is damaged: {self._causes[path]}. Its checkpoint is skipped, and stays "
                f"{'in the bucket' if is_url(path) else 'on disk'}.",
                stacklevel=6,
            )
            self._warned.add(path)

    def _note(self, chosen: Checkpoint, error: Exception) -> bool:
        """Return whether `error` is a reason to choose again."""
        is_gone = unixtime_of(chosen.path) != chosen.meta["unixtime"]
        if is_gone and self._races < _MAX_RACES:
            self._races += 1
            return True
        if damage := _damage_in(error):
            self._failed.add(chosen.path)
            self._causes[damage.path] = damage.cause
            self._suspects += [] if damage.is_certain else [(self._stored(chosen), damage)]
        return damage is not None


class JointResume(Resume):
    """On all ranks at once. Each may see other checkpoints, under another path."""

    def _next(self) -> Checkpoint | None:
        lacking: dict[int, list[str]] = {}
        while True:
            chosen, choices = self._propose()
            if len(set(choices)) == 1:
                break
            held = self._held(chosen)
            everywhere = ranks.exchange(set(held))
            common = set.intersection(*everywhere)
            left_out = {held[key] for key in held.keys() - common} - self._failed
            if not ranks.on_any(bool(left_out))[0]:
                names = [choice and choice[0] for choice in choices]
                raise CheckpointError(f"The ranks choose different checkpoints: {names}.")
            self._failed |= left_out
            for rank, keys in enumerate(everywhere):
                if missed := {choice[0] for choice in choices if choice and choice not in keys}:
                    lacking.setdefault(rank, []).extend(sorted(missed))
        if lacking:
            self._report(chosen, lacking)
        return chosen

    def _propose(self) -> tuple[Checkpoint | None, list[Any]]:
        """Return this rank's choice, and the name and time of each rank's."""
        proposal: list[Checkpoint | None] = []
        ranks.together(lambda: proposal.append(Resume._next(self)))
        (chosen,) = proposal
        choice = chosen and Identity.of(chosen.path, chosen.meta)
        answers = ranks.exchange((choice, self._causes))
        for _, causes in answers:
            self._causes = {**causes, **self._causes}
        return chosen, [choice for choice, _ in answers]

    def _held(self, chosen: Checkpoint | None) -> dict[Identity, Path]:
        return {
            Identity.of(stored.path, stored.meta): stored.path
            for stored in (self._scanned(chosen.path.parent) if chosen else ())
            if not stored.damage and stored.path not in self._failed
        }

    def _report(self, chosen: Checkpoint | None, lacking: dict[int, list[str]]) -> None:
        rank = min(lacking)
        problem = f"Rank {rank} has no whole copy of {', '.join(lacking[rank])}"
        if len(lacking) > 1:
            problem += f", and {len(lacking) - 1} more lack a checkpoint too"
        if chosen:
            warnings.warn(f"{problem}. All ranks load {chosen.path.name}.", stacklevel=6)
        elif not self._causes:
            raise CheckpointError(
                f"{problem}. There is none that all ranks have. Copy one to every node, or move "
                "them away to start anew."
            )

    def _try(self, chosen: Checkpoint) -> bool:
        positions = {name: dict(vars(obj)) for name, obj in self._data_loaders.items()}

        def load() -> None:
            self._prepare(chosen)
            self._load(chosen)
            self._add_changes(name for name in self._loader.names if name in chosen.paramfiles)

        def excuse(error: Exception) -> str | None:
            if not self._note(chosen, error):
                return None
            return "damaged" if chosen.path in self._failed else "gone"

        excuses = ranks.attempt_together(load, excuse)
        if not excuses:
            return True
        # The rank that has found the damage tells its cause with its next proposal.
        if "damaged" in excuses:
            self._failed.add(chosen.path)
        # Where another rank's hook failed, ours have run. A data loader's can be taken back.
        for name, attributes in positions.items():
            vars(self._data_loaders[name]).update(attributes)
        self.changed = [name for name in self.changed if name not in positions]
        return False


def _damage_in(error: Exception) -> Damage | None:
    return error.damage if isinstance(error, CheckpointError) else None


def _list(causes: dict[Path, str]) -> str:
    return "\n".join(f"  {path} is damaged: {cause}." for path, cause in sorted(causes.items()))


def _all_damaged(causes: dict[Path, str], caveat: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"Every checkpoint that could be loaded is damaged:\n{_list(causes)}\n"
        "Restore one from a copy, load what is whole with `only=`, or move them away to start anew."
        + caveat
    )
