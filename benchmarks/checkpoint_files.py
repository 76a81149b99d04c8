"""Writes a workload's checkpoint, for the loads to read. Runs in a child process."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks import page_cache
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Saved:
    folder: Path
    fingerprints: dict[str, str]  # of a target that was restored correctly
    state_bytes: int
    tensor_count: int
    moment_bytes: int


def write(contender: type[Contender], workload: Workload, scale: float, parent: Path) -> Saved:
    folder = parent / f"{workload.name}-{contender.format}"
    state = workload.source(scale)
    fingerprints = state.fingerprints(workload.target_dtype)
    CONTENDERS[contender.format]().save(folder, state)
    # How a file was written shapes its pages in the cache, so all get there by a plain read.
    # This also leaves nothing to be written back during a measurement.
    page_cache.evict(folder)
    tensors = state.tensors().values()
    moments = [tensor for tensor in state.optimizer_tensors().values() if tensor.dim()]
    return Saved(
        folder,
        fingerprints,
        state_bytes=sum(tensor.nbytes for tensor in tensors),
        tensor_count=len(tensors),
        moment_bytes=sum(tensor.nbytes for tensor in moments),
    )
