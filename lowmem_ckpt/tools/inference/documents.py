"""Reads and writes HyperPyYAML files. No object is built, and no function of theirs is called."""

import copy
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hyperpyyaml
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import TaggedScalar
from ruamel.yaml.tag import Tag

from lowmem_ckpt import storage, text_files
from lowmem_ckpt.errors import UsageError

# What `from_hparams` looks for, and what `create_experiment_directory` writes.
MAIN_NAME = "hyperparams.yaml"
PLACEHOLDER = "!PLACEHOLDER"

_INCLUDE = "!include:"
_PYTHON_TAG = re.compile(r"!(?:new|name|apply|applyref|module):(.+)")


def tag_of(node: Any) -> str:
    return getattr(getattr(node, "tag", None), "value", None) or ""


def python_name(node: Any) -> str:
    """The class, function or module in its tag, if any."""
    return match[1] if (match := _PYTHON_TAG.match(tag_of(node))) else ""


def tagged(node: Any, tag: str) -> Any:
    node.yaml_set_ctag(Tag(suffix=tag))
    return node


def nodes_in(node: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield the node and all below it, but for those whose `id` is in `seen`."""
    seen = set() if seen is None else seen
    if id(node) not in seen:
        seen.add(id(node))
        yield node
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                yield from nodes_in(child, seen)


def references_in(node: Any) -> set[str]:
    """The top-level keys that it refers to."""
    texts = (inner.value for inner in nodes_in(node) if isinstance(inner, TaggedScalar))
    return {key for text in texts for key in re.findall(r"<([^>\[.]*)", text)}


class Documents:
    """A YAML file and those that it includes, renamed so that they can lie in one folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Both by the new name.
        self.origins: dict[str, Path] = {}
        self.trees: dict[str, Any] = {}
        self.main = self.trees[self._add(path, MAIN_NAME)]
        if not isinstance(self.main, dict):
            raise UsageError(f"{path} is no YAML file with keys.")

    def _add(self, path: Path, name: str) -> str:
        if not storage.is_file(path):
            raise UsageError(f"{path} is no file.")
        origin = storage.resolve(path)
        if known := [other for other in self.origins if self.origins[other] == origin]:
            return known[0]
        while name in self.origins:
            name = f"_{name}"
        try:
            tree = _yaml().load(text_files.decode(storage.read(path)))
        except (YAMLError, UnicodeError) as error:
            raise UsageError(f"{path} cannot be read as YAML: {error}") from None
        self.origins[name], self.trees[name] = origin, tree
        for node in nodes_in(tree):
            if (tag := tag_of(node)).startswith(_INCLUDE):
                included = origin.parent / tag.removeprefix(_INCLUDE)
                tagged(node, _INCLUDE + self._add(included, included.name))
        return name

    def contents(self) -> dict[str, bytes]:
        return _dumped(self.trees)

    def resolved(self) -> dict[str, Any]:
        """Follow references and includes. Objects stay tagged nodes, each of which exists once."""
        trees = copy.deepcopy(self.trees)
        for node in nodes_in(trees):
            # While it resolves, HyperPyYAML would call the first, and refuse the second.
            if tag_of(node).startswith("!applyref:"):
                tagged(node, f"!apply:{python_name(node)}")
            elif tag_of(node) == PLACEHOLDER:
                tagged(node, "!unset")
        contents = _dumped(trees)
        stream = io.StringIO(contents.pop(MAIN_NAME).decode())
        with storage.temporary_file(MAIN_NAME, []) as path:
            for name, data in contents.items():
                storage.write(path.with_name(name), data)
            stream.name = str(path)  # Includes are looked for beside it.
            try:
                return _yaml().load(hyperpyyaml.resolve_references(stream))
            except (ValueError, TypeError, LookupError, RecursionError, YAMLError) as error:
                raise UsageError(f"HyperPyYAML cannot read {self.path}: {error}") from None


def _yaml() -> YAML:
    """HyperPyYAML passes each file through this same round trip, so it changes no meaning."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=4, sequence=6, offset=4)
    return yaml


def _dumped(trees: Mapping[str, Any]) -> dict[str, bytes]:
    streams = {name: io.BytesIO() for name in trees}
    for name, tree in trees.items():
        _yaml().dump(tree, streams[name])
    return {name: stream.getvalue() for name, stream in streams.items()}
