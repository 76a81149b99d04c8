"""Any number of files that are read in turn, again and again, with few of them open."""

import contextlib
import dataclasses
import functools
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowmem_ckpt import storage
from lowmem_ckpt.errors import AnyPath, damaged, replaced
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import Place, as_stored_tensor, leaves
from lowmem_ckpt.store.checkpoint import Entry
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.reader import Reader
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record, StoredTensor

_MAX_OPEN = 64
# An index takes about a kilobyte for each tensor.
_MAX_INDEXED_TENSORS = 4_000
_MAX_PATTERNED_TENSORS = 500_000
_ROWS_PER_TENSOR = 16


class Pattern:
    """The dtypes and layouts of one file's tensors.

    Of a file that is laid out alike, only the starts of its tensors have to be remembered. That
    takes 8 bytes for each, where an index takes a kilobyte, and parsing it again a lot of time.
    """

    def __init__(self, tensors: Mapping[Place, StoredTensor]) -> None:
        self._tensors = tensors
        self._numbers = {place: number for number, place in enumerate(tensors)}

    def starts_in(self, other: Mapping[Place, StoredTensor]) -> "array[int] | None":
        """Return None unless the other file's tensors are plain bytes in the same layouts."""
        starts = array("q")
        for place, ours in self._tensors.items():
            theirs = other[place]
            is_plain = not theirs.swapped and theirs.record.deflated_size is None
            if not (is_plain and (theirs.dtype, theirs.stride) == (ours.dtype, ours.stride)):
                return None
            starts.append(theirs.record.offset + theirs.offset * theirs.dtype.itemsize)
        return starts

    def tensor_at(self, place: Place, starts: "array[int]") -> StoredTensor:
        like = self._tensors[place]
        size = like.span * like.dtype.itemsize
        record = Record(like.record.name, starts[self._numbers[place]], size)
        return StoredTensor(record, like.dtype, like.shape, like.stride)


class Patterned:
    """Reads as a `TensorFile` does, from a file that has passed its checksums already."""

    def __init__(
        self, entry: Entry, pattern: Pattern, starts: "array[int]", options: StreamOptions
    ) -> None:
        self._pattern, self._starts = pattern, starts
        source = entry.open_bytes(dataclasses.replace(options, verify=False))
        if source is None:
            raise replaced(entry.path)
        self._source = source
        self._reader = Reader(self._source, options)

    def close(self) -> None:
        self._source.close()

    def tensor_at(self, place: Place) -> StoredTensor:
        return self._pattern.tensor_at(place, self._starts)

    def read_run(self, stored: StoredTensor, skipped: int, view: memoryview) -> bool:
        start = stored.record.offset + skipped * stored.dtype.itemsize
        if self._source.read_into([view], start, len(view)) < len(view):
            raise damaged(self._source.path, "it is cut short")
        return True

    def fill(self, copies: Iterable[Copy]) -> None:
        try:
            self._reader.fill(copies)
        except DamagedRecordError as error:
            raise damaged(self._source.path, error) from None


@dataclass
class Opened:
    file: TensorFile
    index: Any
    tensors: dict[Place, StoredTensor]


class Readable(NamedTuple):
    file: TensorFile | Patterned
    tensor_at: Callable[[Place], StoredTensor]


class OpenFiles:
    """Keeps the first and as many more open as is cheap, and opens the others for each visit.

    `prepare` is applied to each index. Every file has passed its checksums when `finish` returns.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        options: StreamOptions,
        prepare: Callable[[Any], Any],
        on_first_visit: Callable[[int, Opened], None],
    ) -> None:
        self.entries = entries
        self._options = options
        self._prepare = prepare
        self._on_first_visit: Callable[[int, Opened], None] | None = on_first_visit
        self._kept: dict[int, Opened] = {}
        self._identities: dict[int, tuple[int, ...]] = {}
        self._verified: set[int] = set()
        self._descriptors_left = _spare_descriptors()
        self._tensors_left = _MAX_INDEXED_TENSORS
        self._starts: dict[int, array[int]] = {}

    @functools.cached_property
    def _pattern(self) -> Pattern:
        return Pattern(self._kept[0].tensors)

    @contextlib.contextmanager
    def read(self, number: int) -> Iterator[Readable]:
        """Visit a file for its data alone. The first file must have been visited."""
        if number in self._starts:
            with self._unchanged(number) as stack:
                starts = self._starts[number]
                file = Patterned(self.entries[number], self._pattern, starts, self._options)
                stack.callback(file.close)
            with contextlib.closing(file):
                yield Readable(file, file.tensor_at)
            return
        with self.visit(number) as opened:
            yield Readable(opened.file, opened.tensors.__getitem__)
        has_room = (len(self._starts) + 1) * len(opened.tensors) <= _MAX_PATTERNED_TENSORS
        if has_room and number not in self._kept and opened.file.format != "dcp":
            found = self._pattern.starts_in(opened.tensors)
            if found is not None:
                self._starts[number] = found

    @contextlib.contextmanager
    def visit(self, number: int, reads_data: bool = True) -> Iterator[Opened]:
        opened = self._kept.get(number) or self._open(number)
        if number in self._kept:
            yield opened
            return
        with opened.file:
            yield opened
            if reads_data:
                # What has been checked is forgotten with the file, so check the rest now.
                opened.file.verify()
                self._verified.add(number)

    def finish(self) -> None:
        for number in range(len(self.entries)):
            if number not in self._verified:
                with self.visit(number) as opened:
                    opened.file.verify()

    def close(self) -> None:
        self._on_first_visit = None  # It may refer to the owner of this object.
        while self._kept:
            self._kept.popitem()[1].file.close()

    @contextlib.contextmanager
    def _unchanged(self, number: int) -> Iterator[contextlib.ExitStack]:
        """Raise unless the block opens the file of the first visit. The stack is for that case."""
        path, is_first_visit = self.entries[number].path, number not in self._identities
        with contextlib.ExitStack() as on_error:
            try:
                identity = self._identities.setdefault(number, _identity(path))
                yield on_error
                if _identity(path) != identity:
                    raise replaced(path)
            except FileNotFoundError:
                if is_first_visit:
                    raise
                raise replaced(path) from None
            on_error.pop_all()

    def _open(self, number: int) -> Opened:
        entry = self.entries[number]
        verify = self._options.verify and number not in self._verified
        is_first_visit = number not in self._identities
        with self._unchanged(number) as stack:
            file = entry.open(dataclasses.replace(self._options, verify=verify))
            stack.callback(file.close)
        with contextlib.ExitStack() as on_error:
            on_error.callback(file.close)
            index = self._prepare(file.index)
            opened = Opened(file, index, stored_tensors(index))
            if is_first_visit and self._on_first_visit:
                self._on_first_visit(number, opened)
            on_error.pop_all()
        # A sharded folder has a descriptor, and a row of each tensor's index, for each rank.
        files = len(storage.listing(entry.path)) if file.format == "dcp" else 1
        cost = len(opened.tensors) * (1 + files // _ROWS_PER_TENSOR)
        if number == 0 or (files <= self._descriptors_left and cost <= self._tensors_left):
            self._kept[number] = opened
            self._descriptors_left -= files
            self._tensors_left -= cost
        return opened


def stored_tensors(index: Any) -> dict[Place, StoredTensor]:
    found = ((place, as_stored_tensor(leaf)) for place, leaf in leaves(index))
    return {place: stored for place, stored in found if stored}


def _identity(path: AnyPath) -> tuple[int, ...]:
    status = storage.at(path).status(path)
    return status.inode, status.size, status.mtime_ns


def _spare_descriptors() -> int:
    """Take a quarter of what the process has left, at most."""
    if sys.platform == "win32":
        return _MAX_OPEN
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return _MAX_OPEN
    with contextlib.suppress(OSError):
        limit -= len(storage.listing("/dev/fd"))
    return max(1, min(_MAX_OPEN, limit // 4))
