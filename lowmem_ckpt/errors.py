"""The errors that this package raises. Every layer may import this module."""

import os
from dataclasses import dataclass


class CheckpointError(RuntimeError):
    """A checkpoint could not be loaded, or another rank could not save it."""


class DamagedCheckpointError(CheckpointError):
    """A file is cut short, fails its checksum or is not well formed."""


class CheckpointMismatchError(CheckpointError):
    """A file is sound, but its names or shapes do not fit the live object."""


class UnsafeCheckpointError(CheckpointError):
    """Loading a file would run code that is not trusted, or pass a limit of the parser."""


Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Finding:
    path: Path
    cause: str
    # If not, the object may be the one at fault, and only another checkpoint can tell.
    is_certain: bool


def damaged(path: Path, cause: object, is_certain: bool = True) -> DamagedCheckpointError:
    error = DamagedCheckpointError(
        f"{path} is damaged: {cause}. Restore it from a copy, or load another checkpoint."
    )
    vars(error)["_finding"] = Finding(path, str(cause), is_certain)
    return error


def finding_of(error: BaseException) -> Finding | None:
    """Return what `damaged` was given."""
    return vars(error).get("_finding")


def unsafe(path: Path, cause: object) -> UnsafeCheckpointError:
    return UnsafeCheckpointError(f"{path} was refused: {cause}")


def replaced(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"{folder} was deleted or replaced by another process. Find a checkpoint again."
    )


class UnwritableError(ValueError):
    """The state holds something that the format has no place for."""


class UsageError(Exception):
    """The command line asks for something that cannot be done."""
