"""Writes a state in either format, at once or in two steps."""

import contextlib
import os
from dataclasses import replace
from typing import Any

import torch

from lowmem_ckpt import storage
from lowmem_ckpt.errors import AnyPath, UnwritableError
from lowmem_ckpt.formats import safetensors_file, torch_writer
from lowmem_ckpt.formats.drafts import Draft, IsInFront, Layout, Written
from lowmem_ckpt.storage.interface import Sink, Source
from lowmem_ckpt.storage.urls import path_of
from lowmem_ckpt.streaming.finiteness import Watch
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.segments import Memory, segment_of, size_of
from lowmem_ckpt.streaming.writer import Comparer, DiffersError, Shared, take_snapshot

_DRAFTERS = {"torch": torch_writer.draft, "safetensors": safetensors_file.draft}
FORMATS = tuple(_DRAFTERS)


def write_file(obj: Any, path: AnyPath, options: StreamOptions, format: str = "torch") -> Written:
    """Write and sync, within `options.buffer_size` of host memory."""
    return prepare(obj, format, path).write(path, options)


def prepare(
    obj: Any,
    format: str,
    name: AnyPath = "this file",
    advice: str = "Use the torch format.",
    is_in_front: IsInFront | None = None,
) -> "Prepared":
    """Fix all but the tensor data. Equal state gives equal bytes. `name` is for errors."""
    if format not in FORMATS:
        raise ValueError(f"format must be one of {FORMATS}, not {format!r}")
    try:
        return Prepared(_DRAFTERS[format](obj, is_in_front))
    except RecursionError:
        raise UnwritableError(
            f"The state for {name} contains itself, or is nested too deeply, to be loaded again."
        ) from None
    except UnwritableError as error:
        raise UnwritableError(
            f"The state for {name} cannot be written: {error}. {advice}"
        ) from None


class Prepared:
    """A file that is yet to be written. Until `snapshot`, it refers to the live tensors."""

    def __init__(self, draft: Draft) -> None:
        self._draft: Draft | None = draft
        self._copies: list[torch.Tensor] | None = None
        self._process = os.getpid()
        # It sees the live memory, in the snapshot or else in the write.
        self.watch = Watch()
        # Of tensor data.
        self.nbytes = sum(map(size_of, draft.contents))

    @property
    def draft(self) -> Draft:
        if self._draft is None:
            raise RuntimeError("This snapshot has been written, and is gone.")
        return self._draft

    @property
    def memory(self) -> list[Memory]:
        """The live storages or tensors whose data the file will hold."""
        contents = self.draft.contents if self._copies is None else []
        return [content for content in contents if isinstance(content, Memory)]

    def snapshot(self, options: StreamOptions | None = None, shared: Shared | None = None) -> None:
        """Copy the live memory to the host. From then on, any thread can finish the file.

        Snapshots that get the same `shared`, an empty dict at first, copy common memory once.
        It keeps the copies alive, so drop it after the last.
        """
        draft = self.draft
        if self._copies is None:
            draft.contents, self._copies = take_snapshot(
                draft.contents,
                options or StreamOptions(),
                {} if shared is None else shared,
                self.watch,
            )
            self.watch = Watch()
            self._process = os.getpid()

    def write(self, path: AnyPath, options: StreamOptions) -> Written:
        """Write and sync. A snapshot is freed, even by a write that fails."""
        try:
            # Before the file is made, since this may raise. A layout can be written only once.
            layouts = [self._layout()]

            def fill(sink: Sink, in_order: bool) -> Written:
                layout = layouts.pop() if layouts else self._layout()
                return layout.write(sink, replace(options, in_order=in_order))

            return storage.write_file(path_of(path), fill)
        finally:
            if self._copies is not None:
                self.draft.contents.clear()
                self._draft = self._copies = None

    def equals(self, source: Source, options: StreamOptions) -> Written | None:
        """Return what `write` would, if a file holds those very bytes already."""
        layout = self._layout()
        with contextlib.suppress(DiffersError):
            if layout.resembles(source):
                return layout.write(Comparer(source, options), options)
        return None

    def _layout(self) -> Layout:
        draft = self.draft
        if self._copies and self._process != os.getpid():
            raise RuntimeError("A forked process does not inherit a snapshot.")
        return draft.lay_out([self.watch.attach(segment_of(c), c) for c in draft.contents])
