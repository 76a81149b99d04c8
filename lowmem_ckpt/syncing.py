"""Making a file, and getting its bytes onto the disk. Every layer may import this module."""

import contextlib
import os
import sys


def create_file(path: str | os.PathLike[str]) -> int:
    """Open an empty file for writing. Its mode is left to the user's umask."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0), 0o666)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Not every file system can go further.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
