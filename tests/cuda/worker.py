"""A second pytest, which collects this folder once and then runs the tests that it is sent.

It loads this module as a plugin. Tests share its process until one fails. On the stand-in they run
in a fork, so that one in which CUDA is untouched can be had without the time for imports.
"""

import gc
import multiprocessing.connection
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import stand_in

HERE = Path(__file__).parent
# Only a hang takes this long.
PATIENCE = 180
_CHANNEL = "CUDA_TESTS_CHANNEL"
_NEW_FORK = None
_STAND_IN = {"STAND_IN_DEVICES": 2, "STAND_IN_INSTANT": ""}


def is_worker():
    return _CHANNEL in os.environ


class Worker:
    """The side that sends tests. The process starts with the first."""

    def __init__(self, folder, on_stand_in):
        self._folder, self._on_stand_in = folder, on_stand_in
        self._process, self._is_spoiled = None, False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def run(self, test_id, untouched):
        """Pass, fail or skip as the test does. `untouched` asks for counters that are at 0."""
        if self._process is None:
            self._start()
        try:
            if untouched or self._is_spoiled:
                self._channel.send(_NEW_FORK)
            self._channel.send(test_id)
            if not self._channel.poll(PATIENCE):
                raise TimeoutError
            outcome, text = self._channel.recv()
        except (EOFError, OSError) as error:
            self._stop()
            log = (self._folder / "log").read_text(errors="replace")
            outcome, text = "failed", f"The worker crashed or hangs ({error!r}):\n{log}"
        # An error of CUDA's sticks to its process.
        self._is_spoiled = self._on_stand_in and (untouched or outcome == "failed")
        if outcome == "failed" and not self._on_stand_in:
            self._stop()
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            where = "the stand-in" if self._on_stand_in else "the GPU"
            pytest.fail(f"On {where}:\n{text}", pytrace=False)

    def _start(self):
        try:
            variables = stand_in.environment(**_STAND_IN) if self._on_stand_in else dict(os.environ)
        except stand_in.Unavailable as reason:
            pytest.skip(str(reason))
        variables = {k: v for k, v in variables.items() if not k.startswith("PYTEST_")}
        self._channel, theirs = multiprocessing.Pipe()
        variables |= {
            _CHANNEL: str(theirs.fileno()),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            # Without this, cuBLAS refuses to be deterministic.
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            # An import that asks whether there is a GPU would otherwise spoil CUDA for the forks.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        command = [
            *(sys.executable, "-m", "pytest", HERE, "-p", __name__, "-p", "no:cacheprovider"),
            *("--quiet", "--tb=short", "--capture=sys", f"--basetemp={self._folder / 'tests'}"),
            f"--override-ini=faulthandler_timeout={PATIENCE - 30}",
        ]
        with theirs, open(self._folder / "log", "w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=HERE.parents[1],
                env=variables,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _stop(self):
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._channel.close()
            self._process = None


_reports = []


def pytest_runtest_logreport(report):
    _reports.append(report)


def pytest_runtestloop(session):
    channel = multiprocessing.connection.Connection(int(os.environ[_CHANNEL]))
    tests = {test.nodeid: test for test in session.items}
    if stand_in.is_active():
        _prepare_for_forks()
        while child := os.fork():
            if os.waitpid(child, 0)[1]:
                os._exit(1)
        # torch renews its thread pool after a fork, with no lock against autograd's threads.
        torch.set_num_threads(1)
    for test_id in iter(channel.recv, _NEW_FORK):
        channel.send(_outcome_of(tests[test_id]))
    os._exit(0)


def _prepare_for_forks():
    """Do once what each fork would spend most of its time on."""
    import stand_in_kernels

    import tests.sharded.preload  # noqa: F401

    stand_in_kernels.install()
    gc.freeze()


def _outcome_of(test):
    _reports.clear()
    test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
    for report in _reports:
        if report.skipped:
            return "skipped", report.longrepr[2].removeprefix("Skipped: ")
        if report.failed:
            return "failed", "\n".join([report.longreprtext, *map("\n".join, report.sections)])
    return "passed", ""
