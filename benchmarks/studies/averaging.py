"""`average_checkpoints` beside SpeechBrain's, from a warm page cache."""

import importlib
import math
import os
import resource
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import isolation, markdown, page_cache, stopwatch, values, workloads
from benchmarks.results import MIB, OURS, SPEECHBRAIN, Measurement
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, Verdict

_MODULES = {SPEECHBRAIN: "speechbrain.utils.checkpoints", OURS: "lowmem_ckpt.dropin.averaging"}
_MAX_ROUNDS = 3
_OPEN_FILES = 64
# Further checkpoints are hard links to these, which saves disk and page cache.
_DISTINCT = 3
_SAMPLES = 4096


@dataclass(frozen=True)
class _Case:
    name: str
    architecture: Callable[[float], nn.Module]
    scale: float
    dtype: torch.dtype
    count: int


_CASES = [
    _Case("transformer", workloads.TRANSFORMER.architecture, 0.5, torch.float32, 5),
    _Case("transformer, bf16", workloads.TRANSFORMER.architecture, 0.5, torch.bfloat16, 10),
    _Case("one tensor, fp16", workloads.HUGE_TENSOR.architecture, 1 / 3, torch.float16, 5),
    _Case("small tensors", workloads.SMALL_TENSORS.architecture, 1, torch.float32, 5),
    _Case("small tensors, bf16", workloads.SMALL_TENSORS.architecture, 1, torch.bfloat16, 10),
    _Case("many checkpoints", workloads.TRANSFORMER.architecture, 0.01, torch.float32, 100),
    _Case("many checkpoints, bf16", workloads.TRANSFORMER.architecture, 0.04, torch.bfloat16, 100),
]


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(_MODULES.values())
    rows, data = [], {}
    verdicts: list[Verdict] = []
    for case in _CASES:
        folder = work_dir / "checkpoints"
        nbytes = isolation.call(partial(_write, case, settings.scale, folder))
        page_cache.warm(folder)
        rounds: dict[str, list[Measurement]] = {name: [] for name in _MODULES}
        for _ in range(min(settings.rounds, _MAX_ROUNDS)):
            for name, measurements in rounds.items():
                measurements.append(isolation.call(partial(_measure, name, folder, nbytes)))
        shutil.rmtree(folder)
        seconds = {name: min(m.seconds for m in rounds[name]) for name in rounds}
        extra = {name: max(m.host_peak for m in rounds[name]) - nbytes for name in rounds}
        rows.append(
            [
                case.name,
                f"{case.count} of {nbytes / MIB:,.0f} MiB",
                *(f"{seconds[name]:.2f} s" for name in rounds),
                *(f"{extra[name] / MIB:,.0f} MiB" for name in rounds),
            ]
        )
        wrong = [key for measurement in rounds[OURS] for key in measurement.wrong_values]
        verdicts += _verdicts(case, seconds, extra[OURS], wrong)
        data[case.name] = {name: list(map(asdict, rounds[name])) for name in rounds}
    header = ["model", "checkpoints", *(f"{n}, time" for n in _MODULES)]
    header += [f"{name}, beyond the result" for name in _MODULES]
    return Study(f"## Averaging\n\n{markdown.table(header, rows)}", verdicts, data)


def _verdicts(
    case: _Case, seconds: dict[str, float], extra: int, wrong: list[str]
) -> Iterator[Verdict]:
    ours, theirs = seconds[OURS], seconds[SPEECHBRAIN]
    for target, is_met, figures in [
        ("returns the mean", not wrong, f"{len(wrong)} wrong tensors"),
        ("faster than SpeechBrain", ours < theirs, f"{ours:.2f} s against {theirs:.2f} s"),
        ("its result and at most 64 MiB", extra <= HOST_ALLOWANCE, f"{extra / MIB:.0f} MiB"),
    ]:
        yield Verdict.of("averaging", f"{case.name}: {target}", is_met, figures)


def _write(case: _Case, scale: float, folder: Path) -> int:
    from speechbrain.utils.checkpoints import Checkpointer

    with torch.device("meta"):
        model = case.architecture(case.scale * scale)
    model = model.to(case.dtype).to_empty(device="cpu").requires_grad_(False)
    values.fill_distinct(model.parameters())
    checkpointer = Checkpointer(folder, {"model": model})
    for number in range(case.count):
        if number < _DISTINCT:
            checkpointer.save_checkpoint(name=str(number))
            for parameter in model.parameters():
                parameter.mul_(1.25)
        else:
            source = folder / f"CKPT+{number % _DISTINCT}"
            shutil.copytree(source, folder / f"CKPT+{number}", copy_function=os.link)
    return sum(parameter.nbytes for parameter in model.parameters())


def _measure(contender: str, folder: Path, nbytes: int) -> Measurement:
    from speechbrain.utils.checkpoints import Checkpointer

    average_checkpoints = importlib.import_module(_MODULES[contender]).average_checkpoints
    checkpoints = Checkpointer(folder).find_checkpoints()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, hard_limit))
    result: dict[str, torch.Tensor] = {}
    measurement = stopwatch.measure(
        lambda: result.update(average_checkpoints(checkpoints, "model")), "cpu", 3 * nbytes
    )
    if contender == OURS:
        measurement.wrong_values = _wrong(result, [c.paramfiles["model"] for c in checkpoints])
    return measurement


def _wrong(result: dict[str, torch.Tensor], paths: list[Path]) -> list[str]:
    """Compare values from all over each tensor with their mean in fp32, bit for bit."""
    samples: dict[int, dict[str, Any]] = {}
    for path in paths:
        if (inode := path.stat().st_ino) not in samples:
            state = torch.load(path, mmap=True)
            samples[inode] = {key: _sample(tensor) for key, tensor in state.items()}
    states = [samples[path.stat().st_ino] for path in paths]
    means = {
        key: reduce(torch.add, (state[key].float() for state in states)) / len(paths)
        for key in states[0]
    }
    expected = {key: values.fingerprint(means[key], states[0][key].dtype) for key in means}
    found = {key: values.fingerprint(_sample(tensor)) for key, tensor in result.items()}
    return values.differences(expected, found)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1)[:: math.ceil(tensor.numel() / _SAMPLES) | 1].contiguous()
