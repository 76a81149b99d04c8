"""Train, kill and resume the demo recipe, then compare its loads with plain SpeechBrain's.

Any other option overrides hparams.yaml, as in: run.py --dnn_neurons 8192
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from devices import Device, choose  # type: ignore[import-not-found]
from interrupt import kill_between_saves  # type: ignore[import-not-found]

RECIPE = Path(__file__).resolve().parent
MIB = 2**20
LOADERS = ("SpeechBrain", "lowmem_ckpt")
LOADS = {"fresh": "resume, fresh optimizer", "live": "reload, live optimizer"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--device", help="cuda, cuda:N, stand-in or cpu; by default the first that can be had"
    )
    options, overrides = parser.parse_known_args()
    try:
        device = choose(options.device)
    except ValueError as error:
        parser.error(f"--device: {error}")
    os.environ.update(device.environment)
    # Without a handler, SIGTERM would leave the folder and the training process behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))

    with tempfile.TemporaryDirectory(prefix="lowmem-ckpt-demo-") as name:
        os.environ["TMPDIR"] = name  # torch leaves cache folders there.
        folder = Path(name)
        train = [sys.executable, str(RECIPE / "train.py"), str(RECIPE / "hparams.yaml")]
        train += [*overrides, "--output_folder", name, "--device", device.name, "--noprogressbar"]

        say(f"Device: {device.description}\n\n1. Training")
        train_until_killed(train, folder)
        say("\n2. Resuming, with the same command")
        resume(train, folder)
        say("\n3. Loading the last checkpoint, in a new process for each row")
        compare_loads(folder, device)


def train_until_killed(train: list[str], folder: Path) -> None:
    console = folder / "console.txt"
    with console.open("w") as output:
        process = subprocess.Popen(train, stdout=output, stderr=subprocess.STDOUT)
    try:
        checkpoint = kill_between_saves(process, folder / "save")
    finally:
        process.kill()
        process.wait()
    if checkpoint is None:
        sys.exit(f"{console.read_text()}\nTraining ended before it could be killed.")

    for line in train_log(folder):
        say(f"   {line}")
    size = sum(file.stat().st_size for file in checkpoint.iterdir())
    say(f"   Killed with SIGKILL, after a checkpoint of {size / MIB:.0f} MiB.")


def resume(train: list[str], folder: Path) -> None:
    lines_before = len(train_log(folder))
    run(train)
    for line in train_log(folder)[lines_before:]:
        say(f"   {line}")


def compare_loads(folder: Path, device: Device) -> None:
    say(f"   {'':<47}{'peak extra memory':>24}")
    say(f"   {'load':<25}{'checkpointer':<13}{'time':>9}{'host':>12}{'device':>12}  values")
    measure = [sys.executable, str(RECIPE / "measure.py"), str(folder), "--device", device.name]
    if device.is_stand_in:
        measure.append("--untimed")
    results = []
    for optimizer, load in LOADS.items():
        for loader in LOADERS:
            output = run([*measure, loader, optimizer])
            results.append(json.loads(output.splitlines()[-1]))
            say(f"   {load:<25}{loader:<13}{format_result(results[-1])}")

    say("\n   A resume has to allocate the optimizer's state: two thirds of the checkpoint.")
    if device.is_stand_in:
        say("   Device memory is what torch's CUDA allocator counted on the stand-in. There are no")
        say("   times, since the stand-in's would say nothing about a GPU's.")
    else:
        say("   Each time is the best of three.")
    if not all(result["exact"] for result in results):
        say("   This system cannot reset a process's peak memory, so the host's is a lower bound.")
    if not all(result["equal"] for result in results):
        sys.exit("The restored values differ from the checkpoint.")


def format_result(result: dict[str, Any]) -> str:
    memory = f"{'' if result['exact'] else '>= '}{result['extra_bytes'] / MIB:.0f} MiB"
    time = "-" if result["seconds"] is None else f"{result['seconds'] * 1000:.0f} ms"
    on_device = "-" if result["device_bytes"] is None else f"{result['device_bytes'] / MIB:.0f} MiB"
    values = "equal" if result["equal"] else "DIFFERENT"
    return f"{time:>9}{memory:>12}{on_device:>12}  {values}"


def run(command: list[str]) -> str:
    """Return a command's output, or show it and exit if the command fails."""
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        script = Path(command[1]).name
        sys.exit(
            f"{process.stdout}{process.stderr}\n{script} ended with status {process.returncode}."
        )
    return process.stdout


def train_log(folder: Path) -> list[str]:
    log = folder / "train_log.txt"
    return log.read_text().splitlines() if log.exists() else []


def say(text: str) -> None:
    print(text, flush=True)


if __name__ == "__main__":
    main()
