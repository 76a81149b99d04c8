"""Lets one lane at a time run Python.

Each call into torch lets go of the GIL for a microsecond. Threads that wait for it would trade it
back and forth, and each trade costs as much as ten calls. So the lanes wait for a turn instead,
which is given up only for slow work. It also guards all that they share, such as a device that is
not safe to use from two threads.
"""

import threading

import torch

# A shorter copy on the host is over before another lane has woken up.
_SLOW_COPY = 128 * 1024


class Turn:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.given_up = _GivenUp(self.lock)

    def copy(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Act as `target.copy_(values)`, on the host."""
        if target.nbytes < _SLOW_COPY:
            target.copy_(values)
        else:
            with self.given_up:
                target.copy_(values)


class _GivenUp:
    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, *_: object) -> None:
        self._lock.acquire()
