"""Files that a command makes outside a folder of checkpoints. They appear whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from lowmem_ckpt import cleanup
from lowmem_ckpt.store.durable import sync_folder, sync_tree
from lowmem_ckpt.threads import uninterrupted


@contextlib.contextmanager
def new_files(folder: Path, names: Sequence[str], replaced: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder to write `names` in, and then move them to `folder`.

    A new folder appears by one rename. In one that exists, the files of `replaced` go in their
    order and then those of `names` come in theirs, so an index belongs first there and last here.
    """
    folder = Path(os.path.realpath(folder))
    home = next(path for path in (folder, *folder.parents) if path.exists())
    staged = home / f".writing-{secrets.token_hex(8)}"
    with cleanup.always(lambda: shutil.rmtree(staged, ignore_errors=True)):
        try:
            staged.mkdir()
        except OSError as error:
            error.filename = str(home)
            raise
        yield staged
        sync_tree(staged)
        if folder.exists():
            _move_into(folder, staged, names, replaced)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            os.rename(staged, folder)
            for parent in folder.parents[: folder.parents.index(home) + 1]:
                sync_folder(parent)


@uninterrupted
def _move_into(folder: Path, staged: Path, names: Sequence[str], replaced: Sequence[str]) -> None:
    for name in names:
        # Writing takes long enough for another file to have come.
        if name not in replaced and os.path.lexists(folder / name):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder / name))
    if len(names) == 1 and set(replaced) <= set(names):
        os.replace(staged / names[0], folder / names[0])
    else:
        # Not inside `staged`: what cannot be put back after a failure must not be deleted with it.
        aside = folder / staged.name.replace(".writing-", ".replaced-")
        aside.mkdir()
        moves = [(folder / name, aside / name) for name in replaced]
        try:
            _move_all([*moves, *((staged / name, folder / name) for name in names)])
        except BaseException:
            with contextlib.suppress(OSError):
                aside.rmdir()
            raise
        sync_folder(folder)
        shutil.rmtree(aside, ignore_errors=True)
    sync_folder(folder)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for source, target in moves:
            # Ctrl-C can come just before the rename or just after it.
            begun.append((source, target))
            os.rename(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                with contextlib.suppress(OSError):
                    os.rename(target, source)
        raise
