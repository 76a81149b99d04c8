"""Finds and opens the recoverables to export."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from lowmem_ckpt.cli.choosing import require_existing
from lowmem_ckpt.cli.output import UsageError
from lowmem_ckpt.errors import CheckpointError, damaged
from lowmem_ckpt.formats.copying import weights_of
from lowmem_ckpt.formats.dcp.layout import is_sharded_folder
from lowmem_ckpt.formats.safetensors_reader import is_safetensors
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.open_files import holds_tensors
from lowmem_ckpt.store import listing, manifest
from lowmem_ckpt.store.survey import REST_SUFFIX
from lowmem_ckpt.streaming.options import StreamOptions, parse_size
from lowmem_ckpt.streaming.source import Source

_READING = StreamOptions(parse_size("8MiB"))
_DAMAGE = {
    manifest.Change.CUT: "it is cut short",
    manifest.Change.DECAYED: "it fails its checksum, though nothing has written to it",
    manifest.Change.CHANGED_LINK: "it was changed in place, though other checkpoints share it",
}


@dataclass
class Input:
    name: str
    path: Path
    # None for a file of any other format, such as a tokenizer's.
    file: TensorFile | None
    # The buffers of an `AdaptedModel` that was saved with `frozen="skip"`.
    rest: TensorFile | None = None

    @property
    def has_weights(self) -> bool:
        index = self.file.index if self.file else None
        return bool(weights_of(index) or frozen.left_out(index))


def choose(
    path: Path, only: list[str] | None, open_files: contextlib.ExitStack, warnings: list[str]
) -> list[Input]:
    require_existing(path)
    if path.is_file() or is_sharded_folder(path):
        if only and set(only) != {path.stem}:
            raise UsageError(f"--only chooses among a checkpoint's files, and {path} is one file.")
        source = _open(path.stem, path, manifest.read(path.parent) or {}, open_files)
        if not source.file:
            raise UsageError(f"{path} is no checkpoint, and no file of torch's or safetensors'.")
        return [source]
    files = _files_of(path)
    entries = manifest.read(path) or {}
    if only:
        names = [name if name in files else name.removesuffix(listing.SUFFIX) for name in only]
        if unknown := [name for name in names if name not in files]:
            raise UsageError(f'{path} has no "{unknown[0]}". It has {", ".join(files)}.')
        return [_open(name, files[name], entries, open_files) for name in dict.fromkeys(names)]
    saved = {name.partition("/")[0] for name in entries}
    for name in sorted(saved - {file.name for file in files.values()}):
        if name.endswith(listing.SUFFIX):
            warnings.append(f"{path / name} was saved, but is missing now.")
    try:
        inputs = [_open(name, file, entries, open_files) for name, file in files.items()]
    except CheckpointError as error:
        raise CheckpointError(f"{error} To export the others, name them with --only.") from None
    if chosen := [source for source in inputs if source.has_weights]:
        return chosen
    raise UsageError(f"{path} holds no weights. With --only, choose among {', '.join(files)}.")


def _files_of(folder: Path) -> dict[str, Path]:
    names = sorted(os.listdir(folder))
    if files := listing.files_of(folder, names):
        return files
    if inner := [name for name in names if name.startswith(listing.PREFIX + "+")]:
        raise UsageError(f"{folder} holds checkpoints. Name one, such as {folder / inner[-1]}.")
    raise UsageError(f"{folder} is no checkpoint: it has no {listing.SUFFIX} file.")


def _open(
    name: str, path: Path, entries: dict[str, manifest.Entry], open_files: contextlib.ExitStack
) -> Input:
    entry = entries.get(path.name)
    if entry and (cause := _DAMAGE.get(manifest.compare(path, entry))):
        raise damaged(path, cause)
    if path.is_dir():
        has_tensors = is_sharded_folder(path)
    else:
        with contextlib.closing(Source(path)) as source:
            # Weights whose start is lost must not be passed over as a file of another kind.
            was_streamed = bool(entry and entry.was_streamed)
            is_blank = not any(source.read(0, 64)) and (entry is None or source.size != entry.size)
            has_tensors = was_streamed or is_blank or is_safetensors(source) or holds_tensors(path)
    if not has_tensors:
        return Input(name, path, None)
    found = Input(name, path, _keep_open(path, open_files))
    if path.suffix == listing.SUFFIX:
        rest = path.with_suffix(REST_SUFFIX)
        if rest.exists():
            found.rest = _keep_open(rest, open_files)
        elif rest.name in entries:
            raise CheckpointError(f'{rest} is missing, which holds the buffers of "{name}".')
    return found


def _keep_open(path: Path, open_files: contextlib.ExitStack) -> TensorFile:
    return open_files.enter_context(contextlib.closing(TensorFile(path, _READING)))
