"""Reads files to their end, and says what is wrong with each."""

import contextlib
import enum
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng import zlib_ng

from lowmem_ckpt.errors import CheckpointError, DamagedCheckpointError, finding_of
from lowmem_ckpt.formats.kinds import is_sharded_folder
from lowmem_ckpt.store import checkpoint, damage, manifest, meta
from lowmem_ckpt.store.survey import USUAL_NAMES, Found, files_below
from lowmem_ckpt.streaming.options import StreamOptions, parse_size, thread_count
from lowmem_ckpt.threads import run_on_threads

_READING = StreamOptions(parse_size("16MiB"))
_RANGE, _BLOCK = parse_size("32MiB"), parse_size("1MiB")


class Status(str, enum.Enum):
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
        return self not in (Status.OK, Status.UNCHECKED, Status.EDITED)


@dataclass(frozen=True)
class Verdict:
    status: Status
    cause: str | None = None


_OK = Verdict(Status.OK)
_UNCHECKED = Verdict(Status.UNCHECKED)
_EDITED = Verdict(Status.EDITED, "it was edited or replaced after it was saved")
_ALTERED = Verdict(Status.ALTERED, "bytes outside its tensors have changed, but it still loads")


@dataclass
class Verifier:
    """Needs 16 MiB beside an index. A file that is as its manifest says needs no torch."""

    on_progress: Callable[[int], object] = lambda nbytes: None
    # By file and time of change, so that a link which checkpoints share is read once.
    _crcs: dict[tuple[int, int, int], int] = field(default_factory=dict)

    def checkpoint(self, found: Found, skip: Iterable[str] = ()) -> dict[str, Verdict]:
        """Return a verdict for each file, by its path inside the folder. Nothing is written."""
        try:
            return self._checkpoint(found, skip)
        except (manifest.NewerFormatError, OSError) as error:
            known = {name: Verdict(Status.DAMAGED, cause) for name, cause in found.damage.items()}
            return {manifest.FILE_NAME: Verdict(Status.UNREADABLE, str(error).rstrip(".")), **known}

    def _checkpoint(self, found: Found, skip: Iterable[str]) -> dict[str, Verdict]:
        entries = manifest.read(found.path)
        verdicts: dict[str, Verdict] = {}
        if entries is None and (found.path / manifest.FILE_NAME).exists():
            cause = "it fails its own checksum or cannot be parsed, so loads do without it"
            verdicts[manifest.FILE_NAME] = Verdict(Status.UNREADABLE, cause)
        entries = entries or {}
        present = {path.name for path in found.path.iterdir() if not path.name.startswith(".")}
        present -= {manifest.FILE_NAME, damage.FILE_NAME}
        expected = {name.partition("/")[0] for name in (*entries, *found.damage)}
        for name in sorted((present | expected) - {"", ".", "..", *skip}):
            for inner, verdict in self.part(found.path / name, entries).items():
                # A file that a user has put there must not cost the checkpoint.
                is_saved = inner in entries or name.endswith(checkpoint.SUFFIX) or not found.meta
                is_excused = verdict.status is Status.DAMAGED and not is_saved
                verdicts[inner] = (
                    Verdict(Status.UNREADABLE, verdict.cause) if is_excused else verdict
                )
        for name, cause in found.damage.items():
            # A note may be on a folder of shards as a whole.
            now = {v.status for n, v in verdicts.items() if name in (n, n.partition("/")[0])}
            # Only checksums can lift what a listing or a load has found.
            if Status.DAMAGED not in now and now - {Status.OK}:
                verdicts[name] = Verdict(Status.DAMAGED, cause)
        return verdicts

    def part(self, path: Path, entries: dict[str, manifest.FileInfo]) -> dict[str, Verdict]:
        """Verify a file or a subfolder. `entries` are those of the folder that it is in."""
        if not path.is_dir():
            return {path.name: self._file(path, entries.get(path.name))}
        names = {file.relative_to(path.parent).as_posix() for file in files_below(path)}
        names.update(n for n in entries if n.startswith(f"{path.name}/") and "/../" not in n)
        if is_sharded_folder(path):
            return self._shards(path, {name: entries.get(name) for name in sorted(names)})
        return {name: self._file(path.parent / name, entries.get(name)) for name in sorted(names)}

    def _file(self, path: Path, entry: manifest.FileInfo | None) -> Verdict:
        try:
            if not path.is_file():
                path.stat()
                return _UNCHECKED  # A pipe, say, which would never end.
            if entry and self._is_as_saved(path, entry):
                return _OK
            change = manifest.compare(path, entry) if entry else None
            if change in manifest.CAUSES:
                return Verdict(Status.DAMAGED, manifest.CAUSES[change])
            was_streamed = bool(entry and entry.was_streamed)
            has_tensors = was_streamed or path.suffix == ".safetensors"
            is_usual = not entry and path.suffix == checkpoint.SUFFIX and path.stem in USUAL_NAMES
            if cause := checkpoint.visible_damage(str(path), entry, has_tensors or is_usual):
                return Verdict(Status.DAMAGED, cause)
            has_checksums = _verify_contents(path, has_tensors)
            if entry:
                is_edit = change is manifest.Change.EDITED and not self._has_same_data(path, entry)
                return _EDITED if is_edit else _ALTERED
            if not has_checksums:
                self._crc32(path)  # The disk may still fail to read it.
                return _UNCHECKED
            self.on_progress(path.stat().st_size)
            return _OK
        except (CheckpointError, OSError) as error:
            return _verdict_of(error)

    def _shards(
        self, path: Path, entries: dict[str, manifest.FileInfo | None]
    ) -> dict[str, Verdict]:
        verdicts = {}
        for name, entry in entries.items():
            try:
                is_same = entry and self._is_as_saved(path.parent / name, entry)
                verdicts[name] = _OK if is_same else _EDITED if entry else _UNCHECKED
            except OSError as error:
                verdicts[name] = _verdict_of(error)
        if set(verdicts.values()) == {_OK}:
            return verdicts
        try:
            _verify_contents(path, has_tensors=True)
        except DamagedCheckpointError as error:
            finding = finding_of(error)
            culprit = Path(finding.path if finding else path).relative_to(path.parent).as_posix()
            # The reader stops at the first. A folder is saved as one, so no other is an edit.
            differs = Verdict(Status.DAMAGED, "it fails its checksum")
            verdicts = {name: differs if v == _EDITED else v for name, v in verdicts.items()}
            verdicts[culprit] = _verdict_of(error)
        except (CheckpointError, OSError) as error:
            verdicts[path.name] = _verdict_of(error)
        return verdicts

    def _is_as_saved(self, path: Path, entry: manifest.FileInfo) -> bool:
        return path.stat().st_size == entry.size and self._crc32(path) == entry.crc32

    def _has_same_data(self, path: Path, entry: manifest.FileInfo) -> bool:
        """Whether only its zip directory or its header differs, which no edit would leave so."""
        if path.stat().st_size != entry.size:
            return False
        if (split := entry.directory_offset) and entry.directory_crc32 is not None:
            crcs = self._crc32_between(path, 0, split), entry.directory_crc32
        elif (split := entry.header_size) and entry.header_crc32 is not None:
            crcs = entry.header_crc32, self._crc32_between(path, split, entry.size)
        else:
            return False
        return zlib_ng.crc32_combine(*crcs, entry.size - split) == entry.crc32

    def _crc32(self, path: Path) -> int:
        status = path.stat()
        key = status.st_dev, status.st_ino, status.st_ctime_ns
        if key in self._crcs:
            self.on_progress(status.st_size)
            return self._crcs[key]
        crc = self._crc32_between(path, 0, status.st_size)
        if status.st_nlink > 1:
            self._crcs[key] = crc
        return crc

    def _crc32_between(self, path: Path, start: int, end: int) -> int:
        ranges = [(at, min(_RANGE, end - at)) for at in range(start, end, _RANGE)]
        unread, reporting = deque(ranges), threading.Lock()
        parts: dict[tuple[int, int], tuple[int, int]] = {}

        def read() -> None:
            with contextlib.suppress(IndexError):  # No range is left.
                while where := unread.popleft():
                    parts[where] = _, length = _crc32_of_range(path, where)
                    with reporting:
                        self.on_progress(length)

        if len(ranges) > 1:
            run_on_threads(read, min(thread_count(), len(ranges)), stop=unread.clear)
        else:
            read()
        crc = 0
        for where in ranges:
            crc = zlib_ng.crc32_combine(crc, *parts[where])
        return crc


def damage_in(verdicts: dict[str, Verdict]) -> dict[str, str]:
    return {name: str(v.cause) for name, v in verdicts.items() if v.status is Status.DAMAGED}


def record(folder: Path, verdicts: dict[str, Verdict]) -> None:
    """Note the damage, so that a resume skips it, and lift the notes on files that have passed."""
    if not (folder / meta.FILE_NAME).exists():
        return
    log, found = damage.DamageLog(), damage_in(verdicts)
    failed = {name.partition("/")[0] for name, verdict in verdicts.items() if verdict != _OK}
    log.clear(folder, list({name.partition("/")[0] for name in verdicts} - failed))
    for name in found.keys() - log.read(folder).keys():
        log.add(folder, name, found[name])


def _verdict_of(error: Exception) -> Verdict:
    if isinstance(error, DamagedCheckpointError):
        finding = finding_of(error)
        return Verdict(Status.DAMAGED, finding.cause if finding else str(error))
    if isinstance(error, FileNotFoundError):
        return Verdict(Status.MISSING, "it was saved, and is not there any more")
    return Verdict(Status.UNREADABLE, getattr(error, "strerror", None) or str(error))


def _crc32_of_range(path: Path, where: tuple[int, int]) -> tuple[int, int]:
    (start, length), crc, done = where, 0, 0
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while data := file.read(min(_BLOCK, length - done)):
            crc, done = zlib_ng.crc32(data, crc), done + len(data)
    return crc, done


def _verify_contents(path: Path, has_tensors: bool) -> bool:
    """Check a file by its own structure. Return whether it has checksums."""
    from lowmem_ckpt.formats.tensor_file import TensorFile, verify_if_zip
    from lowmem_ckpt.formats.torch_reader import is_zip
    from lowmem_ckpt.streaming.source import Source
    from lowmem_ckpt.tools.open_files import holds_tensors, stored_tensors

    if path.is_dir():
        with contextlib.closing(TensorFile(path, _READING)) as file:
            file.verify()
        return True
    with contextlib.closing(Source(path)) as source:
        try:
            if has_tensors or holds_tensors(path):
                with contextlib.closing(TensorFile(path, _READING)) as file:
                    file.verify_headers()
                    file.verify()
                    tensors = stored_tensors(file.index).values()
                    return is_zip(source) or any(t.record.crc is not None for t in tensors)
        except DamagedCheckpointError:
            raise
        except CheckpointError:
            pass  # It names classes that its recipe may trust. Its bytes can be checked even so.
        verify_if_zip(source, _READING)
        return is_zip(source)
