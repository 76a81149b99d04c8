"""The errors that this package raises. Every layer may import this module."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

AnyPath = str | os.PathLike[str]
E = TypeVar("E", bound="CheckpointError")


@dataclass(frozen=True)
class Damage:
    path: Path
    cause: str
    # If not, the object may be the one at fault, and only another checkpoint can tell.
    is_certain: bool = True
    # If not, the file may be sound, and only hold something that our parsers do not know.
    is_in_data: bool = False


class CheckpointError(RuntimeError):
    """A checkpoint could not be loaded, or another rank could not save it."""

    # None for any other error, and while a parser's error does not yet name its file.
    damage: Damage | None = None
    # The message, without what `conclude` has added.
    problem: str | None = None


class DamagedCheckpointError(CheckpointError):
    """A file is cut short, fails its checksum or is not well formed."""


class DamagedDataError(DamagedCheckpointError):
    """Bytes that a file's own index describes are cut short, or fail their checksum."""


class CheckpointMismatchError(CheckpointError):
    """A file is sound, but its names or shapes do not fit the live object."""


class UnsafeCheckpointError(CheckpointError):
    """Loading a file would run code that is not trusted, or pass a limit of the parser."""

    path: AnyPath | None = None


class UnusableError(CheckpointError):
    """A file is neither damaged nor unsafe, but cannot be turned into tensors."""


class BucketError(CheckpointError):
    """A bucket cannot be used. It is no `OSError`, so that nothing takes it for a missing file."""


class OtherRunError(CheckpointError):
    """A folder and its mirror belong to two experiments."""


class UnwritableError(ValueError):
    """The state holds something that the format has no place for."""


class UnsupportedVersionError(ImportError):
    """torch or SpeechBrain is missing, or too old."""


class UsageError(Exception):
    """A command is asked for something that cannot be done."""


def damaged(path: AnyPath, cause: object, is_certain: bool = True) -> DamagedCheckpointError:
    error = DamagedCheckpointError(
        f"{path} is damaged: {cause}. Restore it from a copy, or load another checkpoint."
    )
    place = path if isinstance(path, Path) else Path(path)
    error.damage = Damage(place, str(cause), is_certain, isinstance(cause, DamagedDataError))
    return error


def unsafe(path: AnyPath, cause: object) -> UnsafeCheckpointError:
    error = UnsafeCheckpointError(f"{path} was refused: {cause}")
    error.path = path
    return error


def replaced(folder: AnyPath) -> CheckpointError:
    return CheckpointError(
        f"{folder} was deleted or replaced by another process. Find a checkpoint again."
    )


def conclude(error: E, outcome: str) -> E:
    """End a message by saying what has changed. An outer call knows more, and says it anew."""
    error.problem = error.problem or str(error)
    error.args = (f"{error.problem}\n{outcome}",)
    return error


@contextlib.contextmanager
def naming(path: AnyPath) -> Iterator[None]:
    """Make the errors of a parser name this file, unless they name another already."""
    try:
        yield
    except DamagedCheckpointError as error:
        if error.damage:
            raise
        raise damaged(path, error) from None
    except UnsafeCheckpointError as error:
        if error.path:
            raise
        raise unsafe(path, error) from None
    except UnusableError as error:
        raise CheckpointError(f"{path} cannot be loaded: {error}.") from None


def printable(text: str) -> str:
    """Keys and names come from files, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
