"""Which torch and SpeechBrain are installed, and whether they will do. This imports neither."""

import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lowmem_ckpt.errors import UnsupportedVersionError

VERSION = "0.1.0"

# A file that holds only the version, or a line that assigns it.
_STATED = re.compile(rb"""\A\s*(\d\S*)\s*\Z|^__version__\s*=\s*["'](\d[^"']*)["']""", re.MULTILINE)
_UNKNOWN = "of unknown version"


@dataclass(frozen=True)
class Library:
    name: str
    oldest: str

    def version(self, first_in: Sequence[str] = ()) -> str | None:
        """That of the copy which an import would get, or None if there is none.

        Its own files come before the metadata, which a checkout lacks and an editable install keeps
        from the day that it was made. `first_in` are folders to search before `sys.path`.
        """
        module = self.name.lower()
        if isinstance(loaded := getattr(sys.modules.get(module), "__version__", None), str):
            return str(loaded)
        specs: list[Any] = [
            importlib.machinery.PathFinder.find_spec(module, first_in),
            importlib.util.find_spec(module),
        ]
        # A folder without `__init__.py`, such as a clone's outer one, has no origin.
        spec = next((spec for spec in specs if spec and spec.origin), None)
        return spec and (_stated_version(spec) or _recorded_version(module))

    def describe(self) -> str:
        return f"{self.name} {self.version() or 'not installed'}"

    def require(self, first_in: Sequence[str] = ()) -> None:
        """A version that cannot be told passes."""
        found = self.version(first_in)
        if found is None or _release(found) < _release(self.oldest):
            problem = f"{found} is installed" if found else "is not installed"
            raise UnsupportedVersionError(
                f"{self.name} {problem}, and lowmem_ckpt needs {self.name} {self.oldest} or later.",
                name=self.name.lower(),
            )


TORCH = Library("torch", "2.1")
SPEECHBRAIN = Library("SpeechBrain", "0.5.16")


def _stated_version(spec: Any) -> str | None:
    for name in ("version.txt", "version.py", "__init__.py"):
        try:
            content = spec.loader.get_data(os.path.join(os.path.dirname(spec.origin), name))
        except (AttributeError, OSError):
            continue
        if found := _STATED.search(content):
            return (found[1] or found[2]).decode(errors="replace")
    return None


def _recorded_version(module: str) -> str:
    from importlib import metadata  # It is slow to import, and rarely needed.

    return next((found.version for found in metadata.distributions(name=module)), _UNKNOWN)


def _release(version: str) -> tuple[float, ...]:
    """A build from source, such as 2.1.0a0+git7bcf7da, counts as the release that it leads to."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else (float("inf"),)


def speechbrain_renames_keys() -> bool:
    """Before 1.0.1, its layers have the misspelt names. This is for code that cannot import it."""
    return _release(SPEECHBRAIN.version() or _UNKNOWN) >= _release("1.0.1")


def torch_is_at_least(version: str) -> bool:
    return _release(TORCH.version() or "0") >= _release(version)
