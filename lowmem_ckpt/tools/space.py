"""The space that checkpoints really take, and that their removal frees.

Checkpoints share files by hard links on a disk, and parts of files in a mirror.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.store.mirror import view

# What tells it from others, its bytes, and how many files have it.
_Piece = tuple[Hashable, int, int]


def taken_by(paths: Iterable[Path]) -> int:
    """What they share counts once, and what a symbolic link leads to does not count."""
    return sizes_of(paths)[1]


def sizes_of(paths: Iterable[Path]) -> tuple[dict[Path, int], int]:
    """Return what `storage.size_of` gives for each, and `taken_by` for all, from one walk."""
    sizes, distinct = {}, {}
    for path in paths:
        links: list[str] = []
        pieces = list(_pieces(path, links.append))
        sizes[path] = storage.size_of(path) if links else sum(size for _, size, _ in pieces)
        distinct.update({key: size for key, size, _ in pieces})
    return sizes, sum(distinct.values())


class Removal:
    """Adds up over calls, since two experiments may share a file too."""

    def __init__(self) -> None:
        self._users_left: dict[Hashable, int] = {}

    def frees(self, paths: Iterable[Path]) -> int:
        """What is shared counts once the last that has it goes."""
        freed = 0
        for key, size, users in (piece for path in paths for piece in _pieces(path)):
            if left := self._users_left.pop(key, users) - 1:
                self._users_left[key] = left
            else:
                freed += size
        return freed


def _pieces(path: Path, on_link: Callable[[str], object] = lambda path: None) -> Iterator[_Piece]:
    # A trainer may delete it meanwhile.
    with contextlib.suppress(FileNotFoundError):
        if is_url(path) and (parts := view.parts_below(path)) is not None:
            yield from parts
        else:
            yield from _files(str(path), on_link)


def _files(path: str, on_link: Callable[[str], object]) -> Iterator[_Piece]:
    """Paths are text, since a `Path` for each file would take most of a listing's time."""
    status = storage.status(path, follow_links=False)
    if status and status.kind == "folder":
        for name in storage.listing(path):
            yield from _files(f"{path}/{name}", on_link)
    elif status and status.kind == "link":
        on_link(path)
    elif status and status.kind == "file":
        # Not every mount has inodes.
        key = (status.device, status.inode) if status.inode else path
        yield key, status.size, status.links
