"""Describes the hardware and the libraries behind a report."""

import os
import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import host_memory, isolation
from benchmarks.results import GIB

_LIBRARIES = (
    "lowmem_ckpt",
    "torch",
    "speechbrain",
    "zlib-ng",
    "safetensors",
    "torchsnapshot-nightly",
    "torch-checkpointing",
    "transformers",
)


def describe(device: str) -> dict[str, str]:
    processor = _search("/proc/cpuinfo", r"model name\s*: (.*)")
    huge_pages = _search("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(.*)\]")
    description = {
        "CPU": processor or platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{host_memory.total() / GIB:.0f} GiB",
        "kernel": f"{platform.system()} {platform.release()}",
        "transparent huge pages": huge_pages or "absent",
        "Python": platform.python_version(),
    }
    if device == "cuda":
        description["GPU"] = isolation.call(_gpu_name)
    return description | {library: _version(library) for library in _LIBRARIES}


def in_words(description: Mapping[str, str]) -> str:
    return "; ".join(f"{key}: {value}" for key, value in description.items()) + "."


def _gpu_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "none"


def _search(path: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return match[1] if match else None


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"
