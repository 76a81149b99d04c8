"""Python imports this as it starts. It arranges for `install()` to follow `import speechbrain`.

Importing torch any earlier would come before the variables that a script sets for it. Older
Pythons that the script starts import this too.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Names the environment. Another Python that the script starts may lack our dependencies.
PREFIX_VARIABLE = "LOWMEM_CKPT_RUN"
# Holds the path that `--evaluate` has chosen.
EVALUATE_VARIABLE = "LOWMEM_CKPT_EVALUATE"
FOLDER = os.path.dirname(os.path.abspath(__file__))


class _Finder:
    is_searching = False

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name != "speechbrain" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            spec.loader = _InstallingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _InstallingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _import_package().install()
        if path := os.environ.get(EVALUATE_VARIABLE):
            importlib.import_module("lowmem_ckpt.dropin.evaluation").evaluate_only(path)


def _import_package() -> ModuleType:
    if importlib.util.find_spec("lowmem_ckpt"):
        return importlib.import_module("lowmem_ckpt")
    # `python -m lowmem_ckpt` in a clone that is not installed.
    sys.path.append(os.path.normpath(os.path.join(FOLDER, "..", "..", "..")))
    try:
        return importlib.import_module("lowmem_ckpt")
    finally:
        sys.path.pop()


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    if os.environ.get(PREFIX_VARIABLE) == sys.prefix:
        sys.meta_path.insert(0, _Finder())
    # This module has hidden the system's or the user's own, if there is one.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    _start()
