"""Resumes from the best checkpoint that turns out to be whole."""

import warnings
from collections.abc import Callable
from pathlib import Path

from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.utils.checkpoints import Checkpoint

from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError, Finding, finding_of
from lowmem_ckpt.recipe import ranks
from lowmem_ckpt.recipe.load import Loader
from lowmem_ckpt.store import listing

# A trainer would have to outrun this reader so many times in a row.
_MAX_RACES = 100
_DATA_LOADERS = (SaveableDataLoader, LoopedLoader)


def recover(
    loader: Loader,
    choose: Callable[[set[Path]], tuple[Checkpoint | None, dict[Path, str]]],
    load: Callable[[Checkpoint], None],
) -> Checkpoint | None:
    """Load what `choose` picks, until that works.

    `choose` is given the checkpoints to leave out. It returns the best of the rest, and the cause
    for each damaged file of a checkpoint that it would have considered.
    `load` adds to `loader.changed`.
    """
    changed = loader.changed
    data_loaders = {r.name for r in loader.recoverables if isinstance(r.obj, _DATA_LOADERS)}
    failed: set[Path] = set()
    causes: dict[Path, str] = {}
    warned: set[Path] = set()
    suspects: list[tuple[Path, Finding]] = []
    races = 0
    while True:
        chosen, seen = choose(failed)
        causes = {**seen, **causes}
        if chosen is None:
            if causes:
                raise _all_damaged(causes)
            if changed:
                raise CheckpointError(
                    "The checkpoint was deleted during the load, as were all others."
                )
            return None
        if chosen.path in failed:  # A subclass's choice.
            raise _all_damaged(causes)
        if lacking := [name for name in changed if name not in chosen.paramfiles]:
            raise DamagedCheckpointError(
                f"{_list(causes)}\nThe next best checkpoint, {chosen.path}, has no file to "
                f"overwrite {lacking} with."
            )
        for path in causes.keys() - warned:
            warnings.warn(
                f"{path} is damaged: {causes[path]}. Its checkpoint is skipped, and stays on disk.",
                stacklevel=3,
            )
            warned.add(path)
        try:
            load(chosen)
        except Exception as error:
            finding = finding_of(error)
            is_gone = listing.unixtime_of(chosen.path) != chosen.meta["unixtime"]
            if is_gone and races < _MAX_RACES:
                races += 1
            elif finding:
                failed.add(chosen.path)
                causes[Path(finding.path)] = finding.cause
                suspects += [] if finding.is_certain else [(chosen.path, finding)]
            else:
                raise
            # Ranks use no collective, so the others may not have seen what this one has. And a
            # data loader would keep its place in the epoch of the checkpoint that failed.
            is_recorded = finding is not None and finding.is_certain
            if (is_recorded and ranks.are_several()) or data_loaders.intersection(changed):
                if is_recorded:
                    error.args = (f"{error.args[0].splitlines()[0]} A restart will skip it.",)
                raise
        else:
            # The same objects could read this one, so the fault was in the others' files.
            for folder, finding in suspects:
                loader.record(folder, finding)
            return chosen


def _list(causes: dict[Path, str]) -> str:
    return "\n".join(f"  {path} is damaged: {cause}." for path, cause in sorted(causes.items()))


def _all_damaged(causes: dict[Path, str]) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"Every checkpoint that could be loaded is damaged:\n{_list(causes)}\n"
        "Restore one from a copy, load what is whole with `only=`, or move them away to start anew."
    )
