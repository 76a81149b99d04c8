"""The `export` command, beside the script that it replaces."""

import contextlib
import io
import shutil
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks import disk, isolation, markdown, page_cache, stopwatch, values
from benchmarks.results import GIB, MIB, Measurement, Outcome
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, Verdict
from benchmarks.workloads import HUGE_TENSOR, SMALL_TENSORS, TRANSFORMER, Workload
from lowmem_ckpt.cli.main import main


@dataclass(frozen=True)
class _Case:
    name: str
    workload: Workload
    # On the workload's own size.
    factor: float
    dtype: str


_CASES = [
    _Case("transformer", TRANSFORMER, 2, "float32"),
    _Case("transformer, to bf16", TRANSFORMER, 2, "bfloat16"),
    _Case("one tensor, to fp16", HUGE_TENSOR, 2 / 3, "float16"),
    _Case("small tensors", SMALL_TENSORS, 1, "float32"),
]


def _ours(source: Path, output: Path, dtype: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := main(["export", str(source), str(output), "--dtype", dtype]):
            raise RuntimeError(f"export ended with status {status}")


def _script(source: Path, output: Path, dtype: str) -> None:
    from safetensors.torch import save_file

    state = torch.load(source)
    output.parent.mkdir()
    save_file({key: state.pop(key).to(getattr(torch, dtype)) for key in list(state)}, output)
    disk.sync(output.parent, files=True, folders=True)


_OURS = "`export`"
_CONTENDERS = {_OURS: _ours, "`torch.load`, `save_file` and a sync": _script}


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["lowmem_ckpt.tools.export", "safetensors.torch"])
    rows, data = [], {}
    verdicts: list[Verdict] = []
    source = work_dir / "model.ckpt"
    for case in _CASES:
        expected = isolation.call(partial(_write, case, settings.scale, source))
        outcomes = {name: Outcome() for name in _CONTENDERS}
        for _ in range(settings.rounds):
            for name, outcome in outcomes.items():
                measure = partial(_measure, name, source, case.dtype, expected)
                outcome.rounds.append(isolation.call(measure))
        size = f"{source.stat().st_size / MIB:,.0f} MiB"
        cells = [outcome.summary for outcome in outcomes.values()]
        rows.append([f"{case.name}: {size} in {len(expected):,}", *cells])
        ours = outcomes[_OURS]
        is_met = ours.worst("host_peak") <= HOST_ALLOWANCE and not ours.problem
        target = f"{case.name}: at most {HOST_ALLOWANCE // MIB} MiB"
        verdicts.append(Verdict.of("export", target, is_met, ours.summary))
        data[case.name] = {name: asdict(outcome) for name, outcome in outcomes.items()}
    table = markdown.table(["weights, in how many tensors", *_CONTENDERS], rows)
    return Study(f"## export\n\n{table}", verdicts, data)


def _write(case: _Case, scale: float, path: Path) -> dict[str, str]:
    """Return the fingerprints that an export must arrive at."""
    with torch.device("meta"):
        model = case.workload.architecture(case.factor * scale)
    state = model.to_empty(device="cpu").state_dict()
    values.fill_distinct(state.values())
    torch.save(state, path)
    return {key: values.fingerprint(t, getattr(torch, case.dtype)) for key, t in state.items()}


def _measure(name: str, source: Path, dtype: str, expected: dict[str, str]) -> Measurement:
    from safetensors.torch import load_file

    output, size = source.parent / "out" / "model.safetensors", source.stat().st_size
    page_cache.warm(source.parent)
    disk.settle(source.parent, 2 * size / GIB)
    measurement = stopwatch.measure(partial(_CONTENDERS[name], source, output, dtype), "cpu", size)
    found = {key: values.fingerprint(tensor) for key, tensor in load_file(output).items()}
    measurement.wrong_values = values.differences(expected, found)
    shutil.rmtree(output.parent)
    return measurement
