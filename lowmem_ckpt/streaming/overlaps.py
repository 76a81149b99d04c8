"""Orders copies whose targets share memory."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch

from lowmem_ckpt.streaming.plan import Copy
from lowmem_ckpt.streaming.stored import span


def in_waves(copies: Iterable[Copy]) -> list[list[Copy]]:
    """Split copies into groups that may run at once, as they write to separate memory."""
    copies = [copy for copy in copies if 0 not in copy[0].shape]
    if not (shared := _overlapping(copies)):
        return [copies]
    # Tied weights name one tensor twice. As in torch, the last value wins.
    last = {_identity(copies[number][1]): number for number in sorted(shared)}
    repeats = shared - set(last.values())
    copies = [copy for number, copy in enumerate(copies) if number not in repeats]
    shared = _overlapping(copies)
    apart = [copy for number, copy in enumerate(copies) if number not in shared]
    return [apart, *([copies[number]] for number in sorted(shared))]


def _overlapping(copies: list[Copy]) -> set[int]:
    if len(copies) < 2:
        return set()
    extents = itertools.chain.from_iterable(_extent(target) for _, target in copies)
    starts, lengths = np.fromiter(extents, np.uint64, 2 * len(copies)).reshape(-1, 2).T
    ends = starts + lengths
    order = starts.argsort()
    clashes = np.flatnonzero(starts[order[1:]] < np.maximum.accumulate(ends[order[:-1]]))
    return {*order[clashes].tolist(), *order[clashes + 1].tolist()}


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return where its memory starts, and how long that is."""
    if not (address := tensor.data_ptr()):  # Some devices have no addresses.
        return id(tensor), 1
    if tensor.is_contiguous():
        return address, tensor.nbytes
    return address, span(tensor.shape, tensor.stride()) * tensor.itemsize


def _identity(tensor: torch.Tensor) -> object:
    return _extent(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
