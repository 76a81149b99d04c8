"""Puts a function of the test between the code and each of its calls to the file system."""

import builtins
import contextlib
import fcntl
import io
import os
import pathlib
from dataclasses import dataclass
from pathlib import Path

import pytest

# These leave the disk as it is. "read" stands for opening a file with `open` to read it.
LOOKS = ("stat", "lstat", "fstat", "listdir", "scandir", "read", "preadv")
_CHANGES = (
    "open", "write", "pwrite", "pwritev", "ftruncate", "fsync", "fdatasync", "close",
    "mkdir", "rename", "replace", "link", "symlink", "unlink", "remove", "rmdir", "utime",
)  # fmt: skip


@dataclass(frozen=True)
class Call:
    # An `os.open` that may make a file is called "create".
    name: str
    path: Path
    target: Path | None = None


class _RawFile(io.FileIO):
    """Makes its calls through `os`. The built-in one makes them from C, where none can be seen."""

    def __init__(self, path, mode):
        super().__init__(path, mode, opener=lambda path, flags: os.open(path, flags, 0o666))

    def write(self, data):
        return os.write(self.fileno(), data)

    def close(self):
        if not self.closed:
            number, spare = self.fileno(), os.dup(self.fileno())
            super().close()
            os.dup2(spare, number)
            _close(spare)
            os.close(number)


_close, _open = os.close, open


class _Interceptor:
    def __init__(self, root, around):
        self._root, self._around = str(root), around
        self._is_inside = False
        self.open_files = {}

    def _path_of(self, file, dir_fd=None):
        if isinstance(file, int):
            return self.open_files.get(file)
        path = os.path.join(self.open_files.get(dir_fd, ""), os.fsdecode(file))
        return Path(path) if f"{path}/".startswith(f"{self._root}/") else None

    def _dispatch(self, call, perform):
        # What `around` itself does to the files is not a call of the code under test.
        self._is_inside = True
        try:
            return self._around(call, perform)
        finally:
            self._is_inside = False

    def wrap(self, name, real):
        def wrapper(file=".", *args, **kwargs):
            path = None if self._is_inside else self._path_of(file, kwargs.get("dir_fd"))
            if path is None:
                return real(file, *args, **kwargs)

            def perform():
                result = real(file, *args, **kwargs)
                if name == "open":
                    self.open_files[result] = path
                elif name == "close":
                    del self.open_files[file]
                return result

            kind = "create" if name == "open" and args[0] & os.O_CREAT else name
            target = Path(args[0]) if name in ("rename", "replace") else None
            return self._dispatch(Call(kind, path, target), perform)

        return wrapper

    def open(self, file, mode="r", buffering=-1, encoding=None, *args, **kwargs):
        if self._is_inside or not self._path_of(file) or not set(mode) & set("wxa"):
            return self.wrap("read", _open)(file, mode, buffering, encoding, *args, **kwargs)
        binary = io.BufferedWriter(_RawFile(file, mode.strip("bt")))
        return binary if "b" in mode else io.TextIOWrapper(binary, encoding)


@contextlib.contextmanager
def intercepted(root, around):
    """Turn each call below `root` into `around(call, perform)`. Yield the files that are open.

    Calls must come from one thread, as they do while the tensors are small.
    """
    interceptor = _Interceptor(root, around)
    # In Python 3.10, pathlib has its own references to the functions.
    accessor = getattr(pathlib, "_normal_accessor", None)
    with pytest.MonkeyPatch.context() as patch:
        for name in (*LOOKS, *_CHANGES):
            if hasattr(os, name):
                patch.setattr(os, name, interceptor.wrap(name, getattr(os, name)))
                if hasattr(accessor, name):
                    patch.setattr(accessor, name, getattr(os, name))
        patch.setattr(fcntl, "lockf", interceptor.wrap("lock", fcntl.lockf))
        for owner in filter(None, (builtins, io, accessor)):
            patch.setattr(owner, "open", interceptor.open)
        yield interceptor.open_files


def calls_of(root, action):
    calls = []

    def note(call, perform):
        calls.append(call)
        return perform()

    with intercepted(root, note):
        action()
    return calls
