"""Older SpeechBrain on the current torch. `make test` unpacks each version under `build/`."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests import stand_in
from tests.brain.runs import caveats
from tests.support import ROOT
from tests.versions import handover

OLDER = ["0.5.16", "1.0.3"]
SCRIPT = """
import sys, pytest, torchaudio

# 1.0 calls this as it is imported, and torchaudio 2.9 has removed it.
vars(torchaudio).setdefault("list_audio_backends", lambda: ["soundfile"])
status = pytest.main(["-q", "-rsf", "-p", "no:cacheprovider", "tests/versions/test_installed.py"])

import speechbrain
from tests.versions import handover

version, folder = sys.argv[1:]
assert speechbrain.__version__ == version
handover.leg(folder)
sys.exit(status)
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """In turn, since each version goes on with the run of the one before."""
    folder, results = tmp_path_factory.mktemp("handover"), {}
    environment = dict(os.environ)
    with contextlib.suppress(stand_in.Unavailable):
        environment = stand_in.environment(STAND_IN_MIB=200)
    for version in OLDER:
        if not (site := ROOT / "build" / f"speechbrain-{version}").exists():
            pytest.skip(f"there is no {site}, which `make test` installs")
        variables = environment if version == "0.5.16" else os.environ
        path = os.pathsep.join(filter(None, [str(site), variables.get("PYTHONPATH")]))
        results[version] = subprocess.run(
            [sys.executable, "-c", SCRIPT, version, folder / "save"],
            cwd=ROOT,
            env={**variables, "PYTHONPATH": path, "PYTEST_ADDOPTS": f"--basetemp={folder}/tmp"},
            capture_output=True,
            text=True,
            timeout=400,
        )
    return folder, results


@pytest.mark.parametrize("version", OLDER)
def test_beside(results, version):
    result = results[1][version]
    print(result.stdout, result.stderr)
    assert result.returncode == 0 and "bit-exact" not in result.stderr


def test_a_run_moves_on_from_version_to_version(results, caplog):
    handover.finish(results[0] / "save")
    assert caveats(caplog) == []
