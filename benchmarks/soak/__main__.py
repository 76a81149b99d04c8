"""Kill a process that saves and prunes checkpoints, at random moments, and resume after each kill.

The exit status is 1 if any trial of lowmem_ckpt fails. Needs Linux.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tqdm import tqdm

from benchmarks import isolation, markdown
from benchmarks.contenders import CHECKPOINTERS
from benchmarks.results import OURS
from benchmarks.soak.check import FAULTS, LEFTOVERS
from benchmarks.soak.trial import run_trial

# Torch imports these on first use, which every child would repeat.
_LAZY_IMPORTS = ("torch._dynamo", "torch.utils.serialization")


def main() -> int:
    options = _parse_options()
    isolation.preload([*_LAZY_IMPORTS, *CHECKPOINTERS[OURS].imports])
    options.work_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="soak-", dir=options.work_dir) as folder:
        faults = {name: _soak(name, Path(folder), options) for name in CHECKPOINTERS}

    rows = []
    for name, found in faults.items():
        counts = ["-" if f == LEFTOVERS and name != OURS else f"{found[f]:,}" for f in FAULTS]
        failed = sum(found.values())
        rows.append((CHECKPOINTERS[name].label, f"{options.kills:,}", f"{failed:,}", *counts))
    print(markdown.table(("checkpointer", "kills", "failed", *FAULTS), rows))
    print(f"\nSeed {options.seed}. A failed trial counts once, under the first fault that applies.")
    return int(bool(faults[OURS]))


def _soak(library: str, folder: Path, options: argparse.Namespace) -> Counter[str]:
    seeds = [f"{options.seed}/{number}" for number in range(options.kills)]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(partial(run_trial, library, folder), seeds)
        return Counter(filter(None, tqdm(results, library, len(seeds), leave=False, disable=None)))


def _parse_options() -> argparse.Namespace:
    if sys.platform != "linux":
        sys.exit("The soak needs Linux.")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--kills", type=int, default=1000, help="for each library (default: %(default)s)")
    add("--seed", type=int, default=0, help="for the order of saves and the moments of kills")
    cores = len(os.sched_getaffinity(0))
    add("--jobs", type=int, default=cores, help="trials at a time (default: one per core)")
    add("--work-dir", type=Path, default="results", help="holds checkpoints meanwhile")
    options = parser.parse_args()
    if options.kills < 1 or options.jobs < 1:
        parser.error("--kills and --jobs must be positive")
    return options


if __name__ == "__main__":
    sys.exit(main())
