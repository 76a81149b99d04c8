"""Pairs the objects of an inference YAML with those of training, to learn where each is saved."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lowmem_ckpt import storage
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.tools.inference.documents import MAIN_NAME, Documents, nodes_in, python_name

logger = logging.getLogger(__name__)

# These name their parts by position or by keyword, and have no weights of their own.
_CONTAINERS = ("ModuleList", "ModuleDict", "Sequential", "LengthsCapableSequential")


class Piece(NamedTuple):
    """The keys of a recoverable that start with `old`, which get `new` in its place."""

    recoverable: str
    old: str = ""
    new: str = ""

    def __str__(self) -> str:
        return f"{self.recoverable}.{self.old}".removesuffix(".")


def class_of(node: Any) -> str:
    """Without its module, since SpeechBrain has moved many classes."""
    return python_name(node).rpartition(".")[2]


def keys_of(node: Any, document: dict[str, Any]) -> list[str]:
    return [key for key, value in document.items() if value is node]


def parts_of(node: Any) -> dict[str, Any]:
    """Return a container's modules by their prefixes in its state dict. Others have none."""
    name, kind = python_name(node), class_of(node)
    is_torchs = name.startswith("torch.nn.")
    is_sequence = name.startswith("speechbrain.nnet.") and kind.endswith("Sequential")
    if kind not in _CONTAINERS or not (is_torchs or is_sequence):
        return {}
    if not kind.endswith("Sequential"):
        arguments = node.values() if isinstance(node, dict) else node
        node = next(iter(arguments), None) if isinstance(node, dict | list) else None
    if not isinstance(node, dict | list):
        return {}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {f"{key}.": part for key, part in items if key != "input_shape"}


def _with_parts(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, node
    for key, part in parts_of(node).items():
        yield from _with_parts(part, prefix + key)


def _differences(one: Any, other: Any) -> list[str]:
    """The keyword arguments to which the two give different numbers or texts."""
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return []
    return [
        key
        for key, value in one.items()
        if all(isinstance(side, str | int | float) for side in (value, other.get(key)))
        and other[key] != value
    ]


class Training:
    """What the run's own YAML says of the objects in `inference`. It may know nothing."""

    def __init__(
        self, folders: list[Path], saved: Collection[str], inference: dict[str, Any]
    ) -> None:
        self._inference = inference
        self.path: Path | None = None
        self.document: dict[str, Any] = {}
        self.recoverables: dict[str, Any] = {}
        for path in filter(storage.is_file, (folder / MAIN_NAME for folder in folders)):
            try:
                document = Documents(path).resolved()
            except (UsageError, OSError) as error:
                logger.warning("%s The export does without it.", error)
                continue
            tables = [
                node["recoverables"]
                for node in nodes_in(document)
                if isinstance(node, dict) and isinstance(node.get("recoverables"), dict)
            ]
            if tables := [table for table in tables if set(table) & set(saved)]:
                self.path, self.document = path, document
                self.recoverables = max(tables, key=lambda table: len(set(table) & set(saved)))
                break

    @property
    def pretrainers(self) -> list[dict[str, Any]]:
        return [n for n in self.document.values() if isinstance(n, dict) and "loadables" in n]

    def counterpart(self, node: Any) -> Any:
        """It has the same class and key. Else it is the only one that agrees and lacks a match."""
        if not (kind := class_of(node)):
            return None
        alike = {key: other for key, other in self.document.items() if class_of(other) == kind}
        if same := [key for key in keys_of(node, self._inference) if key in alike]:
            return alike[same[0]]
        matched = {id(other) for key, other in alike.items() if key in self._inference}
        free = {
            id(other): other
            for other in alike.values()
            if id(other) not in matched and not _differences(node, other)
        }
        rivals = [
            other
            for key, other in self._inference.items()
            if other is not node and key not in alike and class_of(other) == kind
            if not _differences(node, other)
        ]
        # Nothing but its parts tells one container from another.
        is_sure = len(free) == 1 and not rivals and not parts_of(node)
        return free.popitem()[1] if is_sure else None

    def is_unsaved(self, node: Any) -> bool:
        """Whether the run had this object, and no recoverable holds it."""
        other = self.counterpart(node)
        inner = (part for part in nodes_in(other) if python_name(part))
        saved = set(map(id, nodes_in(self.recoverables)))
        return other is not None and not any(id(part) in saved for part in inner)

    def is_something_else(self, recoverable: str, node: Any) -> bool:
        """Whether the recoverable is of another class than this object, and holds no part of it."""
        saved = self.recoverables.get(recoverable, node)
        holders = [piece.recoverable for piece in self.pieces(node, recoverable) or ()]
        return class_of(saved) != class_of(node) and recoverable not in holders

    def pieces(self, node: Any, preferred: str | None = None, new: str = "") -> list[Piece] | None:
        """Return where the weights of an object are, or None if that is not known for all."""
        other = self.counterpart(node)
        places = [
            Piece(name, old, new)
            for name, saved in self.recoverables.items()
            for old, part in _with_parts(saved)
            if part is other and other is not None
        ]
        if parts := parts_of(node):
            found = [self.pieces(part, preferred, new + key) for key, part in parts.items()]
            if None not in found:
                return [piece for pieces in found for piece in pieces or ()]
            if list(map(class_of, parts.values())) != list(map(class_of, parts_of(other).values())):
                return None
        if places:
            return [min(places, key=lambda p: (p.recoverable != preferred, p.old.count(".")))]
        # Such as an activation that is written right into the container.
        is_bare = class_of(node) and not isinstance(node, dict | list) and new
        loaded = nodes_in([pretrainer["loadables"] for pretrainer in self.pretrainers])
        is_as_built = self.is_unsaved(node) and not any(inner is other for inner in loaded)
        return [] if is_bare or is_as_built else None

    def changed_numbers(self) -> Iterator[str]:
        """Describe the sizes and rates of modules that differ from those in training."""
        used = [self._inference.get("modules"), self._inference["pretrainer"].get("loadables")]
        for node in nodes_in(used):
            other = self.counterpart(node)
            for name in _differences(node, other):
                if not isinstance(node[name], str | bool) and "dropout" not in name:
                    owner = [*keys_of(node, self._inference), class_of(node)][0]
                    yield f'{name} of "{owner}" is {node[name]}, and {other[name]} in {self.path}.'
