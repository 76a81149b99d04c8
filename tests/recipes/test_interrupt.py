import signal
import subprocess
import sys

import pytest
import torch

from recipes.demo.interrupt import TEXT_FILES, TORCH_FILES, kill_between_saves


def write_checkpoint(folder):
    folder.mkdir()
    for name in TEXT_FILES:
        (folder / name).write_text("1")
    for name in TORCH_FILES:
        torch.save(torch.ones(100), folder / name)
    return folder


def sleeper(seconds):
    return subprocess.Popen([sys.executable, "-c", f"import time; time.sleep({seconds})"])


def test_kills_after_a_complete_checkpoint(tmp_path):
    write_checkpoint(tmp_path / "CKPT+1")
    newest = write_checkpoint(tmp_path / "CKPT+2")
    process = sleeper(60)
    assert kill_between_saves(process, tmp_path) == newest
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("name, size", [("optimizer.ckpt", 500), ("counter.ckpt", 0)])
def test_spares_a_process_that_is_saving(tmp_path, name, size):
    write_checkpoint(tmp_path / "CKPT+1")
    unfinished = write_checkpoint(tmp_path / "CKPT+2") / name
    unfinished.write_bytes(unfinished.read_bytes()[:size])
    process = sleeper(0.2)
    assert kill_between_saves(process, tmp_path) is None
    assert process.returncode == 0
