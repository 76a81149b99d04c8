"""The benchmark's two studies of sharded state, at a tiny size."""

import importlib
import pickle

import pytest

from benchmarks.runner import Settings
from benchmarks.targets import MET
from tests.sharded.ranks import PATIENCE, started


def run(name, folder):
    settings = Settings([], 1, 0.0001, "cpu", False)
    study = importlib.import_module(f"benchmarks.studies.{name}").run(settings, folder)
    (folder / "study").write_bytes(pickle.dumps(study))


@pytest.fixture
def study(request, tmp_path):
    with started(run, request.param, tmp_path) as process:
        process.join(PATIENCE)
    return pickle.loads((tmp_path / "study").read_bytes())


@pytest.mark.parametrize("study", ["sharded"], indirect=True)
def test_both_contenders_restore_the_shards(study):
    rounds = [
        r for task in study.data.values() for outcome in task.values() for r in outcome["rounds"]
    ]
    assert len(rounds) == 6 and not any(r["wrong_values"] for r in rounds)


@pytest.mark.parametrize("study", ["scale"], indirect=True)
def test_more_ranks_need_no_more_collectives_or_files(study):
    assert [verdict.status for verdict in study.verdicts] == [MET]
    few, many = study.data["2"], study.data["1024"]
    for row in (
        "save, rank 0: collectives",
        "save, another rank: files opened",
        "resume: collectives",
    ):
        assert 0 < few[row] == many[row], row
    assert 0 < many["resume: files opened"] <= few["resume: files opened"]
    # A resume reads its own shards, and little else.
    assert few["resume: shards, % of the state"] == 50 and 0 < few["resume: other KiB read"] < 100
