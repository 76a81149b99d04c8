"""The whole harness, at a tiny size. It forks, so it needs a process that has run no torch op."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests import stand_in
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

WITH_FAULTY_PEERS = """
import os, sys
from dataclasses import replace
from benchmarks import workloads
from benchmarks.contenders import CHECKPOINTERS, CONTENDERS, SpeechBrain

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

class SavesOneWrongValue(SpeechBrain):
    def save(self, folder, state):
        state.optimizer_tensors()["0.weight:exp_avg"][-1, -1].neg_()
        super().save(folder, state)

class OverlooksOne(SpeechBrain):
    @staticmethod
    def checkpointer_class():
        class Checkpointer(SpeechBrain.checkpointer_class()):
            def list_checkpoints(self):
                return super().list_checkpoints()[1:]
        return Checkpointer

workloads._transformer.__defaults__ = (1,)  # layers
CONTENDERS.update(flips=FlipsOneValue, forgets=ForgetsTheOptimizer, absent=Absent, dies=Dies)

from benchmarks.scenarios import SCENARIOS
CONTENDERS.update(miswrites=SavesOneWrongValue, overlooks=OverlooksOne)
CHECKPOINTERS.update(overlooks=OverlooksOne)
for name, faulty in ("save", "miswrites"), ("listing", "overlooks"):
    SCENARIOS[name] = replace(SCENARIOS[name], contenders=(*SCENARIOS[name].contenders, faulty))

from benchmarks.__main__ import main
status = main()
if on_cuda := os.environ.get("ARGUMENTS_ON_CUDA"):
    sys.argv[1:] = [*on_cuda.split(), "--output", "cuda"]
    main()
sys.exit(status)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    output = tmp_path_factory.mktemp("benchmark")
    options = (
        "--scale 0.002 --rounds 1 --no-plot "
        "--scenarios live fresh device-live save save-device listing listing-plain "
        "--contenders lowmem_ckpt lowmem_ckpt-safetensors speechbrain floor torch-mmap "
        "flips forgets absent dies miswrites overlooks"
    )
    on_cuda = (
        "--scale 0.002 --rounds 1 --no-plot --device cuda --scenarios live fresh save "
        "--contenders floor pinned-copies flips"
    )
    # On the stand-in from the start, which saves a second start of Python.
    try:
        environment, lack = stand_in.environment(ARGUMENTS_ON_CUDA=on_cuda, PYTHONPATH=ROOT), None
    except stand_in.Unavailable as reason:
        environment, lack = {**os.environ, "PYTHONPATH": str(ROOT)}, str(reason)
    process = subprocess.run(
        [sys.executable, "-c", WITH_FAULTY_PEERS, *options.split(), "--output", "cpu"],
        cwd=output,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    return SimpleNamespace(**vars(read(output / "cpu", process)), process=process, lack=lack)


@pytest.fixture(scope="module")
def run_on_cuda(run):
    if run.lack:
        pytest.skip(run.lack)
    return read(run.output.with_name("cuda"), run.process)


def read(output, process):
    assert (output / "report.md").exists(), process.stderr
    results = json.loads((output / "results.json").read_text())
    return SimpleNamespace(
        output=output,
        results=results["load"] | results["save"] | results["list"],
        report=(output / "report.md").read_text(),
    )


def only_round(run, scenario, contender):
    outcome = run.results[scenario]["outcomes"][contender]
    if run.results[scenario]["device"] == "stand-in" and getattr(run, "lack", None):
        pytest.skip(run.lack)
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
    assert run.process.returncode == 1


@pytest.mark.parametrize("scenario", ["save", "save-device", "listing", "listing-plain"])
@pytest.mark.parametrize("contender", ["lowmem_ckpt", "speechbrain"])
def test_a_sound_save_or_listing_passes_the_check(run, scenario, contender):
    assert only_round(run, scenario, contender)["wrong_values"] == []


@pytest.mark.parametrize("scenario", ["live", "fresh", "device-live", "save", "save-device"])
def test_the_safetensors_format_runs_beside_the_other(run, scenario):
    assert only_round(run, scenario, "lowmem_ckpt-safetensors")["wrong_values"] == []
    assert f"| {scenario} | as safetensors, " in run.report


def test_the_floor_writes_every_byte(run):
    assert only_round(run, "save", "floor")["wrong_values"] == []
    assert run.results["save"]["state_bytes"] == run.results["live"]["state_bytes"]


def test_a_wrong_save_or_listing_is_caught(run):
    assert only_round(run, "save", "miswrites")["wrong_values"] == ["0.weight:exp_avg"]
    (overlooked,) = only_round(run, "listing", "overlooks")["wrong_values"]
    assert overlooked.startswith("CKPT+")


def test_a_lazy_loader_is_also_timed_with_reads_alone(run):
    assert only_round(run, "live", "torch-mmap")["seconds_if_only_read"] is not None
    assert only_round(run, "live", "speechbrain")["seconds_if_only_read"] is None
    assert "if each page is only read" in run.report


def test_a_peer_that_cannot_run_is_reported_with_the_reason(run):
    assert "skipped: an_absent_library is not installed" in run.report
    assert "failed: the process died with status 3" in run.report


def test_speechbrains_second_copy_on_the_device_is_seen(run):
    moments = run.results["fresh"]["missing_bytes"]
    assert only_round(run, "device-live", "speechbrain")["device_peak"] >= moments > 0


@pytest.mark.parametrize(
    ("scenario", "floor"),
    [
        ("live", "floor"),
        ("live", "pinned-copies"),
        ("fresh", "floor"),
        ("fresh", "pinned-copies"),
        ("save", "floor"),
    ],
)
def test_on_cuda_the_floors_move_every_byte(run_on_cuda, scenario, floor):
    measurement = only_round(run_on_cuda, scenario, floor)
    assert measurement["wrong_values"] == []
    assert measurement["device_peak"] == run_on_cuda.results[scenario]["missing_bytes"]


def test_on_cuda_wrong_values_are_caught(run_on_cuda):
    assert only_round(run_on_cuda, "live", "flips")["wrong_values"] == ["0.weight:exp_avg"]


def test_the_stand_in_does_not_pass_for_a_gpu(run_on_cuda):
    assert "no time here is a GPU's" in run_on_cuda.report


def test_no_checkpoint_is_left_behind(run):
    assert {path.name for path in run.output.iterdir()} == {"report.md", "results.json"}
