"""A save is only comparable if all of it is synced on the clock, and nothing twice."""

import os
import sys

import pytest

from benchmarks import stopwatch
from benchmarks.contenders import CONTENDERS
from benchmarks.measure_save import measure_save
from benchmarks.workloads import WARM_UP

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["lowmem_ckpt", "speechbrain", "floor", "dcp"])
def test_each_file_is_synced_once_and_each_folder_too(name, tmp_path, monkeypatch):
    synced, on_the_clock = [], []
    fsync, measure = os.fsync, stopwatch.measure

    def noting_fsync(file):
        synced.append(os.fstat(file).st_ino)
        fsync(file)

    def noting_measure(*args):
        synced.clear()
        measurement = measure(*args)
        on_the_clock[:] = synced
        return measurement

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(stopwatch, "measure", noting_measure)
    measure_save(CONTENDERS[name], WARM_UP, 1, "cpu", tmp_path)
    paths = [tmp_path, tmp_path / "save", *(tmp_path / "save").rglob("*")]
    counts = {path: on_the_clock.count(path.stat().st_ino) for path in paths}
    assert counts == dict.fromkeys(paths, 1)
