"""Takes the time and the memory of one action."""

import gc
import time
from collections.abc import Callable

from benchmarks import devices, host_memory
from benchmarks.results import GIB, Measurement


def measure(action: Callable[[], object], device: str, state_bytes: int) -> Measurement:
    gc.collect()
    if wake := min(state_bytes, 2 * GIB, host_memory.available() // 2):
        host_memory.wake_free_pages(wake)
    devices.synchronize(device)
    with host_memory.count() as host, devices.count_memory(device) as on_device:
        started = time.perf_counter()
        action()
        devices.synchronize(device)
        finished = time.perf_counter()
    return Measurement(
        seconds=finished - started,
        host_peak=host.peak,
        host_kept=host.kept,
        device_peak=on_device.peak,
        device_kept=on_device.kept,
        started_at=started,
        resident_at_start=host.start,
    )
