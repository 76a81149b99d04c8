"""Saves and loads under `torchrun`. Starting is slow, so each launch runs all checks."""

import os
import subprocess
import sys

import pytest

from tests.dropin import on_ranks
from tests.support import ROOT

# Only a hang takes this long. gloo itself would wait for half an hour.
PATIENCE = 120
LAST_CHECK = dict(zip((2, 3), on_ranks.LAST_CHECKS, strict=True))


class Launch:
    def __init__(self, folder, ranks):
        self.folder, self.ranks = folder, ranks
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *("-m", on_ranks.__name__, folder, LAST_CHECK[ranks]),
        ]
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        with open(folder / "log", "w") as log:
            self._process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)

    def wait(self):
        try:
            self._process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self._process.terminate()  # Unlike a kill, this takes the workers along.
        self.exit_code, self.log = self._process.wait(), (self.folder / "log").read_text()

    def assert_passed(self, check):
        assert len(list(self.folder.glob(f"{check}.passed-on-*"))) == self.ranks, self.log


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """Side by side, since each spends seconds waiting."""
    started = {ranks: Launch(tmp_path_factory.mktemp("ranks"), ranks) for ranks in LAST_CHECK}
    for launch in started.values():
        launch.wait()
    return started


@pytest.fixture(params=LAST_CHECK, ids="{} ranks".format)
def launch(request, launches):
    return launches[request.param]


@pytest.mark.parametrize("check", on_ranks.CHECKS)
def test_on_every_rank(launch, check):
    launch.assert_passed(check)


def test_ranks_stuck_in_a_hook_are_freed_when_the_failed_one_exits(launch):
    launch.assert_passed(LAST_CHECK[launch.ranks])
    assert launch.exit_code == 0, launch.log
