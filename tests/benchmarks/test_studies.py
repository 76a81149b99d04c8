"""Every study runs and finds the right values, at a size where its times mean nothing."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from benchmarks import studies
from benchmarks.targets import MET, NOT_MEASURED
from benchmarks.workloads import WAV2VEC2
from tests import stand_in
from tests.recipes.test_wav2vec2_ctc import source  # noqa: F401
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

# `--scale` changes neither the number of layers, nor that of ranks or of checkpoints.
WITH_FEW_OF_EVERYTHING = """
import sys, tracemalloc
from dataclasses import replace
from benchmarks import workloads
from benchmarks.__main__ import main
from benchmarks.studies import averaging, buffers, experiments, scale
import torch.distributed

workloads._transformer.__defaults__ = (0,)
averaging._CASES = [replace(case, count=min(case.count, 5)) for case in averaging._CASES]
scale.COUNTS = (2, 3)
experiments._CHECKPOINTS = 2
buffers.SIZES = buffers.SIZES[:1]

def not_beside_gloo(switch):
    "Switching tracemalloc while gloo's threads run crashes CPython, but only now and then."
    def checked():
        assert not torch.distributed.is_initialized(), switch
        switch()
    return checked

tracemalloc.start, tracemalloc.stop = map(not_beside_gloo, (tracemalloc.start, tracemalloc.stop))
sys.exit(main())
"""


def problems_in(data):
    if isinstance(data, dict):
        for key in ("wrong_values", "error", "skipped", "imports_torch"):
            yield from [data[key]] if data.get(key) else []
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from problems_in(item)


def has_stand_in():
    with contextlib.suppress(stand_in.Unavailable):
        return bool(stand_in.environment())


def can_trace():
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run(["strace", "-o", os.devnull, "true"]).returncode == 0


def test_every_study_runs(tmp_path, source):  # noqa: F811
    can_run = {"feed": has_stand_in(), "system_calls": can_trace()}
    can_run["buckets"] = False  # It needs MinIO, and takes minutes.
    names = [name for name in studies.NAMES if can_run.get(name, True)]
    # A folder goes before a model of the same name on the hub.
    (tmp_path / WAV2VEC2).parent.mkdir()
    source.rename(tmp_path / WAV2VEC2)
    options = ["--scale", "0.001", "--rounds", "1", "--no-plot", "--output", "."]
    options += ["--contenders", "lowmem_ckpt", "--scenarios", *names]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    process = subprocess.run(
        [sys.executable, "-c", WITH_FEW_OF_EVERYTHING, *options],
        cwd=tmp_path,
        env={**os.environ, **offline, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert (tmp_path / "report.md").exists(), process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    for name in names:
        verdicts = [verdict for verdict in results["targets"] if verdict["scenario"] == name]
        assert verdicts and results[name], (name, verdicts, process.stderr)
        assert not list(problems_in(results[name])), name
        for verdict in verdicts:
            assert verdict["status"] != NOT_MEASURED, verdict
            assert verdict["status"] == MET or "wrong" not in verdict["figures"].lower(), verdict
    tables = re.findall(r"^\| :?---", (tmp_path / "report.md").read_text(), re.MULTILINE)
    assert len(tables) > len(names)
    assert not list(tmp_path.glob("checkpoints-*"))
