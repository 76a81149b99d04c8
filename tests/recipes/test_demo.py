import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

RECIPE = Path(__file__).parents[2] / "recipes" / "demo"
EPOCHS = 12  # Enough that the kill comes before the end on a busy machine.


def test_demo_kills_resumes_compares_and_cleans_up(tmp_path):
    options = ["--dnn_neurons", "1024", "--number_of_epochs", str(EPOCHS)]
    demo = subprocess.run(
        [sys.executable, RECIPE / "run.py", *options],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr

    killed, resumed = (re.findall(r"epoch: (\d+)", part) for part in demo.stdout.split("SIGKILL"))
    assert killed and resumed
    assert killed + resumed == [str(epoch + 1) for epoch in range(EPOCHS)]
    assert "test error" in demo.stdout
    assert re.findall(r"(fresh|live) optimizer +(\w+) .* MiB +(\w+)", demo.stdout) == [
        ("fresh", "SpeechBrain", "equal"),
        ("fresh", "lowmem_ckpt", "equal"),
        ("live", "SpeechBrain", "equal"),
        ("live", "lowmem_ckpt", "equal"),
    ]
    assert list(tmp_path.iterdir()) == []


def test_comparison_notices_a_difference(monkeypatch):
    monkeypatch.syspath_prepend(RECIPE)
    from recipes.demo.measure import equal

    def state(value=1.0, lr=0.1):
        return {"state": {0: {"exp_avg": torch.tensor([0.0, value])}}, "groups": [{"lr": lr}]}

    assert equal(state(), state())
    assert not equal(state(value=2.0), state())
    assert not equal(state(lr=0.2), state())
    assert not equal({**state(), "state": {}}, state())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_peak_memory_counts_a_freed_block_and_no_earlier_one():
    from recipes.demo.peak_memory import PeakMemory

    mib = 2**20
    torch.ones(256 * mib, dtype=torch.uint8)
    memory = PeakMemory()
    if not memory.exact:
        pytest.skip("/proc/self/clear_refs is not writable")
    torch.ones(64 * mib, dtype=torch.uint8)
    assert 56 * mib < memory.extra_bytes() < 96 * mib


def test_peak_memory_is_a_lower_bound_where_the_peak_cannot_be_reset(monkeypatch):
    from recipes.demo import peak_memory

    monkeypatch.setattr(peak_memory, "_reset_peak", lambda: False)
    memory = peak_memory.PeakMemory()
    torch.ones(2**26, dtype=torch.uint8)
    assert not memory.exact
    assert memory.extra_bytes() < 2**27
