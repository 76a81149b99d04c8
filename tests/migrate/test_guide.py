"""The commands and lines of docs/migration.md, on a recipe that SpeechBrain 0.5 left."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml

import lowmem_ckpt
from tests.crashes.processes import exit_code, running
from tests.support import ROOT

RECIPE = ROOT / "tests" / "legacy_recipe"
GUIDE = (ROOT / "docs" / "migration.md").read_text(encoding="utf-8")
EXPECTED = (RECIPE / "expected.txt").read_text(encoding="utf-8").splitlines()


def block(heading):
    """The lines of the first code block under a heading."""
    return re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", GUIDE, re.DOTALL)[1].splitlines()


def copy_recipe(folder, line_end=b"\n"):
    shutil.copytree(RECIPE, folder, dirs_exist_ok=True)
    for name in ("train.py", "hparams.yaml"):
        (folder / name).write_bytes((RECIPE / name).read_bytes().replace(b"\n", line_end))


def launch(command, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    program, *arguments = shlex.split(command, comments=True)
    start = {"python": [sys.executable], "lowmem-ckpt": [sys.executable, "-m", "lowmem_ckpt"]}
    result = subprocess.run(
        start[program] + arguments, cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result


def fork(command, folder, monkeypatch):
    """Like `launch` for `python`, without the seconds that importing torch takes."""
    out, err = folder / "out.txt", folder / "err.txt"

    def script():
        # OpenMP's threads don't survive a fork.
        torch.set_num_threads(1)
        warnings.simplefilter("error", FutureWarning)
        sys.argv = shlex.split(command)[1:]
        with out.open("w") as sys.stdout, err.open("w", buffering=1) as sys.stderr:
            try:
                runpy.run_path(sys.argv[0], run_name="__main__")
            except Exception:
                traceback.print_exc()
                os._exit(1)
        os._exit(0)

    monkeypatch.chdir(folder)
    with running(script) as process:
        assert exit_code(process) == 0, err.read_text()
    return subprocess.CompletedProcess(command, 0, out.read_text(), err.read_text())


@pytest.mark.parametrize(("line_end", "start"), [(b"\n", fork), (b"\r\n", launch)])
def test_rewrite_it(migrate, tmp_path, monkeypatch, line_end, start):
    copy_recipe(tmp_path, line_end)
    *commands, training = block("Rewrite it")
    assert migrate("--check", ".").status == 1
    for command in commands:
        program, name, *arguments = shlex.split(command, comments=True)
        assert (program, name, migrate(*arguments).status) == ("lowmem-ckpt", "migrate", 0)
    for name in ("train.py", "hparams.yaml"):
        assert set(re.findall(rb"\r?\n", (tmp_path / name).read_bytes())) == {line_end}
    result = start(training, tmp_path, monkeypatch)
    assert result.stdout.splitlines() == EXPECTED
    assert "`device`" not in result.stderr


def test_run_it_unedited(tmp_path, monkeypatch):
    copy_recipe(tmp_path, b"\r\n")
    (command,) = block("Run it unedited")
    result = launch(command, tmp_path, monkeypatch)
    assert result.stdout.splitlines() == EXPECTED
    assert "`device`" in result.stderr


def test_change_the_yaml_line(tmp_path, monkeypatch):
    copy_recipe(tmp_path)
    monkeypatch.chdir(tmp_path)
    text = (tmp_path / "hparams.yaml").read_text(encoding="utf-8")
    for line in block("Change the YAML line"):
        key, old = line.split()[0], line.split()[-1]
        assert f"{key} !new:{old}" in text
        text = text.replace(f"{key} !new:{old}", line)
    hparams = load_hyperpyyaml(text)
    assert isinstance(hparams["pretrainer"], lowmem_ckpt.Pretrainer)
    hparams["pretrainer"].collect_files()
    with pytest.warns(FutureWarning, match="load_collected"):
        hparams["pretrainer"].load_collected(device="cpu")
    saved = torch.load("pretrained/frontend.ckpt")
    assert torch.equal(hparams["frontend"].weight, saved["weight"])
    with pytest.warns(FutureWarning, match="recover_if_possible"):
        hparams["checkpointer"].recover_if_possible(device="cpu")
    assert hparams["epoch_counter"].current == 2
