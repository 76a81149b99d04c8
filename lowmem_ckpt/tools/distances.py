"""How far apart stored tensors are, measured a piece at a time in a few MiB."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lowmem_ckpt import cleanup
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.streaming.memory import raw_bytes
from lowmem_ckpt.streaming.options import StreamOptions, parse_size, thread_count
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, dense_run, same_layout
from lowmem_ckpt.threads import in_parallel

# What the files have to be opened with, to stay within the budget.
READING = StreamOptions(parse_size("4MiB"))
# So many values of both tensors stay in the cache, from their read to their sums.
_PIECE = 128 * 1024
_WIDEST = 16
# A read of a transposed or sharded tensor passes over much of it, so it fetches many pieces.
_GATHER_BYTES = 6 * 1024 * 1024
_MAX_THREADS = 4
# The squares of less than this vanish in float32.
_TINY = 1e-15
_FITS_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)


class Located(NamedTuple):
    file: TensorFile
    stored: StoredTensor


# Of one shape.
Pair = tuple[Located, Located]


@dataclass(slots=True)
class Distance:
    """The sums leave out what is NaN or infinite."""

    squared: float = 0.0
    first_squared: float = 0.0
    largest: float = 0.0
    # How many values differ and are NaN or infinite on either side.
    non_finite: int = 0

    def add(self, other: "Distance") -> None:
        self.squared += other.squared
        self.first_squared += other.first_squared
        self.largest = max(self.largest, other.largest)
        self.non_finite += other.non_finite


def measure(pairs: Sequence[Pair], on_progress: Callable[[int], object]) -> list[Distance]:
    """Pairs that are tied on both sides get the same object. All that is read is checked."""
    keys = [(first.stored.identity, second.stored.identity) for first, second in pairs]
    distinct: dict[Hashable, Pair] = dict(zip(keys, map(_in_file_order, pairs), strict=True))
    uses = Counter(side.stored.record for pair in distinct.values() for side in pair)
    own, reporting = threading.local(), threading.Lock()

    def is_plain(side: Located) -> bool:
        return uses[side.stored.record] == 1 and _is_whole_record(side)

    def of_pair(key: Hashable) -> Distance:
        if not hasattr(own, "space"):
            own.space = _Space()
        pair, total = distinct[key], Distance()
        pieces = own.space.read(pair) if key in plain else _gathered(pair)
        for first, second in pieces:
            total.add(own.space.distance(first, second))
            with reporting:
                on_progress(first.nbytes + second.nbytes)
        return total

    plain = {key: pair for key, pair in distinct.items() if all(map(is_plain, pair))}
    is_remote = any(s.file.source and s.file.source.is_remote for p in plain.values() for s in p)
    # Small tensors would only make threads take turns.
    large = [] if is_remote else [k for k in plain if plain[k][0].stored.numel >= _PIECE // 2]
    torch_threads = torch.get_num_threads()
    with cleanup.always(lambda: torch.set_num_threads(torch_threads)):
        # Each thread reads and sums its own pieces, and torch's would compete with them.
        torch.set_num_threads(1)
        found = in_parallel(of_pair, large, min(thread_count(), _MAX_THREADS))
        found.update({key: of_pair(key) for key in distinct if key not in found})
    return [found[key] for key in keys]


def _in_file_order(pair: Pair) -> Pair:
    """The order of the values does not matter, if it is the same on both sides."""
    (_, first), (_, second) = pair
    if (
        first.stride != contiguous_stride(first.shape)
        and same_layout(first.shape, first.stride, second.stride)
        and dense_run(first.shape, first.stride) == first.numel
    ):
        one, other = (
            Located(file, replace(stored, shape=(stored.numel,), stride=(1,)))
            for file, stored in pair
        )
        return one, other
    return pair


def _is_whole_record(side: Located) -> bool:
    """Then `read_run` checks it on the way, and any thread may read it."""
    stored, record = side.stored, side.stored.record
    return (
        side.file.source is not None
        and not stored.swapped
        and record.deflated_size is None
        and stored.numel * stored.dtype.itemsize == record.size
        and same_layout(stored.shape, stored.stride, contiguous_stride(stored.shape))
    )


def _gathered(pair: Pair) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    count = _GATHER_BYTES // max(side.stored.dtype.itemsize for side in pair)
    for first, second in zip(*(file.chunks(stored, count) for file, stored in pair), strict=True):
        yield from zip(first.split(_PIECE), second.split(_PIECE), strict=True)


class _Space:
    """One thread's buffers. Pages that are never touched take no memory."""

    def __init__(self) -> None:
        self._raw = [torch.empty(_PIECE * _WIDEST, dtype=torch.uint8) for _ in range(2)]
        self._bytes = list(map(raw_bytes, self._raw))
        self._first, self._change = (torch.empty(_PIECE, dtype=torch.float32) for _ in range(2))

    def read(self, pair: Pair) -> Iterator[list[torch.Tensor]]:
        numel = pair[0].stored.numel
        for start in range(0, numel, _PIECE):
            pieces = []
            for (file, stored), raw, space in zip(pair, self._raw, self._bytes, strict=True):
                size = min(_PIECE, numel - start) * stored.dtype.itemsize
                file.read_run(stored, start, space[:size])
                pieces.append(raw[:size].view(stored.dtype))
            yield pieces

    def distance(self, first: torch.Tensor, second: torch.Tensor) -> Distance:
        if first.dtype not in _FITS_FLOAT32 or second.dtype not in _FITS_FLOAT32:
            return _exactly(first, second)
        count = first.numel()
        wide = first if first.dtype is torch.float32 else self._first[:count].copy_(first)
        change = self._change[:count]
        torch.sub(
            second if second.dtype is torch.float32 else change.copy_(second), wide, out=change
        )
        lowest, highest = map(float, change.aminmax())
        found = Distance(float(change.dot(change)), float(wide.dot(wide)), max(highest, -lowest))
        if math.isfinite(found.squared + found.first_squared) and not 0 < found.largest < _TINY:
            return found
        return _exactly(first, second)


def _exactly(first: torch.Tensor, second: torch.Tensor) -> Distance:
    total = Distance()
    # Its temporaries take twenty times the room of float32.
    for one, other in zip(first.split(_PIECE // 4), second.split(_PIECE // 4), strict=True):
        total.add(_exact_distance(one, other))
    return total


def _exact_distance(first: torch.Tensor, second: torch.Tensor) -> Distance:
    """For any dtype, and for values at which float32 fails. A mask of -inf equals itself."""
    dtype = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    one, other = first.to(dtype), second.to(dtype)
    change, size = (other - one).abs(), one.abs()
    if first.dtype is second.dtype is torch.int64:
        # Beyond 2**53, neighbours are equal as floats.
        change = torch.maximum(change, (first != second).double())
    is_odd = ~change.isfinite()
    differing = is_odd & (one != other) & ~(one.isnan() & other.isnan())
    change.masked_fill_(is_odd, 0)
    size.masked_fill_(~size.isfinite(), 0)
    sums = change.dot(change), size.dot(size), change.max()
    squared, first_squared, largest = map(float, sums)
    return Distance(squared, first_squared, largest, int(differing.sum()))
