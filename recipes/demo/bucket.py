"""Preempt the demo recipe, take its disk away, and resume it from a bucket on localhost.

From the root of the repository: python -m recipes.demo.bucket
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.buckets import servers

RECIPE = Path(__file__).resolve().parent
MIRROR = "s3://demo/run"
PREEMPTED = 75
FILES = ("model.ckpt", "optimizer.ckpt")
OPTIONS = ["--dnn_neurons", "256", "--number_of_epochs", "12", "--device", "cpu", "--noprogressbar"]


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    with tempfile.TemporaryDirectory(prefix="lowmem-ckpt-demo-") as name, servers.moto() as port:
        folder = Path(name)
        servers.client_for(port).create_bucket(Bucket="demo")
        for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
            del os.environ[variable]
        options = servers.options_for(f"http://127.0.0.1:{port}")
        os.environ.update({f"AWS_{key.upper()}": value for key, value in options.items()})
        os.environ.update(TMPDIR=name, OMP_NUM_THREADS="1")
        plain, mirrored = RECIPE / "hparams.yaml", folder / "hparams.yaml"
        line = "checkpointer: !new:lowmem_ckpt.Checkpointer\n"
        mirrored.write_text(plain.read_text().replace(line, f"{line}    mirror: {MIRROR}\n"))

        print(f"\n4. Training a smaller model on the CPU, with `mirror: {MIRROR}`", flush=True)
        with start(plain, folder / "whole") as whole, start(mirrored, folder / "job") as job:
            while job.poll() is None and not any(folder.glob("job/save/CKPT*")):
                time.sleep(0.002)
            job.terminate()
            output = finish(job, PREEMPTED)
            finish(whole, 0)
        print(f"   {re.findall('Preempted in epoch [0-9]+', output)[0]} by SIGTERM.")
        shutil.rmtree(folder / "job")
        print("   Its folder was deleted. The same command:", flush=True)
        with start(mirrored, folder / "job") as job:
            output = finish(job, 0)
        print(f"   {re.findall('Downloading [^ ]+', output)[0]}")
        if last_state(folder / "job") != last_state(folder / "whole"):
            sys.exit("The model and optimizer differ from those of an uninterrupted run.")
        print("   The model and optimizer end bit for bit as in a run that was never interrupted.")


def start(hparams: Path, output: Path) -> "subprocess.Popen[bytes]":
    """`lowmem-ckpt run` gives the recipe the Brain that resumes exactly."""
    command = [sys.executable, "-m", "lowmem_ckpt", "run", str(RECIPE / "train.py"), str(hparams)]
    command += [*OPTIONS, "--output_folder", str(output)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process: "subprocess.Popen[bytes]", status: int) -> str:
    output = process.communicate()[0].decode(errors="replace")
    if process.returncode != status:
        sys.exit(f"{output}\ntrain.py ended with status {process.returncode}, and not {status}.")
    return output


def last_state(output: Path) -> list[bytes]:
    latest = max(output.glob("save/CKPT*"))  # Their names are time stamps.
    return [(latest / name).read_bytes() for name in FILES]


if __name__ == "__main__":
    main()
