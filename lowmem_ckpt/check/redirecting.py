"""Sends what a recipe writes to the scratch folder, and stops it where that fails."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import hyperpyyaml
import speechbrain
import torch
import yaml

from lowmem_ckpt import storage
from lowmem_ckpt.brain.preemption import MARKER_VARIABLE
from lowmem_ckpt.check.messages import Trial
from lowmem_ckpt.dropin.checkpointer import Checkpointer

_OUTPUT_KEY = "output_folder"
_ADVICE = "Name the key of the YAML that holds this path, as in `check --redirect save_folder ...`."

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events. For each path that one changes: its position, and that of its `dir_fd`.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.link": [(1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "shutil.rmtree": [(0, None)],
}
_REMOVALS = ("os.remove", "os.rename", "shutil.rmtree")


class Redirection:
    def __init__(self, trial: Trial, refuse: Callable[[str], NoReturn]) -> None:
        self._recipe, self._refuse = trial.recipe, refuse
        self._scratch = storage.resolve(trial.scratch)
        self._protected: list[Path] = []

    def apply(self) -> list[str]:
        """Return the arguments for the script."""
        sys.dont_write_bytecode = True
        os.environ.pop(MARKER_VARIABLE, None)
        os.environ["WANDB_MODE"] = "disabled"
        real = self._real_paths()
        self._protected = [_located(path) for path in real.values() if path]
        self._protected += [storage.resolve(path) for path in self._protected]
        for folder in filter(self._scratch.is_relative_to, self._protected):
            self._refuse(f"the scratch folder would be inside {folder}. Set TMPDIR to another.")
        self._confine_checkpointers()
        self._guard_files()
        kept = _without(self._recipe.arguments, {f"--{key}" for key in real})
        return [*kept, *(f"--{key}={self._scratch / key}" for key in real)]

    def require_known(self, checkpointer: object) -> None:
        if not isinstance(checkpointer, Checkpointer):
            self._refuse(
                f"the checkpointer is of class {type(checkpointer).__name__}, which cannot be "
                "redirected. Derive it from SpeechBrain's Checkpointer or from lowmem_ckpt's."
            )

    def _real_paths(self) -> dict[str, str | None]:
        """By the keys to redirect. This makes none of the YAML's objects."""
        file, run_options, overrides = speechbrain.parse_arguments(self._recipe.arguments)
        if run_options["debug"]:
            self._refuse("leave out --debug: the check shortens the recipe by itself.")
        text = io.StringIO(storage.read(file).decode())
        text.name = file  # `!include` is relative to it.
        root: Any = yaml.compose(hyperpyyaml.resolve_references(text, overrides), yaml.SafeLoader)
        nodes = {key.value: node for key, node in root.value}
        keys = [*([_OUTPUT_KEY] if _OUTPUT_KEY in nodes else []), *self._recipe.redirected]
        for key in keys or [_OUTPUT_KEY]:
            if key not in nodes:
                self._refuse(
                    f"{file} has no `{key}` to redirect. Name the key that holds the folder to "
                    "which the recipe writes, with `check --redirect KEY ...`."
                )
        return {k: nodes[k].value if isinstance(nodes[k], yaml.ScalarNode) else None for k in keys}

    def _confine_checkpointers(self) -> None:
        # SpeechBrain sets this before it makes the folder, and a recipe may set it again.
        def set_folder(checkpointer: Any, folder: Any) -> None:
            if not storage.resolve(folder).is_relative_to(self._scratch):
                self._refuse(f"the checkpointer in {folder} cannot be redirected. {_ADVICE}")
            vars(checkpointer)["checkpoints_dir"] = folder

        def get_folder(checkpointer: Any) -> Any:
            if "checkpoints_dir" not in vars(checkpointer):
                raise AttributeError("checkpoints_dir")
            return vars(checkpointer)["checkpoints_dir"]

        init: Any = Checkpointer.__init__

        @functools.wraps(init)
        def init_without_mirror(*args: Any, **options: Any) -> None:
            init(*args, **{**options, "mirror": None})

        Checkpointer.checkpoints_dir = property(get_folder, set_folder)
        Checkpointer.__init__ = init_without_mirror  # type: ignore[method-assign]

    def _guard_files(self) -> None:
        """A recipe may also spell out its output folder, in the script or under another key."""

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _CHANGES and (event != "open" or arguments[2] & _WRITING):
                for path, descriptor in _CHANGES[event]:
                    if descriptor is None or arguments[descriptor] in (None, -1):
                        self._require_unprotected(arguments[path], event in _REMOVALS)

        save = torch.save

        @functools.wraps(save)
        def guarded_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            self._require_unprotected(f)  # It opens the file in C++, which raises no event.
            save(obj, f, *args, **kwargs)

        sys.addaudithook(audit)
        torch.save = guarded_save

    def _require_unprotected(self, path: object, is_removal: bool = False) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.fsdecode(path)
        # To remove a link leaves its target alone, and to remove a folder takes all below it.
        target = _located(name) if is_removal else storage.resolve(name)
        for folder in self._protected:
            if target.is_relative_to(folder) or (is_removal and folder.is_relative_to(target)):
                self._refuse(
                    f"the recipe was about to change {name}, in its real output. {_ADVICE}"
                )


def _located(path: str) -> Path:
    """Resolve all links but the last."""
    absolute = Path(os.path.abspath(path))
    return storage.resolve(absolute.parent) / absolute.name


def _without(arguments: list[str], options: set[str]) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        if argument in options:
            next(remaining, None)
        elif argument.partition("=")[0] not in options:
            yield argument
