"""Types commands as a user does, in a copy of a recipe."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from tests.support import ROOT

_PROGRAMS = {"python": [], "lowmem-ckpt": ["-m", "lowmem_ckpt"]}


class Terminal:
    def __init__(self, recipe, folder):
        self.folder = shutil.copytree(recipe, folder, ignore=shutil.ignore_patterns("results"))

    def run(self, command, status=0):
        """Return all that it prints."""
        program, *arguments = shlex.split(command)
        process = subprocess.run(
            [sys.executable, *_PROGRAMS[program], *arguments],
            cwd=self.folder,
            env={**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=500,
        )
        output = process.stdout + process.stderr
        assert process.returncode == status, f"{command}\n{output}"
        return output

    def set(self, name, **values):
        """Edit top-level lines of a YAML file."""
        text = (self.folder / name).read_text(encoding="utf-8")
        for key, value in values.items():
            text, count = re.subn(rf"(?m)^{key}:.*", f"{key}: {value}", text)
            assert count == 1, (name, key)
        (self.folder / name).write_text(text, encoding="utf-8")
