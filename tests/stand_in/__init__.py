"""Stand-in GPUs: runs torch's own CUDA code on a machine that has none.

`python -m tests.stand_in COMMAND...` runs a command on them, and `environment` gives the variables
for a child process. docs/development.md says what the stand-in does and what it cannot show.
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
_SOURCE = HERE / "runtime.cpp"
_BUILDS = HERE.parents[1] / "build" / "stand_in"
_LIBRARY = "libcuda.so.1"  # torch opens the driver by this name


class Unavailable(Exception):
    """The stand-in cannot be built here. The message says why."""


def environment(**settings: object) -> dict[str, str]:
    """Return this process's variables, plus `settings`, for a child that runs on the stand-in.

    Builds it on first use, and raises `Unavailable` where that cannot be done.
    """
    variables = {**os.environ, **{name: str(value) for name, value in settings.items()}}
    # LD_PRELOAD cannot hold a path with a space, so the folder is named separately.
    first = {"LD_LIBRARY_PATH": _build(), "LD_PRELOAD": _LIBRARY, "PYTHONPATH": HERE / "site"}
    for name, entry in first.items():
        variables[name] = os.pathsep.join(filter(None, [str(entry), variables.get(name)]))
    return variables


def is_active() -> bool:
    """Return whether this process runs on the stand-in."""
    return _LIBRARY in os.environ.get("LD_PRELOAD", "").split(os.pathsep)


def _build() -> Path:
    if sys.platform != "linux":
        raise Unavailable("the stand-in for CUDA needs Linux")
    includes = [f"-I{folder}" for folder in _header_folders()]
    folder = _BUILDS / hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]
    if (folder / _LIBRARY).exists():
        return folder
    if not shutil.which("g++"):
        raise Unavailable("the stand-in for CUDA needs g++")
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / str(os.getpid())  # others may be building it too
    flags = ["-O2", "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}"]
    subprocess.run(["g++", *flags, *includes, _SOURCE, "-o", unfinished], check=True)
    unfinished.replace(folder / _LIBRARY)
    return folder


def _header_folders() -> list[Path]:
    """CUDA's headers come with torch's dependencies, but for `crt/`, which triton has."""
    runtime = _installed("nvidia-cuda-runtime", "nvidia/cu13/include")
    if runtime is None:
        raise Unavailable("the stand-in for CUDA needs a build of torch for CUDA 13, from pip")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    for folder in (_installed("triton", "triton/backends/nvidia/include"), toolkit):
        if folder and (folder / "crt" / "host_defines.h").exists():
            return [runtime, folder]
    raise Unavailable("the stand-in for CUDA needs triton, or CUDA's headers under CUDA_HOME")


def _installed(distribution: str, path: str) -> Path | None:
    try:
        found = Path(str(importlib.metadata.distribution(distribution).locate_file(path)))
    except importlib.metadata.PackageNotFoundError:
        return None
    return found if found.exists() else None
