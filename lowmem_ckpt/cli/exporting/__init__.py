"""What the `export` command does. Tensors pass through a piece at a time."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lowmem_ckpt.cli.exporting import keys, shards
from lowmem_ckpt.cli.exporting.inputs import Input, choose
from lowmem_ckpt.cli.output import UsageError
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.formats.copying import produced_from
from lowmem_ckpt.formats.writing import Produced, UnwritableError, prepare, write_file
from lowmem_ckpt.state import frozen
from lowmem_ckpt.store import listing, meta
from lowmem_ckpt.store.outputs import new_files
from lowmem_ckpt.store.survey import size_of
from lowmem_ckpt.streaming.options import StreamOptions, parse_size

_DEFAULT_SHARD_SIZE = parse_size("5GB")
# The rest of the 64 MiB is for reading, casts and indexes.
_WRITE_BUFFER = parse_size("16MiB")


@dataclass(frozen=True)
class Request:
    checkpoint: Path
    output: Path
    only: list[str] | None
    dtype: str | None
    max_shard_size: int | None
    strip_prefix: str | None
    untie: bool
    force: bool


@dataclass
class Report:
    recoverables: list[str]
    # With their sizes.
    files: dict[Path, int] = field(default_factory=dict)
    # The names that a safetensors file leaves out, each with the name that it keeps.
    tied: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def export(request: Request, on_progress: Callable[[int], object]) -> Report:
    is_safetensors = request.output.suffix.lower() == shards.SUFFIX
    _check_output(request, is_safetensors)
    with contextlib.ExitStack() as open_files:
        warnings: list[str] = []
        inputs = choose(request.checkpoint, request.only, open_files, warnings)
        report = Report([source.name for source in inputs], warnings=warnings)
        states = {s.name: _state(s, request, report) for s in inputs if s.file}
        if request.strip_prefix:
            states = keys.stripped(states, request.strip_prefix)
        options = StreamOptions(_WRITE_BUFFER, on_progress=on_progress)
        if is_safetensors:
            state = _as_one_state(inputs, states)
            report.tied = shards.ties(state)
            written = _write_safetensors(inputs, state, request, options)
        else:
            written = _write_folder(inputs, states, request, options)
        report.files = {path: size_of(path) for path in written}
    return report


def _check_output(request: Request, is_safetensors: bool) -> None:
    output = request.output
    if is_safetensors:
        if output.is_dir():
            raise UsageError(f"{output} is a folder.")
    elif request.max_shard_size:
        raise UsageError(f"--max-shard-size needs an OUTPUT that ends in {shards.SUFFIX}.")
    elif output.suffix in (".ckpt", ".pt", ".pth", ".bin", ".safetensor") and not output.is_dir():
        raise UsageError(
            f"OUTPUT is NAME{shards.SUFFIX} or a folder, and {output} looks like neither."
        )
    elif (output / meta.FILE_NAME).exists():
        raise UsageError(f"{output} is a checkpoint. Export to another folder.")
    folder = output.parent if is_safetensors else output
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is not a folder.")


def _state(source: Input, request: Request, report: Report) -> Any:
    assert source.file
    if absent := frozen.left_out(source.file.index):
        report.warnings.append(
            f'"{source.name}" was saved with frozen="skip", so the export lacks its {len(absent)} '
            f"frozen tensors, such as {next(iter(absent))}. Load it on top of the base model."
        )

    def note_overflow(key: str) -> None:
        report.warnings.append(
            f'{key} of "{source.name}" has values that {request.dtype} makes infinite.'
        )

    if request.dtype and not source.has_weights:
        report.warnings.append(f'"{source.name}" is no model\'s state dict, so it is not cast.')
    dtype = getattr(torch, request.dtype) if request.dtype else None
    state = produced_from(source.file, dtype, note_overflow)
    if source.rest:
        state = keys.merged(state, produced_from(source.rest, dtype, note_overflow))
    if request.untie and isinstance(state, dict):
        for key, value in state.items():
            if isinstance(value, Produced):
                state[key] = dataclasses.replace(value)
    return state


def _as_one_state(inputs: list[Input], states: dict[str, Any]) -> Any:
    for source in inputs:
        if not keys.has_text_keys(states.get(source.name)):
            raise UsageError(f'"{source.name}" is no state dict. Export it to a folder instead.')
    return keys.joined(states)


def _write_safetensors(
    inputs: list[Input], state: Any, request: Request, options: StreamOptions
) -> list[Path]:
    output, folder = request.output, request.output.parent
    parts = shards.split(state, output.name, request.max_shard_size or _DEFAULT_SHARD_SIZE)
    replaced = _to_replace(folder, shards.family(output), inputs, request.force)
    try:
        prepared = {name: prepare(part, "safetensors", output) for name, part in parts.items()}
    except UnwritableError as error:
        cause = str(error).removesuffix(" Use the torch format.")
        raise CheckpointError(f"{cause} Export it to a folder instead.") from None
    names = [*parts, *([shards.index_name(output.name)] if len(parts) > 1 else [])]
    with new_files(folder, names, replaced) as staged:
        for name, file in prepared.items():
            file.write(staged / name, options)
        if len(parts) > 1:
            shards.write_index(staged / names[-1], list(parts))
    return [folder / name for name in names]


def _write_folder(
    inputs: list[Input], states: dict[str, Any], request: Request, options: StreamOptions
) -> list[Path]:
    names = [source.name + listing.SUFFIX for source in inputs]
    replaced = _to_replace(request.output, names, inputs, request.force)
    with new_files(request.output, names, replaced) as staged:
        for source, name in zip(inputs, names, strict=True):
            if source.file:
                write_file(states[source.name], staged / name, options)
            elif source.path.is_dir():
                shutil.copytree(source.path, staged / name)
            else:
                shutil.copyfile(source.path, staged / name)
    return [request.output / name for name in names]


def _to_replace(folder: Path, names: list[str], inputs: list[Input], force: bool) -> list[str]:
    taken = [name for name in names if os.path.lexists(folder / name)]
    originals = {source.path.resolve() for source in inputs}
    originals.update(source.path.parent.resolve() / source.path.name for source in inputs)
    for name in taken:
        if folder.resolve() / name in originals:
            raise UsageError(f"{folder / name} is what is being exported. Choose another OUTPUT.")
    if taken and not force:
        raise UsageError(f"{folder / taken[0]} exists. Choose another OUTPUT, or pass --force.")
    return taken
