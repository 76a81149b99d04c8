"""Files that a command makes outside a folder of checkpoints. They appear whole or not at all."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from lowmem_ckpt import cleanup, storage
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.store import publishing
from lowmem_ckpt.threads import uninterrupted


def require_folder(path: Path) -> None:
    """Raise if there is no folder at `path`, and none can be made there."""
    if not storage.is_folder(nearest := _nearest(path)):
        raise UsageError(f"{nearest} is not a folder.")


def _nearest(path: Path) -> Path:
    return next(filter(storage.exists, (path, *path.absolute().parents)))


@contextlib.contextmanager
def new_files(folder: Path, names: Sequence[str], replaced: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder to write `names` in, and then move them to `folder`.

    A new folder appears by one rename. In one that exists, the files of `replaced` go in their
    order and then those of `names` come in theirs, so an index belongs first there and last here.
    """
    folder = storage.resolve(folder)
    home = _nearest(folder)
    staged = home / f".writing-{secrets.token_hex(8)}"
    with cleanup.always(lambda: storage.discard(staged)):
        try:
            storage.make_folders(staged)
        except OSError as error:
            error.filename = str(home)
            raise
        yield staged
        storage.sync_tree(staged)
        if storage.exists(folder):
            _move_into(folder, staged, names, replaced)
        else:
            storage.make_folders(folder.parent)
            if not publishing.rename_in_one_step(staged, folder):
                storage.make_folders(folder)
                _move_into(folder, staged, names, replaced)
            for parent in folder.parents[: folder.parents.index(home) + 1]:
                storage.sync_folder(parent)


@uninterrupted
def _move_into(folder: Path, staged: Path, names: Sequence[str], replaced: Sequence[str]) -> None:
    for name in names:
        # Writing takes long enough for another file to have come.
        if name not in replaced and storage.exists(folder / name, follow_links=False):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder / name))
    if len(names) == 1 and set(replaced) <= set(names):
        storage.move(staged / names[0], folder / names[0])
    else:
        # Not inside `staged`: what cannot be put back after a failure must not be deleted with it.
        aside = folder / staged.name.replace(".writing-", ".replaced-")
        storage.make_folders(aside)
        moves = [(folder / name, aside / name) for name in replaced]
        try:
            _move_all([*moves, *((staged / name, folder / name) for name in names)])
        except BaseException:
            with contextlib.suppress(OSError):
                storage.at(aside).delete(aside, is_folder=True)
            raise
        storage.sync_folder(folder)
        storage.discard(aside)
    storage.sync_folder(folder)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for source, target in moves:
            # Ctrl-C can come just before the rename or just after it.
            begun.append((source, target))
            storage.move(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not storage.exists(source, follow_links=False):
                with contextlib.suppress(OSError):
                    storage.move(target, source)
        raise
