"""Casts large CPU tensors on the thread that has read them, while their bytes are in its cache."""

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.streaming.plan import Piece
from lowmem_ckpt.streaming.stored import same_layout

# Torch copies this many elements on one thread. For more, each reader would start a whole team.
_SERIAL_COUNT = 32 * 1024
# Below this, threads lose more time waiting for the GIL than they gain.
_MIN_SIZE = 256 * 1024


def cast_if_plain(piece: Piece, buffer: torch.Tensor) -> None:
    """Make a piece's copy, and take it off its list, if only the dtype differs."""
    if piece.size < _MIN_SIZE or len(piece.copies) != 1:
        return
    stored, target = piece.copies[0]
    itemsize = stored.dtype.itemsize
    if not (
        type(target) in (torch.Tensor, torch.nn.Parameter)
        and target.is_cpu
        and target.is_contiguous()
        and same_layout(stored.shape, stored.stride, target.stride())
        and stored.numel * itemsize == piece.record.size
        and not stored.swapped
    ):
        return
    # The caller's mode does not reach this thread, and this one can write to any tensor.
    with torch.inference_mode():
        values = buffer[piece.buffer_offset :][: piece.size].view(stored.dtype)
        part = target.view(-1).narrow(0, piece.start // itemsize, len(values))
        torch_private.copy_each(part.split(_SERIAL_COUNT), values.split(_SERIAL_COUNT))
    piece.copies = ()
