"""Tensors that exist only a piece at a time, on their way into a file."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from lowmem_ckpt.streaming.memory import copy_bytes, raw_bytes

# A chunk and its converted copy stay in the cache.
CHUNK_BYTES = 1024 * 1024


@dataclass(frozen=True, eq=False)
class Produced:
    """Stands for a tensor in the state that is written. The same object twice is a tie.

    `chunks()` gives its values in row-major order, as tensors of any shape, dtype and device.
    Each is used up before the next is asked for, so all may share one buffer.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[torch.Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Tap:
    """Draws the bytes of a produced tensor, in portions of any length."""

    def __init__(self, produced: Produced) -> None:
        self._produced = produced
        self._chunks: Iterator[torch.Tensor] | None = None
        self._chunk: torch.Tensor | None = None
        self._unread = memoryview(b"")
        self._missing = produced.nbytes

    def read_into(self, view: memoryview) -> None:
        self._missing -= len(view)
        while view:
            if not (self._unread or self._advance()):
                raise self._wrong_count("fewer")
            size = min(len(view), len(self._unread))
            copy_bytes(view[:size], self._unread[:size])
            view, self._unread = view[size:], self._unread[size:]
        # Running the producer to its end also lets it finish its checks, and free its buffers.
        if not self._missing and (self._unread or self._advance()):
            raise self._wrong_count("more")

    def _advance(self) -> bool:
        self._chunk, self._unread = None, memoryview(b"")
        if self._chunks is None:
            self._chunks = iter(self._produced.chunks())
        for chunk in self._chunks:
            if chunk.numel():
                values = chunk.detach().cpu().resolve_conj().resolve_neg()
                self._chunk = values.to(self._produced.dtype).contiguous()
                self._unread = raw_bytes(self._chunk)
                return True
        return False

    def _wrong_count(self, word: str) -> ValueError:
        shape = list(self._produced.shape)
        return ValueError(f"A tensor of shape {shape} was given {word} values than it holds.")
