"""Counts what a sharded save and a resume cost each rank, and works it out for 1,024 ranks.

The tensors are tiny, since apart from the shards themselves nothing depends on their size.
"""

import contextlib
import os
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowmem_ckpt
from benchmarks import isolation, markdown, ranks, values
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import MET, MISSED, Verdict
from benchmarks.workloads import TRANSFORMER

COUNTS = (2, 4, 8)
WORKED_OUT = 1024
_NARROWEST = 0
_SHARDS = "KiB of shards"
Counts = dict[str, float]


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(ranks.IMPORTS)
    columns, wrong = {}, []
    for count in COUNTS:
        results = ranks.on_ranks(count, partial(_save_and_resume, work_dir / str(count)))
        saves, resumes, differences = zip(*results, strict=True)
        wrong += [name for names in differences for name in names]
        columns[count] = {
            **_most("save, rank 0", saves[:1]),
            **_most("save, another rank", saves[1:]),
            **_most("resume, any rank", resumes),
        }
    rows = []
    for key in columns[COUNTS[-1]]:
        measured = [columns[count][key] for count in COUNTS]
        rows.append([*key, *map(_number, [*measured, _worked_out(key[1], measured)])])
    header = ["", "", *(f"{count} ranks" for count in COUNTS), f"{WORKED_OUT:,}, worked out"]
    status, figures = (MISSED, f"{wrong[0]} is wrong") if wrong else (MET, f"on {COUNTS} ranks")
    return Study(
        f"### scale: the cost for each rank\n\n{markdown.table(header, rows, text_columns=2)}",
        [Verdict("scale", "restores the state", status, figures)],
        {str(n): {": ".join(key): v for key, v in column.items()} for n, column in columns.items()},
    )


def _most(who: str, of_ranks: tuple[Counts, ...]) -> dict[tuple[str, str], float]:
    return {(who, what): max(counts[what] for counts in of_ranks) for what in of_ranks[0]}


def _worked_out(what: str, measured: list[float]) -> float:
    """Shards shrink with the number of ranks. All else is constant or grows in a straight line."""
    if what == _SHARDS:
        return measured[-1] * COUNTS[-1] / WORKED_OUT
    slope = max(0, (measured[-1] - measured[-2]) / (COUNTS[-1] - COUNTS[-2]))
    return measured[-1] + slope * (WORKED_OUT - COUNTS[-1])


def _number(value: float) -> str:
    return f"{value:,.0f}"


def _save_and_resume(root: Path) -> tuple[Counts, Counts, list[str]]:
    source = ranks.sharded(TRANSFORMER, _NARROWEST, is_source=True)
    own = sum(shard.nbytes for shard in ranks.shards(source).values() if shard.dim())

    def save(name: str) -> Callable[[], object]:
        return lowmem_ckpt.Checkpointer(root / name, source.recoverables).save_checkpoint

    def resume() -> Callable[[], object]:
        targets.append(ranks.sharded(TRANSFORMER, _NARROWEST, is_source=False, is_live=False))
        checkpointer = lowmem_ckpt.Checkpointer(root / "counted", targets[-1].recoverables)
        return checkpointer.recover_if_possible

    targets: list[Any] = []
    save("warm-up")()
    saved = _count(save("counted"), root, own, "written") | _cost(save("timed"), save("traced"))
    resume()()
    resumed = _count(resume(), root, own, "read") | _cost(resume(), resume())
    return saved, resumed, values.differences(*map(ranks.fingerprints, (source, targets[1])))


def _count(action: Callable[[], object], root: Path, own: int, direction: str) -> Counts:
    counts: Counter[str] = Counter()
    with _counting_files(root, counts), _Collectives(counts):
        before = _bytes_read()
        action()
        counts["read"] = _bytes_read() - before
    return {
        _SHARDS: own / 1024,
        f"other KiB {direction}": (counts[direction] - own) / 1024,
        "files opened": counts["opened"],
        "calls of stat": counts["stat"],
        "collectives": counts["collectives"],
        "KiB sent and received": counts["traffic"] / 1024,
    }


def _cost(timed: Callable[[], object], traced: Callable[[], object]) -> Counts:
    dist.barrier()
    started = time.thread_time()  # gloo's threads spin while they wait
    timed()
    seconds = time.thread_time() - started
    tracemalloc.start()
    traced()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"ms of CPU": seconds * 1000, "KiB of Python objects": peak / 1024}


def _bytes_read() -> int:
    """Linux leaves out what comes from sockets through `recv`."""
    return int(Path("/proc/self/io").read_text().split()[1])


@contextlib.contextmanager
def _counting_files(root: Path, counts: Counter[str]) -> Iterator[None]:
    opened: set[str] = set()
    stat = os.stat

    def is_ours(path: object) -> bool:
        return isinstance(path, str | Path) and str(path).startswith(str(root))

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if is_counting and event == "open" and is_ours(args[0]):
            opened.add(str(args[0]))

    def counted_stat(path: Any, **options: Any) -> os.stat_result:
        counts["stat"] += is_ours(path)
        return stat(path, **options)

    def counted(write: Callable[..., int]) -> Callable[..., int]:
        def wrapper(*args: Any) -> int:
            sizes.append(size := write(*args))
            return size

        return wrapper

    is_counting, sizes = True, list[int]()
    sys.addaudithook(audit)
    patches = {"stat": counted_stat, "write": counted(os.write), "pwritev": counted(os.pwritev)}
    with mock.patch.multiple(os, **patches):
        yield
    is_counting = False
    counts.update(opened=len(opened), written=sum(sizes))


class _Collectives(TorchDispatchMode):
    """Every collective is an operator, whichever Python function starts it."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self._counts.update(collectives=1, traffic=sum(tensor.nbytes for tensor in tensors))
        return func(*args, **(kwargs or {}))
