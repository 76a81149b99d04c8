"""All that has to be remembered of a file that is laid out like another: where its tensors start.

That takes 8 bytes for each, where an index takes a kilobyte, and parsing it again a lot of time.
"""

from array import array
from collections.abc import Iterable, Mapping

from lowmem_ckpt.errors import Path, damaged
from lowmem_ckpt.state.alike import Place
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.reader import Reader
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import DamagedRecordError, Record, StoredTensor


class Pattern:
    """The dtypes and layouts of one file's tensors."""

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


class Outlined:
    """Reads as a `TensorFile` does, from a file that has passed its checksums already."""

    def __init__(
        self, path: Path, pattern: Pattern, starts: "array[int]", options: StreamOptions
    ) -> None:
        self._pattern, self._starts = pattern, starts
        self._source = Source(path)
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
