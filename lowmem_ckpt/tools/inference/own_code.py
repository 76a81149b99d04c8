"""Finds a recipe's own Python modules, without running them, and lets its YAML import them."""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString

from lowmem_ckpt import storage
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.storage.urls import absolute
from lowmem_ckpt.tools.inference.documents import Documents, nodes_in, python_name, tagged

# A user may well work in a checkout of one of these.
_LIBRARIES = {"speechbrain", "torch", "lowmem_ckpt", *sys.stdlib_module_names}
# The YAML does not name these, but `foreign_class` is given them.
_INTERFACES = ("custom", "custom_interface")

_KEY = "__import_from_this_folder"
# A YAML cannot name its own folder, and `from_hparams` puts it on the path in no version but 1.0,
# and there only without a `savedir`. But in each version its argument is called `source`.
_FIND_FOLDER = """\
# Added by lowmem-ckpt export, so that Python finds the modules beside this file.
import inspect, os, sys
for caller in inspect.stack(0)[1:]:
    folder = caller.frame.f_locals.get("source")
    folder = str(getattr(folder, "path", folder))
    if os.path.isfile(os.path.join(folder, {module!r})):
        sys.path.insert(0, os.path.abspath(folder))
        break
"""


class OwnCode:
    """The modules that the YAML's tags name and that are not installed, with what they import."""

    def __init__(self, documents: Documents, run_folders: list[Path]) -> None:
        home = absolute(documents.path).parent
        search_path = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        # Recipes keep their YAML files beside their code, or in a subfolder.
        self._roots = [home, home.parent, Path(), *search_path, *run_folders]
        # By their names in the export.
        self.files: dict[str, Path] = {}
        self.missing: list[str] = []
        for name in sorted(set(filter(None, map(python_name, nodes_in(documents.trees))))):
            module = name.partition(".")[0]
            is_found = self._add(name, self._roots) or _is_installed(module)
            # A name without a dot is one of Python's own, such as `len`.
            if not is_found and module != name and module not in self.missing:
                self.missing.append(module)
        for name in _INTERFACES:
            self._add(name, [home])

    def _add(self, name: str, roots: list[Path]) -> bool:
        """Add the files that importing a dotted name would run. Return whether there are any."""
        parts = name.split(".")
        if parts[0] in _LIBRARIES or not all(map(str.isidentifier, parts)):
            return False
        stems = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        names = [stem + end for stem in stems for end in ("/__init__.py", ".py")]
        for root in roots:
            found = [name for name in names if storage.is_file(root / name)]
            for file in (file for file in found if file not in self.files):
                self.files[file] = root / file
                for imported in _imports(root, file):
                    self._add(imported, [root, *self._roots])
            if found:
                return True
        return False

    def make_importable(self, documents: Documents) -> None:
        documents.main.pop(_KEY, None)
        if self.files:
            code = LiteralScalarString(_FIND_FOLDER.format(module=next(iter(self.files))))
            # This tag acts while references are resolved, and so before any other.
            documents.main.insert(0, _KEY, tagged(CommentedSeq([code, {}]), "!applyref:exec"))


def _is_installed(module: str) -> bool:
    """Looking for a top-level module does not import it."""
    with contextlib.suppress(ImportError, ValueError):
        return module in _LIBRARIES or importlib.util.find_spec(module) is not None
    return False


def _imports(root: Path, file: str) -> Iterator[str]:
    package = file.split("/")[:-1]
    for node in ast.walk(_parsed(root / file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = [*base, *filter(None, [node.module])]
            for alias in node.names:
                yield ".".join(module if alias.name == "*" else [*module, alias.name])


def _parsed(path: Path) -> ast.AST:
    try:
        return ast.parse(storage.read(path))
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is needed, and is no valid Python: {error}") from None
