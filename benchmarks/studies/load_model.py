"""`load_model` against safetensors' and accelerate's loaders, on the same safetensors files."""

import json
import mmap
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

import lowmem_ckpt
from benchmarks import isolation, markdown, page_cache, stopwatch, values
from benchmarks.results import MIB, OURS, Measurement, Outcome, Skipped
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, MET, MISSED, NOT_MEASURED, Verdict
from benchmarks.workloads import HUGE_TENSOR, SMALL_TENSORS, TRANSFORMER, WARM_UP, Workload

_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Case:
    label: str
    workload: Workload
    # On the workload's own size.
    factor: float = 1
    on_meta: bool = True
    dtype: torch.dtype = torch.float32
    shards: int = 1

    def build(self, scale: float) -> torch.nn.Module:
        with torch.device("meta"):
            return self.workload.architecture(self.factor * scale).to(self.dtype)


_CASES = [
    Case("into a live model", TRANSFORMER, 2, on_meta=False),
    Case("from `meta`", TRANSFORMER, 2),
    Case("from `meta`, 4 shards, cast to bf16", TRANSFORMER, 2, dtype=torch.bfloat16, shards=4),
    Case("from `meta`, many small tensors", SMALL_TENSORS),
    Case("from `meta`, one tensor, cast to bf16", HUGE_TENSOR, 2 / 3, dtype=torch.bfloat16),
]


def _ours(model: torch.nn.Module, folder: Path) -> None:
    lowmem_ckpt.load_model(model, folder)


def _safetensors(model: torch.nn.Module, folder: Path) -> None:
    from safetensors.torch import load_model

    # It knows neither `meta` nor an index, so it gets the help that its users would give.
    if next(model.parameters()).is_meta:
        model.to_empty(device="cpu")
    paths = sorted(folder.glob("*.safetensors"))
    for path in paths:
        load_model(model, path, strict=len(paths) == 1)


def _accelerate(model: torch.nn.Module, folder: Path) -> None:
    from accelerate import load_checkpoint_in_model

    device_map = {"": "cpu"} if next(model.parameters()).is_meta else None
    load_checkpoint_in_model(model, str(folder), device_map=device_map)


Loader = Callable[[torch.nn.Module, Path], None]
_LOADERS: dict[str, Loader] = {OURS: _ours, "safetensors": _safetensors, "accelerate": _accelerate}


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["accelerate", "safetensors.torch", "lowmem_ckpt.models.load"])
    warm_up = work_dir / "warm-up"
    isolation.call(partial(_write, Case("", WARM_UP), 1, warm_up))
    rows, data = [], {}
    verdicts: list[Verdict] = []
    for number, case in enumerate(_CASES):
        folder = work_dir / str(number)
        expected, nbytes = isolation.call(partial(_write, case, settings.scale, folder))
        measure = partial(_measure, case, settings.scale, folder, warm_up, expected)
        outcomes = _race(case, measure, settings.rounds)
        for path in folder.iterdir():
            path.unlink()
        created = nbytes if case.on_meta else 0
        label = f"{case.label}: {nbytes / MIB:,.0f} MiB in {len(expected):,}"
        rows.append([label, *(_cell(outcome, created) for outcome in outcomes.values())])
        verdicts += _verdicts(case, outcomes, created)
        data[case.label] = {"bytes": nbytes, **{n: asdict(o) for n, o in outcomes.items()}}
    table = markdown.table(["case: weights, in how many tensors", *_LOADERS], rows)
    note = (
        "Each cell has the best time, and the worst host memory beyond the weights. The time "
        "includes writing to each page of the weights once. In brackets is the time if each page "
        "is only read, for a loader that leaves the weights mapped from the file."
    )
    return Study(f"## load_model\n\n{table}\n\n{note}", verdicts, data)


def _write(case: Case, scale: float, folder: Path) -> tuple[dict[str, str], int]:
    """Return the fingerprints that a load must arrive at, and the bytes of those tensors."""
    from safetensors.torch import save_file

    state = case.build(scale).float().to_empty(device="cpu").state_dict()
    values.fill_distinct(state.values())
    folder.mkdir()
    weight_map = {
        key: f"model-{position * case.shards // len(state)}.safetensors"
        if case.shards > 1
        else "model.safetensors"
        for position, key in enumerate(state)
    }
    for name in set(weight_map.values()):
        shard = {key: state[key] for key in state if weight_map[key] == name}
        save_file(shard, folder / name, {"format": "pt"})
    if case.shards > 1:
        (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    # Written pages must reach the disk before anyone is timed.
    page_cache.evict(folder)
    nbytes = sum(tensor.numel() for tensor in state.values()) * case.dtype.itemsize
    return {key: values.fingerprint(tensor, case.dtype) for key, tensor in state.items()}, nbytes


def _race(case: Case, measure: Callable[..., Measurement], rounds: int) -> dict[str, Outcome]:
    outcomes = {name: Outcome() for name in _LOADERS}
    names = list(outcomes)
    for number in range(rounds):
        # Rotated, so that nobody is always first.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            outcome = outcomes[name]
            if outcome.problem:
                continue
            try:
                taken = isolation.call(partial(measure, _LOADERS[name], only_read=False))
                if name == "accelerate" and case.on_meta and case.dtype == torch.float32:
                    read = isolation.call(partial(measure, _LOADERS[name], only_read=True))
                    taken.seconds_if_only_read = read.seconds
                outcome.rounds.append(taken)
                print(f"load_model {case.label}, {name}: {taken.seconds:.3f} s", file=sys.stderr)
            except Skipped as reason:
                outcome.skipped = str(reason)
            except isolation.Failed as error:
                outcome.error = str(error)
    return outcomes


def _measure(
    case: Case,
    scale: float,
    folder: Path,
    warm_up: Path,
    expected: dict[str, str],
    loader: Loader,
    only_read: bool,
) -> Measurement:
    def load(model: torch.nn.Module, path: Path) -> None:
        loader(model, path)
        if case.on_meta:
            _touch_pages(model, only_read)

    # A tiny load first, so that nobody's lazy imports count as time or memory.
    load(Case("", WARM_UP).build(1), warm_up)
    model = case.build(scale)
    if not case.on_meta:
        for tensor in model.to_empty(device="cpu").state_dict().values():
            tensor.fill_(values.STALE)
    page_cache.warm(folder)
    file_bytes = sum(path.stat().st_size for path in folder.iterdir())
    measurement = stopwatch.measure(partial(load, model, folder), "cpu", file_bytes)
    found = {key: values.fingerprint(tensor) for key, tensor in model.state_dict().items()}
    measurement.wrong_values = values.differences(expected, found)
    return measurement


def _touch_pages(model: torch.nn.Module, only_read: bool) -> None:
    """Rewrite or read one value on each page, so that no work is left for later."""
    one_per_page = [
        tensor.detach().view(-1)[:: mmap.PAGESIZE // tensor.itemsize]
        for tensor in model.parameters()
    ]
    touch = torch.sum if only_read else lambda tensor: tensor.mul_(1)
    threads = torch.get_num_threads()
    # Torch would leave so few elements to one thread; a forward takes its faults on all of them.
    with ThreadPoolExecutor(threads) as pool:
        shares = [one_per_page[start::threads] for start in range(threads)]
        list(pool.map(lambda share: list(map(touch, share)), shares))


def _cell(outcome: Outcome, created: int) -> str:
    if outcome.problem:
        return outcome.problem
    reads = [taken.seconds_if_only_read for taken in outcome.rounds if taken.seconds_if_only_read]
    if_read = f" ({min(reads):.3f} s)" if reads else ""
    extra = max(0, outcome.worst("host_peak") - created)
    return f"{outcome.seconds:.3f} s{if_read}, {extra / MIB:,.0f} MiB"


def _verdicts(case: Case, outcomes: dict[str, Outcome], created: int) -> Iterator[Verdict]:
    verdict = partial(Verdict, "load_model")
    ours = outcomes[OURS]
    if ours.problem:
        yield verdict(
            f"{case.label}: loads", NOT_MEASURED if ours.skipped else MISSED, ours.problem
        )
        return
    for name, peer in outcomes.items():
        target = f"{case.label}: ahead of {name}"
        if peer.problem:
            yield verdict(target, NOT_MEASURED, peer.problem)
        elif peer is not ours:
            figures = f"{ours.seconds:.3f} s against {peer.seconds:.3f} s"
            yield verdict(target, MET if ours.seconds < peer.seconds else MISSED, figures)
    extra = ours.worst("host_peak") - created
    target = f"{case.label}: at most {HOST_ALLOWANCE // MIB} MiB beyond the weights"
    yield verdict(target, MET if extra <= HOST_ALLOWANCE else MISSED, f"{extra / MIB:.1f} MiB")
