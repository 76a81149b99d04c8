import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml

from recipes.demo import devices
from tests.support import run_python, save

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
    if killed[-1] == resumed[0]:  # An epoch is logged before it is saved.
        killed.pop()
    assert killed + resumed == [str(epoch + 1) for epoch in range(EPOCHS)]
    assert "test error" in demo.stdout
    rows = re.findall(
        r"(fresh|live) optimizer +(\w+) +(-|\d+ ms) .* (-|\d+ MiB) +(\w+)\n", demo.stdout
    )
    assert [(optimizer, loader, values) for optimizer, loader, _, _, values in rows] == [
        ("fresh", "SpeechBrain", "equal"),
        ("fresh", "lowmem_ckpt", "equal"),
        ("live", "SpeechBrain", "equal"),
        ("live", "lowmem_ckpt", "equal"),
    ]
    device = devices.choose(None)
    assert device.description in demo.stdout
    assert [row[2] == "-" for row in rows] == [device.is_stand_in] * 4
    if device.name != "cpu":
        fresh, our_fresh, live, our_live = (int(row[3].removesuffix(" MiB")) for row in rows)
        assert min(fresh, our_fresh, live) >= 16 and our_live == 0  # AdamW's state has 16 MiB.
    assert list(tmp_path.iterdir()) == []


def test_demo_resumes_bit_for_bit_from_a_bucket(tmp_path):
    output = run_python("-m", "recipes.demo.bucket", TMPDIR=str(tmp_path))
    assert "Downloading s3://demo/run/CKPT+" in output and "bit for bit" in output
    assert list(tmp_path.iterdir()) == []


def test_the_cpu_is_taken_when_asked_for_or_with_the_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert devices.choose("cpu").name == devices.choose(None).name == "cpu"
    assert "needs Linux" in devices.choose(None).description
    with pytest.raises(ValueError, match="needs Linux"):
        devices.choose("stand-in")
    with pytest.raises(ValueError, match="there is no 'cuda'"):
        devices.choose("cuda")


def test_a_load_on_the_cpu_is_timed_and_has_no_device_memory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RECIPE)
    from recipes.demo.measure import create_state, measure_load

    text = (RECIPE / "hparams.yaml").read_text().replace("dnn_neurons: 4096", "dnn_neurons: 8")
    text = text.replace("!ref results/demo/<seed>", str(tmp_path))
    (tmp_path / "hyperparams.yaml").write_text(text)
    hparams = load_hyperpyyaml(text)
    create_state(optimizer := hparams["opt_class"](hparams["model"].parameters()))
    save(hparams["save_folder"], model=hparams["model"], optimizer=optimizer)
    result = measure_load(tmp_path, "lowmem_ckpt", True, torch.device("cpu"), timed=True)
    assert result["equal"] and result["seconds"] > 0 and result["device_bytes"] is None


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
