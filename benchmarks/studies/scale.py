"""Counts what a sharded save and a resume cost each rank, and works it out for 1,024 ranks.

The tensors are tiny, since apart from the shards themselves nothing depends on their size.
"""

import contextlib
import cProfile
import itertools
import os
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowmem_ckpt
from benchmarks import isolation, markdown, ranks, values
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import MET, MISSED, Verdict
from benchmarks.workloads import TRANSFORMER, State
from lowmem_ckpt.formats.dcp import folder as dcp_folder

COUNTS = (2, 4, 8)
WORKED_OUT = 1024
_NARROWEST = 0
_SHARDS, _CALLS, _CPU = "shards, % of the state", "thousand function calls", "ms of CPU"
_OBJECTS = "KiB of Python objects"
Action = Callable[[], object]
Counts = dict[str, float]
Column = dict[tuple[str, str], float]


class _Costs(NamedTuple):
    save: Counts
    resume: Counts
    # As it goes among many ranks, where each opens only the files that it reads.
    resume_among_many: Counts
    wrong_values: list[str]


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(ranks.IMPORTS)
    columns, among_many, wrong = {}, {}, list[str]()
    for count in COUNTS:
        measure = partial(_measure, work_dir / str(count))
        costs = ranks.on_ranks(count, measure)
        peaks = isolation.call(partial(_python_peaks, count, work_dir / f"{count}-traced"))
        for cost, (of_save, of_resume) in zip(costs, peaks, strict=True):
            cost.save[_OBJECTS] = of_save
            cost.resume[_OBJECTS] = cost.resume_among_many[_OBJECTS] = of_resume
        wrong += [name for cost in costs for name in cost.wrong_values]
        saves = _most("save, rank 0", [costs[0].save])
        saves |= _most("save, another rank", [cost.save for cost in costs[1:]])
        columns[count] = saves | _most("resume", [cost.resume for cost in costs])
        among_many[count] = saves | _most("resume", [cost.resume_among_many for cost in costs])
    columns[WORKED_OUT] = _worked_out(among_many)
    header = ["", "", *(f"{count} ranks" for count in COUNTS), f"{WORKED_OUT:,}, worked out"]
    rows = [
        [who, what, *(f"{c[who, what]:,.{int(what == _SHARDS)}f}" for c in columns.values())]
        for who, what in columns[WORKED_OUT]
    ]
    tensors = isolation.call(lambda: TRANSFORMER.size(_NARROWEST)[1])
    title = f"### scale: the cost for each rank, with {tensors} tensors"
    status, figures = (MISSED, f"{wrong[0]} is wrong") if wrong else (MET, f"on {COUNTS} ranks")
    return Study(
        f"{title}\n\n{markdown.table(header, rows, text_columns=2)}",
        [Verdict("scale", "restores the state", status, figures)],
        {str(n): {": ".join(key): v for key, v in column.items()} for n, column in columns.items()},
    )


def _most(who: str, of_ranks: list[Counts]) -> Column:
    return {(who, what): max(counts[what] for counts in of_ranks) for what in of_ranks[0]}


def _worked_out(columns: dict[int, Column]) -> Column:
    """Shards shrink with the number of ranks. All else is constant or grows in a straight line."""
    *_, before, last = columns
    result = {}
    for (who, what), value in columns[last].items():
        if what == _SHARDS:
            result[who, what] = value * last / WORKED_OUT
        elif what == _CPU:  # Times are too noisy to have a slope, and the calls are not.
            result[who, what] = value * result[who, _CALLS] / columns[last][who, _CALLS]
        else:
            slope = max(0, (value - columns[before][who, what]) / (last - before))
            result[who, what] = value + slope * (WORKED_OUT - last)
    return result


class _Runs:
    """Each method prepares a new run, and returns the part of it that is measured."""

    def __init__(self, root: Path, source: State) -> None:
        self._root, self._source = root, source
        self._numbers = itertools.count()

    def save(self) -> Action:
        folder = self._root / str(next(self._numbers))
        return lowmem_ckpt.Checkpointer(folder, self._source.recoverables).save_checkpoint

    def resume(self) -> Action:
        self.target = ranks.sharded(TRANSFORMER, _NARROWEST, is_source=False, is_live=False)
        recoverables = self.target.recoverables
        return lowmem_ckpt.Checkpointer(self._root / "0", recoverables).recover_if_possible


def _measure(root: Path) -> _Costs:
    source = ranks.sharded(TRANSFORMER, _NARROWEST, is_source=True)
    own = sum(shard.nbytes for shard in ranks.shards(source).values() if shard.dim())
    whole = sum(tensor.nbytes for tensor in source.tensors().values() if tensor.dim())
    share = {_SHARDS: 100 * own / whole}
    runs = _Runs(root, source)
    save, resume = runs.save, runs.resume
    cost = _cost(save)
    saved = share | _count(save(), root, own, "written") | cost
    cost = _cost(resume)
    with mock.patch.object(dcp_folder, "FEW_FILES", 0):
        among_many = share | _count(resume(), root, own, "read") | cost
    resumed = share | _count(resume(), root, own, "read") | cost
    wrong = values.differences(*map(ranks.fingerprints, (source, runs.target)))
    return _Costs(saved, resumed, among_many, wrong)


def _count(action: Action, root: Path, own: int, direction: str) -> Counts:
    counts: Counter[str] = Counter()
    with _counting_files(root, counts), _Collectives(counts):
        before = _bytes_read()
        action()
        counts["read"] = _bytes_read() - before
    return {
        f"other KiB {direction}": (counts[direction] - own) / 1024,
        "files opened": counts["opened"],
        "calls of stat": counts["stat"],
        "collectives": counts["collectives"],
        "KiB sent and received": counts["traffic"] / 1024,
    }


def _cost(prepare: Callable[[], Action]) -> Counts:
    prepare()()  # to warm up
    timed, profiled = prepare(), prepare()
    started = time.thread_time()  # gloo's threads spin while they wait
    timed()
    seconds = time.thread_time() - started
    with cProfile.Profile() as profile:
        profiled()
    calls = sum(entry.callcount for entry in profile.getstats())
    return {_CALLS: calls / 1000, _CPU: seconds * 1000}


def _python_peaks(count: int, root: Path) -> list[list[float]]:
    """For each rank, the KiB of Python objects at the peak of a save and of a resume.

    Tracing starts before the ranks do, and ends with their processes. When gloo's thread drops a
    tensor, it waits for the GIL inside tracemalloc's hook. If `tracemalloc.stop()` frees that
    hook's buffer meanwhile, CPython crashes.
    """
    tracemalloc.start()
    return ranks.on_ranks(count, partial(_traced, root))


def _traced(root: Path) -> list[float]:
    runs = _Runs(root, ranks.sharded(TRANSFORMER, _NARROWEST, is_source=True))
    peaks = []
    for prepare in runs.save, runs.resume:
        prepare()()  # to warm up
        action = prepare()
        tracemalloc.clear_traces()
        action()
        peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
    return peaks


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
    write, pwritev = counted(os.write), counted(os.pwritev)
    with mock.patch.multiple(os, stat=counted_stat, write=write, pwritev=pwritev):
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
