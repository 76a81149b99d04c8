"""Answers signals as `fit` does, but starts at once: worker.py SECONDS_THAT_A_SAVE_TAKES.

It notes what happens in `events-<array task>`, and finishes when the file `finish` appears.
"""

import os
import signal
import sys
import time
from pathlib import Path


def note(event):
    with open(f"events-{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}", "a") as events:
        events.write(f"{event}\n")


if __name__ == "__main__":
    received = []
    if not Path("outside-fit").exists():
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: received.append(number))
    note("started")
    while not received:
        if Path("finish").exists():
            note("finished")
            sys.exit(int(Path("finish").read_text() or 0))
        time.sleep(0.02)
    note("saving")
    time.sleep(float(sys.argv[1]))
    Path(os.environ["LOWMEM_CKPT_MARKER"]).touch()
    note("saved")
    sys.exit(75)
