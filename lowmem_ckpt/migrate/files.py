"""Finds the files of a recipe, and replaces them whole or not at all."""

import contextlib
import errno
import fnmatch
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lowmem_ckpt.store.durable import write_all
from lowmem_ckpt.syncing import sync_descriptor

YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = (".py", *YAML_SUFFIXES)
_FOREIGN_FOLDERS = {"__pycache__", "dist-packages", "node_modules", "site-packages"}
# What marks a virtual environment, a conda environment and a checkpoint.
_FOREIGN_MARKS = {"pyvenv.cfg", "conda-meta", "CKPT.yaml"}


@dataclass(frozen=True)
class Skipped:
    """Something that the user may expect to be rewritten."""

    path: Path
    reason: str
    is_error: bool = False


def is_supported(path: Path) -> bool:
    """For a file that the user names, which may be a script with no suffix."""
    if not path.is_file():
        return False
    if path.suffix.lower() in _SUFFIXES:
        return True
    with path.open("rb") as file:
        first_line = file.readline(200)
    return first_line.startswith(b"#!") and b"python" in first_line


def find(paths: Sequence[Path], exclude: Sequence[str]) -> Iterator[Path | Skipped]:
    """Each file once. A link is followed if it was named, since others may lead to a cache."""
    roots = [path.resolve() for path in paths]
    seen = set()
    for path in paths:
        for found in _walk(path, roots, exclude) if path.is_dir() else [path]:
            key = found if isinstance(found, Skipped) else found.resolve()
            if key not in seen and not (found is path and _is_excluded(path, exclude)):
                seen.add(key)
                yield found


def _walk(folder: Path, roots: list[Path], exclude: Sequence[str]) -> Iterator[Path | Skipped]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        yield Skipped(folder, f"cannot read: {error.strerror}", is_error=True)
        return
    names = {entry.name for entry in entries}
    if folder.resolve() not in roots:
        if names & _FOREIGN_MARKS:
            return
        if folder.name == "speechbrain" and "core.py" in names:
            yield Skipped(folder, "skipped: this is SpeechBrain itself")
            return
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name in _FOREIGN_FOLDERS:
            continue
        is_source = entry.name.lower().endswith(_SUFFIXES)
        if _is_excluded(path, exclude):
            continue
        if entry.is_symlink():
            target = Path(os.path.realpath(path))
            is_outside = not any(target.is_relative_to(root) for root in roots)
            if is_outside and (os.path.isdir(target) or (is_source and os.path.isfile(target))):
                yield Skipped(path, "skipped: a link that leads outside; name it to migrate it")
        elif entry.is_dir():
            yield from _walk(path, roots, exclude)
        elif is_source and entry.is_file():
            yield path


def _is_excluded(path: Path, patterns: Sequence[str]) -> bool:
    parts = path.parts if patterns else ()
    endings = ["/".join(parts[start:]) for start in range(len(parts))] + [path.as_posix()]
    return any(fnmatch.filter(endings, Path(pattern).as_posix()) for pattern in patterns)


def replace(path: Path, old: bytes, new: bytes) -> None:
    path = path.resolve()
    # A rename would go through, whatever the file's own mode.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    status = path.stat()
    descriptor, name = tempfile.mkstemp(prefix=".migrate-", dir=path.parent)
    try:
        try:
            write_all(descriptor, new)
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
        if hasattr(os, "chown"):
            # Only root can keep the owner, but any member can keep the group.
            for owner in (-1, status.st_uid):
                with contextlib.suppress(OSError):
                    os.chown(name, owner, status.st_gid)
        shutil.copystat(path, name)
        os.utime(name)
        if path.read_bytes() != old:
            raise OSError(errno.EBUSY, "the file has changed meanwhile")
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
