"""Measure the load of a demo run's newest checkpoint, and print the result as JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from peak_memory import PeakMemory  # type: ignore[import-not-found]

import lowmem_ckpt

CHECKPOINTERS = {
    "SpeechBrain": sb.utils.checkpoints.Checkpointer,
    "lowmem_ckpt": lowmem_ckpt.Checkpointer,
}


def measure_load(output_folder: Path, loader: str, live_optimizer: bool) -> dict[str, Any]:
    with open(output_folder / "hyperparams.yaml", encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file)
    model = hparams["model"]
    optimizer = hparams["opt_class"](model.parameters())
    if live_optimizer:
        create_state(optimizer)
    recoverables = {"model": model, "optimizer": optimizer}
    checkpointer = CHECKPOINTERS[loader](hparams["save_folder"], recoverables)

    def timed_load() -> float:
        if not live_optimizer:
            optimizer.state.clear()
        start = time.perf_counter()
        checkpointer.recover_if_possible()
        return time.perf_counter() - start

    memory = PeakMemory()
    first = timed_load()
    extra_bytes = memory.extra_bytes()
    checkpoint = checkpointer.find_checkpoint()
    is_equal = all(
        equal(recoverable.state_dict(), torch.load(checkpoint.paramfiles[name]))
        for name, recoverable in recoverables.items()
    )

    return {
        # The first load pays for whatever state the page cache and the free memory were in.
        "seconds": min(first, timed_load(), timed_load()),
        "extra_bytes": extra_bytes,
        "exact": memory.exact,
        "equal": is_equal,
    }


def create_state(optimizer: torch.optim.Optimizer) -> None:
    # One parameter at a time, to keep the peak low on systems that cannot reset it.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            parameter.grad = None


def equal(restored: Any, saved: Any) -> bool:
    if isinstance(saved, dict):
        return restored.keys() == saved.keys() and all(equal(restored[k], saved[k]) for k in saved)
    if isinstance(saved, torch.Tensor):
        return restored.dtype == saved.dtype and torch.equal(restored, saved)
    return restored == saved


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_folder", type=Path)
    parser.add_argument("loader", choices=CHECKPOINTERS)
    parser.add_argument("optimizer", choices=["fresh", "live"])
    args = parser.parse_args()
    print(json.dumps(measure_load(args.output_folder, args.loader, args.optimizer == "live")))
