"""`make matrix`: builds environments as users have them, installs into each, and tests there."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ROOT
from tests.versions.support import EXPECTED, RESUMING, legacy_recipe

# conda-forge's Python, and what the user has installed. From the oldest to the newest.
ENVIRONMENTS = {
    "oldest": (
        "3.10",
        # huggingface_hub 1.0 has dropped arguments and a dependency that 0.5 and 1.0 rely on.
        "speechbrain==0.5.16 torch==2.1.0 torchaudio==2.1.0 numpy<2 huggingface_hub<1 "
        "setuptools<80",
    ),
    "middle": ("3.12.2", "speechbrain==1.0.3 torch==2.6.0 torchaudio==2.6.0 huggingface_hub<1"),
    "newest": ("3.13", "speechbrain torch torchaudio"),
}
FOR_TESTS = "accelerate packaging pytest pytest-xdist soundfile"
CORE_TESTS = [
    "tests/versions/test_installed.py",
    "tests/brain/test_brain.py",
    "tests/brain/test_outputs.py",
    "tests/brain/test_preemption.py",
    "tests/brain/test_private.py",
    "tests/cli",
    "tests/dropin/test_background.py",
    "tests/dropin/test_evaluation.py",
    "tests/dropin/test_explaining.py",
    "tests/dropin/test_settings.py",
    "tests/formats",
    "tests/models",
    "tests/sharded/test_older_torch.py",
    "tests/sharded/test_steering.py",
    "tests/sharded/test_stored.py",
    "tests/state",
    "tests/store",
    "tests/streaming",
    "tests/test_memory.py",
    "tests/test_package.py",
    "tests/test_supported.py",
    "tests/test_threads.py",
    "tests/test_torch_private.py",
]
# Or each start of Python would compile torch again.
VARIABLES = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
}
# With the machine's own constraints, pip would change packages whatever we require.
VARIABLES["PIP_CONSTRAINT"] = os.devnull


def run(*command, cwd=ROOT, shows_output=False):
    pipe = None if shows_output else subprocess.PIPE
    words = list(map(str, command))
    result = subprocess.run(words, cwd=cwd, env=VARIABLES, stdout=pipe, stderr=pipe, text=True)
    output = "" if shows_output else result.stdout + result.stderr
    assert result.returncode == 0, f"{' '.join(words)} has failed.\n{output}"
    return result.stdout


class Environment:
    def __init__(self, name, conda):
        self.name, self.folder = name, ROOT / "build" / "matrix" / name
        self.python = self.folder / "bin" / "python"
        python, packages = ENVIRONMENTS[name]
        shutil.rmtree(self.folder, ignore_errors=True)
        channel = "--override-channels", "--channel=conda-forge"
        run(conda, "create", "--yes", *channel, "--prefix", self.folder, f"python={python}", "pip")
        self.add(packages)

    def add(self, packages):
        uv = sys.executable, "-m", "uv"
        run(*uv, "pip", "install", "--system-certs", "--python", self.python, *packages.split())

    def packages(self):
        listed = json.loads(run(self.python, "-m", "pip", "list", "--format=json", cwd=self.folder))
        return {package["name"]: package["version"] for package in listed}

    def resume_with(self, source):
        """Install as a user does, with pip, and resume the legacy recipe."""
        before = self.packages()
        run(self.python, "-m", "pip", "install", source, cwd=self.folder)
        changed = before.items() - self.packages().items()
        assert not changed, f"Installing {source} has changed {changed}."
        ways = {False: [self.folder / "bin" / "lowmem-ckpt", "run"]}
        if before["speechbrain"].startswith("0.5"):
            ways[True] = [self.python]
        for with_our_line, command in ways.items():
            with tempfile.TemporaryDirectory() as folder:
                recipe = legacy_recipe(Path(folder), with_our_line)
                printed = run(*command, *RESUMING, cwd=recipe)
                assert printed == EXPECTED, f"The legacy recipe has printed:\n{printed}"
                assert list(recipe.glob("save/*/MANIFEST.json")), "SpeechBrain has saved, not we."

    def test(self, wheel, handover, tests):
        self.resume_with(f"git+{ROOT.as_uri()}")
        run(self.python, "-m", "pip", "uninstall", "--yes", "lowmem_ckpt", cwd=self.folder)
        self.resume_with(wheel)
        with tempfile.TemporaryDirectory() as folder:
            check = self.folder / "bin" / "lowmem-ckpt", "check", "--redirect=save_folder"
            run(*check, *RESUMING, cwd=legacy_recipe(Path(folder)))
        self.add(FOR_TESTS)
        run(self.python, "-m", "tests.versions.handover", handover)
        run(self.python, "-m", "pytest", "-q", "-n2", "--dist=loadfile", *tests, shows_output=True)

    def describe(self):
        packages = self.packages()
        versions = [f"{name} {packages[name]}" for name in ("speechbrain", "torch", "numpy")]
        return ", ".join([run(self.python, "--version").strip(), *versions])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=ENVIRONMENTS)
    parser.add_argument("tests", nargs="*", default=CORE_TESTS)
    options = parser.parse_args()
    if not (conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)):
        sys.exit("The Pythons come from conda-forge, so micromamba, mamba or conda is needed.")
    lines, status = [], 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # From a copy, or setuptools would pack what an earlier build has left.
        shutil.copytree(ROOT / "lowmem_ckpt", folder / "source" / "lowmem_ckpt")
        for file in ("pyproject.toml", "setup.py", "README.md"):
            shutil.copy(ROOT / file, folder / "source")
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", folder / "source", cwd=folder)
        (wheel,) = folder.glob("*.whl")
        for name in (name for name in ENVIRONMENTS if name in (options.only or ENVIRONMENTS)):
            print(f"Building and testing {name}.", flush=True)
            start, environment = time.monotonic(), Environment(name, conda)
            try:
                environment.test(wheel, folder / "save", options.tests)
                outcome = "passed"
            except AssertionError as error:
                print(error)
                outcome, status = "FAILED", 1
            lines.append(f"{environment.describe()}: {outcome} in {time.monotonic() - start:.0f} s")
        if not (status or options.only):
            run(sys.executable, "-m", "tests.versions.handover", folder / "save", "finish")
            lines.append("A run that has passed through all of them ends as a whole one does.")
    print(*lines, sep="\n")
    sys.exit(status)


if __name__ == "__main__":
    main()
