"""What a rank does for a checkpoint, as the benchmark counts it."""

import json
import sys

import pytest

from benchmarks.runner import Settings
from tests.sharded.ranks import PATIENCE, started
from tests.torch_versions import needs_shards


def count(folder):
    from benchmarks import workloads
    from benchmarks.studies import scale

    scale.COUNTS, scale.TRANSFORMER = (2, 4), workloads.WARM_UP
    (folder / "counts").write_text(
        json.dumps(scale.run(Settings([], 1, 1, "cpu", False), folder).data)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
@needs_shards
def test_more_ranks_need_no_more_collectives_or_files(tmp_path):
    with started(count, tmp_path) as process:
        process.join(PATIENCE)
    few, _, many = json.loads((tmp_path / "counts").read_text()).values()
    for row in (
        "save, rank 0: collectives",
        "save, another rank: files opened",
        "resume: collectives",
    ):
        assert 0 < few[row] == many[row], row
    assert 0 < many["resume: files opened"] <= few["resume: files opened"]
