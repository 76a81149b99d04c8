"""Recoverables that hold DTensors: every rank saves and loads its own shards."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from speechbrain.utils.distributed import ddp_prevent_block

from lowmem_ckpt import storage
from lowmem_ckpt.cleanup import collector_paused
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats.dcp.dtensors import dtensor_class, has_pickled_shards
from lowmem_ckpt.formats.dcp.index import FlatState, holds_dtensor
from lowmem_ckpt.state.sharded import is_sharded
from lowmem_ckpt.store import manifest
from lowmem_ckpt.streaming.options import StreamOptions

_WHY_NOT = {
    "background=True": (
        "the ranks have to exchange the checksums of their shards after writing, and collectives "
        "on a second thread could interleave with those of training"
    ),
    'frozen="link"': (
        "which rank's file holds a shard changes from run to run, so there is no file to link"
    ),
    'frozen="skip"': (
        "a fingerprint is taken of a whole tensor, and no rank has one. To leave frozen weights "
        "out, keep them in a module that is no recoverable"
    ),
}


def refuse_options(options: Iterable[str], objects: Mapping[str, object]) -> None:
    """`options` are those in force, as users write them."""
    for option in options:
        for name, obj in objects.items():
            if is_sharded(obj):
                raise ValueError(
                    f'{option} cannot be used with "{name}", which is sharded: {_WHY_NOT[option]}.'
                )


def refuse_shards(state_dict: Any, path: Path) -> None:
    """Call this where one rank writes a file alone. It would hold only that rank's shards."""
    if dtensor_class() and holds_dtensor(state_dict):
        raise CheckpointError(
            f"The state for {path.name} holds DTensors, and one rank alone cannot save those. "
            "Give the sharded module or optimizer to a Checkpointer, as a recoverable of its own "
            "and with the default hooks."
        )


def check_hook_file(recoverable: Recoverable, path: Path) -> None:
    """A save hook that knows nothing of shards would lose those of all other ranks."""
    if not (is_sharded(recoverable.obj) and ranks.are_several() and storage.is_file(path)):
        return
    with storage.open_source(path) as source:
        has_shards = has_pickled_shards(source)
    if has_shards:
        raise CheckpointError(
            f'"{recoverable.name}" is sharded, and its save hook has written the shards of one '
            "rank alone. Use the default hooks, or `torch.distributed.checkpoint` in yours."
        )


def check_setting(name: str, has_own_disks: bool) -> None:
    if ranks.are_several() and ddp_prevent_block():
        raise CheckpointError(
            f'"{name}" is sharded, so every rank has to take part in saving it. Call the '
            "checkpointer outside `run_on_main` and `main_process_only`."
        )
    if has_own_disks:
        raise CheckpointError(
            f'"{name}" is sharded, so `checkpoints_dir` has to be on a file system that all nodes '
            "share. With a disk on each node, none would hold a whole checkpoint."
        )


def write(
    get_state: Callable[[], Any], path: Path, options: StreamOptions
) -> dict[Path, manifest.FileInfo]:
    """All ranks call this, and all raise or none. Rank 0 learns of the files, which are synced."""
    from lowmem_ckpt.formats.dcp.plugin import write_sharded

    states: list[FlatState] = []
    # A rank that failed here alone would leave the others waiting in DCP.
    ranks.together(lambda: states.append(FlatState(get_state())))
    with collector_paused():
        group = ranks._group() if dist.is_initialized() else None
        written = write_sharded(states.pop(), path, options, group)
    return {path / name: manifest.FileInfo(**vars(w)) for name, w in written.items()}
