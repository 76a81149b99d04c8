"""Finds a recipe's files, and gives a diff for each or replaces it whole. None stops the others."""

import contextlib
import difflib
import errno
import fnmatch
import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from lowmem_ckpt.migrate import python_files, yaml_files
from lowmem_ckpt.migrate.edits import Finding, UnreadableError
from lowmem_ckpt.storage.local import sync_descriptor

# With fewer, starting a process costs more than it saves.
_FILES_PER_PROCESS = 32

YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = (".py", *YAML_SUFFIXES)
_FOREIGN_FOLDERS = {"__pycache__", "dist-packages", "node_modules", "site-packages"}
# What marks a virtual environment, a conda environment and a checkpoint.
_FOREIGN_MARKS = {"pyvenv.cfg", "conda-meta", "CKPT.yaml"}

_NEEDS_QUOTING = re.compile(rb'["\\\x00-\x1f\x7f]')


@dataclass(frozen=True)
class Result:
    path: Path
    findings: Sequence[Finding] = ()
    diff: bytes = b""
    is_written: bool = False


@dataclass(frozen=True)
class Skipped:
    """Something that the user may expect to be rewritten."""

    path: Path
    reason: str
    is_error: bool = False


def migrate(paths: Sequence[Path], exclude: Sequence[str], *, write: bool) -> Iterator[Result]:
    found = list(_find_files(paths, exclude))
    work = functools.partial(_migrate_file, write=write)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processes = min(cores or 1, len(found) // _FILES_PER_PROCESS, 16)
    if processes < 2:
        yield from map(work, found)
        return
    pool = ProcessPoolExecutor(processes)
    try:
        yield from pool.map(work, found, chunksize=4)
    finally:
        pool.shutdown(cancel_futures=True)


def _migrate_file(path: Path | Skipped, write: bool) -> Result:
    if isinstance(path, Skipped):
        return Result(path.path, [Finding(0, "error" if path.is_error else "note", path.reason)])
    try:
        return _rewrite(path, write)
    except UnreadableError as error:
        return Result(path, [error.finding])
    except OSError as error:
        return Result(path, [Finding(0, "error", f"cannot read: {error.strerror}")])
    except (RecursionError, MemoryError):
        return Result(path, [Finding(1, "error", "cannot parse: it is nested too deeply")])
    except Exception as error:
        # Parsers have faults of their own, and the other files still deserve their turn.
        return Result(path, [Finding(1, "error", f"cannot rewrite: {error!r}")])


def _rewrite(path: Path, write: bool) -> Result:
    old = path.read_bytes()
    if path.suffix.lower() in YAML_SUFFIXES:
        text, encoding = yaml_files.decode(old)
        edits = yaml_files.rewrite(text)
    else:
        text, encoding = python_files.decode(old)
        edits = python_files.rewrite(text, is_package=path.name == "__init__.py")
    findings, new_text = sorted(edits.findings), edits.result()
    if new_text == text:
        return Result(path, findings)
    if text.encode(encoding, "surrogateescape") != old:
        raise UnreadableError(1, f"cannot keep its bytes in {encoding}: save it as UTF-8")
    new = new_text.encode(encoding, "surrogateescape")
    if encoding.startswith("utf-16"):
        # No tool takes a diff in UTF-16, so this one is for reading.
        diff = unified_diff(path, text.encode(), new_text.encode())
    else:
        diff = unified_diff(path, old, new)
    if not write:
        return Result(path, findings, diff)
    try:
        _replace_file(path, old, new)
    except OSError as error:
        return Result(
            path, [Finding(0, "error", f"cannot write: {error.strerror}"), *findings], diff
        )
    return Result(path, edits.findings_in_result(), diff, is_written=True)


def is_supported(path: Path) -> bool:
    """For a file that the user names, which may be a script with no suffix."""
    if not path.is_file():
        return False
    if path.suffix.lower() in _SUFFIXES:
        return True
    with path.open("rb") as file:
        first_line = file.readline(200)
    return first_line.startswith(b"#!") and b"python" in first_line


def _find_files(paths: Sequence[Path], exclude: Sequence[str]) -> Iterator[Path | Skipped]:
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


def _replace_file(path: Path, old: bytes, new: bytes) -> None:
    path = path.resolve()
    # A rename would go through, whatever the file's own mode.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    status = path.stat()
    descriptor, name = tempfile.mkstemp(prefix=".migrate-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(new)
            file.flush()
            sync_descriptor(descriptor)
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


def unified_diff(path: Path, old: bytes, new: bytes) -> bytes:
    """In the file's own bytes, as `git apply` and `patch -p1` take it."""
    # Neither tool patches through a link or `..`. A path outside this folder applies from the root.
    real, here = path.resolve(), Path.cwd().resolve()
    name = os.fsencode(
        real.relative_to(here if real.is_relative_to(here) else real.anchor).as_posix()
    )
    lines = difflib.diff_bytes(
        difflib.unified_diff,
        io.BytesIO(old).readlines(),
        io.BytesIO(new).readlines(),
        _header(b"a/" + name),
        _header(b"b/" + name),
    )
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )


def _header(name: bytes) -> bytes:
    if _NEEDS_QUOTING.search(name):
        return b'"%s"' % _NEEDS_QUOTING.sub(lambda match: b"\\%03o" % match[0][0], name)
    # Without the tab, a name ends at its first space.
    return name + b"\t" if b" " in name else name
