"""A `python` that starts at once, since it is forked from a server that has imported torch.

It has its own arguments, environment, folder and files, gets the signals, and exits as Python does.
SpeechBrain and lowmem_ckpt are imported anew. Its `sys.executable` is warm too. With options
for the interpreter, or under strace, it is the ordinary Python.

It is no use for a test of what gets imported, or of resident memory. All such processes share the
seed of `hash`, have the server for their parent, and do not get SIGSTOP.
"""

import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Through this, the processes of pytest share the servers.
_VARIABLE = "LOWMEM_CKPT_TESTS_WARM_PYTHON"


@contextlib.contextmanager
def warm_python() -> Iterator[str]:
    """Yield the path of the program. A server starts on first use, and ends soon after this."""
    if sys.platform != "linux" or _VARIABLE in os.environ:
        yield os.environ.get(_VARIABLE, sys.executable)
        return
    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        program, client = Path(folder, "python"), Path(__file__).with_name("client.py")
        command = shlex.join([sys.executable, "-I", "-S", str(client), folder, str(os.getpid())])
        program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        program.chmod(0o755)
        # Programs may be barred from running there.
        os.environ[_VARIABLE] = str(program) if os.access(program, os.X_OK) else sys.executable
        try:
            yield os.environ[_VARIABLE]
        finally:
            del os.environ[_VARIABLE]
