"""Runs batches on threads, with no more of them under way than there are buffers."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

from lowmem_ckpt.streaming.staging import Buffer, Staging


class NeedsBuffer(Protocol):
    buffer_size: int


B = TypeVar("B", bound=NeedsBuffer)
T = TypeVar("T")
Stage = Callable[[B, Buffer | None], None]


def submit(pool: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Future[T]:
    """Like `pool.submit`, but do the work here once the interpreter has begun to exit."""
    try:
        return pool.submit(function, *args)
    except RuntimeError as error:
        # After any other error the pool may hold the work already.
        if "cannot schedule new futures" not in str(error):
            raise
    done: Future[T] = Future()
    done.set_result(function(*args))
    return done


def run_batches(
    batches: Iterator[B],
    staging: Staging,
    threads: int,
    work: Stage[B],
    after: Stage[B],
    before: Stage[B] | None = None,
) -> None:
    """`before` and `after` run on this thread, in the order of the batches."""
    pending: deque[tuple[Future[None] | None, B, Buffer | None]] = deque()

    def finish_oldest() -> None:
        future, batch, buffer = pending.popleft()
        if future:
            future.result()
        after(batch, buffer)
        if buffer:
            staging.give_back(buffer)

    first = list(islice(batches, 2))
    pool = ThreadPoolExecutor(threads, thread_name_prefix="lowmem_ckpt")
    try:
        for batch in chain(first, batches):
            # Meet a failure now, and not after all the other batches.
            while pending and (oldest := pending[0][0]) and oldest.done():
                finish_oldest()
            buffer = None
            while batch.buffer_size and not (buffer := staging.take()):
                finish_oldest()
            if before:
                before(batch, buffer)
            if len(first) == 1:  # Not worth starting a thread.
                work(batch, buffer)
                pending.append((None, batch, buffer))
            else:
                pending.append((submit(pool, work, batch, buffer), batch, buffer))
        while pending:
            finish_oldest()
    finally:
        # No thread may touch a tensor or a file after we have returned or raised.
        pool.shutdown(cancel_futures=True)
        staging.finish()
