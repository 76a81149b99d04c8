"""Raises KeyboardInterrupt at each line of each scenario, and checks what is left."""

import argparse
import collections
import faulthandler
import gc
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from tests.interrupts.scenarios import SCENARIOS
from tests.interrupts.trials import sweep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SCENARIOS))
parser.add_argument("--device", default="cpu")
parser.add_argument("--every", type=int, default=1, help="try only each n-th place")
parser.add_argument("--new", action="store_true", help="skip lines of the scenarios before")
options = parser.parse_args()

faulthandler.enable()
warnings.filterwarnings("ignore", "SpeechBrain's own averaging")
torch.set_num_threads(1)
gc.freeze()
total, seen = collections.Counter(), set()


def choose(places):
    chosen = [place for place in places if not (options.new and place[:3] in seen)]
    seen.update(place[:3] for place in places)
    return chosen[:: options.every]


for name in options.names or SCENARIOS:
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as root:
        counts, failures = sweep(SCENARIOS[name](Path(root), options.device), choose)
    print(*failures, f"{name}: {dict(counts)}", sep="\n", flush=True)
    total += counts
print(f"in all: {dict(total)}")
sys.exit(bool(total["failed"]))
