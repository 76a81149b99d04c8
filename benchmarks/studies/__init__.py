"""Measurements with contenders and a table of their own.

Each module has `run(settings, work_dir) -> Study`, and is chosen by its name in `--scenarios`.
"""

import importlib
import pkgutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.isolation import Failed, preload
from benchmarks.results import Skipped
from benchmarks.runner import Settings
from benchmarks.targets import MISSED, NOT_MEASURED, Verdict

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


@dataclass(frozen=True)
class Study:
    # A section of the report, in Markdown.
    text: str
    verdicts: list[Verdict]
    # For results.json.
    data: dict[str, Any]


def run_study(name: str, settings: Settings, work_dir: Path) -> Study:
    module = importlib.import_module(f"{__name__}.{name}")
    preload(["torch._dynamo"])  # optimizers and the meta device import it, which takes a second
    with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=work_dir) as folder:
        try:
            return module.run(settings, Path(folder).resolve())
        except (Skipped, Failed) as reason:
            status = NOT_MEASURED if isinstance(reason, Skipped) else MISSED
            return Study("", [Verdict(name, "runs", status, str(reason))], {})
