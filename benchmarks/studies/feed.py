"""How fast the host code could feed a GPU: a ceiling, and never a GPU's speed.

In the stand-in's instant mode, copies, reads and writes move nothing. What is left is the work
that cores cannot share, which is mostly Python's.
"""

import contextlib
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from zlib_ng import zlib_ng

import lowmem_ckpt
from benchmarks import devices, markdown
from benchmarks.results import FORMATS, MIB
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import Verdict
from benchmarks.workloads import WEIGHTS

MIN_GB_PER_SECOND = 20
REFERENCE_MICROSECONDS = 15
CORES = 16
_MAX_SLOW_ROUNDS = 2
_BARE_COPIES = 1000
# zlib-ng holds the GIL for up to 5 KiB, and hands it over for anything longer.
_SHORTEST_SHARED_CHECKSUM = 5 * 1024 + 1


@dataclass(frozen=True)
class _Case:
    label: str
    saves: bool = True
    background: bool = False
    # The others include work that cores share, so their times depend on this machine's cores.
    has_target: bool = False


_CASES = (
    _Case("reload", saves=False, has_target=True),
    _Case("save, checksums voided", has_target=True),
    _Case("save, checksums computed"),
    _Case("copy for `background=True`", background=True),
)


@dataclass
class Feed:
    """The rounds of one case in one format."""

    nbytes: int
    tensor_count: int
    seconds: list[float] = field(default_factory=list)
    # Of a bare pinned copy and its event, which are timed before each round.
    bare_microseconds: float = math.inf
    copies: int = 0
    copied_bytes: int = 0
    # Those on which checksums were voided.
    checksum_threads: int | None = None

    @property
    def raw(self) -> float:
        return self.nbytes / min(self.seconds) / 1e9

    @property
    def scaled(self) -> float:
        return self.raw * self.bare_microseconds / REFERENCE_MICROSECONDS


def run(settings: Settings, work_dir: Path) -> Study:
    feeds = devices.on_stand_in(partial(_measure, settings, work_dir), instant=True)
    header = ["case", "format", "time", "copies", "raw", "bare copy and event", "scaled"]
    rows = [
        (
            case.label,
            format,
            f"{min(feed.seconds) * 1000:,.1f} ms",
            f"{feed.copies:,}",
            f"{feed.raw:.1f} GB/s",
            f"{feed.bare_microseconds:.1f} µs",
            f"{feed.scaled:.1f} GB/s",
        )
        for (case, format), feed in feeds.items()
    ]
    first = next(iter(feeds.values()))
    text = (
        "## Feed: a ceiling of the host code\n\n"
        f"**These are not a GPU's speeds.** {first.nbytes / MIB:,.0f} MiB of weights in "
        f"{first.tensor_count} tensors, on the stand-in in its instant mode, with {CORES} cores "
        "reported. The last column is scaled to a machine where a bare pinned 1 MiB `copy_` and "
        f"its event take {REFERENCE_MICROSECONDS} µs. Computed checksums and the background copy "
        "really run, on this machine's cores, and have no target.\n\n"
    )
    return Study(
        text + markdown.table(header, rows, text_columns=2),
        [
            verdict(f"{case.label}, {format}", feed)
            for (case, format), feed in feeds.items()
            if case.has_target
        ],
        {f"{case.label}, {format}": asdict(feed) for (case, format), feed in feeds.items()},
    )


def verdict(label: str, feed: Feed) -> Verdict:
    is_met = False
    if feed.copied_bytes < feed.nbytes:
        figures = f"WRONG: only {feed.copied_bytes:,} of {feed.nbytes:,} bytes were copied"
    elif feed.checksum_threads == 1:
        figures = "one thread made all checksums, so they may not be voided"
    else:
        is_met = feed.scaled >= MIN_GB_PER_SECOND
        figures = f"{feed.scaled:.1f} GB/s scaled, {feed.raw:.1f} GB/s raw"
    target = f"{label}: a ceiling of at least {MIN_GB_PER_SECOND} GB/s"
    return Verdict.of("feed", target, is_met, figures)


def _measure(settings: Settings, folder: Path) -> dict[tuple[_Case, str], Feed]:
    size = WEIGHTS.size(settings.scale)
    feeds = {(case, format): Feed(*size) for case in _CASES for format in FORMATS}
    # Only reads and writes of pinned memory are voided, so these files are real.
    on_host = WEIGHTS.source(settings.scale).recoverables
    for format in FORMATS:
        _checkpointer(folder / format, on_host, format).save_checkpoint()
    del on_host

    on_device = WEIGHTS.target(settings.scale, "cuda", fresh=False).recoverables
    cores: dict[str, Any] = {
        "sched_getaffinity": lambda _: set(range(CORES)),
        "cpu_count": lambda: CORES,
    }
    with mock.patch.multiple(os, **cores):
        for has_target, rounds in (True, settings.rounds), (False, _MAX_SLOW_ROUNDS):
            chosen = [(case, format) for case, format in feeds if case.has_target == has_target]
            for key in chosen if has_target else ():
                # For lazy imports, and for torch's cache of pinned memory.
                _round(*key, on_device, folder, Feed(*size))
            for key in chosen * min(rounds, settings.rounds):
                _round(*key, on_device, folder, feeds[key])
    # The best times are scaled by the best bare copy. A disturbed one would flatter them.
    bare = min(feed.bare_microseconds for feed in feeds.values())
    return {key: replace(feed, bare_microseconds=bare) for key, feed in feeds.items()}


def _checkpointer(folder: Path, recoverables: dict[str, Any], format: Any, **options: Any) -> Any:
    return lowmem_ckpt.Checkpointer(folder, recoverables, format=format, verify=False, **options)


def _round(
    case: _Case, format: str, recoverables: dict[str, Any], folder: Path, feed: Feed
) -> None:
    if not case.saves:
        _time(_checkpointer(folder / format, recoverables, format).recover_if_possible, feed)
        return
    checkpointer = _checkpointer(folder / "save", recoverables, format, background=case.background)
    with _voiding_checksums(feed) if case.has_target else contextlib.nullcontext():
        _time(checkpointer.save_checkpoint, feed)
    checkpointer.wait()
    shutil.rmtree(folder / "save")
    os.sync()  # or the next save's own sync would wait for the removal


def _time(action: Callable[[], object], feed: Feed) -> None:
    def copied() -> tuple[int, int]:
        count = devices.stand_in_count
        return count("copies"), count("asynchronous_bytes") + count("pageable_bytes")

    feed.bare_microseconds = min(feed.bare_microseconds, _bare_microseconds())
    before = copied()
    started = time.perf_counter()
    action()
    torch.cuda.synchronize()
    feed.seconds.append(time.perf_counter() - started)
    feed.copies, feed.copied_bytes = (
        now - then for now, then in zip(copied(), before, strict=True)
    )


def _bare_microseconds() -> float:
    pinned = torch.empty(MIB, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(pinned, device="cuda")
    stream = torch.cuda.current_stream()
    started = time.perf_counter()
    for _ in range(_BARE_COPIES):
        target.copy_(pinned, non_blocking=True)
        stream.record_event().synchronize()
    return (time.perf_counter() - started) / _BARE_COPIES * 1e6


@contextlib.contextmanager
def _voiding_checksums(feed: Feed) -> Iterator[None]:
    """Cut each checksum of a long view short. Its call and its handover of the GIL remain."""
    crc32, threads = zlib_ng.crc32, set()

    def cut_short(data: Any, value: int = 0) -> int:
        if type(data) is memoryview and len(data) > _SHORTEST_SHARED_CHECKSUM:
            threads.add(threading.get_ident())
            data = data[:_SHORTEST_SHARED_CHECKSUM]
        return crc32(data, value)

    with mock.patch.object(zlib_ng, "crc32", cut_short):
        yield
    feed.checksum_threads = len(threads)
