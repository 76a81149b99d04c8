"""A folder of checkpoints, for those who do not have its recipe.

A checkpointer knows which files it needs. Here the checkpoints are compared with each other.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowmem_ckpt.store import checkpoint
from lowmem_ckpt.store.damage import DamageLog

# The key of the meta under which an average names its sources.
AVERAGE_OF = "average-of"
# Beside `<name>.ckpt`, for the buffers of an adapted model.
REST_SUFFIX = ".rest"

USUAL_NAMES = ("model", "optimizer", "brain", "counter", "dataloader-TRAIN")


@dataclass(eq=False)
class Found:
    path: Path
    # Empty if it cannot be read.
    meta: dict[str, Any]
    # By the name of the recoverable.
    files: dict[str, Path]
    # The cause, by the name of the file.
    damage: dict[str, str] = field(default_factory=dict)

    @property
    def essentials(self) -> set[str]:
        """The recoverables that a load would miss."""
        return _essential(self.files)

    @property
    def is_average(self) -> bool:
        return AVERAGE_OF in self.meta

    @property
    def may_be_whole(self) -> bool:
        """It only looks torn. Under `--test_only`, recipes save without an optimizer on purpose."""
        return bool(self.files) and set(self.damage.values()) == {checkpoint.TORN}

    def is_still_there(self) -> bool:
        """A trainer may have deleted it since, or saved another under its name."""
        return self.path.is_dir() and checkpoint.unixtime_of(self.path) == self.meta.get("unixtime")


def survey(root: Path) -> list[Found]:
    """Return the checkpoints in `root`, the oldest first. No tensor data is read."""
    names = {name for path in root.glob(f"{checkpoint.PREFIX}*") for name in _recoverables(path)}
    needs = checkpoint.Needs(required=_essential(names))
    folders = checkpoint.scan(root, needs, DamageLog())
    folders.sort(key=lambda folder: folder.meta["unixtime"] if folder.meta else float("-inf"))
    _check_files_without_manifest(folders)
    _acquit_changed_recipes(folders)
    return [Found(f.path, f.meta or {}, f.files, f.damage) for f in folders]


def survey_one(path: Path) -> Found:
    """Describe one folder of files. It need not have a checkpoint's name, or any meta."""
    absolute = Path(os.path.abspath(path))
    if absolute.name.startswith(checkpoint.PREFIX):
        # Its neighbours tell whether it is torn, but need not be readable.
        with contextlib.suppress(OSError):
            for found in survey(absolute.parent):
                if found.path == absolute:
                    files = {name: path / file.name for name, file in found.files.items()}
                    return Found(path, found.meta, files, found.damage)
    folder = checkpoint.read_folder(path, checkpoint.Needs(), DamageLog())
    folder = folder or checkpoint.Folder(
        path, None, checkpoint.files_of(path, os.listdir(path)), False
    )
    _check_files_without_manifest([folder])
    return Found(path, folder.meta or {}, folder.files, folder.damage)


def record_torn(checkpoints: Iterable[Found]) -> None:
    """A torn checkpoint is known by the files of older ones, so call this before those go."""
    for found in checkpoints:
        for name, cause in found.damage.items():
            if cause is checkpoint.TORN:
                DamageLog().add(found.path, name, cause)


def files_below(path: Path) -> Iterator[Path]:
    """Yield a file itself, or all files in a folder and its subfolders."""
    if not path.is_dir():
        yield path
    for folder, _, names in sorted(os.walk(path)):
        yield from (Path(folder, name) for name in sorted(names))


def size_of(path: str | Path) -> int:
    """The bytes of a file or below a folder. What is deleted meanwhile counts as nothing."""
    try:
        if not os.path.isdir(path):
            return os.stat(path).st_size
        with os.scandir(path) as entries:
            return sum(
                size_of(entry.path) if entry.is_dir(follow_symlinks=False) else _file_size(entry)
                for entry in entries
            )
    except FileNotFoundError:
        return 0


def _essential(names: Iterable[str]) -> set[str]:
    return {name for name in names if "dataloader" not in name}


def _file_size(entry: os.DirEntry[str]) -> int:
    return entry.stat().st_size if entry.is_file() else 0


def _recoverables(path: Path) -> list[str]:
    try:
        names = os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [
        name.removesuffix(checkpoint.SUFFIX) for name in names if name.endswith(checkpoint.SUFFIX)
    ]


def _check_files_without_manifest(folders: list[checkpoint.Folder]) -> None:
    """A user's hook may write nothing, or zeros. SpeechBrain's own and `torch.save` never do."""
    never_empty = set(USUAL_NAMES)
    for folder in folders:
        never_empty.update(n for n in folder.files.keys() - never_empty if _is_zip(folder.files[n]))
    for folder in folders:
        for name in folder.files.keys() & never_empty:
            path = folder.files[name]
            if path.name not in folder.described and (
                cause := checkpoint.visible_damage(str(path), None, never_empty=True)
            ):
                folder.damage.setdefault(path.name, cause)


def _is_zip(path: Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(len(checkpoint.ZIP_START)) == checkpoint.ZIP_START
    return False


def _acquit_changed_recipes(folders: list[checkpoint.Folder]) -> None:
    """If saves in a row have the same files, the recipe has dropped what they lack."""
    sound = [f for f in folders if all(cause is checkpoint.TORN for cause in f.damage.values())]
    for pair in itertools.pairwise(sound):
        first, second = (_essential(folder.files) for folder in pair)
        if first and first == second:
            for folder in pair:
                folder.damage.clear()
