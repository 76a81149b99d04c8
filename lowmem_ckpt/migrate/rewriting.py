"""From paths to one result for each file. No file's failure stops the others."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from lowmem_ckpt.migrate import files, python_files, yaml_files
from lowmem_ckpt.migrate.diffs import unified_diff
from lowmem_ckpt.migrate.findings import Finding, UnreadableError

# With fewer, starting a process costs more than it saves.
_FILES_PER_PROCESS = 32


@dataclass(frozen=True)
class Result:
    path: Path
    findings: Sequence[Finding] = ()
    diff: bytes = b""
    is_written: bool = False


def migrate(paths: Sequence[Path], exclude: Sequence[str], *, write: bool) -> Iterator[Result]:
    found = list(files.find(paths, exclude))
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


def _migrate_file(path: Path | files.Skipped, write: bool) -> Result:
    if isinstance(path, files.Skipped):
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
    if path.suffix.lower() in files.YAML_SUFFIXES:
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
        files.replace(path, old, new)
    except OSError as error:
        return Result(
            path, [Finding(0, "error", f"cannot write: {error.strerror}"), *findings], diff
        )
    return Result(path, edits.findings_in_result(), diff, is_written=True)
