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


def measure_load(
    output_folder: Path, loader: str, live_optimizer: bool, device: torch.device, timed: bool
) -> dict[str, Any]:
    with open(output_folder / "hyperparams.yaml", encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file)
    on_cuda = device.type == "cuda"
    if on_cuda:
        torch.cuda.set_device(device)
    model = hparams["model"].to(device)
    optimizer = hparams["opt_class"](model.parameters())
    if live_optimizer:
        create_state(optimizer)
    recoverables = {"model": model, "optimizer": optimizer}
    checkpointer = CHECKPOINTERS[loader](hparams["save_folder"], recoverables)

    def timed_load() -> float:
        if not live_optimizer:
            optimizer.state.clear()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        checkpointer.recover_if_possible()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    if on_cuda:
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
    memory = PeakMemory()
    first = timed_load()
    extra_bytes = memory.extra_bytes()
    device_bytes = torch.cuda.max_memory_allocated() - allocated if on_cuda else None
    checkpoint = checkpointer.find_checkpoint()
    is_equal = all(
        equal(recoverable.state_dict(), torch.load(checkpoint.paramfiles[name], map_location="cpu"))
        for name, recoverable in recoverables.items()
    )

    return {
        # The first load pays for whatever state the page cache and the free memory were in.
        "seconds": min(first, timed_load(), timed_load()) if timed else None,
        "extra_bytes": extra_bytes,
        "device_bytes": device_bytes,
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
        return restored.dtype == saved.dtype and torch.equal(restored.cpu(), saved)
    return restored == saved


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_folder", type=Path)
    parser.add_argument("loader", choices=CHECKPOINTERS)
    parser.add_argument("optimizer", choices=["fresh", "live"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--untimed", action="store_true")
    args = parser.parse_args()
    is_live = args.optimizer == "live"
    result = measure_load(args.output_folder, args.loader, is_live, args.device, not args.untimed)
    print(json.dumps(result))
