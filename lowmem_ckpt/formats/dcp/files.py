"""The files of one sharded folder, of which only a few are open at a time."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lowmem_ckpt.errors import (
    DamagedCheckpointError,
    UnsafeCheckpointError,
    damaged,
    finding_of,
    replaced,
    unsafe,
)
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import DamagedRecordError

# A process may open 1,024 files by default, and there is one for each rank and recoverable.
_MAX_OPEN = 32
# With fewer files than this, every rank opens all of them before it reads any.
FEW_FILES = _MAX_OPEN


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._identity = self._identify()
        self._sources: dict[str, Source] = {}
        self._sizes: Mapping[str, int] = {}

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()

    def expect(self, sizes: Mapping[str, int], names: Sequence[str]) -> None:
        """Set the least size of each file. If they are few, open and check `names` at once.

        They then stay readable if the checkpoint is deleted. Of many, each rank opens only its own.
        """
        self._sizes = sizes
        if len(sizes) < FEW_FILES:
            for name in names:
                with self.reading(name):
                    pass

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Source]:
        """Errors inside name this file, unless they name another already."""
        path = self.folder / name
        source = self._open(name)
        try:
            if source.size < self._sizes.get(name, 0):
                raise DamagedCheckpointError("it is cut short")
            yield source
        except DamagedRecordError as error:
            raise damaged(path, f"the data of {error.record.name!r} {error.cause}") from None
        except DamagedCheckpointError as error:
            if finding_of(error):
                raise
            raise damaged(path, error) from None
        except UnsafeCheckpointError as error:
            if str(error).startswith(str(self.folder)):
                raise
            raise unsafe(path, error) from None

    def _open(self, name: str) -> Source:
        if name in self._sources:
            return self._sources[name]
        if name in ("", os.curdir, os.pardir) or {"/", "\\", ":", "\0"} & set(name):
            raise unsafe(self.folder, f"it names {name[:200]!a}, which is no file inside it.")
        if len(self._sources) > _MAX_OPEN:
            self._sources.popitem()[1].close()
        with contextlib.suppress(FileNotFoundError):
            self._sources[name] = Source(self.folder / name)
        if self._identify() != self._identity:
            raise replaced(self.folder)
        if name not in self._sources:
            # The folder's own time changes when the file is put back, which lifts the finding.
            raise damaged(self.folder, f"its file {name!a} is missing")
        return self._sources[name]

    def _identify(self) -> int | None:
        try:
            return self.folder.stat().st_ino
        except FileNotFoundError:
            return None


class Window(Source):
    """A range of an open file, as a file of its own."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self.path = source.path
        self.size = max(0, min(size, source.size - start))
        self._source, self._start = source, start

    def read_into(self, views: Sequence[memoryview], offset: int, size: int) -> int:
        return self._source.read_into(views, self._start + offset, size)

    def prefetch(self, offset: int, size: int) -> None:
        pass
