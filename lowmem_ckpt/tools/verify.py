"""Reads files to their end, and says what is wrong with each."""

import enum
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from lowmem_ckpt import storage
from lowmem_ckpt.errors import AnyPath, CheckpointError, DamagedCheckpointError
from lowmem_ckpt.formats.kinds import Kind, is_sharded_folder, kind_of
from lowmem_ckpt.storage.interface import Source
from lowmem_ckpt.store import damage, flaws, health, manifest
from lowmem_ckpt.store.checkpoint import (
    SUFFIX,
    Entry,
    StoredCheckpoint,
    around,
)
from lowmem_ckpt.store.manifest import FileInfo
from lowmem_ckpt.streaming.options import StreamOptions, parse_size, thread_count
from lowmem_ckpt.threads import in_parallel
from lowmem_ckpt.tools import choosing

logger = logging.getLogger(__name__)

_READING = StreamOptions(parse_size("16MiB"))
_RANGE = parse_size("32MiB")


class Condition(str, enum.Enum):
    """What is known of a file, from best to worst."""

    OK = "ok"
    # It was read, but there is no checksum to compare it with.
    UNCHECKED = "unchecked"
    EDITED = "edited"
    # These three are findings, but no reason to skip or delete the checkpoint.
    ALTERED = "altered"
    MISSING = "missing"
    UNREADABLE = "unreadable"
    DAMAGED = "damaged"

    @property
    def is_finding(self) -> bool:
        return self not in (Condition.OK, Condition.UNCHECKED, Condition.EDITED)


@dataclass(frozen=True)
class Verdict:
    status: Condition
    cause: str | None = None


_OK = Verdict(Condition.OK)
_UNCHECKED = Verdict(Condition.UNCHECKED)
_EDITED = Verdict(Condition.EDITED, "it was edited or replaced after it was saved")
_ALTERED = Verdict(Condition.ALTERED, "bytes outside its tensors have changed, but it still loads")


@dataclass
class Verifier:
    """Needs 16 MiB beside an index. A file that is as its manifest says needs no torch."""

    on_progress: Callable[[int], object] = lambda nbytes: None
    # By file and time of change, so that a link which checkpoints share is read once.
    _crcs: dict[tuple[int, int, int], int] = field(default_factory=dict)

    def checkpoint(self, stored: StoredCheckpoint, skip: Iterable[str] = ()) -> dict[str, Verdict]:
        """Return a verdict for each file, by its path inside the folder. Nothing is written."""
        try:
            stored.require_known_format()
            return self._checkpoint(stored, skip)
        except (CheckpointError, OSError) as error:
            known = {
                name: Verdict(Condition.DAMAGED, cause) for name, cause in stored.damage.items()
            }
            return {
                manifest.FILE_NAME: Verdict(Condition.UNREADABLE, str(error).rstrip(".")),
                **known,
            }

    def _checkpoint(self, stored: StoredCheckpoint, skip: Iterable[str]) -> dict[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        if stored.manifest is None and manifest.FILE_NAME in stored.names:
            cause = "it fails its own checksum or cannot be parsed, so loads do without it"
            verdicts[manifest.FILE_NAME] = Verdict(Condition.UNREADABLE, cause)
        present = {name for name in stored.names if not name.startswith(".")}
        present -= {manifest.FILE_NAME, damage.FILE_NAME}
        expected = {name.partition("/")[0] for name in (*stored.described, *stored.damage)}
        for name in sorted((present | expected) - {"", ".", "..", *skip}):
            for inner, verdict in self.part(stored, name).items():
                # A file that a user has put there must not cost the checkpoint.
                is_saved = inner in stored.described or name.endswith(SUFFIX) or not stored.meta
                if verdict.status is Condition.DAMAGED and not is_saved:
                    verdict = Verdict(Condition.UNREADABLE, verdict.cause)
                verdicts[inner] = verdict
        for name, cause in stored.damage.items():
            # A note may be on a folder of shards as a whole.
            now = {v.status for n, v in verdicts.items() if name in (n, n.partition("/")[0])}
            # Only checksums can lift what a listing or a load has found.
            if Condition.DAMAGED not in now and now - {Condition.OK}:
                verdicts[name] = Verdict(Condition.DAMAGED, cause)
        return verdicts

    def part(self, stored: StoredCheckpoint, name: str) -> dict[str, Verdict]:
        """Verify a file or a subfolder."""
        path = stored.path / name
        names = {file.relative_to(stored.path).as_posix() for file in storage.files_below(path)}
        if name not in names:
            names.update(
                n for n in stored.described if n.startswith(f"{name}/") and "/../" not in n
            )
        if is_sharded_folder(path):
            return self._shards(path, {n: stored.described.get(n) for n in sorted(names)})
        return {n: self._file(Entry(stored, stored.path / n)) for n in sorted(names)}

    def _file(self, entry: Entry) -> Verdict:
        path, info = entry.path, entry.info
        try:
            if storage.at(path).status(path).kind != "file":
                return _UNCHECKED  # A pipe, say, which would never end.
            with storage.open_source(path) as source:
                if info and self._is_as_saved(source, info):
                    return _OK
                change = manifest.compare(source, info)
                is_usual = not info and path.suffix == SUFFIX and path.stem in health.USUAL_NAMES
                has_tensors = entry.holds_tensors()
                cause = change.value or health.visible_damage(path, info, has_tensors or is_usual)
                if cause:
                    return Verdict(Condition.DAMAGED, cause)
                has_checksums = _verify_contents(source, has_tensors)
                if info:
                    is_edited = change is manifest.Change.EDITED
                    return (
                        _EDITED if is_edited and not self._has_same_data(source, info) else _ALTERED
                    )
                if not has_checksums:
                    self._crc32(source)  # The disk may still fail to read it.
                    return _UNCHECKED
                self.on_progress(source.size)
                return _OK
        except (CheckpointError, OSError) as error:
            return _verdict_of(error)

    def _shards(self, path: Path, infos: dict[str, FileInfo | None]) -> dict[str, Verdict]:
        verdicts = dict.fromkeys(infos, _UNCHECKED)
        for name, info in ((name, info) for name, info in infos.items() if info):
            try:
                with storage.open_source(path.parent / name) as source:
                    verdicts[name] = _OK if self._is_as_saved(source, info) else _EDITED
            except OSError as error:
                verdicts[name] = _verdict_of(error)
        if set(verdicts.values()) == {_OK}:
            return verdicts
        try:
            _verify_tensors(path)
        except DamagedCheckpointError as error:
            culprit = (
                (error.damage.path if error.damage else path).relative_to(path.parent).as_posix()
            )
            # The reader stops at the first. A folder is saved as one, so no other is an edit.
            differs = Verdict(Condition.DAMAGED, "it fails its checksum")
            verdicts = {name: differs if v == _EDITED else v for name, v in verdicts.items()}
            verdicts[culprit] = _verdict_of(error)
        except (CheckpointError, OSError) as error:
            verdicts[path.name] = _verdict_of(error)
        return verdicts

    def _is_as_saved(self, source: Source, info: FileInfo) -> bool:
        return source.size == info.size and self._crc32(source) == info.crc32

    def _has_same_data(self, source: Source, info: FileInfo) -> bool:
        """Whether only its zip directory or its header differs, which no edit would leave so."""
        if source.size != info.size:
            return False
        if (split := info.directory_offset) and info.directory_crc32 is not None:
            crcs = self._crc32_between(source, 0, split), info.directory_crc32
        elif (split := info.header_size) and info.header_crc32 is not None:
            crcs = info.header_crc32, self._crc32_between(source, split, info.size)
        else:
            return False
        return zlib_ng.crc32_combine(*crcs, info.size - split) == info.crc32

    def _crc32(self, source: Source) -> int:
        key = source.status.device, source.status.inode, source.status.ctime_ns
        if key in self._crcs:
            self.on_progress(source.size)
            return self._crcs[key]
        crc = self._crc32_between(source, 0, source.size)
        if source.status.links > 1:
            self._crcs[key] = crc
        return crc

    def _crc32_between(self, source: Source, start: int, end: int) -> int:
        ranges = [(at, min(at + _RANGE, end)) for at in range(start, end, _RANGE)]
        reporting = threading.Lock()

        def read(span: tuple[int, int]) -> int:
            crc = manifest.crc32_of(source, *span)
            with reporting:
                self.on_progress(span[1] - span[0])
            return crc

        parts = in_parallel(read, ranges, 1 if source.is_remote else thread_count())
        crc = 0
        for first, last in ranges:
            crc = zlib_ng.crc32_combine(crc, parts[first, last], last - first)
        return crc


@dataclass(frozen=True)
class Target:
    """A checkpoint, or one file in a folder."""

    path: Path
    stored: StoredCheckpoint


def targets_in(path: Path) -> list[Target]:
    if choosing.is_one_file(path):
        return [Target(path, around(path))]
    is_one = choosing.is_one_checkpoint(path)
    found = [health.scan_one(path)] if is_one else choosing.checkpoints_in(path)
    return [Target(stored.path, stored) for stored in found]


def verify(target: Target, verifier: Verifier, is_read_only: bool) -> dict[str, Any] | None:
    """Return what `verify --json` prints of it, or None if it has gone."""
    path, stored = target.path, target.stored
    if path == stored.path:
        verdicts = verifier.checkpoint(stored)
    else:
        stored.require_known_format()
        verdicts = verifier.part(stored, path.name)
    if not (stored.is_same_save() and storage.exists(path)):
        logger.warning("%s was deleted or replaced while it was read.", path)
        return None
    if not is_read_only:
        record(stored, verdicts)
    files = [
        {"path": stored.path / name, "status": verdict.status.value, "cause": verdict.cause}
        for name, verdict in verdicts.items()
    ]
    found = [flaw for flaw in stored.flaws if path in (stored.path, stored.path / flaw.file)]
    is_ok = not (found or any(verdict.status.is_finding for verdict in verdicts.values()))
    size = storage.size_of(path)
    return {"path": path, "ok": is_ok, "size": size, "files": files, "flaws": flaws.encode(found)}


def damage_in(verdicts: dict[str, Verdict]) -> dict[str, str]:
    return {name: str(v.cause) for name, v in verdicts.items() if v.status is Condition.DAMAGED}


def record(stored: StoredCheckpoint, verdicts: dict[str, Verdict]) -> None:
    """Note the damage, so that a resume skips it, and lift the notes on files that have passed."""
    failed = {name.partition("/")[0] for name, verdict in verdicts.items() if verdict != _OK}
    stored.record_passed({name.partition("/")[0] for name in verdicts} - failed)
    stored.record_all(damage_in(verdicts))


def _verdict_of(error: Exception) -> Verdict:
    if isinstance(error, DamagedCheckpointError):
        return Verdict(Condition.DAMAGED, error.damage.cause if error.damage else str(error))
    if isinstance(error, FileNotFoundError):
        return Verdict(Condition.MISSING, "it was saved, and is not there any more")
    return Verdict(Condition.UNREADABLE, getattr(error, "strerror", None) or str(error))


def _verify_contents(source: Source, has_tensors: bool) -> bool:
    """Check a file by its own structure. Return whether it has checksums."""
    from lowmem_ckpt.formats.tensor_file import verify_own_checksums

    try:
        if has_tensors:
            return _verify_tensors(source.path)
    except DamagedCheckpointError:
        raise
    except CheckpointError:
        pass  # It names classes that its recipe may trust. Its bytes can be checked even so.
    verify_own_checksums(source, _READING)
    return kind_of(source) in (Kind.TORCH, Kind.OTHER_ZIP)


def _verify_tensors(path: AnyPath) -> bool:
    """Not through `Entry.open`, which would raise for what is a verdict here, and record it."""
    from lowmem_ckpt.formats.tensor_file import TensorFile

    with TensorFile(path, _READING) as file:
        file.verify_headers()
        file.verify()
        return file.has_checksums
