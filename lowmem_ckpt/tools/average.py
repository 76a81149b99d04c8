"""What the `average` command writes. No tensor is ever in memory as a whole."""

import contextlib
import dataclasses
import math
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowmem_ckpt import torch_private
from lowmem_ckpt.cli.output import progress, warn
from lowmem_ckpt.dropin.averaging import refuse_changed_link, rename_old_keys, rests_of
from lowmem_ckpt.errors import CheckpointError, UnsafeCheckpointError, UsageError, damaged
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.tree import as_stored_tensor
from lowmem_ckpt.formats.writing import UnwritableError, write_file
from lowmem_ckpt.state import frozen
from lowmem_ckpt.store import checkpoint, damage, durable, manifest, meta, publishing
from lowmem_ckpt.store.survey import AVERAGE_OF, REST_SUFFIX, Found
from lowmem_ckpt.streaming.options import StreamOptions, parse_size
from lowmem_ckpt.tools import verify
from lowmem_ckpt.tools.means import produced_average
from lowmem_ckpt.tools.open_files import holds_tensors
from lowmem_ckpt.tools.outputs import new_files

_FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")
_START = f"{checkpoint.PREFIX}+"
# The rest of the 64 MiB is for the sums and the indexes.
_WRITE_BUFFER = parse_size("4MiB")


@dataclass
class Result:
    path: Path
    averaged: list[str]
    copied: list[str] = field(default_factory=list)


def average(
    sources: list[Found], output: Path, only: list[str], without: list[str], force: bool
) -> Result:
    is_file = output.suffix.lower() in _FILE_SUFFIXES
    if not (is_file or output.name.startswith(_START)):
        output = output / f"{_START}average"
    _check_output(output, is_file, sources, force)
    with damage.recording([source.path for source in sources]):
        names = list(dict.fromkeys(only)) or _modules(sources[0], without)
        for source in sources:
            if lacking := [name for name in names if name not in source.files]:
                raise CheckpointError(f"{source.path} has no {lacking[0]}.ckpt to average.")
        if is_file:
            return _write_file(sources, names, output, force)
        return _write_checkpoint(sources, names, without, output)


def _check_output(output: Path, is_file: bool, sources: list[Found], force: bool) -> None:
    nearest = next(path for path in output.absolute().parents if path.exists())
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is not a folder.")
    if (output.parent / meta.FILE_NAME).exists():
        raise UsageError(f"{output.parent} is a checkpoint. Choose an OUTPUT outside it.")
    read = {path.resolve() for source in sources for path in (source.path, *source.files.values())}
    if any(path.is_relative_to(output.resolve()) for path in read):
        raise UsageError(f"{output} is among what is being averaged. Choose another OUTPUT.")
    if not os.path.lexists(output):
        return
    if output.is_dir() if is_file else not (output / meta.FILE_NAME).exists():
        raise UsageError(f"{output} exists, and is no {'file' if is_file else 'checkpoint'}.")
    if not force:
        raise UsageError(f"{output} exists. Choose another OUTPUT, or pass --force.")


def _modules(first: Found, without: list[str]) -> list[str]:
    names = [n for n, path in sorted(first.files.items()) if n not in without and _is_module(path)]
    if not names:
        known = ", ".join(sorted(first.files))
        raise UsageError(f"{first.path} holds no module. With --only, choose among {known}.")
    return names


def _is_module(path: Path) -> bool:
    """Schedulers and normalizers may have tensors too, but beside other values."""
    if not holds_tensors(path):
        return False
    try:
        with contextlib.closing(TensorFile(path, StreamOptions())) as file:
            index = file.index
    except UnsafeCheckpointError as error:
        warn(f"{error} It is not averaged.")
        return False
    if not isinstance(index, dict):
        return False
    are_tensors = [as_stored_tensor(value) is not None for value in index.values()]
    has_versions = torch_private.get_metadata(index) is not None
    return bool(frozen.left_out(index)) or (any(are_tensors) and (has_versions or all(are_tensors)))


def _write_file(sources: list[Found], names: list[str], output: Path, force: bool) -> Result:
    if len(names) > 1:
        raise UsageError(
            f"A file holds one recoverable. With --only, choose among {', '.join(names)}."
        )
    paths = [source.files[names[0]] for source in sources]
    format = "safetensors" if output.suffix.lower() == ".safetensors" else "torch"
    with new_files(output.parent, [output.name], [output.name] if force else []) as staged:
        entry = _write_mean(paths, staged / output.name, format)
    if entry.partial:
        also = " and its buffers" if rests_of(paths) else ""
        warn(f'"{names[0]}" was saved with frozen="skip", so this lacks its frozen tensors{also}.')
    return Result(output, names)


def _write_checkpoint(
    sources: list[Found], names: list[str], without: list[str], output: Path
) -> Result:
    first = sources[0]
    taken = [name + end for name in (*names, *without) for end in (checkpoint.SUFFIX, REST_SUFFIX)]
    staged = publishing.Staged(output.parent, output.name.removeprefix(_START))
    with contextlib.closing(staged):
        durable.write_file(staged.folder / meta.FILE_NAME, meta.encode(_meta_of(sources)))
        synced, copied = _copy_others(first, [*taken, meta.FILE_NAME], staged.folder)
        for name in names:
            files = [source.files[name] for source in sources]
            for paths in filter(None, (files, rests_of(files))):
                target = staged.folder / paths[0].name
                synced[target] = _write_mean(paths, target, format=None)
        result = Result(staged.publish(synced), names, copied)
    # As after `prune --strip`. The recipe's checkpointer would raise for these.
    others = {name for source in sources for name in source.essentials}
    if lacking := ", ".join(sorted(others - first.essentials)):
        warn(f"{first.path} has no {lacking}, so neither has the average. Load it with `only=`.")
    return result


def _meta_of(sources: list[Found]) -> dict[str, Any]:
    """No metric is taken over, since the average has not been evaluated."""
    first = sources[0].meta
    # Just before the checkpoint whose other files it has, so a resume never prefers it.
    unixtime = math.nextafter(first.get("unixtime", time.time()), -math.inf)
    # Some recipes' predicates fail on a checkpoint without an epoch.
    kept: dict[str, Any] = {key: first[key] for key in ("end-of-epoch", "epoch") if key in first}
    names = [Path(os.path.abspath(source.path)).name for source in sources]
    return {"unixtime": unixtime, "end-of-epoch": True, **kept, AVERAGE_OF: names}


def _copy_others(
    source: Found, skip: list[str], folder: Path
) -> tuple[dict[Path, manifest.FileInfo], list[str]]:
    """Verify them first, or the new manifest would vouch for damage."""
    verdicts = verify.Verifier().checkpoint(source, skip)
    for name, cause in verify.damage_in(verdicts).items():
        raise damaged(source.path / name, cause)
    entries, synced = manifest.read(source.path) or {}, {}
    names = [n for n in verdicts if n != manifest.FILE_NAME and (source.path / n).is_file()]
    for name in names:
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.path / name, target)
        entry = entries.get(name)
        if entry and entry.mtime_ns is None and verdicts[name].status is verify.Status.OK:
            durable.sync_file(target)
            synced[target] = dataclasses.replace(entry, link_inode=None)
    return synced, sorted({name.partition("/")[0] for name in names})


def _write_mean(paths: list[Path], target: Path, format: str | None) -> manifest.FileInfo:
    """Without a `format`, that of the first file is kept. Shards become one file."""
    for path in paths:
        if not holds_tensors(path):
            raise CheckpointError(f"{path} is no file of tensors, so it cannot be averaged.")
        refuse_changed_link(path)
    if format is None:
        with contextlib.closing(TensorFile(paths[0], StreamOptions())) as file:
            format = "safetensors" if file.format == "safetensors" else "torch"
    with (
        progress("Averaging", None) as count,
        produced_average(paths, rename_old_keys, widest_first=format == "safetensors") as state,
    ):
        try:
            written = write_file(
                state, target, StreamOptions(_WRITE_BUFFER, on_progress=count), format
            )
        except UnwritableError as error:
            raise CheckpointError(str(error).replace(str(target), target.name)) from None
        return manifest.FileInfo(
            **dataclasses.asdict(written), partial=bool(frozen.left_out(state)) or None
        )
