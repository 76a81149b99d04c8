"""From the paths and keys that a user types to checkpoints. Nothing here imports torch."""

import contextlib
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError, UsageError, damaged
from lowmem_ckpt.formats.kinds import is_sharded_folder
from lowmem_ckpt.storage.interface import Listed
from lowmem_ckpt.storage.urls import absolute
from lowmem_ckpt.store import health, meta
from lowmem_ckpt.store.checkpoint import PREFIX, Entry, StoredCheckpoint, files_of
from lowmem_ckpt.store.flaws import non_finite
from lowmem_ckpt.store.retention import LATEST, Order, is_average, rank

logger = logging.getLogger(__name__)

# A hint must stay cheap in a folder that holds a corpus.
_MAX_SUBFOLDERS = 100


def is_one_file(path: Path) -> bool:
    """A folder of shards counts as one. This raises if there is nothing at `path`."""
    if not storage.exists(path):
        raise UsageError(f"{path} does not exist.")
    return not storage.is_folder(path) or is_sharded_folder(path)


def is_one_checkpoint(path: Path) -> bool:
    """A folder with a recoverable's file counts too, such as an export or a pretrained model."""
    names = storage.listing(path)
    has_checkpoints = any(name.startswith(f"{PREFIX}+") for name in names)
    return meta.FILE_NAME in names or (not has_checkpoints and bool(files_of(path, names)))


def checkpoints_in(path: Path, may_be_empty: bool = False) -> list[StoredCheckpoint]:
    """Return them with the oldest first."""
    if is_one_file(path):
        raise UsageError(f"{path} is a file. Name the folder that holds the checkpoints.")
    if storage.exists(path / meta.FILE_NAME):
        raise UsageError(f"{path} is one checkpoint. Name the folder that holds it.")
    checkpoints = health.oldest_first(health.scan(path))
    if not (checkpoints or may_be_empty):
        raise UsageError(none_in(path))
    return checkpoints


def entries_at(path: Path) -> tuple[StoredCheckpoint, dict[str, Entry]]:
    """Return a checkpoint with its entries by name. One file has no meta, and goes by its stem."""
    if is_one_file(path):
        return StoredCheckpoint(path.parent, names=()), {path.stem: Entry.at(path)}
    if not is_one_checkpoint(path):
        raise UsageError(none_in(path))
    stored = health.scan_one(path)
    return stored, {name: stored.entry(name) for name in sorted(stored.files)}


def require_one(path: Path) -> None:
    """Raise unless it is one checkpoint, or one file."""
    if not (is_one_file(path) or is_one_checkpoint(path)):
        raise UsageError(none_in(path))


def none_at(path: Path) -> str:
    return f"{path} is no checkpoint. {why_none(path) or ''}".rstrip()


def none_in(path: Path) -> str:
    return f"{path} holds no checkpoints. {why_none(path) or ''}".rstrip()


def why_none(path: Path) -> str | None:
    """Return the likely cause of a folder listing no checkpoint, with the remedy. Never raise."""
    names = _listing(path)
    if meta.FILE_NAME in names:
        return f"It is itself a checkpoint. Use the folder that holds it, {absolute(path).parent}."
    inner = _subfolders(path, names)
    for folder, content in inner.items():
        if meta.FILE_NAME in content and not folder.name.startswith(PREFIX):
            name = f"{PREFIX}+{re.sub(f'(?i)^{PREFIX}[+_-]', '', folder.name)}"
            return (
                f"{folder} is a checkpoint, but is passed over because its name does not start "
                f"with {PREFIX}. Rename it to {name}."
            )
    if below := [folder for folder, content in inner.items() if has_checkpoint(folder, content)]:
        if len(below) == 1:
            return f"There are checkpoints one level down, in {below[0]}. Use that folder."
        return (
            f"There are checkpoints one level down, in {below[0]} and {len(below) - 1} more. Use "
            "one of those folders."
        )
    for folder, content in {path: names, **inner}.items():
        # A Pretrainer collects its files as links, often in this very folder.
        if files := files_of(folder, sorted(n for n in content if not content[n].is_link)):
            return (
                f"{folder} has {min(files.values()).name} but no {meta.FILE_NAME}, so it is no "
                f"checkpoint. Copy the whole {PREFIX}+… folder, or load weights alone with a "
                "Pretrainer."
            )
    return None


def _listing(folder: Path) -> dict[str, Listed]:
    with contextlib.suppress(CheckpointError, OSError, ValueError):
        return storage.listing(folder)
    return {}


def _subfolders(path: Path, names: Mapping[str, Listed]) -> dict[Path, dict[str, Listed]]:
    """The first few, with their content. What a killed save has left is hidden."""
    visible = sorted(name for name in names if names[name].is_folder and name[0] != ".")
    return {path / name: _listing(path / name) for name in visible[:_MAX_SUBFOLDERS]}


def has_checkpoint(folder: Path, names: Mapping[str, Listed]) -> bool:
    candidates = (name for name in names if name.startswith(PREFIX) and names[name].is_folder)
    return any(meta.FILE_NAME in _listing(folder / name) for name in candidates)


def folder_of_run(path: Path) -> Path | None:
    """Return `path` if it holds checkpoints, or else its only subfolder that does, as `save`."""
    names = _listing(path)
    if meta.FILE_NAME in names:
        return None
    if has_checkpoint(path, names):
        return path
    if files_of(path, names):
        return None
    below = [f for f, content in _subfolders(path, names).items() if has_checkpoint(f, content)]
    return below[0] if len(below) == 1 else None


def best_in(folder: Path, order: Order) -> StoredCheckpoint:
    """Return the one that a load by this order takes."""
    ranked = best_first(checkpoints_in(folder), order)
    if not ranked:
        key = "" if order is LATEST else f' with "{order.by}"'
        raise CheckpointError(f"Every checkpoint{key} in {folder} is damaged.")
    return ranked[0]


def require_known(names: Sequence[str], known: Collection[str], where: object) -> None:
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f'There is no "{unknown[0]}" in {where}, only {", ".join(sorted(known))}.')


def require_key(checkpoints: Sequence[StoredCheckpoint], order: Order) -> None:
    readable = [checkpoint for checkpoint in checkpoints if checkpoint.meta]
    if readable and not any(map(order.applies_to, readable)):
        keys = sorted({str(key) for checkpoint in readable for key in checkpoint.meta})
        raise UsageError(
            f'No checkpoint has "{order.by}" in its meta. They have {", ".join(keys)}.'
        )


def best_first(checkpoints: Sequence[StoredCheckpoint], order: Order) -> list[StoredCheckpoint]:
    """Rank those that are not damaged, and have the key."""
    require_key(checkpoints, order)
    try:
        return rank([c for c in checkpoints if c.meta and not c.damage], order, lambda c: c.flaws)
    except TypeError:
        raise UsageError(f'The values of "{order.by}" cannot be compared.') from None


def passed_over(
    checkpoints: Sequence[StoredCheckpoint],
) -> tuple[StoredCheckpoint, set[str]] | None:
    """Return a later checkpoint than a resume takes, if only some recoverables are damaged in it.

    A load that does without those would take it.
    """
    for checkpoint in rank([c for c in checkpoints if c.meta], LATEST):
        owners = set(map(health.owner_of, checkpoint.damage))
        if None not in owners and health.essentials(checkpoint) - owners:
            return (checkpoint, set(filter(None, owners))) if owners else None
    return None


def fuller_than(
    taken: StoredCheckpoint, checkpoints: Sequence[StoredCheckpoint]
) -> tuple[StoredCheckpoint, set[str]] | None:
    """Return the next checkpoint with files that are missing or empty in a plain SpeechBrain save.

    To a recipe that needs those, the save was cut off. To any other, it is whole.
    """

    def filled(checkpoint: StoredCheckpoint) -> set[str]:
        return {n for n in health.essentials(checkpoint) if storage.size_of(checkpoint.files[n])}

    if taken.manifest:
        return None
    present = filled(taken)
    for other in best_first(checkpoints, LATEST):
        if health.essentials(other) - present and (lacking := filled(other) - present):
            return other, lacking
    return None


def to_average(paths: Sequence[Path], order: Order, count: int | None) -> list[StoredCheckpoint]:
    """Take the `count` best of what `paths` hold or, without a count, those that they name."""
    candidates = [checkpoint for path in paths for checkpoint in _candidates(path, count)]
    # A link such as `CKPT+best` must not count twice.
    by_folder: dict[Path, StoredCheckpoint] = {}
    for checkpoint in sorted(candidates, key=lambda c: storage.is_link(c.path)):
        by_folder.setdefault(storage.resolve(checkpoint.path), checkpoint)
    distinct = [checkpoint for checkpoint in candidates if checkpoint in by_folder.values()]
    for checkpoint in distinct:
        if health.may_be_whole(checkpoint) and not count:
            checkpoint.damage = {}  # Whoever names it wants the files that it has.
    damage = [(c.path, name, cause) for c in distinct for name, cause in c.damage.items()]
    # A loss that is NaN comes from weights that would spoil the mean.
    chosen = list(filter(order.has_rank, best_first(distinct, order))) if count else distinct
    spoilt = [checkpoint for checkpoint in chosen if non_finite(checkpoint.flaws)]
    if count and len(spoilt) < len(chosen):
        chosen = [checkpoint for checkpoint in chosen if checkpoint not in spoilt]
    if damage and not (count and chosen):
        folder, name, cause = damage[0]
        raise damaged(folder / name, cause)
    if not chosen:
        raise UsageError("There is no checkpoint to choose from.")
    for finding in damage:
        logger.warning("%s is left out: %s is damaged: %s.", *finding)
    for checkpoint in spoilt:
        if checkpoint in chosen[:count] or checkpoint not in chosen:
            outcome = "It spoils the average" if checkpoint in chosen else "It is left out"
            logger.warning("%s/%s. %s.", checkpoint.path, non_finite(checkpoint.flaws)[0], outcome)
    if count and len(chosen) < count:
        logger.warning("%d checkpoints were asked for, and there are only %d.", count, len(chosen))
    return chosen[:count]


def _candidates(path: Path, count: int | None) -> list[StoredCheckpoint]:
    if is_one_file(path):
        raise UsageError(f"{path} is one file. Name checkpoints, and their recoverable in --only.")
    if is_one_checkpoint(path):
        return [health.scan_one(path)]
    checkpoints = checkpoints_in(path := folder_of_run(path) or path)
    if not count:
        raise UsageError(f"Choose among the checkpoints in {path} with --latest N or --best N.")
    return [checkpoint for checkpoint in checkpoints if not is_average(checkpoint)]
