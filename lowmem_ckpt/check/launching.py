"""Starts launchers, and hands them trials."""

import collections
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from lowmem_ckpt import storage
from lowmem_ckpt.check import messages
from lowmem_ckpt.check.messages import Ended, Trial
from lowmem_ckpt.errors import UsageError

_POLL_SECONDS = 0.02
# Collections during the imports would find nothing, and take a second.
_PROGRAM = "import gc; gc.disable(); from lowmem_ckpt.check import launcher; launcher.main()"


class Launcher:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.echo: Callable[[str], object] | None = None
        self._last_lines: collections.deque[str] = collections.deque(maxlen=3)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def run(self, trial: Trial) -> Iterator[object]:
        """Yield the trial's messages as they come, and `Ended` last."""
        assert self._process.stdin
        storage.make_folders(trial.mailbox)
        self._last_lines.clear()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(pickle.dumps(trial))
            self._process.stdin.flush()
        while self._process.poll() is None:
            received = messages.receive(trial.mailbox)
            ended = [message for message in received if isinstance(message, Ended)]
            yield from (message for message in received if message not in ended)
            if ended:
                # A listing can miss a file that appears during it.
                yield from (*messages.receive(trial.mailbox), *ended)
                return
            time.sleep(_POLL_SECONDS)
        self._reader.join(timeout=1)
        raise UsageError(f"the process that starts the recipe has died: {self.last_output()}")

    def last_output(self) -> str:
        return " ".join(self._last_lines.copy())

    def close(self) -> None:
        """End it, with all that the recipe has started."""
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                text = line.decode(errors="replace").rstrip().rpartition("\r")[2]
                self._last_lines.append(text)
                if self.echo:
                    self.echo(text)


@contextlib.contextmanager
def two_launchers(environment: Mapping[str, str]) -> Iterator[tuple[Launcher, Launcher]]:
    """Forks of one process would share the seed of `hash`, and hide a reliance on a set's order."""
    with (
        contextlib.closing(Launcher(environment)) as first,
        contextlib.closing(Launcher(environment)) as second,
    ):
        yield first, second
