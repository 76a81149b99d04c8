from pathlib import Path

from tests.cli.commands import call
from tests.support import ROOT


def files_of(folder):
    return [ROOT / folder / name for name in ("train.py", "hparams.yaml")]


RECIPE = files_of(Path(__file__).parent / "recipe")


def refusal(*arguments):
    outcome = call("check", *arguments, status=2)
    assert outcome.out == ""
    return outcome.err.splitlines()[-1]


def assert_found(fault, epochs, failed, path, suspect, remedy):
    options = [f"--epochs={epochs}", *RECIPE, f"--fault={fault}", "--json"]
    report = call("check", *options, status=1).json
    assert report["verdict"] == "resumes wrongly" and failed in report["failed"], report
    assert report["difference"]["path"].startswith(path) and remedy in report["remedy"], report
    suspects = [value["path"] for value in report["difference"]["suspects"]]
    assert "self.started" not in suspects and (suspect is None or suspect in suspects), report
