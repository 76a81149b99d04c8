"""What all commands have in common."""

import os
import shlex
import subprocess
import sys

import pytest
import torch

from lowmem_ckpt.cli.commands import list as list_command
from lowmem_ckpt.cli.main import _parser, main
from tests.cli.commands import Run, call, cut, fails
from tests.support import ROOT, save_state

COMMANDS = {
    "list": [],
    "show": [],
    "verify": [],
    "average": ["--latest", "1", "-o", "out.ckpt"],
    "prune": ["--latest", "1"],
    "rollback": [],
    "diff": ["other"],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses(command):
    example = shlex.split(call(command, "--help").out.partition("example:")[2])
    assert example[0] == "lowmem-ckpt" and _parser().parse_args(example[1:]).command == command


@pytest.mark.parametrize("command", COMMANDS)
def test_misuse(command, tmp_path):
    assert "nowhere does not exist" in fails(command, tmp_path / "nowhere", *COMMANDS[command])
    assert "--bogus" in fails(command, tmp_path, *COMMANDS[command], "--bogus")
    if command == "average":
        Run(tmp_path / "save", losses=[1])
        assert (
            "of 1 checkpoint" in call(command, tmp_path, "--latest=1", "-o", tmp_path / "a.pt").out
        )
    elif command != "list":
        Run(tmp_path / "save", losses=[1])
        assert str(tmp_path / "save") in fails(command, tmp_path, *COMMANDS[command])


def test_names_and_meta_stay_text(tmp_path):
    odd = "[red]\x1b[2J\x9b\u202e\r日本"
    folder = tmp_path / "save"
    for number in range(3):
        path = save_state(folder, {odd: torch.ones(2)}, name=odd).path
        with open(path / "CKPT.yaml", "a") as file:
            file.write('"\\e[1m[b]": "\\e]0;title\\a\\n"\n')
        path = path.rename(folder / f"CKPT+{odd}{number}")
    cut(folder / f"CKPT+{odd}0" / f"{odd}.ckpt")
    for status, *arguments in [
        (1, "list", folder),
        (0, "show", path),
        (1, "verify", folder),
        (0, "average", folder, "--latest", 2, "-o", tmp_path / "x.pt", "--force"),
        (1, "prune", folder, "--latest", 1),
    ]:
        outcome = call(*arguments, status=status)
        assert "[red]\\x1b[2J\\x9b\\u202e\\r日本" in outcome.out
        assert (outcome.out + outcome.err).replace("\n", "").isprintable()
        outcome = call(*arguments, "--json", status=status)
        assert outcome.json and outcome.out.replace("\n", "").isprintable()
    assert fails("show", path, "--only", "\x1b[2J").strip().isprintable()


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (KeyError("a\nb"), 1)])
def test_no_traceback(monkeypatch, capsys, error, status):
    def run(options):
        raise error

    monkeypatch.setattr(list_command, "run", run)
    assert main(["list", "."]) == status
    assert capsys.readouterr().err.count("\n") == 1


def test_a_closed_pipe_and_a_narrow_encoding(tmp_path):
    Run(tmp_path, losses=[]).save({"speaker": "Zoë"})
    command = [sys.executable, "-m", "lowmem_ckpt", "list", tmp_path]
    options = {"cwd": ROOT, "env": {**os.environ, "PYTHONIOENCODING": "ascii:surrogateescape"}}
    assert b"Zo\\xeb" in subprocess.check_output(command, **options)
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, **options)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_the_commands_of_the_manual(tmp_path, monkeypatch):
    run = Run(tmp_path / "save", "plain")
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    for line in manual.split("```sh\n")[1].split("```")[0].splitlines():
        call(*shlex.split(line)[1:])
    assert run.left() == [1, 3] and not run.file(1, "optimizer").exists()
