"""How long a save in the background keeps training waiting."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import lowmem_ckpt
from benchmarks import devices, disk, isolation, stopwatch, values
from benchmarks.markdown import table
from benchmarks.results import GIB, MIB, STAND_IN, Measurement, Outcome
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, Verdict
from benchmarks.workloads import TRANSFORMER, WARM_UP, State

_MAX_COPY_RATIO = 1.5
# Each starts a save, and returns what finishes it and loads it into another state.
_Finish = Callable[[State], object]


def _ours(state: State, folder: Path) -> _Finish:
    lowmem_ckpt.Checkpointer(folder, state.recoverables, background=True).save_checkpoint()
    return lambda other: lowmem_ckpt.Checkpointer(folder, other.recoverables).recover_if_possible()


def _dcp(state: State, folder: Path) -> _Finish:
    import torch.distributed.checkpoint as dcp

    future: Any = dcp.async_save(state.tensors(), checkpoint_id=folder, no_dist=True)

    def finish(other: State) -> None:
        future.result()
        dcp.load(other.tensors(), checkpoint_id=folder, no_dist=True)

    return finish


def _copy(state: State, folder: Path) -> _Finish:
    copies = {key: tensor.to("cpu", copy=True) for key, tensor in state.tensors().items()}
    return lambda other: [tensor.copy_(copies[key]) for key, tensor in other.tensors().items()]


_OURS, _DCP, _COPY = "lowmem_ckpt", "DCP `async_save`", "one copy into fresh host memory"
_CONTENDERS = {_OURS: _ours, _DCP: _dcp, _COPY: _copy}


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["lowmem_ckpt.dropin.checkpointer", "torch.distributed.checkpoint"])
    outcomes = {name: Outcome() for name in _CONTENDERS}
    for _ in range(settings.rounds):
        for name, outcome in outcomes.items():
            with tempfile.TemporaryDirectory(dir=work_dir) as folder:
                measure = partial(_measure, name, settings, Path(folder))
                outcome.rounds.append(isolation.call(measure))
    size, _ = isolation.call(partial(TRANSFORMER.size, settings.scale))
    rows = [
        (name, f"{outcome.seconds:.3f} s", f"{outcome.worst('host_peak') / MIB:,.0f} MiB")
        for name, outcome in outcomes.items()
    ]
    text = f"## Save in the background\n\n{size / MIB:,.0f} MiB of model and AdamW state.\n\n"
    text += table(("", "training waits", "extra host memory"), rows)
    data = {name: asdict(outcome) for name, outcome in outcomes.items()}
    return Study(text, _verdicts(outcomes, size, devices.label(settings.device)), data)


def _measure(name: str, settings: Settings, folder: Path) -> Measurement:
    devices.set_up(settings.device)
    start, scale = _CONTENDERS[name], settings.scale
    start(WARM_UP.source(scale, settings.device), folder / "warm-up")(
        WARM_UP.target(scale, "cpu", fresh=False)
    )
    state, size = TRANSFORMER.source(scale, settings.device), TRANSFORMER.bytes_at(scale)
    expected = _fingerprints(state)
    disk.settle(folder, 5 * size / GIB)
    started: list[_Finish] = []
    measurement = stopwatch.measure(
        lambda: started.append(start(state, folder / "save")), settings.device, size
    )
    # Training goes on, and none of that may reach the checkpoint.
    for tensor in state.tensors().values():
        tensor.fill_(values.STALE)
    started[0](state)
    measurement.wrong_values = values.differences(expected, _fingerprints(state))
    return measurement


def _fingerprints(state: State) -> dict[str, str]:
    return {key: values.fingerprint(tensor, None) for key, tensor in state.tensors().items()}


def _verdicts(outcomes: dict[str, Outcome], size: int, device: str) -> list[Verdict]:
    ours, copy, dcp = (outcomes[name].seconds for name in (_OURS, _COPY, _DCP))
    extra = outcomes[_OURS].worst("host_peak") - size
    problems = [
        f"{name}: {outcome.problem}" for name, outcome in outcomes.items() if outcome.problem
    ]
    speeds = [
        (
            f"at most {_MAX_COPY_RATIO}x the time of one copy",
            ours <= _MAX_COPY_RATIO * copy,
            f"{ours / copy:.2f}x: {ours:.3f} s against {copy:.3f} s",
        ),
        ("ahead of `async_save`", ours < dcp, f"{ours:.3f} s against {dcp:.3f} s"),
    ]
    findings = [
        ("saves the values of its call", not problems, "; ".join(problems) or "all equal"),
        ("host: one copy and 64 MiB", extra <= HOST_ALLOWANCE, f"{extra / MIB:.1f} MiB beyond it"),
        *(speeds if device != STAND_IN else []),
    ]
    return [Verdict.of("background", t, is_met, f) for t, is_met, f in findings]
