"""Puts a function of the test between the code and each of its calls to the storage layer."""

import builtins
import contextlib
import io
import os
import pathlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from lowmem_ckpt import storage
from lowmem_ckpt.storage.interface import Source

# These leave the disk as it is.
LOOKS = ("list", "status", "open", "read", "resolve", "read_link", "can_write", "is_like_a_disk")
_open = open


@dataclass(frozen=True)
class Call:
    # That of the method. A lock file that is made counts as "create".
    name: str
    path: Path
    target: Path | None = None


class _Storage:
    """Sends each call of the real storage, and of the files that it opens, through `dispatch`."""

    def __init__(self, dispatch):
        self._real, self._dispatch = storage.at("."), dispatch
        self.open_files = {}

    def __getattr__(self, name):
        def method(path, *args, **kwargs):
            path = Path(path)

            def perform():
                result = getattr(self._real, name)(path, *args, **kwargs)
                if name == "open":
                    return _Source(result, self._dispatch)
                if name in ("create", "open_lock"):
                    return _File(result, path, self._dispatch, self.open_files)
                return result

            kind = "create" if kwargs.get("is_new") else name
            return self._dispatch(Call(kind, path, args[0] if name == "rename" else None), perform)

        return method


class _Source(Source):
    def __init__(self, real, dispatch):
        super().__init__(real.path, real.status)
        self._real, self._dispatch, self.close = real, dispatch, real.close

    def read_into(self, *args):
        return self._dispatch(Call("read", self.path), lambda: self._real.read_into(*args))


class _File:
    """A sink or a lock file."""

    def __init__(self, real, path, dispatch, open_files):
        self._real, self._path, self._dispatch, self._open_files = real, path, dispatch, open_files
        open_files[id(self)] = path

    def __getattr__(self, name):
        def method(*args):
            def perform():
                if name == "close":
                    del self._open_files[id(self)]
                return getattr(self._real, name)(*args)

            return self._dispatch(Call(name.removesuffix("_direct"), self._path), perform)

        is_hint = name in ("bypass_cache", "start_writeback")
        return getattr(self._real, name) if is_hint else method


class _HookFile(io.RawIOBase):
    """Hooks write with Python's `open`. This takes their calls through the storage too."""

    def __init__(self, path):
        self._sink, self._offset = None, 0
        self._sink = storage.at(path).create(path)

    def writable(self):
        return True

    def write(self, data):
        self._sink.write([memoryview(data)], self._offset)
        self._offset += len(data)
        return len(data)

    def close(self):
        sink, self._sink = self._sink, None
        super().close()
        if sink:
            sink.close()


@contextlib.contextmanager
def injecting(around, *names):
    """Turn the calls with these names, on any thread, into `around(call, perform)`."""

    def dispatch(call, perform):
        return around(call, perform) if not names or call.name in names else perform()

    injected = _Storage(dispatch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "at", lambda path: injected)
        yield injected.open_files


def failing(code, *names, when=lambda call: True):
    """Inside, the calls with these names raise an `OSError`."""

    def fail(call, perform):
        if when(call):
            raise OSError(code, os.strerror(code))
        return perform()

    return injecting(fail, *names)


def is_of_tensors(call):
    return call.path.suffix in (".ckpt", ".rest", ".distcp")


@contextlib.contextmanager
def intercepted(root, around):
    """Turn each call below `root`, a hook's too, into `around(call, perform)`.

    Yield the files that are open for writing. Calls must come one at a time, as they do while the
    tensors are small.
    """
    is_inside = False

    def is_watched(path):
        return not (is_inside or isinstance(path, int)) and Path(path).is_relative_to(root)

    def dispatch(call, perform):
        nonlocal is_inside
        if not is_watched(call.path):
            return perform()
        # What `around` itself does to the files is not a call of the code under test.
        is_inside = True
        try:
            return around(call, perform)
        finally:
            is_inside = False

    def open_for_hook(file, mode="r", buffering=-1, encoding=None, *args, **kwargs):
        def perform():
            return _open(file, mode, buffering, encoding, *args, **kwargs)

        if not is_watched(file):
            return perform()
        if "w" not in mode:
            return dispatch(Call("open", Path(file)), perform)
        binary = io.BufferedWriter(_HookFile(file))
        return binary if "b" in mode else io.TextIOWrapper(binary, encoding)

    with injecting(dispatch) as open_files, pytest.MonkeyPatch.context() as patch:
        # In Python 3.10, pathlib has its own reference to the function.
        for owner in filter(None, (builtins, io, getattr(pathlib, "_normal_accessor", None))):
            patch.setattr(owner, "open", open_for_hook)
        yield open_files


def calls_of(root, action):
    calls = []

    def note(call, perform):
        calls.append(call)
        return perform()

    with intercepted(root, note):
        action()
    return calls
