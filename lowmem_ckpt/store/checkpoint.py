"""A checkpoint as it is stored, and its entries. Every reader gets at data through these."""

import contextlib
import dataclasses
import errno
import functools
import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowmem_ckpt import cleanup, storage
from lowmem_ckpt.errors import AnyPath, CheckpointError, Damage, damaged, replaced
from lowmem_ckpt.formats.kinds import is_sharded_folder, kind_of
from lowmem_ckpt.storage.interface import Source, Status
from lowmem_ckpt.storage.urls import is_url, path_of
from lowmem_ckpt.store import damage, manifest, meta
from lowmem_ckpt.store.flaws import Flaw
from lowmem_ckpt.store.manifest import Change, FileInfo, Manifest
from lowmem_ckpt.streaming.options import StreamOptions

if TYPE_CHECKING:
    from lowmem_ckpt.formats.tensor_file import TensorFile

logger = logging.getLogger(__name__)

PREFIX = "CKPT"
SUFFIX = ".ckpt"
# Beside `<name>.ckpt`, for what `frozen="skip"` keeps of an adapted model besides its adapters.
REST_SUFFIX = ".rest"
# What `Brain` adds, to resume exactly.
RECORD_NAME = "RESUME.pt"
# The name of a checkpoint that was given none.
STAMPED = re.compile(rf"{PREFIX}\+(\d{{4}}-\d\d-\d\d\+\d\d-\d\d-\d\d)\+(\d+)")

STALE = (
    "it is listed but is not there, so another machine has deleted it and this mount's cache is "
    "stale (try again when that has expired)"
)


class StoredCheckpoint:
    """What a folder holds. Its meta, its manifest and its notes of damage are each read once.

    The folder need not be a checkpoint. Then it has no meta, and nothing is noted in it.
    """

    def __init__(
        self, path: Path, log: damage.DamageLog | None = None, names: Collection[str] | None = None
    ) -> None:
        """Given the `names` that matter, the folder is not listed."""
        self.path = path
        # Where it is, which for a mirrored one is not yet its path.
        self.origin = path
        self.names = frozenset(storage.listing(path)) if names is None else names
        # By the name of the recoverable.
        self.files: MutableMapping[str, Path] = files_of(path, sorted(self.names))
        # Empty if it cannot be read.
        self.meta: dict[str, Any] = {}
        self.manifest: Manifest | None = None
        # The cause, by the name of the file. `store.health` adds what shows without reading data.
        self.damage: dict[str, str] = {}
        # What earlier readers have noted.
        self.recorded: dict[str, str] = {}
        # Its damage may pass by itself, so it is not noted, and no reason to delete it.
        self.may_recover = False
        # What has kept it from being read.
        self.error: OSError | None = None
        self._log = log or damage.DamageLog()
        self._meta_status: Status | None = None
        self._meta_change = Change.NONE
        if meta.FILE_NAME in self.names:
            self._read_description()
        else:
            self._read_manifest()
        self.unixtime: float | None = self.meta.get("unixtime")

    def _read_description(self) -> None:
        # The meta first. If a save replaces the folder after that, `is_same_save` tells.
        with storage.open_source(f"{self.path}/{meta.FILE_NAME}") as source:
            self._meta_status = source.status
            data = bytes(source.read(0, source.size))
            self._read_manifest()
            info = self.described.get(meta.FILE_NAME)
            self._meta_change = manifest.compare(source, info)
            try:
                self.meta = meta.decode(data)
                # What is left may well parse, with a wrong number at its end.
                if meta.is_cut(data, manifest.could_be_start(source, info) if info else None):
                    self.meta = {}
                    raise meta.UnreadableMetaError(meta.CUT)
            except meta.UnreadableMetaError as error:
                self.damage[meta.FILE_NAME] = str(error)
        self.recorded = self._log.read(self.path, damage.FILE_NAME in self.names)

    def _read_manifest(self) -> None:
        if manifest.FILE_NAME in self.names:
            with contextlib.suppress(FileNotFoundError):
                data = storage.read(f"{self.path}/{manifest.FILE_NAME}")
                self.manifest = manifest.decode(data, is_ours=meta.FILE_NAME in self.names)

    @property
    def described(self) -> Mapping[str, FileInfo]:
        """What the manifest says of each file."""
        return self.manifest.files if self.manifest else {}

    @functools.cached_property
    def flaws(self) -> list[Flaw]:
        """What its save has found, but for files that a user has repaired or removed since."""
        return (
            [f for f in self.manifest.flaws if self._is_as_saved(f.file)] if self.manifest else []
        )

    def _is_as_saved(self, name: str) -> bool:
        if name not in self.described:  # A folder of shards.
            return any(inner.startswith(f"{name}/") for inner in self.described)
        with (
            contextlib.suppress(CheckpointError, OSError),
            storage.open_source(self.path / name) as source,
        ):
            return manifest.compare(source, self.described[name]) is not Change.EDITED
        return True

    def entry(self, name: str) -> "Entry":
        return Entry(self, self.files[name])

    def note_error(self, error: OSError, name: str) -> None:
        self.error, self.may_recover = error, True
        self.damage[name] = STALE if is_stale(error) else f"it cannot be read ({error.strerror})"

    def unixtime_now(self) -> float | None:
        """The time of the save that has this name now. None if there is none."""
        with contextlib.suppress(OSError):
            if storage.status(self.path / meta.FILE_NAME) == self._meta_status:
                return self.unixtime
        return unixtime_of(self.path)

    def is_same_save(self) -> bool:
        """A trainer may have deleted it since, or saved another under its name."""
        return self.unixtime_now() == self.unixtime

    def require_same_save(self) -> None:
        if not self.is_same_save():
            raise replaced(self.path)

    def require_known_format(self) -> None:
        version = self.manifest.version if self.manifest else 1
        if version > manifest.FORMAT_VERSION:
            raise CheckpointError(
                f"{self.path} is in format version {version}, and this release of lowmem_ckpt "
                f"reads up to version {manifest.FORMAT_VERSION}. Upgrade it."
            )

    def check_meta(self, verify: bool) -> None:
        """Raise if `CKPT.yaml` is damaged, and warn if it was edited."""
        path = self.path / meta.FILE_NAME
        if meta.FILE_NAME in self.names and not self.meta:
            raise damaged(path, self.damage[meta.FILE_NAME])
        if verify and self._meta_change is not Change.NONE:
            self.report(path, self._meta_change)

    def report(self, path: AnyPath, change: Change) -> None:
        """Raise for a change that is damage, and warn of an edit."""
        self.require_same_save()
        if change.value:
            raise damaged(path, change.value)
        logger.warning(
            "%s was edited or replaced after it was saved. It is loaded as it is. If nobody has "
            "edited it, a copy has damaged it.",
            path,
        )

    def record(self, found: Damage) -> None:
        """Note damage to one of its files, so that a resume skips it and `list` shows it."""
        if found.path.is_relative_to(self.path):
            self.record_all({found.path.relative_to(self.path).as_posix(): found.cause})

    def record_all(self, causes: Mapping[str, str]) -> None:
        self.damage.update(causes)
        new = {name: cause for name, cause in causes.items() if name not in self.recorded}
        if new and meta.FILE_NAME in self.names and not self.may_recover and self.is_same_save():
            self._log.add(self.path, new)
            self.recorded.update(new)

    def record_passed(self, names: Collection[str]) -> None:
        """Lift the notes on files that have passed their checksums."""
        if self.recorded or {damage.FILE_NAME, meta.FILE_NAME}.issubset(self.names):
            self._log.clear(self.path, names)
            self.recorded = self._log.read(self.path, has_file=True)


class Entry:
    """What was saved for one recoverable: a file with its rest, or a folder.

    Opening it makes the checks that all readers share, and damage that its reads meet is recorded.
    """

    def __init__(self, checkpoint: StoredCheckpoint, place: Path, path: Any = None) -> None:
        """`place` is in the checkpoint's folder. `path` is the caller's name for it."""
        self.checkpoint = checkpoint
        self.path = place if path is None or is_url(path) else path
        self.is_edited = False
        # Set by a reader that can do without the rest.
        self.may_lack_rest = False
        self._place = place
        self._name = place.relative_to(checkpoint.path).as_posix()
        self.info = checkpoint.described.get(self._name)

    @classmethod
    def at(cls, path: Any, known: StoredCheckpoint | None = None) -> "Entry":
        """Return the entry for any path. It may lie in a checkpoint, or be a link into one."""
        place = path_of(path)
        if known and place.parent == known.path:
            return cls(known, place, path)
        entry = cls(around(place), place, path)
        # A Pretrainer collects files as links.
        if not (entry.info or entry.rest) and storage.is_link(place):
            place = storage.resolve(place)
            return cls(around(place), place, path)
        return entry

    @property
    def rest(self) -> "Entry | None":
        path = rest_of(self._place)
        return Entry(self.checkpoint, path) if path and path.name in self.checkpoint.names else None

    @property
    def flaws(self) -> list[Flaw]:
        return [flaw for flaw in self.checkpoint.flaws if flaw.file == self._name]

    @property
    def parts(self) -> list["Entry"]:
        return [self, *filter(None, [self.rest])]

    @property
    def missing_rest(self) -> Path | None:
        path = rest_of(self._place)
        return path if path and path.name in self.checkpoint.described and not self.rest else None

    def holds_tensors(self, if_blank: bool = False) -> bool:
        """Whether `open` is the way to read it. A hook may have written anything.

        With `if_blank`, weights whose start is lost are not passed over as a file of another kind.
        """
        if (self.info and self.info.was_streamed) or Path(self.path).suffix == ".safetensors":
            return True
        if not storage.is_file(self.path):
            return is_sharded_folder(self.path)
        with storage.open_source(self.path) as source:
            is_as_saved = self.info and self.info.size == source.size
            if if_blank and not (is_as_saved or any(source.read(0, 64))):
                return True
            return kind_of(source).holds_tensors

    def open(self, options: StreamOptions) -> "TensorFile":
        """Read the index of a file of tensors, or of a folder of shards."""
        from lowmem_ckpt.formats.tensor_file import TensorFile

        self._require_readable()
        file = TensorFile(self.path, options, self.record)
        with cleanup.on_failure(file.close):
            self._compare(file.source, options)
        return file

    def open_bytes(self, options: StreamOptions) -> Source | None:
        """Open a file of any format, for other code to read. Return None for what is no file."""
        self._require_readable()
        if not storage.is_file(self.path):
            return None
        source = storage.open_source(self.path)
        with cleanup.on_failure(source.close):
            self._compare(source, options)
        return source

    def check(self, options: StreamOptions) -> None:
        """Make the checks of `open_bytes`, for a reader that takes a path."""
        if source := self.open_bytes(options):
            source.close()

    def inner_files(self) -> list["Entry"]:
        """The files that the manifest lists inside this folder."""
        names = (name for name in self.checkpoint.described if name.startswith(f"{self._name}/"))
        return [Entry(self.checkpoint, self.checkpoint.path / name) for name in names]

    def _require_readable(self) -> None:
        self.checkpoint.require_known_format()
        if self.missing_rest and not self.may_lack_rest:
            self.checkpoint.require_same_save()
            raise CheckpointError(
                f'{self.missing_rest} is missing, with the buffers of "{self._place.stem}". Put it '
                "back, or load the adapters alone with a Pretrainer."
            )

    def _compare(self, source: Source | None, options: StreamOptions) -> None:
        if source and options.verify and not self.is_edited:
            change = manifest.compare(source, self.info)
            if change.value:
                self.checkpoint.record(Damage(self._place, change.value))
            if change is not Change.NONE:
                self.checkpoint.report(self.path, change)
                self.is_edited = True

    def record(self, found: Damage) -> None:
        """Note damage in the checkpoint, unless the reader may have been given the wrong file."""
        infos = [entry.info for entry in (self, *self.inner_files()) if entry.info]
        is_ours = any(info.was_streamed or info.partial for info in infos)
        # Without a manifest, only its name shows that a file is a part of the save.
        is_saved = infos or (not self.checkpoint.manifest and self._place.suffix == SUFFIX)
        if is_ours or (is_saved and found.is_in_data):
            place = self._place / os.path.relpath(found.path, self.path)
            self.checkpoint.record(dataclasses.replace(found, path=place))


def is_stale(error: OSError) -> bool:
    """Whether this is what opening a name gives after it has gone."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def files_of(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Return the files of recoverables among `names`."""
    return {name[: -len(SUFFIX)]: folder / name for name in names if name[1:].endswith(SUFFIX)}


def unixtime_of(folder: Path) -> float | None:
    """Tells a checkpoint from a later one of the same name. None if there is none."""
    with contextlib.suppress(OSError, meta.UnreadableMetaError):
        return meta.decode(storage.read(folder / meta.FILE_NAME))["unixtime"]
    return None


def rest_of(path: Path) -> Path | None:
    return path.with_suffix(REST_SUFFIX) if path.suffix == SUFFIX else None


def around(path: Path) -> StoredCheckpoint:
    """Read the folder of one file. It may be huge, or closed to this user, so it is not listed."""
    folder = path.parent
    wanted = {meta.FILE_NAME, manifest.FILE_NAME, damage.FILE_NAME}
    wanted |= {path.name, (rest_of(path) or path).name}
    with contextlib.suppress(OSError):
        return as_far_as_readable(folder, [n for n in wanted if storage.exists(folder / n)])
    return StoredCheckpoint(folder, names=())


def as_far_as_readable(folder: Path, names: Collection[str]) -> StoredCheckpoint:
    """For a reader of weights, which can do without a meta or a manifest that it may not open."""
    with contextlib.suppress(OSError):
        return StoredCheckpoint(folder, names=names)
    with contextlib.suppress(OSError):
        return StoredCheckpoint(folder, names=set(names) - {meta.FILE_NAME})
    return StoredCheckpoint(folder, names=set(names) - {meta.FILE_NAME, manifest.FILE_NAME})
