"""One timed and checked load. Runs in a child process."""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import devices, page_cache, stopwatch, values
from benchmarks.checkpoint_files import Saved
from benchmarks.contenders import Contender
from benchmarks.results import Measurement
from benchmarks.scenarios import Scenario
from benchmarks.workloads import WARM_UP, State


def measure_load(
    contender: type[Contender],
    scenario: Scenario,
    scale: float,
    device: str,
    saved: Saved,
    warm_up: Saved,
    only_read: bool = False,
) -> Measurement:
    devices.set_up(device)
    # A tiny load first, so that nobody's lazy imports count as time or memory.
    tiny = WARM_UP.target(scale, device, scenario.fresh)
    _timed_load(contender(), tiny, device, warm_up, only_read, cold=False)

    state = scenario.workload.target(scale, device, scenario.fresh)
    if already_right := state.fingerprints().items() & saved.fingerprints.items():
        raise RuntimeError(f"{min(already_right)[0]} is right before the load, so proves nothing")
    measurement = _timed_load(contender(), state, device, saved, only_read, scenario.cold)
    measurement.wrong_values = values.differences(saved.fingerprints, state.fingerprints())
    return measurement


def _timed_load(
    contender: Contender, state: State, device: str, saved: Saved, only_read: bool, cold: bool
) -> Measurement:
    returned = 0.0

    def load() -> None:
        nonlocal returned
        contender.load(saved.folder, state)
        returned = time.perf_counter()
        if contender.lazy:
            _touch_pages(state, only_read)

    contender.prepare_load(saved.folder, state)
    if cold:
        page_cache.chill(saved.folder)
    else:
        page_cache.warm(saved.folder)
    measurement = stopwatch.measure(load, device, saved.state_bytes)
    if contender.lazy:
        measurement.seconds_before_touch = returned - measurement.started_at
    return measurement


def _touch_pages(state: State, only_read: bool) -> None:
    """Rewrite or read one value on each page of optimizer state; the model was copied already.

    A read only maps the file's page, and leaves the copy to the first training step.
    """
    one_per_page = [
        tensor.view(-1)[:: mmap.PAGESIZE // tensor.element_size()]
        for tensor in state.optimizer_tensors().values()
        if tensor.is_cpu
    ]
    # Torch would leave so few elements to one thread; a step takes its faults on all of them.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(torch.sum if only_read else lambda tensor: tensor.mul_(1), one_per_page))
