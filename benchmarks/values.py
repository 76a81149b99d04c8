"""Makes and checks tensor values a block at a time, so that neither needs a second copy."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from zlib_ng import zlib_ng

STALE = -7.0  # what a target holds before the load
_BLOCK = 1 << 20  # elements


def fill_distinct(tensors: Iterable[torch.Tensor]) -> None:
    """Fill with noise in which no two blocks are alike, so that a misplaced read shows."""
    generator = torch.Generator().manual_seed(0)
    # Rescaling one block of noise is many times faster than drawing every value.
    noise = torch.rand(_BLOCK, generator=generator)
    for tensor in tensors:
        for block in _blocks(tensor):
            factor = 1 + torch.rand((), generator=generator)
            if block.is_cpu:
                torch.mul(noise[: len(block)], factor, out=block)
            else:
                block.copy_(noise[: len(block)] * factor)


def fingerprint(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> str:
    """Dtype, shape and checksum of `tensor`, as if it were cast to `dtype`."""
    dtype = dtype or tensor.dtype
    checksum = 0
    for block in _blocks(tensor):
        checksum = zlib_ng.crc32(block.cpu().to(dtype).view(torch.uint8).numpy().data, checksum)
    return f"{dtype} {list(tensor.shape)} {checksum:08x}"


def differences(expected: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """The names that are wrong, absent or unexpected."""
    return [name for name in {**expected, **found} if expected.get(name) != found.get(name)]


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = tensor.detach().view(-1)
    for start in range(0, len(flat), _BLOCK):
        yield flat[start : start + _BLOCK]
