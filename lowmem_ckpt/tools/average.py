"""Writes the mean of checkpoints as a new one, or as a file. It holds no whole tensor."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage, torch_private
from lowmem_ckpt.errors import CheckpointError, UnsafeCheckpointError, UsageError, damaged
from lowmem_ckpt.formats.tree import as_stored_tensor
from lowmem_ckpt.formats.writing import UnwritableError, prepare
from lowmem_ckpt.state import frozen
from lowmem_ckpt.storage import urls
from lowmem_ckpt.store import health, manifest, meta, publishing
from lowmem_ckpt.store.checkpoint import PREFIX, REST_SUFFIX, SUFFIX, Entry, StoredCheckpoint
from lowmem_ckpt.store.flaws import non_finite
from lowmem_ckpt.store.retention import AVERAGE_OF
from lowmem_ckpt.streaming.options import StreamOptions, parse_size
from lowmem_ckpt.tools import verify
from lowmem_ckpt.tools.choosing import require_known
from lowmem_ckpt.tools.means import produced_average, rests_of
from lowmem_ckpt.tools.outputs import new_files, require_folder

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")
_START = f"{PREFIX}+"
# The rest of the 64 MiB is for the sums and the indexes.
_WRITE_BUFFER = parse_size("4MiB")


@dataclass
class Result:
    path: Path
    averaged: list[str]
    copied: list[str] = field(default_factory=list)


def average(
    sources: list[StoredCheckpoint],
    output: Path,
    only: list[str],
    without: list[str],
    force: bool,
    on_progress: Callable[[int], object],
) -> Result:
    first, others = sources[0], sources[1:]
    require_known([*only, *without], first.files, first.path)
    if both := set(only) & set(without):
        raise UsageError(f'"{both.pop()}" is in both --only and --without.')
    is_file = output.suffix.lower() in _FILE_SUFFIXES
    if not (is_file or output.name.startswith(_START)):
        output = output / f"{_START}average"
    _check_output(output, is_file, sources, force)
    chosen = {name: first.entry(name) for name in only} or _modules(first, without)
    for source in others:
        if lacking := [name for name in chosen if name not in source.files]:
            raise CheckpointError(f"{source.path} has no {lacking[0]}.ckpt to average.")
    entries = {name: [entry, *(s.entry(name) for s in others)] for name, entry in chosen.items()}
    options = StreamOptions(_WRITE_BUFFER, on_progress=on_progress)
    if is_file:
        return _write_file(entries, output, force, options)
    return _write_checkpoint(sources, entries, without, output, options)


def _check_output(
    output: Path, is_file: bool, sources: list[StoredCheckpoint], force: bool
) -> None:
    require_folder(output.absolute().parent)
    if storage.exists(output.parent / meta.FILE_NAME):
        raise UsageError(f"{output.parent} is a checkpoint. Choose an OUTPUT outside it.")
    read = {
        storage.resolve(path)
        for source in sources
        for path in (source.path, *source.files.values())
    }
    if any(path.is_relative_to(storage.resolve(output)) for path in read):
        raise UsageError(f"{output} is among what is being averaged. Choose another OUTPUT.")
    if not storage.exists(output, follow_links=False):
        return
    if storage.is_folder(output) if is_file else not storage.exists(output / meta.FILE_NAME):
        raise UsageError(f"{output} exists, and is no {'file' if is_file else 'checkpoint'}.")
    if not force:
        raise UsageError(f"{output} exists. Choose another OUTPUT, or pass --force.")


def _modules(first: StoredCheckpoint, without: list[str]) -> dict[str, Entry]:
    entries = {name: first.entry(name) for name in sorted(first.files) if name not in without}
    if modules := {name: entry for name, entry in entries.items() if _is_module(entry)}:
        return modules
    known = ", ".join(sorted(first.files))
    raise UsageError(f"{first.path} holds no module. With --only, choose among {known}.")


def _is_module(entry: Entry) -> bool:
    """Schedulers and normalizers may have tensors too, but beside other values."""
    if not entry.holds_tensors():
        return False
    try:
        with entry.open(StreamOptions()) as file:
            index = file.index
    except UnsafeCheckpointError as error:
        logger.warning("%s It is not averaged.", error)
        return False
    if not isinstance(index, dict):
        return False
    are_tensors = [as_stored_tensor(value) is not None for value in index.values()]
    has_versions = torch_private.get_metadata(index) is not None
    return bool(frozen.left_out(index)) or (any(are_tensors) and (has_versions or all(are_tensors)))


def _write_file(
    entries: dict[str, list[Entry]], output: Path, force: bool, options: StreamOptions
) -> Result:
    if len(entries) > 1:
        raise UsageError(
            f"A file holds one recoverable. With --only, choose among {', '.join(entries)}."
        )
    ((name, parts),) = entries.items()
    format = "safetensors" if output.suffix.lower() == ".safetensors" else "torch"
    with new_files(output.parent, [output.name], [output.name] if force else []) as staged:
        info = _write_mean(parts, staged / output.name, format, options)
    if info.partial:
        message = '"%s" was saved with frozen="skip", so this lacks its frozen tensors%s.'
        logger.warning(message, name, " and its buffers" if rests_of(parts) else "")
    return Result(output, [name])


def _write_checkpoint(
    sources: list[StoredCheckpoint],
    entries: dict[str, list[Entry]],
    without: list[str],
    output: Path,
    options: StreamOptions,
) -> Result:
    first = sources[0]
    taken = [name + end for name in (*entries, *without) for end in (SUFFIX, REST_SUFFIX)]
    staged = publishing.Staged(output.parent, output.name.removeprefix(_START))
    with contextlib.closing(staged):
        staged.write_meta(meta.encode(_meta_of(sources)))
        synced, copied = _copy_others(first, [*taken, meta.FILE_NAME], staged.folder)
        for files in entries.values():
            for parts in filter(None, (files, rests_of(files))):
                target = staged.folder / parts[0].path.name
                synced[target] = _write_mean(parts, target, None, options)
        inherited = [flaw for files in entries.values() for file in files for flaw in file.flaws]
        inherited = non_finite(inherited) + [flaw for flaw in first.flaws if flaw.file in copied]
        staged.write_manifest(synced, found=list({flaw.file: flaw for flaw in inherited}.values()))
        result = Result(staged.publish(), list(entries), copied)
    # As after `prune --strip`. The recipe's checkpointer would raise for these.
    others = {name for source in sources for name in health.essentials(source)}
    if lacking := ", ".join(sorted(others - health.essentials(first))):
        message = "%s has no %s, so neither has the average. Load it with `only=`."
        logger.warning(message, first.path, lacking)
    return result


def _meta_of(sources: list[StoredCheckpoint]) -> dict[str, Any]:
    """No metric is taken over, since the average has not been evaluated."""
    first = sources[0].meta
    # Just before the checkpoint whose other files it has, so a resume prefers that one.
    unixtime = math.nextafter(first.get("unixtime", time.time()), -math.inf)
    # Some recipes' predicates fail on a checkpoint without an epoch.
    kept: dict[str, Any] = {key: first[key] for key in ("end-of-epoch", "epoch") if key in first}
    names = [urls.absolute(source.path).name for source in sources]
    return {"unixtime": unixtime, "end-of-epoch": True, **kept, AVERAGE_OF: names}


def _copy_others(
    source: StoredCheckpoint, skip: list[str], folder: Path
) -> tuple[dict[Path, manifest.FileInfo], list[str]]:
    """Verify them first, or the new manifest would vouch for damage."""
    verdicts = verify.Verifier().checkpoint(source, skip)
    for name, cause in verify.damage_in(verdicts).items():
        source.record_all({name: cause})
        raise damaged(source.path / name, cause)
    synced = {}
    names = [n for n in verdicts if n != manifest.FILE_NAME and storage.is_file(source.path / n)]
    for name in names:
        info = source.described.get(name)
        is_known = info and info.mtime_ns is None and verdicts[name].status is verify.Condition.OK
        storage.make_folders((folder / name).parent)
        storage.copy(source.path / name, folder / name, sync=bool(is_known))
        if info and is_known:
            synced[folder / name] = info._replace(link_inode=None)
    return synced, sorted({name.partition("/")[0] for name in names})


def _write_mean(
    entries: list[Entry], target: Path, format: str | None, options: StreamOptions
) -> manifest.FileInfo:
    """Without a `format`, that of the first file is kept. Shards become one file."""
    for entry in entries:
        if not entry.holds_tensors():
            raise CheckpointError(f"{entry.path} is no file of tensors, so it cannot be averaged.")
    if format is None:
        with entries[0].open(StreamOptions()) as file:
            format = "safetensors" if file.format == "safetensors" else "torch"
    with produced_average(entries, frozen.with_corrected_keys, format == "safetensors") as state:
        try:
            written = prepare(state, format, target.name).write(target, options)
        except UnwritableError as error:
            raise CheckpointError(str(error)) from None
        return manifest.FileInfo(**vars(written), partial=bool(frozen.left_out(state)) or None)
