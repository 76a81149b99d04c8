"""Finds what each loadable of a `Pretrainer` is to get. It fetches nothing, and never guesses."""

import fnmatch
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowmem_ckpt import storage
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.storage.urls import absolute, is_url
from lowmem_ckpt.store import health
from lowmem_ckpt.store.checkpoint import SUFFIX, Entry, StoredCheckpoint
from lowmem_ckpt.tools.inference.documents import nodes_in, python_name
from lowmem_ckpt.tools.inference.objects import Piece, Training, class_of, keys_of

# What recipes call the files of these classes. The patterns are for the class and for the file.
_USUAL_NAMES = {
    "SentencePieceProcessor": "*.model",
    "*CategoricalEncoder": "*encoder.txt",
    "*TextEncoder": "*encoder.txt",
}

Source = list[Piece] | Path


class NotFound(Exception):
    """Its text goes on after the name of the loadable."""


@dataclass(frozen=True)
class Loadable:
    name: str
    node: Any
    # What its entry in `paths` says.
    path: Path | None
    # The top-level keys of its object.
    keys: list[str]
    is_required: bool

    @property
    def file_name(self) -> str:
        return self.path.name if self.path else self.name + SUFFIX


def loadables_of(pretrainer: Mapping[str, Any], document: dict[str, Any]) -> list[Loadable]:
    def table(name: str) -> Mapping[str, Any]:
        return found if isinstance(found := pretrainer.get(name), dict) else {}

    def path_of(name: str) -> Path | None:
        # A `FetchSource` has the path last.
        texts = [node for node in nodes_in(table("paths").get(name)) if isinstance(node, str)]
        return Path(texts[-1]) if texts else None

    def is_required(name: str) -> bool:
        condition = table("conditions").get(name, True)
        return bool(python_name(condition) or condition)

    return [
        Loadable(str(name), node, path_of(name), keys_of(node, document), is_required(name))
        for name, node in table("loadables").items()
    ]


class Finder:
    def __init__(
        self,
        stored: StoredCheckpoint,
        document: dict[str, Any],
        yaml_folder: Path,
        given: Mapping[str, str],
    ) -> None:
        self._stored, self._yaml_folder, self._given = stored, yaml_folder, given
        self.loadables = loadables_of(document["pretrainer"], document)
        names = [loadable.name for loadable in self.loadables]
        if unknown := [name for name in given if name not in names]:
            raise UsageError(f'There is no loadable "{unknown[0]}", only {", ".join(names)}.')
        # With those that have gone, for which nothing else may stand in.
        self._saved = {*stored.files, *filter(None, map(health.owner_of, stored.described))}
        above = _folders_above(stored.path, 3)
        self.training = Training(above, self._saved, document)
        # The save folder, and the output folder if that is known.
        self.folders = _folders_above(stored.path, 1)
        if self.training.path and self.training.path.parent not in self.folders:
            self.folders.append(self.training.path.parent)

    def find(self, loadable: Loadable) -> Source:
        if loadable.name in self._given:
            source = self._as_given(self._given[loadable.name])
        else:
            source = self._in_checkpoint(loadable) or self._beside_checkpoint(loadable)
        for piece in source if isinstance(source, list) else ():
            if piece.recoverable not in self._stored.files:
                raise NotFound(f"is in {piece.recoverable}{SUFFIX}, which the checkpoint lacks")
        return source

    def _as_given(self, text: str) -> Source:
        if (name := text.removesuffix(SUFFIX)) in self._stored.files:
            return [Piece(name)]
        if storage.exists(path := Path(text).expanduser()):
            return path
        name, _, prefix = text.partition(".")
        if name in self._stored.files and prefix.strip("."):
            return [Piece(name, prefix.removesuffix(".") + ".")]
        raise NotFound(f"cannot be taken from {text}, which is no recoverable and no file")

    def _in_checkpoint(self, loadable: Loadable) -> list[Piece] | None:
        named = self._named_recoverable(loadable)
        pieces = self.training.pieces(loadable.node, named)
        # A container may hold other parts than in training, or hold them in another order.
        if named and not any(piece.recoverable == named for piece in pieces or ()):
            return [Piece(named)]
        return pieces

    def _named_recoverable(self, loadable: Loadable) -> str | None:
        """A name can mislead: a language model's file is often a `model.ckpt` of another run."""
        claimed = {
            self._given.get(other.name, other.file_name).removesuffix(SUFFIX)
            for other in self.loadables
            if not other.path or other.path != loadable.path
        }
        for name in (loadable.file_name.removesuffix(SUFFIX), loadable.name, *loadable.keys):
            is_other = self.training.is_something_else(name, loadable.node)
            if name == loadable.name:
                # A class may have been renamed since training.
                is_other = is_other and self.training.is_unsaved(loadable.node)
            elif name in claimed:
                continue
            if name in self._saved and not is_other:
                return name
        return None

    def _beside_checkpoint(self, loadable: Loadable) -> Path:
        found = self._written_by_recipe(loadable)[:1] or self._candidates(loadable)
        if not found:
            names = ", ".join(map(str, self.folders[:1]))
            raise NotFound("is not in the checkpoint" + (f" or in {names}" if names else ""))
        if len(found) > 1 and len(set(map(_digest, found))) > 1:
            raise NotFound(f"could be {' or '.join(map(str, found))}")
        # Training collects the weights that it starts from in the save folder.
        if Entry.at(found[0]).holds_tensors() and not self.training.is_unsaved(loadable.node):
            raise NotFound(f"is not in the checkpoint, and {found[0]} may be from before training")
        return found[0]

    def _written_by_recipe(self, loadable: Loadable) -> list[Path]:
        """A `.ckpt` beside the checkpoints is rather one that a Pretrainer has collected."""
        names = [loadable.file_name]
        names += [
            n + suffix for n in (loadable.name, *loadable.keys) for suffix in (".txt", ".model")
        ]
        return _files(f / name for name in names for f in self.folders if not name.endswith(SUFFIX))

    def _candidates(self, loadable: Loadable) -> list[Path]:
        kind = class_of(loadable.node)
        patterns = [name for cls, name in _USUAL_NAMES.items() if fnmatch.fnmatchcase(kind, cls)]
        taken = [p for o in self.loadables if o is not loadable for p in self._written_by_recipe(o)]
        paths = [
            folder / name
            for folder in self.folders
            for pattern in patterns
            for name in fnmatch.filter(sorted(storage.listing(folder)), pattern)
            if folder / name not in taken
        ]
        twins, other = [loadable], self.training.counterpart(loadable.node)
        for node in self.training.pretrainers:
            twins += [t for t in loadables_of(node, self.training.document) if t.node is other]
        paths += [folder / (twin.name + SUFFIX) for twin in twins for folder in self.folders]
        # The training YAML's own path matters only if training has not collected the file.
        for twin in twins:
            if twin.path and (twin is loadable or not _files(paths)):
                paths += _files([twin.path, self._yaml_folder / twin.path])[:1]
        return _files(paths)


def _folders_above(checkpoint: Path, levels: int) -> list[Path]:
    """It may be a link, such as `best`, into the save folder. A mirror has only checkpoints."""
    places = [] if is_url(checkpoint) else [absolute(checkpoint), storage.resolve(checkpoint)]
    folders = dict.fromkeys(folder for place in places for folder in place.parents[:levels])
    here = absolute(Path())
    return [f.relative_to(here) if f.is_relative_to(here) else f for f in folders]


def _files(paths: Iterable[Path]) -> list[Path]:
    """Those that exist, each once."""
    by_place: dict[Path, Path] = {}
    for path in filter(storage.is_file, paths):
        by_place.setdefault(storage.resolve(path), path)
    return list(by_place.values())


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with storage.open_source(path) as source:
        for block in source.blocks():
            digest.update(block)
    return digest.digest()
