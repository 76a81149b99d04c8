"""A progress bar for loads and saves that take long."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from speechbrain.utils.distributed import get_rank
from tqdm import tqdm

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.1


@contextlib.contextmanager
def progress_bar(
    description: str, total: Callable[[], int]
) -> Iterator[Callable[[int], None] | None]:
    """Yield a function that counts bytes, on a terminal and on the main process. Else yield None.

    A thread of its own draws the bar, since syncs and users' hooks report nothing.
    """
    # The rank is known from the environment even before the process group exists.
    if get_rank() not in (None, 0) or not getattr(sys.stderr, "isatty", bool)():
        yield None
        return
    expected, done = total(), 0
    finished = threading.Event()

    def count(nbytes: int) -> None:
        nonlocal done
        done = min(done + nbytes, expected)

    def draw() -> None:
        if finished.wait(DELAY_SECONDS):
            return
        with tqdm(
            desc=description,
            total=expected or None,
            initial=done,
            unit="B",
            unit_scale=True,
            unit_divisor=1024,
            dynamic_ncols=True,
            leave=False,
        ) as bar:
            while not finished.wait(_REFRESH_SECONDS):
                bar.n = done
                bar.refresh()

    thread = threading.Thread(target=draw, name="lowmem_ckpt progress", daemon=True)
    thread.start()
    try:
        yield count
    finally:
        finished.set()
        thread.join()
