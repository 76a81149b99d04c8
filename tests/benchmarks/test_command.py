"""The whole harness, at a tiny size. It forks, so it needs a process that has run no torch op."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

WITH_FAULTY_PEERS = """
import os, sys
from benchmarks.contenders import CONTENDERS, SpeechBrain

class FlipsOneValue(SpeechBrain):
    def load(self, folder, state):
        super().load(folder, state)
        state.optimizer_tensors()["0.weight:exp_avg"][-1, -1].neg_()

class ForgetsTheOptimizer(SpeechBrain):
    def load(self, folder, state):
        super().load(folder, type(state)(state.model, None))

class Absent(SpeechBrain):
    def load(self, folder, state):
        import an_absent_library

class Dies(SpeechBrain):
    def load(self, folder, state):
        os._exit(3)

CONTENDERS.update(flips=FlipsOneValue, forgets=ForgetsTheOptimizer, absent=Absent, dies=Dies)

from benchmarks.__main__ import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    output = tmp_path_factory.mktemp("benchmark")
    options = (
        "--scale 0.001 --rounds 1 --no-plot --scenarios live fresh device-live "
        "--contenders lowmem_ckpt speechbrain floor flips forgets absent dies"
    )
    process = subprocess.run(
        [sys.executable, "-c", WITH_FAULTY_PEERS, *options.split(), "--output", output],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (output / "report.md").exists(), process.stderr
    return SimpleNamespace(
        status=process.returncode,
        output=output,
        loads=json.loads((output / "results.json").read_text())["load"],
        report=(output / "report.md").read_text(),
    )


def only_round(run, scenario, contender):
    outcome = run.loads[scenario]["outcomes"][contender]
    assert len(outcome["rounds"]) == 1, outcome
    return outcome["rounds"][0]


@pytest.mark.parametrize("scenario", ["live", "fresh"])
@pytest.mark.parametrize("contender", ["lowmem_ckpt", "speechbrain", "floor"])
def test_a_sound_loader_passes_the_value_check(run, scenario, contender):
    assert only_round(run, scenario, contender)["wrong_values"] == []


@pytest.mark.parametrize("scenario", ["live", "fresh"])
def test_wrong_values_are_caught(run, scenario):
    assert only_round(run, scenario, "flips")["wrong_values"] == ["0.weight:exp_avg"]
    forgotten = only_round(run, scenario, "forgets")["wrong_values"]
    assert {"0.weight:step", "learning rate"} <= set(forgotten)
    assert "0.weight" not in forgotten
    assert "WRONG VALUES in 0.weight:exp_avg" in run.report
    assert run.status == 1


def test_a_peer_that_cannot_run_is_reported_with_the_reason(run):
    assert "skipped: an_absent_library is not installed" in run.report
    assert "failed: the process died with status 3" in run.report


def test_speechbrains_second_copy_on_the_device_is_seen(run):
    moments = run.loads["fresh"]["missing_bytes"]
    assert only_round(run, "device-live", "speechbrain")["device_peak"] >= moments > 0


def test_no_checkpoint_is_left_behind(run):
    assert {path.name for path in run.output.iterdir()} == {"report.md", "results.json"}
