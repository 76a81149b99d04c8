"""Raises KeyboardInterrupt just before a chosen line runs on this thread."""

import collections
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT

_TESTS = str(ROOT / "tests")
# Libraries that only compute, so that an interrupt inside is one on the line that calls them.
_PURE = {
    *("yaml", "json", "re", "sre_compile", "sre_parse", "inspect", "pathlib", "posixpath"),
    *("copy", "copyreg", "dataclasses", "enum", "typing", "random", "fnmatch", "_pytest"),
}


class Place(NamedTuple):
    file: str
    function: str
    line: int
    # How many times the line has run before.
    visit: int

    def __str__(self):
        return f"{'/'.join(Path(self.file).parts[-2:])}:{self.line}, visit {self.visit}"


def _traced(action, trace):
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)


def places_of(action):
    """Each line that `action` runs: at its first visit from each caller's line, and its last."""
    visits, first, last = collections.Counter(), {}, {}

    def note(frame, event, _):
        if event == "line":
            line = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno
            last[line] = place = Place(*line, visits[line])
            first.setdefault((line, frame.f_back.f_code, frame.f_back.f_lineno), place)
            visits[line] += 1
        return note

    def enter(frame, *_):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return None if package in _PURE or frame.f_code.co_filename.startswith(_TESTS) else note

    _traced(action, enter)
    return list(dict.fromkeys([*first.values(), *last.values()]))


class Interrupter:
    def __init__(self, place):
        self._place, self._visits = place, 0
        self.raised = None

    def run(self, action):
        _traced(action, self._enter)

    def _enter(self, frame, *_):
        code = frame.f_code
        return self._step if (code.co_filename, code.co_name) == self._place[:2] else None

    def _step(self, frame, event, _):
        if event == "line" and frame.f_lineno == self._place.line:
            self._visits += 1
            if self._visits > self._place.visit:
                self.raised = KeyboardInterrupt()
                raise self.raised
        return self._step
