"""Saves and resumes FSDP2 state on two ranks, beside plain DCP."""

import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

import lowmem_ckpt
from benchmarks import isolation, markdown, page_cache, ranks, stopwatch, values
from benchmarks.results import MIB, OURS, Measurement, Outcome
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, MET, MISSED, Verdict
from benchmarks.workloads import TRANSFORMER, WARM_UP, State

RANKS = 2
DCP = "plain DCP"
SAVE, RESUME, RELOAD = "save and sync", "resume, fresh optimizer", "reload, live optimizer"


def _save_ours(state: State, folder: Path) -> None:
    lowmem_ckpt.Checkpointer(folder, state.recoverables).save_checkpoint()


def _load_ours(state: State, folder: Path) -> None:
    lowmem_ckpt.Checkpointer(folder, state.recoverables).recover_if_possible()


def _state_dict(state: State) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_state_dict

    assert state.optimizer is not None
    return dict(zip(("model", "optim"), get_state_dict(state.model, state.optimizer), strict=True))


def _save_dcp(state: State, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    dcp.save(_state_dict(state), checkpoint_id=folder)


def _load_dcp(state: State, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    assert state.optimizer is not None
    dcp.load(loaded := _state_dict(state), checkpoint_id=folder)
    parts = {f"{name}_state_dict": part for name, part in loaded.items()}
    set_state_dict(state.model, state.optimizer, **parts)


Action = Callable[[State, Path], None]
_CONTENDERS: dict[str, tuple[Action, Action]] = {
    OURS: (_save_ours, _load_ours),
    DCP: (_save_dcp, _load_dcp),
}


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(ranks.IMPORTS)
    outcomes = {task: {name: Outcome() for name in _CONTENDERS} for task in (SAVE, RESUME, RELOAD)}
    for _ in range(settings.rounds):
        for name in _CONTENDERS:
            folder = work_dir / "round"
            by_rank = ranks.on_ranks(RANKS, partial(_round, name, settings.scale, folder))
            for task, *measured in zip(outcomes, *by_rank, strict=True):
                outcomes[task][name].rounds.append(_worst(measured))
            shutil.rmtree(folder)
    size = TRANSFORMER.bytes_at(settings.scale) / MIB
    header = ["", *(f"{name}, {unit}" for unit in ("s", "extra MiB") for name in _CONTENDERS)]
    rows = [
        [
            task,
            *(outcome.problem or f"{outcome.seconds:.2f}" for outcome in by_name.values()),
            *(f"{outcome.worst('host_peak') / MIB:.0f}" for outcome in by_name.values()),
        ]
        for task, by_name in outcomes.items()
    ]
    title = f"### sharded: about {size:,.0f} MiB of model and AdamW state, FSDP2 on {RANKS} ranks"
    return Study(
        f"{title}\n\n{markdown.table(header, rows)}",
        [verdict for task, by_name in outcomes.items() for verdict in _verdicts(task, by_name)],
        {task: {n: asdict(o) for n, o in by_name.items()} for task, by_name in outcomes.items()},
    )


def _round(name: str, scale: float, folder: Path) -> list[Measurement]:
    """On each rank. Memory is counted beyond the shards that the rank must hold."""
    save, load = _CONTENDERS[name]
    save(ranks.sharded(WARM_UP, 0, is_source=True), folder / "warm-up")
    load(ranks.sharded(WARM_UP, 0, is_source=False, is_live=False), folder / "warm-up")

    state = ranks.sharded(TRANSFORMER, scale, is_source=True)
    expected, size = ranks.fingerprints(state), _size(state)
    measured = [_measure(partial(save, state, folder / "save"), size)]
    del state

    state = ranks.sharded(TRANSFORMER, scale, is_source=False, is_live=False)
    for _ in (RESUME, RELOAD):
        for shard in ranks.shards(state).values():
            shard.fill_(values.STALE)
        if dist.get_rank() == 0:
            page_cache.warm(folder / "save")
        lacking = size - _size(state)
        measured.append(last := _measure(partial(load, state, folder / "save"), size))
        last.host_peak -= lacking
        last.wrong_values = values.differences(expected, ranks.fingerprints(state))
    return measured


def _size(state: State) -> int:
    return sum(shard.nbytes for shard in ranks.shards(state).values())


def _measure(action: Callable[[], None], size: int) -> Measurement:
    def together() -> None:
        dist.barrier()
        started.append(time.perf_counter())
        action()

    started: list[float] = []
    measurement = stopwatch.measure(together, "cpu", size)
    # The wait for the slower rank's preparations does not count.
    measurement.seconds -= started[0] - measurement.started_at
    return measurement


def _worst(of_ranks: list[Measurement]) -> Measurement:
    return Measurement(
        seconds=max(m.seconds for m in of_ranks),
        host_peak=max(0, *(m.host_peak for m in of_ranks)),
        host_kept=max(m.host_kept for m in of_ranks),
        wrong_values=[name for m in of_ranks for name in m.wrong_values],
    )


def _verdicts(task: str, outcomes: dict[str, Outcome]) -> list[Verdict]:
    ours, plain = outcomes[OURS], outcomes[DCP]
    peak = ours.worst("host_peak")
    findings = [
        (
            "at least as fast as plain DCP",
            ours.seconds <= plain.seconds,
            f"{ours.seconds:.2f} s against {plain.seconds:.2f} s",
        ),
        ("at most 64 MiB beyond a rank's shards", peak <= HOST_ALLOWANCE, f"{peak / MIB:.0f} MiB"),
    ]
    return [
        Verdict(
            "sharded",
            f"{task}: {target}",
            MET if met and not ours.problem else MISSED,
            ours.problem or text,
        )
        for target, met, text in findings
    ]
