"""One timed and checked load. Runs in a child process."""

import gc
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import devices, host_memory, page_cache, values
from benchmarks.checkpoint_files import Saved
from benchmarks.contenders import Contender
from benchmarks.results import GIB, Measurement
from benchmarks.scenarios import Scenario
from benchmarks.workloads import WARM_UP, State


def measure_load(
    contender: type[Contender],
    scenario: Scenario,
    scale: float,
    device: str,
    saved: Saved,
    warm_up: Saved,
) -> Measurement:
    devices.set_up(device)
    # A tiny load first, so that nobody's lazy imports count as time or memory.
    _timed_load(contender(), WARM_UP.target(scale, device, scenario.fresh), device, warm_up)

    state = scenario.workload.target(scale, device, scenario.fresh)
    if already_right := state.fingerprints().items() & saved.fingerprints.items():
        raise RuntimeError(f"{min(already_right)[0]} is right before the load, so proves nothing")
    measurement = _timed_load(contender(), state, device, saved, scenario.cold)
    measurement.wrong_values = values.differences(saved.fingerprints, state.fingerprints())
    return measurement


def _timed_load(
    contender: Contender, state: State, device: str, saved: Saved, cold: bool = False
) -> Measurement:
    contender.prepare(saved.folder, state)
    gc.collect()
    if cold:
        page_cache.chill(saved.folder)
    else:
        page_cache.warm(saved.folder)
    host_memory.wake_free_pages(min(saved.state_bytes, 2 * GIB, host_memory.available() // 2))
    devices.synchronize(device)
    with host_memory.count() as host, devices.count_memory(device) as on_device:
        started = time.perf_counter()
        contender.load(saved.folder, state)
        returned = time.perf_counter()
        if contender.lazy:
            _touch_pages(state)
        devices.synchronize(device)
        finished = time.perf_counter()
    return Measurement(
        seconds=finished - started,
        host_peak=host.peak,
        host_kept=host.kept,
        device_peak=on_device.peak,
        device_kept=on_device.kept,
        seconds_before_touch=returned - started if contender.lazy else None,
        started_at=started,
        resident_at_start=host.start,
    )


def _touch_pages(state: State) -> None:
    """Rewrite one value on each page of optimizer state; the model was copied already.

    A read would only map the file's page, and leave the copy to the first training step.
    """
    one_per_page = [
        tensor.view(-1)[:: mmap.PAGESIZE // tensor.element_size()]
        for tensor in state.optimizer_tensors().values()
        if tensor.is_cpu
    ]
    # Torch would leave so few elements to one thread; a step takes its faults on all of them.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda tensor: tensor.mul_(1), one_per_page))
