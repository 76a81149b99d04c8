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


def to_replace(folder: Path, names: list[str], sources: Sequence[Path], force: bool) -> list[str]:
    """Return those of `names` that exist. Even `force` replaces none of the `sources`."""
    taken = [name for name in names if storage.exists(folder / name, follow_links=False)]
    originals = {*map(storage.resolve, sources), *map(_in_real_folder, sources)}
    for name in taken:
        if _in_real_folder(folder / name) in originals:
            raise UsageError(f"{folder / name} is what is being exported. Choose another OUTPUT.")
    if taken and not force:
        raise UsageError(f"{folder / taken[0]} exists. Choose another OUTPUT, or pass --force.")
    return taken


def _in_real_folder(path: Path) -> Path:
    return storage.resolve(path.parent) / path.name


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
        moves += [(staged / name, folder / name) for name in names]
        try:
            for parent in {target.parent for _, target in moves}:
                storage.make_folders(parent)
            _move_all(moves)
        except BaseException:
            with contextlib.suppress(OSError):
                if not storage.files_below(aside):
                    storage.discard(aside)
            raise
        for parent in {folder, *((folder / name).parent for name in names)}:
            storage.sync_folder(parent)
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
