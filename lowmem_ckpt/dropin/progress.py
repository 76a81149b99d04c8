"""A progress bar for loads and saves that take long."""

import contextlib
import queue
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

from lowmem_ckpt import cleanup
from lowmem_ckpt.dropin import versions
from lowmem_ckpt.threads import Crew

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.1


class _Bar(tqdm):
    monitor_interval = 0  # Or tqdm starts a thread of its own, which stays.


@contextlib.contextmanager
def progress_bar(
    description: str, total: Callable[[], int]
) -> Iterator[Callable[[int], None] | None]:
    """Yield a function that counts bytes, on a terminal and on the main process. Else yield None.

    A thread of its own draws the bar, since syncs and users' hooks report nothing.
    """
    if versions.rank_in_environment() or not getattr(sys.stderr, "isatty", bool)():
        yield None
        return
    expected, done = total(), 0
    endings: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def ends_within(seconds: float) -> bool:
        try:
            return endings.get(timeout=seconds)
        except queue.Empty:
            return False

    def count(nbytes: int) -> None:
        nonlocal done
        done = min(done + nbytes, expected)

    def draw() -> None:
        if ends_within(DELAY_SECONDS):
            return
        with _Bar(
            desc=description,
            total=expected or None,
            initial=done,
            unit="B",
            unit_scale=True,
            unit_divisor=1024,
            dynamic_ncols=True,
            leave=False,
        ) as bar:
            while not ends_within(_REFRESH_SECONDS):
                bar.n = done
                bar.refresh()

    def end() -> None:
        endings.put(True)
        crew.dismiss()

    crew = Crew(draw, name="lowmem_ckpt progress")
    with cleanup.always(end):
        crew.start()
        yield count
