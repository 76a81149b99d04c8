"""The parts of a save in which other ranks than the main write: shards, and disks on each node.

A node with a disk of its own keeps a whole copy of every checkpoint. Its first rank stages, writes
and publishes as the main process does.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lowmem_ckpt import storage
from lowmem_ckpt.cleanup import collector_paused
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.dropin.hooks import Recoverable
from lowmem_ckpt.dropin.versions import if_main_process, is_alone, local_rank
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats.dcp.dtensors import dtensor_class, has_pickled_shards, refuse_pending_sums
from lowmem_ckpt.formats.dcp.index import FlatState, holds_dtensor
from lowmem_ckpt.state.sharded import is_sharded
from lowmem_ckpt.store import checkpoint, claims, manifest, publishing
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

NO_BACKGROUND = (
    "background=True cannot be used with a disk on each node: one node could delete its last "
    "checkpoint before another has finished the next, which would leave none that all have."
)
_PIECE = 4 * 1024 * 1024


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


def require_all_ranks(name: str) -> None:
    if ranks.are_several() and is_alone():
        raise CheckpointError(
            f'"{name}" is sharded, so every rank has to take part in saving it. Call the '
            "checkpointer outside `run_on_main` and `main_process_only`."
        )


def require_shared_disk(name: str, has_own_disks: bool) -> None:
    if has_own_disks:
        raise CheckpointError(
            f'"{name}" is sharded, so `checkpoints_dir` has to be on a file system that all nodes '
            "share. With a disk on each node, none would hold a whole checkpoint."
        )


def write_shards(
    get_state: Callable[[], FlatState], path: Path, options: StreamOptions
) -> dict[Path, manifest.FileInfo]:
    """All ranks call this, and all raise or none. Rank 0 learns of the files, which are synced."""
    from lowmem_ckpt.formats.dcp.plugin import write_sharded

    states: list[FlatState] = []

    def take_state() -> None:
        states.append(get_state())
        refuse_pending_sums(states[0].tensors)

    # A rank that failed here alone would leave the others waiting in DCP.
    ranks.together(take_state)
    with collector_paused():
        group = ranks.side_group() if dist.is_initialized() else None
        written = write_sharded(states.pop(), path, options, group)
    return {path / name: manifest.FileInfo(**vars(w)) for name, w in written.items()}


def leads_another_node() -> bool:
    return local_rank() == 0 and not if_main_process()


def stage_if_apart(root: Path, staged_name: str, token: str) -> publishing.Staged | None:
    """Stage under the main process's token, unless its save can be seen from here."""
    if not leads_another_node() or claims.is_visible(root, token):
        return None
    if not (staged_name.startswith(".") and storage.is_folder(root / staged_name)):
        # Otherwise the disk is shared after all, if only with some nodes.
        with contextlib.suppress(FileExistsError):
            return publishing.Staged(root, token=token)
    return None


def copy_missing(folder: Path | None) -> None:
    """Hand out the files that only the main process has written, as SpeechBrain's hooks do.

    All ranks call this, and those that have staged give their `folder`.
    """
    names: set[str] = set()
    ranks.together(lambda: names.update(_names_below(folder)) if folder else None)
    of_main, *of_others = ranks.exchange(names if folder else None)
    assert of_main is not None
    wanted = {name for held in of_others if held is not None for name in of_main - held}
    ranks.together(lambda: _send(folder, wanted) if if_main_process() else _receive(folder, names))


def _names_below(folder: Path) -> Iterator[str]:
    return (path.relative_to(folder).as_posix() for path, _ in storage.walk(folder))


def _send(folder: Path | None, names: Collection[str]) -> None:
    """Each message is a name with None for a folder, a link's target, or the next bytes."""
    assert folder
    try:
        for name in sorted(names):
            path = folder / name
            if storage.is_link(path):
                ranks.broadcast((name, publishing.link_target(path, folder)))
            elif storage.is_folder(path):
                ranks.broadcast((name, None))
            else:
                with storage.open_source(path) as source:
                    for offset in range(0, source.size or 1, _PIECE):
                        ranks.broadcast((name, source.read(offset, _PIECE)))
    finally:
        ranks.broadcast(None)


def _receive(folder: Path | None, held: Collection[str]) -> None:
    messages: Iterator[tuple[str, Any]] = iter(lambda: ranks.broadcast(None), None)
    try:
        for name, group in itertools.groupby(messages, lambda message: message[0]):
            if folder is None or name in held:
                continue
            contents = (content for _, content in group)
            if (first := next(contents)) is None:
                storage.make_folders(folder / name)
            elif isinstance(first, Path):
                storage.at(folder).symlink(first, folder / name)
            else:
                storage.write_blocks(folder / name, itertools.chain([first], contents))
    except OSError:
        # The main process goes on sending, and hears of this afterwards.
        for _ in messages:
            pass
        raise


def delete_copies(root: Path, deleted: list[tuple[str, float]]) -> None:
    """All ranks call this, the main process with the name and time of each that it has deleted."""
    of_main = ranks.exchange(deleted)[0]

    def delete() -> None:
        for name, unixtime in of_main if leads_another_node() else ():
            # On a shared disk it has gone already. An older one is from before a killed save.
            if (found := checkpoint.unixtime_of(root / name)) is not None and found <= unixtime:
                publishing.delete(root / name)

    if of_main:
        ranks.together(delete)
