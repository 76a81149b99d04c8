"""One timed and checked save. Runs in a child process."""

from pathlib import Path

from benchmarks import devices, disk, stopwatch, values
from benchmarks.contenders import Contender
from benchmarks.results import GIB, Measurement
from benchmarks.workloads import WARM_UP, Workload

_PATIENCE_PER_GIB = 5  # seconds for the disk to get over the previous round


def measure_save(
    contender: type[Contender], workload: Workload, scale: float, device: str, parent: Path
) -> Measurement:
    devices.set_up(device)
    # A tiny save first, so that nobody's lazy imports count as time or memory.
    _timed_save(contender(), WARM_UP, scale, device, parent / "warm-up")
    folder = parent / "save"
    measurement, expected = _timed_save(contender(), workload, scale, device, folder)
    target = workload.target(scale, "cpu", fresh=False)
    contender().read_back(folder, target)
    measurement.wrong_values = values.differences(expected, target.fingerprints())
    return measurement


def _timed_save(
    contender: Contender, workload: Workload, scale: float, device: str, folder: Path
) -> tuple[Measurement, dict[str, str]]:
    def save() -> None:
        contender.save(folder, state)
        disk.sync(folder, files=not contender.syncs_files, folders=not contender.syncs_folders)

    state = workload.source(scale, device)
    fingerprints = state.fingerprints()
    contender.prepare_save(folder, state)
    size = workload.bytes_at(scale)
    if size:
        disk.settle(folder.parent, _PATIENCE_PER_GIB * size / GIB)
    return stopwatch.measure(save, device, size), fingerprints
