"""`lowmem-ckpt run`, beside plain `python`."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.versions.support import IS_0_5

RUN = [str(Path(sys.executable).with_name("lowmem-ckpt")), "run"]
SURROUNDINGS = """
import pickle, sys
class Mine: pass
pickle.dumps(Mine())
print(__name__, __file__, __spec__, sys.argv, sys.path, sys.flags, input(), "torch" in sys.modules)
"""


def finish(command, folder, **env):
    result = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, **env},
        input="typed\n",
        capture_output=True,
        text=True,
        timeout=300,
    )
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (SURROUNDINGS, 0),
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('text')", 1),
        ("def f(): 1 / 0\nf()", 1),
        ("def broken(:", 1),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_a_script_cannot_tell_the_difference(tmp_path, script, status):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b/é.py").write_text(script)
    arguments = ["a b/é.py", "--", "--help", "-m", "--x=1 2", ""]
    expected = finish([sys.executable, *arguments], tmp_path)
    assert expected[0] == status
    assert finish([*RUN, *arguments], tmp_path) == expected


@pytest.mark.parametrize("options", [["-O", "-m"], ["-Om"], ["-W", "error", "-m"]])
def test_modules_interpreter_options_and_the_users_sitecustomize(tmp_path, options):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 1")
    (tmp_path / "tool.py").write_text(
        "import sitecustomize, sys; print(sitecustomize.MINE, sys.flags, sys.warnoptions, sys.path)"
    )
    python, env = [sys.executable, *options], {"PYTHONPATH": str(tmp_path / "site")}
    expected = finish([*python, "tool"], tmp_path, **env)
    assert expected[0] == 0
    assert finish([*python, "lowmem_ckpt", "run", "-m", "tool"], tmp_path, **env) == expected


@pytest.mark.parametrize("arguments", [[], ["absent.py"]])
def test_misuse(tmp_path, arguments):
    status, _, error = finish([*RUN, *arguments], tmp_path)
    assert (status, error.count("\n")) == (2, 1)


def test_the_legacy_recipe_runs_unedited(tmp_path):
    """The test of the migration guide does this with CRLF files."""
    recipe = shutil.copytree(ROOT / "tests/legacy_recipe", tmp_path / "recipe")
    arguments = ["train.py", "hparams.yaml", "--device=cpu", "--number_of_epochs=4"]
    status, output, errors = finish([*RUN, *arguments], recipe)
    assert (status, output) == (0, (recipe / "expected.txt").read_text()), errors
    # The hook, and the three calls.
    lines = re.findall(r"train\.py:(\d+): FutureWarning", errors)
    assert lines == ([] if IS_0_5 else ["27", "82", "59", "63"])
    assert "keep_settings" not in errors and "TypedStorage" not in errors


def test_under_torchrun_with_a_spawned_worker(tmp_path):
    (tmp_path / "train.py").write_text("""if True:
    import multiprocessing, os, pathlib
    from lowmem_ckpt import Checkpointer
    from speechbrain.utils import checkpoints

    def report():
        assert checkpoints.Checkpointer is Checkpointer
        pathlib.Path(f"{os.environ['RANK']}{__name__}").touch()

    if __name__ == "__main__":
        report()
        if os.environ["RANK"] == "1":
            multiprocessing.get_context("spawn").Process(target=report).start()
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    status, _, errors = finish([*torchrun, "-m", "lowmem_ckpt", "run", "train.py"], tmp_path)
    reports = {path.name for path in tmp_path.glob("*main__")}
    assert (status, reports) == (0, {"0__main__", "1__main__", "1__mp_main__"}), errors
