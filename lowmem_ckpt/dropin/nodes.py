"""Nodes with a disk of their own, each of which keeps a whole copy of every checkpoint.

The first rank of such a node stages, writes and publishes as the main process does.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from speechbrain.utils.distributed import get_local_rank, if_main_process

from lowmem_ckpt import storage
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.store import checkpoint, publishing

NO_BACKGROUND = (
    "background=True cannot be used with a disk on each node: one node could delete its last "
    "checkpoint before another has finished the next, which would leave none that all have."
)
_PIECE = 4 * 1024 * 1024


def leads_another_node() -> bool:
    return get_local_rank() == 0 and not if_main_process()


def stage_if_apart(root: Path, staged_name: str) -> publishing.Staged | None:
    """Stage under the main process's name, unless that folder can be seen from here."""
    if leads_another_node() and not storage.is_folder(root / staged_name):
        # Otherwise the disk is shared after all, if only with some nodes.
        with contextlib.suppress(FileExistsError):
            return publishing.Staged(root, token=publishing.token_of(staged_name))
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
