"""Writes a checkpoint's weights for use elsewhere. Tensors pass through a piece at a time."""

import contextlib
import dataclasses
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lowmem_ckpt import torch_private
from lowmem_ckpt.errors import CheckpointError, UsageError, damaged
from lowmem_ckpt.formats import tree
from lowmem_ckpt.formats.kinds import is_sharded_folder
from lowmem_ckpt.formats.safetensors_file import is_safetensors
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.writing import UnwritableError, prepare, write_file
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.module_check import EXTRA_STATE
from lowmem_ckpt.store import checkpoint, manifest, meta
from lowmem_ckpt.store.checkpoint import SUFFIX
from lowmem_ckpt.store.survey import REST_SUFFIX, size_of
from lowmem_ckpt.streaming.options import StreamOptions, parse_size
from lowmem_ckpt.streaming.segments import CHUNK_BYTES, Produced
from lowmem_ckpt.streaming.source import Source
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, same_layout
from lowmem_ckpt.tools import hub_shards
from lowmem_ckpt.tools.choosing import require_existing
from lowmem_ckpt.tools.open_files import holds_tensors
from lowmem_ckpt.tools.outputs import new_files

_READING = StreamOptions(parse_size("8MiB"))
_DAMAGE = {
    manifest.Change.CUT: "it is cut short",
    manifest.Change.DECAYED: "it fails its checksum, though nothing has written to it",
    manifest.Change.CHANGED_LINK: "it was changed in place, though other checkpoints share it",
}

_DEFAULT_SHARD_SIZE = parse_size("5GB")
# The rest of the 64 MiB is for reading, casts and indexes.
_WRITE_BUFFER = parse_size("16MiB")

# Each read of a transposed tensor takes a pass over all of it, so it fetches this many chunks.
_STRIDED_CHUNKS = 16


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


def _open_inputs(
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
        names = [name if name in files else name.removesuffix(checkpoint.SUFFIX) for name in only]
        if unknown := [name for name in names if name not in files]:
            raise UsageError(f'{path} has no "{unknown[0]}". It has {", ".join(files)}.')
        return [_open(name, files[name], entries, open_files) for name in dict.fromkeys(names)]
    saved = {name.partition("/")[0] for name in entries}
    for name in sorted(saved - {file.name for file in files.values()}):
        if name.endswith(checkpoint.SUFFIX):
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
    if files := checkpoint.files_of(folder, names):
        return files
    if inner := [name for name in names if name.startswith(checkpoint.PREFIX + "+")]:
        raise UsageError(f"{folder} holds checkpoints. Name one, such as {folder / inner[-1]}.")
    raise UsageError(f"{folder} is no checkpoint: it has no {checkpoint.SUFFIX} file.")


def _open(
    name: str, path: Path, entries: dict[str, manifest.FileInfo], open_files: contextlib.ExitStack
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
    if path.suffix == checkpoint.SUFFIX:
        rest = path.with_suffix(REST_SUFFIX)
        if rest.exists():
            found.rest = _keep_open(rest, open_files)
        elif rest.name in entries:
            raise CheckpointError(f'{rest} is missing, which holds the buffers of "{name}".')
    return found


def _keep_open(path: Path, open_files: contextlib.ExitStack) -> TensorFile:
    return open_files.enter_context(contextlib.closing(TensorFile(path, _READING)))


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
    is_safetensors = request.output.suffix.lower() == hub_shards.SUFFIX
    _check_output(request, is_safetensors)
    with contextlib.ExitStack() as open_files:
        warnings: list[str] = []
        inputs = _open_inputs(request.checkpoint, request.only, open_files, warnings)
        report = Report([source.name for source in inputs], warnings=warnings)
        states = {s.name: _state(s, request, report) for s in inputs if s.file}
        if request.strip_prefix:
            states = stripped(states, request.strip_prefix)
        options = StreamOptions(_WRITE_BUFFER, on_progress=on_progress)
        if is_safetensors:
            state = _as_one_state(inputs, states)
            report.tied = hub_shards.ties(state)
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
        raise UsageError(f"--max-shard-size needs an OUTPUT that ends in {hub_shards.SUFFIX}.")
    elif output.suffix in (".ckpt", ".pt", ".pth", ".bin", ".safetensor") and not output.is_dir():
        raise UsageError(
            f"OUTPUT is NAME{hub_shards.SUFFIX} or a folder, and {output} looks like neither."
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
        state = merged(state, produced_from(source.rest, dtype, note_overflow))
    if request.untie and isinstance(state, dict):
        for key, value in state.items():
            if isinstance(value, Produced):
                state[key] = dataclasses.replace(value)
    return state


def _as_one_state(inputs: list[Input], states: dict[str, Any]) -> Any:
    for source in inputs:
        if not has_text_keys(states.get(source.name)):
            raise UsageError(f'"{source.name}" is no state dict. Export it to a folder instead.')
    return joined(states)


def _write_safetensors(
    inputs: list[Input], state: Any, request: Request, options: StreamOptions
) -> list[Path]:
    output, folder = request.output, request.output.parent
    parts = hub_shards.split(state, output.name, request.max_shard_size or _DEFAULT_SHARD_SIZE)
    replaced = _to_replace(folder, hub_shards.family(output), inputs, request.force)
    try:
        prepared = {name: prepare(part, "safetensors", output) for name, part in parts.items()}
    except UnwritableError as error:
        cause = str(error).removesuffix(" Use the torch format.")
        raise CheckpointError(f"{cause} Export it to a folder instead.") from None
    names = [*parts, *([hub_shards.index_name(output.name)] if len(parts) > 1 else [])]
    with new_files(folder, names, replaced) as staged:
        for name, file in prepared.items():
            file.write(staged / name, options)
        if len(parts) > 1:
            hub_shards.write_index(staged / names[-1], list(parts))
    return [folder / name for name in names]


def _write_folder(
    inputs: list[Input], states: dict[str, Any], request: Request, options: StreamOptions
) -> list[Path]:
    names = [source.name + SUFFIX for source in inputs]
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


def has_text_keys(state: Any) -> bool:
    return isinstance(state, dict) and all(type(key) is str for key in state)


def stripped(states: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    prefix = prefix.removesuffix(".") + "."
    chosen = {
        name: state
        for name, state in states.items()
        if has_text_keys(state) and any(key.startswith(prefix) for key in state)
    }
    if not chosen:
        raise UsageError(f'No key starts with "{prefix}".')
    result = dict(states)
    for name, state in chosen.items():
        result[name] = _renamed([(state, lambda key: key.removeprefix(prefix))])
    return result


def joined(states: Mapping[str, Any]) -> Any:
    """Return what a `ModuleDict` of the recoverables would save, unless there is only one."""
    if len(states) == 1:
        return next(iter(states.values()))
    return _renamed([(state, f"{name}.".__add__) for name, state in states.items()])


def merged(*parts: Any) -> OrderedDict[str, Any]:
    if not all(map(has_text_keys, parts)):
        raise CheckpointError("A .rest file, or the .ckpt file beside it, is no state dict.")
    return _renamed([(part, str) for part in parts])


def _renamed(states: list[tuple[Any, Callable[[str], str]]]) -> OrderedDict[str, Any]:
    result: OrderedDict[str, Any] = OrderedDict()
    metadata: OrderedDict[str, Any] = OrderedDict()
    absent = {}
    for state, rename in states:
        for key, value in state.items():
            if rename(key) in result:
                raise UsageError(f'Two keys would both become "{rename(key)}".')
            result[rename(key)] = value
        absent.update({rename(key): value for key, value in frozen.left_out(state).items()})
        # A wrapper comes before what it wraps, so the inner entry wins.
        for path, entry in torch_private.get_metadata(frozen.leave_out(state, {})).items():
            metadata[rename(f"{path}." if path else "")[:-1]] = entry
    torch_private.set_metadata(result, metadata)
    return frozen.leave_out(result, absent)


def weights_of(index: Any) -> list[StoredTensor]:
    """The tensors that `Module.to` would reach. An optimizer keeps its own further down."""
    items = index.items() if isinstance(index, dict) else ()
    found = (tree.as_stored_tensor(v) for key, v in items if not str(key).endswith(EXTRA_STATE))
    return [stored for stored in found if stored]


def produced_from(
    file: TensorFile,
    dtype: torch.dtype | None = None,
    on_overflow: Callable[[str], object] | None = None,
) -> Any:
    """Return the file's state with a `Produced` for each dense tensor. Ties are kept.

    Floating-point weights are cast to `dtype`. Those below 16 bits are quantized, and stay.
    `on_overflow` gets the key of each tensor in which the cast makes a finite value infinite.
    """
    made: dict[Hashable, Produced] = {}
    cast = {
        stored.identity
        for stored in weights_of(file.index)
        if stored.dtype.is_floating_point and stored.dtype.itemsize > 1
    }

    def replace(value: Any) -> Any:
        stored = tree.as_stored_tensor(value)
        if stored is None:
            return file.load(value)
        if stored.identity not in made:
            target = dtype if dtype and stored.identity in cast else stored.dtype
            made[stored.identity] = _produced(file, stored, target, on_overflow)
        return made[stored.identity]

    return tree.substitute(file.index, replace, {})


def _produced(
    file: TensorFile,
    stored: StoredTensor,
    dtype: torch.dtype,
    on_overflow: Callable[[str], object] | None,
) -> Produced:
    def chunks() -> Iterator[torch.Tensor]:
        is_in_order = same_layout(stored.shape, stored.stride, contiguous_stride(stored.shape))
        count = CHUNK_BYTES // max(stored.dtype.itemsize, dtype.itemsize)
        report = on_overflow if dtype != stored.dtype else None
        for chunk in file.chunks(stored, count if is_in_order else count * _STRIDED_CHUNKS):
            for part in chunk.split(count):
                if report and _overflows(part, dtype):
                    report(next(tree.keys_of(stored.record, file.index)))
                    report = None
                yield part

    return Produced(dtype, stored.shape, chunks)


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> bool:
    limit = torch.finfo(dtype).max
    if limit >= torch.finfo(values.dtype).max:
        return False
    lowest, highest = torch.aminmax(values)
    if -limit <= lowest.item() and highest.item() <= limit:
        return False
    return bool((values.to(dtype).isinf() & values.isfinite()).any())
