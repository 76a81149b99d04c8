"""Where a folder cannot be renamed in one step, `CKPT.yaml` appears last and goes first.

No reader lists a folder without that file. A claim names each folder that is in this state, so
that a later save can clear what a kill has left.
"""

import contextlib
import errno
from collections.abc import Collection, Iterator
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.store import claims, meta


def is_listed(folder: Path) -> bool:
    """Where not even a file can be renamed, a kill can leave it empty."""
    status = storage.status(folder / meta.FILE_NAME)
    return bool(status and status.size)


def commit(folder: Path, content: bytes, names: Collection[str]) -> None:
    """Give a folder its `CKPT.yaml`. The files of `names` are in it, and synced."""
    # Another host may have taken this save for dead.
    if not set(names) <= {meta.FILE_NAME, *storage.listing(folder)}:
        raise removed_meanwhile(folder)
    storage.sync_folder(folder.parent)
    storage.replace(folder / meta.FILE_NAME, content, sync=True)


def removed_meanwhile(folder: Path) -> FileNotFoundError:
    message = "This save was removed while it was being made"
    return FileNotFoundError(errno.ENOENT, message, str(folder))


def remove(folder: Path) -> bool:
    """Return whether all of it has gone. The caller has a claim on it."""
    if storage.is_link(folder) or not storage.is_folder(folder):
        storage.delete_file(folder)
    else:
        storage.delete_file(folder / meta.FILE_NAME)
        with contextlib.suppress(FileNotFoundError):
            # Or a power cut could bring it back without the other files.
            storage.sync_folder(folder)
        storage.discard(folder)
    return not storage.exists(folder, follow_links=False)


def delete(folder: Path) -> None:
    with _unfinished(folder, may_go_unclaimed=True):
        remove(folder)


def move(folder: Path, target: Path) -> None:
    """Replace `target`. Until it is whole, `folder` stays as it is, so its files are copied."""
    content = storage.read(folder / meta.FILE_NAME)
    # A kill may have left the draft of that, which some mounts would refuse to overwrite.
    names = [n for n in storage.listing(folder) if not n.startswith(f".{meta.FILE_NAME}.")]
    with _unfinished(target):
        remove(target)
        storage.make_folders(target)
        for name in set(names) - {meta.FILE_NAME}:
            storage.duplicate(folder / name, target / name)
        storage.sync_folder(target)
        commit(target, content, names)
    with contextlib.suppress(OSError):  # A later save tries again.
        delete(folder)


@contextlib.contextmanager
def _unfinished(folder: Path, may_go_unclaimed: bool = False) -> Iterator[None]:
    try:
        claim = claims.Claim(folder.parent, claims.new_token(), folder)
    except OSError:
        if not may_go_unclaimed:
            raise
        yield  # The disk may be full, which is a good reason to delete.
        return
    try:
        yield
    finally:
        finish(claim, folder)


def finish(claim: claims.Claim, folder: Path) -> None:
    """Remove the folder unless it is listed, and give up the claim."""
    claim.abandon()
    with contextlib.suppress(OSError):
        if is_listed(folder) or remove(folder):
            claim.release()
