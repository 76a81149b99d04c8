"""`--version`, and what users are told about a torch or SpeechBrain that will not do."""

import os
import re
import subprocess
import sys

import pytest
import speechbrain
import torch

import lowmem_ckpt
from lowmem_ckpt.cli.main import main
from tests.support import ROOT, run_python

OURS = "lowmem_ckpt needs"
OLD_SPEECHBRAIN = f"SpeechBrain 0.5.15 is installed, and {OURS} SpeechBrain 0.5.16 or later."
OLD_TORCH = f"torch 2.0.1+cu118 is installed, and {OURS} torch 2.1 or later."
NO_TORCH = f"torch is not installed, and {OURS} torch 2.1 or later."
NO_SPEECHBRAIN = f"SpeechBrain is not installed, and {OURS} SpeechBrain 0.5.16 or later."


def put(folder, name, version, recorded=None):
    """A package that states its version where the real one does, and fails if it is imported."""
    (package := folder / name).mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit('imported')\n")
    if version and name == "torch":
        (package / "version.py").write_text(f"debug = False\n__version__ = '{version}'\n")
    elif version:
        (package / "version.txt").write_bytes(f"{version}\r\n".encode())
    if recorded:
        (info := folder / f"{name}-{recorded}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {recorded}\n")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Takes the place of the installed packages, for imports that are yet to come."""
    (folder := tmp_path / "site").mkdir()
    main_paths = [p for p in sys.path if p.startswith(sys.base_prefix) and "-packages" not in p]
    with pytest.raises(SystemExit):
        main(["--help"])  # Imports all commands.
    monkeypatch.setattr(sys, "path", [str(folder), *main_paths])
    monkeypatch.chdir(tmp_path)
    before = dict(sys.modules)
    del sys.modules["torch"], sys.modules["speechbrain"]
    yield folder
    # In their old order, or pickle would ask SpeechBrain's lazy modules for torch's constants.
    for name, module in before.items():
        sys.modules.pop(name, None)
        sys.modules[name] = module


def version_line(capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as raised:
        main(["--version"])
    assert raised.value.code == 0
    return capsys.readouterr().out


def test_the_real_versions_are_printed_with_no_import():
    program = """if True:
        import atexit, runpy, sys
        atexit.register(lambda: print({"torch", "speechbrain"} & set(sys.modules)))
        runpy.run_module("lowmem_ckpt", run_name="__main__")
    """
    assert run_python("-c", program, "--version").splitlines() == [
        f"lowmem-ckpt {lowmem_ckpt.__version__} "
        f"(torch {torch.__version__}, SpeechBrain {speechbrain.__version__})",
        "set()",
    ]


def test_the_package_and_its_metadata_have_one_version():
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    (stated,) = re.findall(r"^version = (.*)", project, re.MULTILINE)
    assert stated in (f'"{lowmem_ckpt.__version__}"', '{ attr = "lowmem_ckpt.supported.VERSION" }')


@pytest.mark.parametrize(
    ("version", "recorded", "shown"),
    [
        ("1.0.3", None, "1.0.3"),
        ("1.0.3", "0.5.12", "1.0.3"),
        (None, "1.0.0", "1.0.0"),
        (None, None, "of unknown version"),
    ],
    ids=["a checkout", "stale metadata", "metadata alone", "neither"],
)
def test_where_the_version_comes_from(site, capsys, version, recorded, shown):
    put(site, "speechbrain", version, recorded)
    assert version_line(capsys).endswith(f"(torch not installed, SpeechBrain {shown})\n")


def test_the_outer_folder_of_a_clone_is_no_package(site, capsys):
    put(site / "speechbrain", "speechbrain", "1.0.3")
    assert "SpeechBrain not installed" in version_line(capsys)


@pytest.mark.parametrize("version", ["2.1.0+cu118", "2.1.0a0+git7bcf7da", "2.10.0.dev20251", None])
@pytest.mark.parametrize("of_speechbrain", ["0.5.16", "1.0.0", "1.1.0rc1", "2.0", None])
def test_supported_versions_pass(site, capsys, version, of_speechbrain):
    put(site, "torch", version)
    put(site, "speechbrain", of_speechbrain)
    assert main(["run", "absent.py"]) == 2
    assert capsys.readouterr().err == "lowmem-ckpt run: absent.py does not exist\n"


@pytest.mark.parametrize(
    "command",
    [
        "show .",
        "verify .",
        "average . --latest 2 -o a.pt",
        "export . a.safetensors",
        "run train.py",
        "check train.py hparams.yaml",
    ],
)
@pytest.mark.parametrize(("version", "sentence"), [("2.0.1+cu118", OLD_TORCH), (None, NO_TORCH)])
def test_commands_that_need_torch(site, capsys, command, version, sentence):
    if version:
        put(site, "torch", version, recorded="2.6.0")
    assert main(command.split()) == 2
    assert capsys.readouterr().err == f"lowmem-ckpt {command.split()[0]}: {sentence}\n"


@pytest.mark.parametrize("command", ["run train.py", "run -m train", "check train.py a.yaml"])
@pytest.mark.parametrize(
    ("version", "sentence"), [("0.5.15", OLD_SPEECHBRAIN), (0, NO_SPEECHBRAIN)]
)
def test_commands_that_need_speechbrain(site, capsys, command, version, sentence):
    put(site, "torch", "2.1.0")
    if version:
        put(site, "speechbrain", version)
    assert main(command.split()) == 2
    assert capsys.readouterr().err == f"lowmem-ckpt {command.split()[0]}: {sentence}\n"


def test_a_checkout_beside_the_script_counts(site, tmp_path, capsys):
    put(site, "torch", "2.1.0")
    put(site, "speechbrain", "0.5.15")
    put(tmp_path / "clone", "speechbrain", "0.5.16")
    assert main(["run", "clone/absent.py"]) == 2
    assert "does not exist" in capsys.readouterr().err


def test_listing_needs_neither(tmp_path):
    (folder := tmp_path / "CKPT+a").mkdir()
    (folder / "CKPT.yaml").write_text("unixtime: 1.0\nend-of-epoch: true\n")
    (folder / "counter.ckpt").write_text("1")
    put(tmp_path / "site", "torch", "1.13.1")
    put(tmp_path / "site", "speechbrain", "0.5.12")
    assert "CKPT+a" in run_python(
        "-m", "lowmem_ckpt", "list", tmp_path, PYTHONPATH=tmp_path / "site"
    )


NAMES = """
import lowmem_ckpt
for name in lowmem_ckpt.__all__:
    try:
        getattr(lowmem_ckpt, name)
    except ImportError as error:
        print(name, error)
    except SystemExit:
        print(name, "imports")
"""


@pytest.mark.parametrize(
    ("of_torch", "of_speechbrain", "sentence"),
    [
        ("2.0.1+cu118", "1.0.3", OLD_TORCH),
        (None, "1.0.3", NO_TORCH),
        ("2.1.0", "0.5.15", OLD_SPEECHBRAIN),
        ("2.1.0", None, NO_SPEECHBRAIN),
    ],
)
def test_the_python_names(tmp_path, of_torch, of_speechbrain, sentence):
    for name, version in {"torch": of_torch, "speechbrain": of_speechbrain}.items():
        if version:
            put(tmp_path, name, version)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, tmp_path]))}
    output = subprocess.check_output([sys.executable, "-Sc", NAMES], env=environment, text=True)
    said = dict(line.split(" ", 1) for line in output.splitlines())
    expected = {name: sentence for name in lowmem_ckpt.__all__ if not name.endswith("Error")}
    if "SpeechBrain" in sentence:
        expected |= dict.fromkeys(["add_safe_globals", "load_model", "plan_placement"], "imports")
    assert said == expected
