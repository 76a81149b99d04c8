"""The checkpoints in a folder, with all the damage that shows without reading their data."""

import contextlib
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import AnyPath, CheckpointError, DamagedCheckpointError
from lowmem_ckpt.formats import safetensors_header, zip_reader
from lowmem_ckpt.formats.kinds import Kind, kind_of
from lowmem_ckpt.storage import urls
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.store import arrival, manifest, meta
from lowmem_ckpt.store.checkpoint import PREFIX, STAMPED, SUFFIX, StoredCheckpoint, is_stale
from lowmem_ckpt.store.damage import DamageLog

TORN = "it is missing though older checkpoints have it, so the save was probably cut off"
USUAL_NAMES = ("model", "optimizer", "brain", "counter", "dataloader-TRAIN")

_CUT = manifest.Change.CUT.value
_ATTEMPTS = 1000


@dataclass(frozen=True)
class Needs:
    """What a recipe expects of a checkpoint, by the names of its recoverables."""

    required: Collection[str] = ()
    # A user's hook may write nothing, or zeros. SpeechBrain's own and `torch.save` never do.
    never_empty: Collection[str] = ()
    # If given, damage to the files of other recoverables is no reason to skip a checkpoint.
    only: Collection[str] | None = None


def scan(
    root: Path, needs: Needs | None = None, log: DamageLog | None = None
) -> list[StoredCheckpoint]:
    """Return the checkpoints in `root`, by name.

    Without the recipe's `needs`, those are guessed by comparing the checkpoints with each other.
    """
    for _ in range(_ATTEMPTS):
        checkpoints = _read_all(root, log)
        _examine(checkpoints, needs)
        # Under a reused name, the files of one save may have met the manifest of another.
        if all(c.is_same_save() for c in checkpoints if c.damage and not c.error):
            _require_readable(checkpoints)
            return checkpoints
    raise _too_fast(root)


def scan_one(path: Path) -> StoredCheckpoint:
    """Describe one folder of files. It need not have a checkpoint's name, or any meta."""
    checkpoint, absolute = StoredCheckpoint(path), urls.absolute(path)
    neighbours = []
    if absolute.name.startswith(PREFIX):
        # They tell whether it is torn, but need not be readable.
        with contextlib.suppress(OSError):
            neighbours = _read_all(absolute.parent, None, but=absolute.name)
    _examine([checkpoint, *neighbours], None)
    if checkpoint.error:
        raise checkpoint.error
    return checkpoint


def oldest_first(checkpoints: Iterable[StoredCheckpoint]) -> list[StoredCheckpoint]:
    return sorted(checkpoints, key=lambda c: c.meta.get("unixtime", float("-inf")))


def essentials(checkpoint: StoredCheckpoint) -> set[str]:
    """The recoverables that a load would miss."""
    return {name for name in checkpoint.files if "dataloader" not in name}


def may_be_whole(checkpoint: StoredCheckpoint) -> bool:
    """It only looks torn. Under `--test_only`, recipes save without an optimizer on purpose."""
    return bool(checkpoint.files) and set(checkpoint.damage.values()) == {TORN}


def record_torn(checkpoints: Iterable[StoredCheckpoint]) -> None:
    """A torn checkpoint is known by the files of older ones, so call this before those go."""
    for checkpoint in checkpoints:
        for name, cause in list(checkpoint.damage.items()):
            # A save of plain SpeechBrain that is still going on may have got further since.
            if cause == TORN and not storage.exists(checkpoint.path / name):
                checkpoint.record_all({name: cause})


def _read_all(root: Path, log: DamageLog | None, but: str = "") -> list[StoredCheckpoint]:
    """Another process may be saving and deleting meanwhile."""

    def candidates() -> set[tuple[str, int]]:
        listed = storage.listing(root).items()
        return {
            (n, e.inode) for n, e in listed if n.startswith(PREFIX) and e.is_folder and n != but
        }

    found: dict[tuple[str, int], StoredCheckpoint] = {}
    retried: set[tuple[str, int]] = set()
    present = candidates()
    for _ in range(_ATTEMPTS):
        for key in present - found.keys():
            try:
                found[key] = StoredCheckpoint(root / key[0], log)
            except OSError as error:
                if (is_stale(error) and key not in retried) or key not in candidates():
                    retried.add(key)  # It may be in the middle of being deleted.
                else:
                    found[key] = StoredCheckpoint(root / key[0], names=())
                    found[key].note_error(error, meta.FILE_NAME)
        # Only a folder that is still there was read in one piece.
        earlier, present = present, candidates()
        if earlier == present and present <= found.keys():
            folders = (found[key] for key in sorted(present))
            return [folder for folder in folders if meta.FILE_NAME in folder.names or folder.error]
    raise _too_fast(root)


def _require_readable(checkpoints: list[StoredCheckpoint]) -> None:
    """Raise the error of one that could not be read, if an older checkpoint would hide it."""
    sound = [checkpoint for checkpoint in checkpoints if not checkpoint.damage]
    for checkpoint in checkpoints:
        error = checkpoint.error
        if error and not (is_stale(error) or any(_is_later(other, checkpoint) for other in sound)):
            raise error


def _is_later(sound: StoredCheckpoint, unreadable: StoredCheckpoint) -> bool:
    if unreadable.meta:
        return sound.meta["unixtime"] > unreadable.meta["unixtime"]
    one, other = (STAMPED.fullmatch(checkpoint.path.name) for checkpoint in (sound, unreadable))
    if one and other:
        return (one[1], int(one[2])) > (other[1], int(other[2]))
    ours, theirs = storage.status(sound.path), storage.status(unreadable.path)
    return bool(ours and theirs and ours.mtime_ns > theirs.mtime_ns)


def _too_fast(root: Path) -> CheckpointError:
    """Half a listing could send a reader back to an old checkpoint, or to none."""
    return CheckpointError(f"The checkpoints in {root} change faster than they can be listed.")


def _examine(checkpoints: list[StoredCheckpoint], known: Needs | None) -> None:
    checkpoints = oldest_first(checkpoints)
    needs = known or _guess_needs(checkpoints)
    in_older: set[str] = set()
    for checkpoint in checkpoints:
        try:
            _examine_files(checkpoint, needs)
        except OSError as error:
            checkpoint.note_error(error, meta.FILE_NAME)
        if awaited := arrival.awaited(checkpoint):
            checkpoint.may_recover = True
            checkpoint.damage.update(awaited)
        if checkpoint.meta:
            # Plain SpeechBrain writes `CKPT.yaml` first, so a kill leaves it without other files.
            if not checkpoint.manifest:
                for name in in_older.intersection(needs.required) - checkpoint.files.keys():
                    checkpoint.damage.setdefault(name + SUFFIX, TORN)
            in_older.update(checkpoint.files)
        # A load that needs none of them would pass for a resume.
        if needs.only is not None and (checkpoint.files or not checkpoint.may_recover):
            for name in list(checkpoint.damage):
                if (owner := owner_of(name)) and owner not in needs.only:
                    del checkpoint.damage[name]
    if not known:
        _acquit_changed_recipes(checkpoints)


def owner_of(name: str) -> str | None:
    """The recoverable whose file this is, if it is of no use to others."""
    first = name.partition("/")[0]
    return first.removesuffix(SUFFIX) if first.endswith(SUFFIX) else None


def _examine_files(checkpoint: StoredCheckpoint, needs: Needs) -> None:
    for name, cause in checkpoint.recorded.items():
        # A missing file is damage only to those who need it.
        if name.removesuffix(SUFFIX) in needs.required or storage.exists(checkpoint.path / name):
            checkpoint.damage.setdefault(name, cause)
    described, folder = checkpoint.described, str(checkpoint.path)
    # Hooks may have written further files.
    for name in {*described, *(name + SUFFIX for name in checkpoint.files)} - {meta.FILE_NAME}:
        never_empty = name.endswith(SUFFIX) and name[: -len(SUFFIX)] in needs.never_empty
        if found := visible_damage(f"{folder}/{name}", described.get(name), never_empty):
            checkpoint.damage.setdefault(name, found)


def visible_damage(path: AnyPath, info: manifest.FileInfo | None, never_empty: bool) -> str | None:
    """Return the cause, if a file's size, start or end shows that it is damaged."""
    # Whether one of these matters is for a load to say.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        status = storage.at(path).status(path)
        if status.kind != "file" or (info and status.size == info.size):
            return None
        if status.size == 0:
            return "it is empty" if never_empty or info else None
        with storage.open_source(path) as source:
            return _damage_at_ends(source, info, never_empty)
    return None


def _damage_at_ends(
    source: Source, info: manifest.FileInfo | None, never_empty: bool
) -> str | None:
    start, was_safetensors = source.read(0, 8), bool(info and info.header_size)
    if info and manifest.is_cut(source, info):
        return _CUT
    if never_empty and not any(start):
        return "it starts with zeros"
    if start.startswith(zip_reader.MAGIC) or (never_empty and zip_reader.MAGIC.startswith(start)):
        return None if zip_reader.has_end(source) else _CUT
    if source.size <= len(start):
        return _CUT if was_safetensors else None
    if kind_of(source, never_empty or was_safetensors) is Kind.SAFETENSORS:
        try:
            safetensors_header.parse(safetensors_header.read_unparsed(source), source.size)
        except DamagedCheckpointError as error:
            return str(error)
    return None


def _guess_needs(checkpoints: list[StoredCheckpoint]) -> Needs:
    required = {name for checkpoint in checkpoints for name in essentials(checkpoint)}
    # The older checkpoints that showed the latest to be torn may have gone since.
    required.update(n.removesuffix(SUFFIX) for c in checkpoints[-1:] for n in c.recorded)
    never_empty = set(USUAL_NAMES)
    # A manifest tells what is cut short, so nothing need be downloaded.
    for checkpoint in (c for c in checkpoints if not (c.manifest and urls.is_url(c.path))):
        for name in checkpoint.files.keys() - never_empty:
            with contextlib.suppress(OSError):
                if checkpoint.entry(name).holds_tensors():
                    never_empty.add(name)
    return Needs(required, never_empty)


def _acquit_changed_recipes(checkpoints: list[StoredCheckpoint]) -> None:
    """If saves in a row have the same files, the recipe has dropped what they lack."""

    def only_looks_torn(checkpoint: StoredCheckpoint) -> bool:
        return all(c == TORN and n not in checkpoint.recorded for n, c in checkpoint.damage.items())

    for first, second in itertools.pairwise(filter(only_looks_torn, checkpoints)):
        if essentials(first) and essentials(first) == essentials(second):
            first.damage.clear()
            second.damage.clear()
