"""Writes the folder: the YAML without its `paths`, a file for each loadable, and own modules."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage, torch_private
from lowmem_ckpt.errors import CheckpointError, UsageError
from lowmem_ckpt.formats import tree
from lowmem_ckpt.formats.writing import write_file
from lowmem_ckpt.state import frozen
from lowmem_ckpt.store.checkpoint import SUFFIX, Entry, StoredCheckpoint
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.tools import export
from lowmem_ckpt.tools.choosing import is_one_file
from lowmem_ckpt.tools.export import Report, Request
from lowmem_ckpt.tools.inference import documents as yaml_files
from lowmem_ckpt.tools.inference.documents import Documents, nodes_in, python_name, references_in
from lowmem_ckpt.tools.inference.objects import Piece, class_of
from lowmem_ckpt.tools.inference.own_code import OwnCode
from lowmem_ckpt.tools.inference.sources import Finder, NotFound, Source
from lowmem_ckpt.tools.outputs import new_files, to_replace


def export_for_inference(
    request: Request,
    yaml_path: Path,
    given: Mapping[str, str],
    on_progress: Callable[[int], object],
) -> Report:
    """`given` names the sources of loadables that are not to be looked for."""
    _check(request)
    stored = export.checkpoint_at(request.checkpoint)
    documents = Documents(yaml_path)
    document = documents.resolved()
    _require_pretrainer(documents, document)
    finder = Finder(stored, document, yaml_path.parent, given)
    code = OwnCode(documents, finder.folders)
    sources = _find_all(finder, code, stored)
    report = Report([], warnings=[*finder.training.changed_numbers(), *_local_files(document)])
    report.warnings += _remove_paths(documents)
    code.make_importable(documents)
    yaml_contents = documents.contents()

    with contextlib.ExitStack() as open_files:
        inputs = _Inputs(stored, request, report, open_files)
        contents = {name + SUFFIX: inputs.content(name, source) for name, source in sources.items()}
        inputs.warn_of_unused()
        # Without its YAML a folder loads nothing, so that goes first and comes last.
        names = [*contents, *code.files, *reversed(yaml_contents)]
        originals = [*inputs.paths, *code.files.values(), yaml_path, *documents.origins.values()]
        originals += filter(None, [finder.training.path])
        replaced = to_replace(request.output, names[::-1], originals, request.force)
        options = StreamOptions(export.WRITE_BUFFER, on_progress=on_progress)
        with new_files(request.output, names, replaced) as staged:
            for name, content in {**contents, **code.files}.items():
                storage.make_folders((staged / name).parent)
                if isinstance(content, Path):
                    storage.copy(content, staged / name)
                else:
                    write_file(content, staged / name, options)
            for name, data in yaml_contents.items():
                storage.write(staged / name, data)
    report.files = {request.output / name: storage.size_of(request.output / name) for name in names}
    return report


def _check(request: Request) -> None:
    if request.only or request.max_shard_size or request.strip_prefix:
        raise UsageError(
            "With --hparams the YAML says what is exported, so it does not go with --only, "
            "--strip-prefix or --max-shard-size. See --take."
        )
    if export.is_safetensors(request.output):
        raise UsageError("With --hparams, OUTPUT is a folder.")
    export.check_output(request)
    if is_one_file(request.checkpoint):
        raise UsageError(f"--hparams needs a checkpoint, and {request.checkpoint} is one file.")


def _require_pretrainer(documents: Documents, document: dict[str, Any]) -> None:
    pretrainer = document.get("pretrainer")
    loadables = pretrainer.get("loadables") if isinstance(pretrainer, dict) else None
    if not (isinstance(loadables, dict) and loadables and "modules" in document):
        raise UsageError(
            f"{documents.path} is no inference YAML: `from_hparams` needs the key `modules`, and "
            "a `pretrainer` with `loadables:`."
        )
    if odd := [name for name in map(str, loadables) if Path(name).name != name]:
        raise UsageError(f'The loadable "{odd[0]}" needs a name that a file can have.')


def _find_all(finder: Finder, code: OwnCode, stored: StoredCheckpoint) -> dict[str, Source]:
    """Plain SpeechBrain would go on without a label encoder, so all has to be there."""
    sources, problems = {}, []
    for loadable in finder.loadables:
        try:
            sources[loadable.name] = finder.find(loadable)
        except NotFound as reason:
            if loadable.is_required:
                problems.append(f'The loadable "{loadable.name}" {reason}.')
    if problems:
        problems.append(
            "Name each with --take LOADABLE=FILE or --take LOADABLE=RECOVERABLE. The checkpoint "
            f"has {', '.join(sorted(stored.files))}."
        )
    problems += [
        f'The Python module "{module}" is not installed, and not beside the YAML or on PYTHONPATH.'
        for module in code.missing
    ]
    if problems:
        raise CheckpointError(" ".join([*problems, "Nothing was written."]))
    if all(isinstance(source, Path) for source in sources.values()):
        raise UsageError(
            f"No loadable takes anything from {stored.path}. Pass the recipe's YAML for inference, "
            "not the one for training."
        )
    return sources


def _remove_paths(documents: Documents) -> list[str]:
    """Without `paths`, a Pretrainer takes each NAME.ckpt from `source`. Return warnings."""
    unused: set[str] = set()
    for node in list(nodes_in(documents.trees)):
        if isinstance(node, dict) and "loadables" in node and node.get("paths"):
            unused |= references_in(node["paths"])
            node["paths"] = None
    unused -= references_in(documents.trees)
    warnings = []
    for key, value in documents.main.items():
        if yaml_files.tag_of(value) == yaml_files.PLACEHOLDER:
            if key in unused:
                documents.main[key] = None
            else:
                warnings.append(f'"{key}" is a placeholder, so `from_hparams` needs an override.')
    if documents.resolved()["pretrainer"].get("paths"):
        raise UsageError(f"Write the `paths` of {documents.path} beside its `loadables`.")
    return warnings


def _local_files(document: dict[str, Any]) -> Iterator[str]:
    """Warn of arguments that name something on this machine, such as an n-gram model."""
    objects = [value for value in document.values() if python_name(value)]
    for node in nodes_in(objects, seen={id(document["pretrainer"])}):
        arguments = node.values() if isinstance(node, dict) else node
        for text in arguments if isinstance(node, dict | list) else ():
            is_like_path = isinstance(text, str) and set(text) & set("/.") and text.strip("/.")
            with contextlib.suppress(OSError, ValueError):
                if is_like_path and storage.exists(Path(text)):
                    yield f"{class_of(node) or 'The YAML'} uses {text}, which is not exported."


class _Inputs:
    """Opens each source once, and notes in the report what became of it."""

    def __init__(
        self,
        stored: StoredCheckpoint,
        request: Request,
        report: Report,
        open_files: contextlib.ExitStack,
    ) -> None:
        self._stored, self._request, self._report = stored, request, report
        self._open_files = open_files
        self._recoverables: dict[str, Any] = {}
        self.paths: list[Path] = []

    def content(self, name: str, source: Source) -> Any:
        """Return a state to write, or a file to copy."""
        if isinstance(source, Path):
            self._report.sources[name] = [str(source)]
            content = self._read(name, Entry.at(source))
            if not isinstance(content, Path):
                self._report.warnings.append(
                    f'The weights of "{name}" are those of {source}, not of the checkpoint.'
                )
            return content
        states = [self._recoverable(piece.recoverable) for piece in source]
        self._report.sources[name] = _described(source)
        if len(source) == 1 and not (source[0].old or source[0].new):
            return states[0]
        state = frozen.renamed([_cut(*pair) for pair in zip(states, source, strict=True)])
        if not (state or frozen.left_out(state)):
            raise CheckpointError(
                f'{", ".join(map(str, source))} holds nothing for "{name}". Name its source with '
                "--take. Nothing was written."
            )
        return state

    def _recoverable(self, name: str) -> Any:
        if name not in self._recoverables:
            self._recoverables[name] = self._read(name, self._stored.entry(name))
            self._report.recoverables.append(name)
        return self._recoverables[name]

    def _read(self, name: str, entry: Entry) -> Any:
        source = export.open_input(name, entry, self._open_files)
        self.paths.append(source.path)
        self._report.warnings += source.warnings
        return export.state_of(source, self._request, self._report) if source.file else source.path

    def warn_of_unused(self) -> None:
        for name in sorted(set(self._stored.files) - set(self._recoverables)):
            # Damage to what is not exported is no reason to stop.
            with contextlib.suppress(CheckpointError, OSError), contextlib.ExitStack() as files:
                source = export.open_input(name, self._stored.entry(name), files)
                weights = export.weights_of(source.file.index) if source.file else []
                if any(0 not in stored.shape for stored in weights):
                    self._report.warnings.append(f'No loadable takes the weights of "{name}".')


def _cut(state: Any, piece: Piece) -> tuple[Any, Callable[[str], str]]:
    """Return the piece's part of a state, and how to rename its keys."""
    state = state if tree.has_text_keys(state) else {}

    def below(table: Mapping[str, Any]) -> OrderedDict[str, Any]:
        return OrderedDict(item for item in table.items() if f"{item[0]}.".startswith(piece.old))

    part = below(state)
    torch_private.set_metadata(part, below(torch_private.get_metadata(state) or {}))
    part = frozen.leave_out(part, below(frozen.left_out(state)))
    return part, lambda key: piece.new + key.removeprefix(piece.old)


def _described(pieces: list[Piece]) -> list[str]:
    if len({piece.recoverable for piece in pieces}) == 1 and all(p.old == p.new for p in pieces):
        return [pieces[0].recoverable]
    return list(map(str, pieces))
