"""Orders copies whose targets share memory."""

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
    starts = np.fromiter((_address(target) for _, target in copies), np.uint64, len(copies))
    ends = starts + np.fromiter((_length(target) for _, target in copies), np.uint64, len(copies))
    order = starts.argsort()
    clashes = np.flatnonzero(starts[order[1:]] < np.maximum.accumulate(ends[order[:-1]]))
    return {*order[clashes].tolist(), *order[clashes + 1].tolist()}


def _address(tensor: torch.Tensor) -> int:
    # Some devices have no addresses.
    return tensor.data_ptr() or id(tensor)


def _length(tensor: torch.Tensor) -> int:
    if not tensor.data_ptr():
        return 1
    if tensor.is_contiguous():
        return tensor.nbytes
    return span(tensor.shape, tensor.stride()) * tensor.itemsize


def _identity(tensor: torch.Tensor) -> object:
    return _address(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
