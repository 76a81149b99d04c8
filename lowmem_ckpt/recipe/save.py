"""Saves several recoverables as one checkpoint: stage, sync, publish."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from speechbrain.utils import checkpoints
from speechbrain.utils.distributed import MainProcessContext, if_main_process, main_process_only

from lowmem_ckpt.formats.torch_writer import write_torch_file
from lowmem_ckpt.recipe.collector import collector_paused
from lowmem_ckpt.recipe.progress import progress_bar
from lowmem_ckpt.recipe.ranks import together
from lowmem_ckpt.recipe.recoverables import Recoverable
from lowmem_ckpt.store import durable, listing, manifest
from lowmem_ckpt.store import meta as meta_file
from lowmem_ckpt.store.publishing import Staged
from lowmem_ckpt.streaming.options import StreamOptions

logger = logging.getLogger(__name__)

_SPEECHBRAIN_SAVE = checkpoints.torch_save


@main_process_only
def torch_save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write `obj.state_dict()` to `path` on the main process, like SpeechBrain's hook of this name.

    The file is synced. This needs at most 32 MiB of host memory.
    """
    _write_state_dict(obj, Path(path), StreamOptions())


def _write_state_dict(obj: Any, path: Path, options: StreamOptions) -> manifest.Entry:
    state_dict = obj.state_dict()
    if not state_dict:
        logger.warning("%s gets an empty state dict, from %s.", path.name, type(obj).__name__)
    with collector_paused():
        return manifest.Entry(**dataclasses.asdict(write_torch_file(state_dict, path, options)))


class Save:
    """One save, as one rank sees it. Only the main process has a `_staged` folder."""

    def __init__(self, recoverables: Sequence[Recoverable], options: StreamOptions) -> None:
        self._recoverables = recoverables
        self._options = options
        self._staged: Staged | None = None
        self._synced: dict[Path, manifest.Entry] = {}
        self._checkpoint: checkpoints.Checkpoint | None = None

    def run(
        self, root: Path, name: str | None, meta: Mapping[str, Any], end_of_epoch: bool
    ) -> checkpoints.Checkpoint | None:
        """All ranks call this. If it raises on one, it raises on all, and nothing has changed."""
        try:
            folder = Path(together(lambda: self._begin(root, name, meta, end_of_epoch)))
            objects = [recoverable.obj for recoverable in self._recoverables]
            with progress_bar("Saving checkpoint", lambda: _estimate_bytes(objects)) as count:
                options = dataclasses.replace(self._options, on_progress=count)
                for recoverable in self._recoverables:
                    together(functools.partial(self._write, recoverable, folder, options))
                together(lambda: self._sync_on_other_nodes(folder))
                together(self._publish)
        finally:
            if self._staged:
                self._staged.close()
        return self._checkpoint

    def _begin(
        self, root: Path, name: str | None, meta: Mapping[str, Any], end_of_epoch: bool
    ) -> str | None:
        if not if_main_process():
            return None
        content = meta_file.encode(
            {"unixtime": time.time(), "end-of-epoch": end_of_epoch, **dict(meta)}
        )
        try:
            self._meta = meta_file.decode(content)
        except meta_file.UnreadableMetaError as error:
            raise ValueError(f"This meta cannot be saved: {error}.") from None
        self._staged = Staged(root, name)
        durable.write_file(self._staged.folder / meta_file.FILE_NAME, content)
        return str(self._staged.folder)

    def _write(self, recoverable: Recoverable, folder: Path, options: StreamOptions) -> None:
        name, obj, hook = recoverable.name, recoverable.obj, recoverable.save_hook
        path = folder / f"{name}{listing.SUFFIX}"
        if hook is None:
            raise RuntimeError(
                f'Don\'t know how to save "{name}", a {type(obj)}. Give it a custom save hook, '
                "or use `register_checkpoint_hooks` on its class."
            )
        if hook is not torch_save and hook is not _SPEECHBRAIN_SAVE:
            hook(obj, path)
        elif if_main_process():
            # As in SpeechBrain, a collective inside `state_dict()` must not wait for the others.
            with MainProcessContext():
                self._synced[path] = _write_state_dict(obj, path, options)

    def _sync_on_other_nodes(self, folder: Path) -> None:
        """The main process cannot sync what hooks left in another node's cache."""
        if not self._staged and os.environ.get("LOCAL_RANK") == "0" and folder.is_dir():
            durable.sync_tree(folder)

    def _publish(self) -> None:
        if self._staged:
            names = os.listdir(self._staged.folder)
            path = self._staged.publish(self._synced)
            self._checkpoint = checkpoints.Checkpoint(
                path, self._meta, listing.files_of(path, names)
            )


def _estimate_bytes(recoverables: Iterable[object]) -> int:
    """Count the live tensors, since `state_dict()` may run hooks or collectives."""
    values: list[object] = []
    for obj in recoverables:
        if isinstance(obj, torch.nn.Module):
            values += [*obj.parameters(), *obj.buffers()]
        elif isinstance(obj, torch.optim.Optimizer):
            states = getattr(obj, "state", {}).values()
            values += [v for state in states if isinstance(state, dict) for v in state.values()]
    return sum(
        value.numel() * value.element_size()
        for value in values
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    )
