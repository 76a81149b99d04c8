"""The errors that a load can raise. Every layer may import this module."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be loaded."""


class DamagedCheckpointError(CheckpointError):
    """A file is cut short, fails its checksum or is not well formed."""


class CheckpointMismatchError(CheckpointError):
    """A file is sound, but its names or shapes do not fit the live object."""


class UnsafeCheckpointError(CheckpointError):
    """Loading a file would run code that is not trusted, or pass a limit of the parser."""
