import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from lowmem_ckpt.check import launching
from lowmem_ckpt.cli.commands.run import installing_variables
from tests.cli.commands import contents
from tests.support import ROOT


@pytest.fixture(scope="module")
def launchers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("LOWMEM_CKPT_MARKER", "results/marker")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("PYTHONHASHSEED", raising=False)
        environment = {**os.environ, **installing_variables(), "CUDA_VISIBLE_DEVICES": ""}
    with launching.two_launchers(environment) as pair:
        yield pair


@pytest.fixture(autouse=True)
def untouched_folders(launchers, tmp_path, monkeypatch):
    """Each check runs beside a real output folder, and must leave no trace anywhere."""
    # Their imports would take longer than the check.
    monkeypatch.setattr(launching, "two_launchers", lambda _: contextlib.nullcontext(launchers))
    for folder in ("scratch", "work/results/save"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "work/results/log.txt").write_text("a week of training")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.chdir(tmp_path / "work")

    def look():
        return contents(Path()), {p: p.stat().st_mtime_ns for p in Path().rglob("*")}

    before = look()
    yield
    assert look() == before and not list((tmp_path / "scratch").glob("lowmem_ckpt*"))
