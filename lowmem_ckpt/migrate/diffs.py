"""Unified diffs in the files' own bytes, as `git apply` and `patch -p1` take them."""

import difflib
import io
import os
import re
from pathlib import Path

_NEEDS_QUOTING = re.compile(rb'["\\\x00-\x1f\x7f]')


def unified_diff(path: Path, old: bytes, new: bytes) -> bytes:
    # Neither tool patches through a link or `..`. A path outside this folder applies from the root.
    real, here = path.resolve(), Path.cwd().resolve()
    name = os.fsencode(
        real.relative_to(here if real.is_relative_to(here) else real.anchor).as_posix()
    )
    lines = difflib.diff_bytes(
        difflib.unified_diff,
        io.BytesIO(old).readlines(),
        io.BytesIO(new).readlines(),
        _header(b"a/" + name),
        _header(b"b/" + name),
    )
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )


def _header(name: bytes) -> bytes:
    if _NEEDS_QUOTING.search(name):
        return b'"%s"' % _NEEDS_QUOTING.sub(lambda match: b"\\%03o" % match[0][0], name)
    # Without the tab, a name ends at its first space.
    return name + b"\t" if b" " in name else name
