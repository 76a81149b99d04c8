import pytest

from benchmarks.contenders import PEERS
from benchmarks.results import (
    FLOOR,
    MIB,
    OURS,
    OURS_AS_SAFETENSORS,
    PINNED_COPIES,
    SPEECHBRAIN,
    STAND_IN,
    Measurement,
    Outcome,
    ScenarioResult,
)
from benchmarks.studies import feed, per_tensor
from benchmarks.targets import MET, MISSED, NOT_MEASURED, evaluate


def took(seconds, host_peak=0, **more):
    return Outcome([Measurement(seconds, host_peak, host_kept=0, **more)])


def statuses(scenario="live", changes=(), device="cpu", missing=0):
    """Each target's status, for results that just meet all of them but for `changes`."""
    outcomes = {name: took(9) for name in PEERS}
    outcomes |= {
        OURS: took(3, 64 * MIB),
        FLOOR: took(2.4),
        PINNED_COPIES: took(2.4),
        **dict(changes),
    }
    result = ScenarioResult(device, outcomes, missing_bytes=missing)
    return {verdict.target: verdict.status for verdict in evaluate({scenario: result})}


def missed(*args, **kwargs):
    return [target for target, status in statuses(*args, **kwargs).items() if status == MISSED]


def test_results_on_the_limits_meet_every_target():
    assert list(statuses().values()) == [MET] * 4


@pytest.mark.parametrize(
    ("changes", "target"),
    [
        ({SPEECHBRAIN: took(8.9)}, "at least 3x SpeechBrain's speed"),
        ({"dcp": took(2.9)}, "ahead of every peer"),
        ({FLOOR: took(2.39)}, "at most 1.25x the floor's time"),
        ({OURS: took(3, 64 * MIB + 1)}, "host: at most 64 MiB"),
        ({OURS: took(3, wrong_values=["weight"])}, "lowmem_ckpt restores the state"),
        ({OURS: Outcome(error="ValueError")}, "lowmem_ckpt restores the state"),
    ],
)
def test_each_miss_is_reported(changes, target):
    assert missed("live", changes) == [target]


@pytest.mark.parametrize(
    ("scenario", "changes", "targets"),
    [
        ("save", {SPEECHBRAIN: took(3.91)}, []),
        ("save", {SPEECHBRAIN: took(3.89)}, ["at least 1.3x SpeechBrain's speed"]),
        ("save", {"safetensors": took(2.9)}, ["ahead of every peer"]),
        ("save", {FLOOR: took(2.39)}, ["at most 1.25x the floor's time"]),
        ("save", {OURS: took(3, 64 * MIB + 1)}, ["host: at most 64 MiB"]),
        ("save", {OURS: took(3, wrong_values=["weight"])}, ["lowmem_ckpt saves the state"]),
        ("save-small", {SPEECHBRAIN: took(2.9)}, ["at least 1x SpeechBrain's speed"]),
        ("listing", {SPEECHBRAIN: took(2.9)}, ["at least 1x SpeechBrain's speed"]),
    ],
)
def test_targets_of_saving_and_listing(scenario, changes, targets):
    assert missed(scenario, changes) == targets


@pytest.mark.parametrize("scenario", ["live", "save"])
def test_the_safetensors_format_has_the_same_targets(scenario):
    assert not missed(scenario, {OURS_AS_SAFETENSORS: took(2.5)})
    slow = {OURS_AS_SAFETENSORS: took(10, 65 * MIB)}
    assert missed(scenario, slow) == [f"as safetensors, {name}" for name in statuses(scenario)]


def test_a_save_need_not_beat_those_that_only_load():
    found = statuses("save", {"torch-mmap": Outcome(), "safetensors-pread": Outcome()})
    assert found["ahead of every peer"] == MET


def test_the_best_time_counts_and_the_worst_memory():
    ours = Outcome(took(30, 65 * MIB).rounds + took(3).rounds)
    assert missed("live", {OURS: ours}) == ["host: at most 64 MiB"]


def test_a_fresh_optimizer_is_allowed_its_missing_state():
    assert not missed("fresh", {OURS: took(3, 164 * MIB)}, missing=100 * MIB)
    assert missed("fresh", {OURS: took(3, 165 * MIB)}, missing=100 * MIB)


@pytest.mark.parametrize(
    ("scenario", "missing"), [("device-live", 0), ("device-fresh", 1000), ("save-device", 0)]
)
def test_one_byte_too_many_on_the_device_is_a_miss(scenario, missing):
    assert not missed(scenario, {OURS: took(3, device_peak=missing)}, STAND_IN, missing)
    assert missed(scenario, {OURS: took(3, device_peak=missing + 1)}, STAND_IN, missing)


def test_a_peer_that_did_not_run_is_not_beaten():
    found = statuses("live", {"dcp": Outcome(skipped="absent")})
    assert found["ahead of every peer"] == NOT_MEASURED


@pytest.mark.parametrize("scenario", ["small-live", "small-fresh"])
def test_small_tensors_must_load_five_times_as_fast_on_the_cpu(scenario):
    assert not missed(scenario, {SPEECHBRAIN: took(15)})
    assert missed(scenario, {SPEECHBRAIN: took(14.9)}) == ["at least 5x SpeechBrain's speed"]


@pytest.mark.parametrize(
    ("changes", "targets"),
    [
        ({}, []),
        ({PINNED_COPIES: took(2.39)}, ["at least 80% of the speed of raw pinned copies"]),
        ({FLOOR: took(2.39)}, ["at most 1.25x the floor's time"]),
        ({"dcp": took(2.9)}, ["ahead of every peer", "ahead of SpeechBrain, safetensors and DCP"]),
        ({OURS: took(3, device_peak=1)}, ["device: 0 bytes"]),
    ],
)
def test_targets_on_a_gpu(changes, targets):
    assert missed("live", changes, "cuda") == targets


def test_no_speed_is_judged_on_the_stand_in():
    judged = [t for t, status in statuses(device=STAND_IN).items() if status != NOT_MEASURED]
    assert judged == ["host: at most 64 MiB", "device: 0 bytes"]


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, MET),
        ({"seconds": [0.101]}, MISSED),
        ({"bare_microseconds": 29}, MISSED),
        ({"copied_bytes": 10**9 - 1}, MISSED),
        ({"checksum_threads": 1}, MISSED),
    ],
)
def test_the_feed_is_scaled_by_the_bare_copy(changes, status):
    """10 GB/s on a machine that is half as fast as the reference."""
    figures = {"seconds": [0.5, 0.1], "bare_microseconds": 30, "copied_bytes": 10**9, **changes}
    assert feed.verdict("reload", feed.Feed(10**9, 1, **figures)).status == status


@pytest.mark.parametrize(("beyond", "status"), [(0, MET), (1, MISSED)])
def test_a_tensor_may_cost_one_kib_beyond_a_constant_and_the_missing_state(beyond, status):
    def point(tensors, each):
        peak = 30 * MIB + tensors * (each + 500)
        return per_tensor.Point(tensors, Measurement(1, peak, 0), missing_bytes=tensors * 500)

    few, many = (point(tensors, 1024 + beyond) for tensors in (100, 1000))
    assert per_tensor.verdict("resume", few, many).status == status
