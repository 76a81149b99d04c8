"""Writes a checkpoint's weights for use elsewhere. Tensors pass through a piece at a time."""

import contextlib
import dataclasses
import json
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError, UsageError, damaged
from lowmem_ckpt.formats import safetensors_file, tree
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.writing import UnwritableError, prepare, write_file
from lowmem_ckpt.state import frozen
from lowmem_ckpt.state.module_check import EXTRA_STATE
from lowmem_ckpt.storage import urls
from lowmem_ckpt.store import copying, health, meta, publishing
from lowmem_ckpt.store.checkpoint import PREFIX, SUFFIX, Entry, StoredCheckpoint, as_far_as_readable
from lowmem_ckpt.store.flaws import Flaw
from lowmem_ckpt.store.names import Identity
from lowmem_ckpt.streaming.options import StreamOptions, parse_size
from lowmem_ckpt.streaming.segments import CHUNK_BYTES, Produced
from lowmem_ckpt.streaming.stored import StoredTensor, contiguous_stride, same_layout
from lowmem_ckpt.tools.choosing import is_one_file
from lowmem_ckpt.tools.outputs import new_files, require_folder, to_replace

_TO_A_FOLDER = "Export it to a folder instead."
_READING = StreamOptions(parse_size("8MiB"))


_DEFAULT_SHARD_SIZE = parse_size("5GB")
# The rest of the 64 MiB is for reading, casts and indexes.
WRITE_BUFFER = parse_size("16MiB")

# Each read of a transposed tensor takes a pass over all of it, so it fetches this many chunks.
_STRIDED_CHUNKS = 16

_SAFETENSORS = ".safetensors"


@dataclass
class Input:
    name: str
    path: Path
    # None for a file of any other format, such as a tokenizer's.
    file: TensorFile | None
    # The buffers of an `AdaptedModel` that was saved with `frozen="skip"`.
    rest: TensorFile | None = None
    flaws: Sequence[Flaw] = ()

    @property
    def has_weights(self) -> bool:
        index = self.file.index if self.file else None
        return bool(weights_of(index) or frozen.left_out(index))

    @property
    def warnings(self) -> list[str]:
        return [f"{self.path.parent}/{flaw}." for flaw in self.flaws]


def _open_inputs(
    path: Path, only: list[str] | None, open_files: contextlib.ExitStack, warnings: list[str]
) -> list[Input]:
    if is_one_file(path):
        if only and set(only) != {path.stem}:
            raise UsageError(f"--only chooses among a checkpoint's files, and {path} is one file.")
        source = open_input(path.stem, Entry.at(path), open_files)
        if not source.file:
            raise UsageError(f"{path} is no checkpoint, and no file of torch's or safetensors'.")
        return [source]
    stored = checkpoint_at(path)
    files = sorted(stored.files, key=stored.files.__getitem__)
    if only:
        names = [name if name in files else name.removesuffix(SUFFIX) for name in only]
        if unknown := [name for name in names if name not in files]:
            raise UsageError(f'{path} has no "{unknown[0]}". It has {", ".join(files)}.')
        return [open_input(name, stored.entry(name), open_files) for name in dict.fromkeys(names)]
    for name in sorted(set(filter(None, map(health.owner_of, stored.described))) - set(files)):
        warnings.append(f"{path / name}{SUFFIX} was saved, but is missing now.")
    try:
        inputs = [open_input(name, stored.entry(name), open_files) for name in files]
    except CheckpointError as error:
        raise CheckpointError(f"{error} To export the others, name them with --only.") from None
    if chosen := [source for source in inputs if source.has_weights]:
        return chosen
    raise UsageError(f"{path} holds no weights. With --only, choose among {', '.join(files)}.")


def checkpoint_at(path: Path) -> StoredCheckpoint:
    stored = as_far_as_readable(path, storage.listing(path))
    stored.require_known_format()
    if not stored.files:
        raise UsageError(f"{path} is no checkpoint: it has no {SUFFIX} file.")
    return stored


def open_input(name: str, entry: Entry, open_files: contextlib.ExitStack) -> Input:
    if not entry.holds_tensors(if_blank=True):
        entry.check(_READING)
        return Input(name, entry.path, None, flaws=entry.flaws)
    files = [open_files.enter_context(part.open(_READING)) for part in entry.parts]
    return Input(name, entry.path, files[0], files[1] if files[1:] else None, entry.flaws)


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
    # For each loadable of an inference YAML, the recoverables, parts or file that it comes from.
    sources: dict[str, list[str]] = field(default_factory=dict)


def export(request: Request, on_progress: Callable[[int], object]) -> Report:
    check_output(request)
    with contextlib.ExitStack() as open_files:
        warnings: list[str] = []
        inputs = _open_inputs(request.checkpoint, request.only, open_files, warnings)
        report = Report([source.name for source in inputs], warnings=warnings)
        warnings += [warning for source in inputs for warning in source.warnings]
        states = {s.name: state_of(s, request, report) for s in inputs if s.file}
        if request.strip_prefix:
            states = stripped(states, request.strip_prefix)
        options = StreamOptions(WRITE_BUFFER, on_progress=on_progress)
        if is_safetensors(request.output):
            state = _as_one_state(inputs, states)
            report.tied = _ties(state)
            written = _write_safetensors(inputs, state, request, options)
        else:
            written = _write_folder(inputs, states, request, options)
        report.files = {path: storage.size_of(path) for path in written}
    return report


def export_whole(request: Request, on_progress: Callable[[int], object]) -> Report:
    source, root = request.checkpoint, request.output
    if any(
        (request.only, request.dtype, request.max_shard_size, request.strip_prefix, request.untie)
    ):
        raise UsageError("--whole changes nothing, so it goes with no option but --force.")
    if is_one_file(source) or not storage.exists(source / meta.FILE_NAME):
        raise UsageError(f"{source} is not one checkpoint. `list` shows those in a folder.")
    stored = health.scan_one(source)
    stored.require_known_format()
    for name, cause in stored.damage.items() if not health.may_be_whole(stored) else ():
        raise damaged(source / name, cause)
    require_folder(root)
    if storage.exists(root / meta.FILE_NAME):
        raise UsageError(f"{root} is a checkpoint. Export to another folder.")
    name = Identity.of(urls.absolute(source), stored.meta).name
    to_replace(root, [name], [source], request.force)
    with contextlib.closing(publishing.Staged(root, name.removeprefix(f"{PREFIX}+"))) as staged:
        path = copying.copy(stored, staged, on_progress)
    warnings = [f"{source}/{flaw}." for flaw in stored.flaws]
    return Report(sorted(stored.files), {path: storage.size_of(path)}, warnings=warnings)


def is_safetensors(output: Path) -> bool:
    return output.suffix.lower() == _SAFETENSORS


def check_output(request: Request) -> None:
    output = request.output
    if is_safetensors(output):
        if storage.is_folder(output):
            raise UsageError(f"{output} is a folder.")
    elif request.max_shard_size:
        raise UsageError(f"--max-shard-size needs an OUTPUT that ends in {_SAFETENSORS}.")
    elif output.suffix in (".ckpt", ".pt", ".pth", ".bin", ".safetensor") and not storage.is_folder(
        output
    ):
        raise UsageError(
            f"OUTPUT is NAME{_SAFETENSORS} or a folder, and {output} looks like neither."
        )
    elif storage.exists(output / meta.FILE_NAME):
        raise UsageError(f"{output} is a checkpoint. Export to another folder.")
    require_folder(output.parent if is_safetensors(output) else output)


def state_of(source: Input, request: Request, report: Report) -> Any:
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
    state = frozen.with_corrected_keys(state)
    if request.untie and isinstance(state, dict):
        for key, value in state.items():
            if isinstance(value, Produced):
                state[key] = dataclasses.replace(value)
    return state


def _as_one_state(inputs: list[Input], states: dict[str, Any]) -> Any:
    for source in inputs:
        if not tree.has_text_keys(states.get(source.name)):
            raise UsageError(f'"{source.name}" is no state dict. {_TO_A_FOLDER}')
    return joined(states)


def _write_safetensors(
    inputs: list[Input], state: Any, request: Request, options: StreamOptions
) -> list[Path]:
    output, folder = request.output, request.output.parent
    parts = _split_into_shards(state, output.name, request.max_shard_size or _DEFAULT_SHARD_SIZE)
    replaced = to_replace(folder, _earlier_files(output), [s.path for s in inputs], request.force)
    try:
        prepared = {
            name: prepare(part, "safetensors", output, _TO_A_FOLDER) for name, part in parts.items()
        }
    except UnwritableError as error:
        raise CheckpointError(str(error)) from None
    names = [*parts, *([_index_name(output.name)] if len(parts) > 1 else [])]
    with new_files(folder, names, replaced) as staged:
        for name, file in prepared.items():
            file.write(staged / name, options)
        if len(parts) > 1:
            _write_index(staged / names[-1], list(parts))
    return [folder / name for name in names]


def _write_folder(
    inputs: list[Input], states: dict[str, Any], request: Request, options: StreamOptions
) -> list[Path]:
    names = [source.name + SUFFIX for source in inputs]
    replaced = to_replace(request.output, names, [s.path for s in inputs], request.force)
    with new_files(request.output, names, replaced) as staged:
        for source, name in zip(inputs, names, strict=True):
            if source.file:
                write_file(states[source.name], staged / name, options)
            else:
                storage.copy(source.path, staged / name)
    return [request.output / name for name in names]


def stripped(states: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    prefix = prefix.removesuffix(".") + "."
    chosen = {
        name: state
        for name, state in states.items()
        if tree.has_text_keys(state) and any(key.startswith(prefix) for key in state)
    }
    if not chosen:
        raise UsageError(f'No key starts with "{prefix}".')
    result = dict(states)
    for name, state in chosen.items():
        result[name] = frozen.renamed([(state, lambda key: key.removeprefix(prefix))])
    return result


def joined(states: Mapping[str, Any]) -> Any:
    """Return what a `ModuleDict` of the recoverables would save, unless there is only one."""
    if len(states) == 1:
        return next(iter(states.values()))
    return frozen.renamed([(state, f"{name}.".__add__) for name, state in states.items()])


def merged(*parts: Any) -> OrderedDict[str, Any]:
    if not all(map(tree.has_text_keys, parts)):
        raise CheckpointError("A .rest file, or the .ckpt file beside it, is no state dict.")
    return frozen.renamed([(part, str) for part in parts])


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


def _index_name(name: str) -> str:
    return f"{name}.index.json"


def _earlier_files(output: Path) -> list[str]:
    """The files that an earlier export may have left. Readers would mix them with the new ones."""
    shard = re.compile(rf"{re.escape(output.stem)}-\d{{5,}}-of-\d{{5,}}{re.escape(output.suffix)}")
    present = sorted(storage.listing(output.parent)) if storage.is_folder(output.parent) else []
    return [_index_name(output.name), output.name, *filter(shard.fullmatch, present)]


def _ties(state: dict[str, Any]) -> dict[str, str]:
    first: dict[Produced, str] = {}
    tensors = {key: value for key, value in state.items() if isinstance(value, Produced)}
    return {key: first[t] for key, t in tensors.items() if first.setdefault(t, key) != key}


def _split_into_shards(state: dict[str, Any], name: str, limit: int) -> dict[str, Any]:
    """Return each shard's state, by its name. A larger tensor than `limit` gets its own shard.

    The names are Hugging Face's, like `model-00001-of-00002.safetensors`.
    """
    parts: list[OrderedDict[str, Any]] = [OrderedDict()]
    homes: dict[Produced, OrderedDict[str, Any]] = {}
    used = 0
    for key, value in _items(state, limit):
        if isinstance(value, Produced) and value in homes:
            homes[value][key] = value
            continue
        size = _size(value)
        if used and size and used + size > limit:
            parts.append(OrderedDict())
            used = 0
        parts[-1][key] = value
        used += size
        if isinstance(value, Produced):
            homes[value] = parts[-1]
    if len(parts) == 1:
        return {name: state}
    for part in parts:
        vars(part).update(getattr(state, "__dict__", {}))
    stem, suffix = os.path.splitext(name)
    return {f"{stem}-{n:05}-of-{len(parts):05}{suffix}": p for n, p in enumerate(parts, 1)}


def _items(state: dict[Any, Any], limit: int, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Take apart a dict that is too large for one shard, such as an optimizer's `state`."""
    for key, value in state.items():
        name = f"{prefix}{key}"
        if (
            isinstance(value, dict)
            and _size(value) > limit
            and not name.endswith(EXTRA_STATE)
            # No two values may end up with one name.
            and len(set(map(str, value))) == len(value)
            and not any(str(other).startswith(f"{key}.") for other in state)
        ):
            yield from _items(value, limit, f"{name}.")
        else:
            yield name, value


def _size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Produced) else 0


def _write_index(path: Path, shards: list[str]) -> None:
    weight_map, total = {}, 0
    for shard in shards:
        with storage.open_source(path.parent / shard) as source:
            records = safetensors_file.read_records(source, verify=True)
        weight_map.update(dict.fromkeys(records, shard))
        total += sum(record.size for record in records.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    storage.write(path, json.dumps(index, indent=2).encode() + b"\n")
