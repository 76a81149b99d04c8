"""Sends this process real SIGINTs at random moments of large calls, singly and in pairs.

`python -m tests.interrupts.signals FOLDER TRIES` prints the counts. It ends in the middle of a
background save, and goes on pressing Ctrl-C while the interpreter waits for that.
"""

import collections
import faulthandler
import gc
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.interrupts.scenarios import SCENARIOS
from tests.interrupts.trials import trial, watched
from tests.storage_calls import injecting, is_of_tensors

NAMES = "save-and-prune", "save-background", "wait", "load-live", "load-fresh", "load-hooks-fresh"
# It presses Ctrl-C after each of the delays on a line, and then answers.
KEYBOARD = """
import os, signal, sys, time
for line in sys.stdin:
    for delay in line.split():
        time.sleep(float(delay))
        os.kill(int(sys.argv[1]), signal.SIGINT)
    print(flush=True)
"""


def inside_the_library(frame):
    """A signal that comes a little early or late must not hit the test itself."""
    while frame:
        if frame.f_globals.get("__name__") == "lowmem_ckpt.interrupts":
            return True
        frame = frame.f_back
    return False


class Keyboard:
    def __init__(self):
        command = [sys.executable, "-S", "-c", KEYBOARD, str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)
        self._is_armed = False
        self.hits = 0
        signal.signal(signal.SIGINT, self._handle)

    def _handle(self, number, frame):
        if self._is_armed and inside_the_library(frame):
            self.hits += 1
            signal.default_int_handler(number, frame)

    def press_during(self, action, delays):
        self.hits, self._is_armed = 0, True
        print(*delays, file=self._process.stdin)
        try:
            action()
        finally:
            self._is_armed = False

    def wait(self):
        self._process.stdout.readline()


def main(folder, tries):
    counts, rng, keyboard = collections.Counter(), random.Random(0), Keyboard()
    with watched() as (log, dropped):
        for name in NAMES:
            scenario = SCENARIOS[name](folder / name, width=512, buffer_size="256KiB")
            for _ in range(2):
                scenario.reset()
                start = time.perf_counter()
                scenario.act()
                seconds = time.perf_counter() - start
                scenario.finish()
            for number in range(tries):
                delays = [rng.uniform(0, seconds), rng.uniform(0, 0.001)][: 1 + number % 2]
                dropped.clear()
                if trial(scenario, lambda act, d=delays: keyboard.press_during(act, d), log):
                    counts["interrupted twice" if keyboard.hits > 1 else "interrupted"] += 1
                else:
                    assert keyboard.hits == dropped.count(KeyboardInterrupt)
                    counts["inside a finalizer" if keyboard.hits else "too late"] += 1
                keyboard.wait()
    print(json.dumps(counts), flush=True)


def leave_during_a_save(folder):
    is_leaving, has_pressed = [], []

    def pressing(call, write):
        if is_of_tensors(call) and not has_pressed:
            has_pressed.append(True)
            while not is_leaving:
                time.sleep(0.01)
            for _ in range(3):
                time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
        return write()

    scenario = SCENARIOS["save-background"](folder)
    scenario.reset()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with injecting(pressing, "write"):
        scenario.act()
        # The save keeps the file that it has opened by then.
        while not has_pressed:
            time.sleep(0.01)
    is_leaving.append(True)


if __name__ == "__main__":
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.freeze()
    main(Path(sys.argv[1]), int(sys.argv[2]))
    leave_during_a_save(Path(sys.argv[1], "exit"))
