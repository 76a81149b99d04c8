"""What the stand-in has counted in this process. Only a process on it can import this."""

import ctypes

runtime = ctypes.CDLL("libcuda.so.1")
runtime.stand_in_count.restype = runtime.stand_in_window.restype = ctypes.c_int64


def count(name):
    """Return one of the counters.

    copies, waits, events, kernels, pageable_bytes, asynchronous_bytes: totals so far.
    pinned_bytes: pinned now. peak_pinned_bytes: the most that was pinned at once.
    contexts: a bit for each device that this process has touched.
    """
    return runtime.stand_in_count(name.encode())
