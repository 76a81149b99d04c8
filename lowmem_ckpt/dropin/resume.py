"""Resumes from the best checkpoint that turns out to be whole."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt.dropin import agreement, ranks
from lowmem_ckpt.dropin.load import Loader
from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError, Finding, finding_of
from lowmem_ckpt.store import checkpoint, publishing

Choose = Callable[[set[Path]], tuple[Checkpoint | None, dict[Path, str]]]

# A trainer would have to outrun this reader so many times in a row.
_MAX_RACES = 100
_DATA_LOADERS = (SaveableDataLoader, LoopedLoader)


def recover(
    loader: Loader, choose: Choose, load: Callable[[Checkpoint], None]
) -> Checkpoint | None:
    """Load what `choose` picks, until that works.

    `choose` is given the checkpoints to leave out. It returns the best of the rest, and the cause
    for each damaged file of a checkpoint that it would have considered.
    `load` adds to `loader.changed`.
    """
    is_joint = agreement.is_on(recoverable.obj for recoverable in loader.recoverables)
    return (_JointRecovery if is_joint else _Recovery)(loader, choose, load).run()


class _Recovery:
    """On one rank, which knows nothing of the others."""

    def __init__(self, loader: Loader, choose: Choose, load: Callable[[Checkpoint], None]) -> None:
        self._loader, self._choose, self._load = loader, choose, load
        self._data_loaders = {
            r.name: r.obj for r in loader.recoverables if isinstance(r.obj, _DATA_LOADERS)
        }
        self._failed: set[Path] = set()
        self._causes: dict[Path, str] = {}
        self._warned: set[Path] = set()
        self._suspects: list[tuple[Path, Finding]] = []
        self._races = 0

    def run(self) -> Checkpoint | None:
        while chosen := self._next():
            if self._try(chosen):
                # The same objects could read this one, so the fault was in the others' files.
                for folder, finding in self._suspects:
                    self._loader.record(folder, finding)
                return chosen
        if self._causes:
            raise _all_damaged(self._causes)
        if self._loader.changed:
            raise CheckpointError("The checkpoint was deleted during the load, as were all others.")
        return None

    def _next(self) -> Checkpoint | None:
        chosen, seen = self._choose(self._failed)
        self._causes = {**seen, **self._causes}
        if chosen and chosen.path in self._failed:  # A subclass's choice.
            raise _all_damaged(self._causes)
        return chosen

    def _try(self, chosen: Checkpoint) -> bool:
        self._prepare(chosen)
        try:
            self._load(chosen)
        except Exception as error:
            if not self._note(chosen, error):
                raise
            # The other ranks may not have seen what this one has. And a data loader would keep
            # its place in the epoch of the checkpoint that failed.
            finding = finding_of(error)
            is_recorded = finding is not None and finding.is_certain
            has_moved = self._data_loaders.keys() & self._loader.changed
            if (is_recorded and ranks.are_several()) or has_moved:
                if is_recorded:
                    error.args = (f"{error.args[0].splitlines()[0]} A restart will skip it.",)
                raise
            return False
        return True

    def _prepare(self, chosen: Checkpoint) -> None:
        if lacking := [name for name in self._loader.changed if name not in chosen.paramfiles]:
            raise DamagedCheckpointError(
                f"{_list(self._causes)}\nThe next best checkpoint, {chosen.path}, has no file to "
                f"overwrite {lacking} with."
            )
        for path in self._causes.keys() - self._warned:
            warnings.warn(
                f"{path} is damaged: {self._causes[path]}. Its checkpoint is skipped, and stays "
                "on disk.",
                stacklevel=7,
            )
            self._warned.add(path)

    def _note(self, chosen: Checkpoint, error: Exception) -> bool:
        """Return whether `error` is a reason to choose again."""
        is_gone = checkpoint.unixtime_of(chosen.path) != chosen.meta["unixtime"]
        if is_gone and self._races < _MAX_RACES:
            self._races += 1
            return True
        if finding := finding_of(error):
            self._failed.add(chosen.path)
            self._causes[Path(finding.path)] = finding.cause
            self._suspects += [] if finding.is_certain else [(chosen.path, finding)]
        return finding is not None


class _JointRecovery(_Recovery):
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
        ranks.together(lambda: proposal.append(_Recovery._next(self)))
        (chosen,) = proposal
        choice = chosen and _identity(chosen.path, chosen.meta)
        answers = ranks.exchange((choice, self._causes))
        for _, causes in answers:
            self._causes = {**causes, **self._causes}
        return chosen, [choice for choice, _ in answers]

    def _held(self, chosen: Checkpoint | None) -> dict[tuple[str, float], Path]:
        folders = self._loader.scan(chosen.path.parent) if chosen else []
        return {
            _identity(folder.path, folder.meta): folder.path
            for folder in folders
            if folder.meta and not folder.damage and folder.path not in self._failed
        }

    def _report(self, chosen: Checkpoint | None, lacking: dict[int, list[str]]) -> None:
        rank = min(lacking)
        problem = f"Rank {rank} has no whole copy of {', '.join(lacking[rank])}"
        if len(lacking) > 1:
            problem += f", and {len(lacking) - 1} more lack a checkpoint too"
        if chosen:
            warnings.warn(f"{problem}. All ranks load {chosen.path.name}.", stacklevel=7)
        elif not self._causes:
            raise CheckpointError(
                f"{problem}. There is none that all ranks have. Copy one to every node, or move "
                "them away to start anew."
            )

    def _try(self, chosen: Checkpoint) -> bool:
        positions = {name: dict(vars(obj)) for name, obj in self._data_loaders.items()}
        changed = self._loader.changed

        def load() -> None:
            self._prepare(chosen)
            self._load(chosen)
            loaded.extend(name for name in self._loader.names if name in chosen.paramfiles)

        def excuse(error: Exception) -> str | None:
            if not self._note(chosen, error):
                return None
            return "damaged" if chosen.path in self._failed else "gone"

        loaded: list[str] = []
        try:
            excuses = agreement.attempt(load, excuse)
        except BaseException:
            changed += [name for name in loaded if name not in changed]
            raise
        if not excuses:
            return True
        # The rank that has found the damage tells its cause with its next proposal.
        if "damaged" in excuses:
            self._failed.add(chosen.path)
        # Where another rank's hook failed, ours have run. A data loader's can be taken back.
        for name, attributes in positions.items():
            vars(self._data_loaders[name]).update(attributes)
        changed[:] = [name for name in dict.fromkeys([*changed, *loaded]) if name not in positions]
        return False


def _identity(path: Path, meta: Mapping[str, Any]) -> tuple[str, float]:
    """The same on each node, even if one has moved its copy aside to reuse the name."""
    return publishing.original_name(path.name), meta["unixtime"]


def _list(causes: dict[Path, str]) -> str:
    return "\n".join(f"  {path} is damaged: {cause}." for path, cause in sorted(causes.items()))


def _all_damaged(causes: dict[Path, str]) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"Every checkpoint that could be loaded is damaged:\n{_list(causes)}\n"
        "Restore one from a copy, load what is whole with `only=`, or move them away to start anew."
    )
