"""`from_hparams` of `speechbrain.inference`, with `install()` and without."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lowmem_ckpt
from benchmarks import isolation, markdown, page_cache, stopwatch, values
from benchmarks.results import MIB, Measurement, Outcome
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, Verdict

_OURS, _PLAIN = "after `install()`", "plain SpeechBrain"
_MAX_ROUNDS = 3
# With these, the model has 325 MiB.
_INPUTS, _NEURONS = 320, 4096
_YAML = """\
model: !new:speechbrain.lobes.models.VanillaNN.VanillaNN
    input_shape: [null, null, {inputs}]
    dnn_blocks: 6
    dnn_neurons: {neurons}
modules:
    model: !ref <model>
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables:
        model: !ref <model>
"""


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["speechbrain.inference.interfaces", "lowmem_ckpt.brain.installing"])
    folder, warm_up = work_dir / "model", work_dir / "warm-up"
    neurons = math.ceil(_NEURONS * math.sqrt(settings.scale))
    isolation.call(partial(_write, warm_up, 1))
    nbytes, expected = isolation.call(partial(_write, folder, neurons))
    outcomes = {_OURS: Outcome(), _PLAIN: Outcome()}
    for _ in range(min(settings.rounds, _MAX_ROUNDS)):
        for name, outcome in outcomes.items():
            measure = partial(_measure, name == _OURS, folder, warm_up, nbytes, expected)
            outcome.rounds.append(isolation.call(measure))
    peaks = {name: outcome.worst("host_peak") for name, outcome in outcomes.items()}
    rows = [
        [name, outcome.problem or f"{outcome.seconds:.2f} s", f"{peaks[name] / MIB:,.0f} MiB"]
        for name, outcome in outcomes.items()
    ]
    header = [f"`from_hparams` of {nbytes / MIB:,.0f} MiB", "time", "peak, with the model"]
    problem = outcomes[_OURS].problem
    verdict = Verdict.of(
        "inference",
        f"the model, and at most {HOST_ALLOWANCE // MIB} MiB",
        peaks[_OURS] <= nbytes + HOST_ALLOWANCE and not problem,
        problem or f"{peaks[_OURS] / MIB:,.0f} MiB for {nbytes / MIB:,.0f} MiB",
    )
    data = {name: asdict(outcome) for name, outcome in outcomes.items()}
    return Study(f"## Inference\n\n{markdown.table(header, rows)}", [verdict], data)


def _write(folder: Path, neurons: int) -> tuple[int, dict[str, str]]:
    from hyperpyyaml import load_hyperpyyaml

    text = _YAML.format(inputs=_INPUTS, neurons=neurons)
    state = load_hyperpyyaml(text)["model"].state_dict()
    values.fill_distinct(state.values())
    folder.mkdir()
    (folder / "hyperparams.yaml").write_text(text)
    torch.save(state, folder / "model.ckpt")
    return sum(tensor.nbytes for tensor in state.values()), _fingerprints(state)


def _measure(
    installs: bool, folder: Path, warm_up: Path, nbytes: int, expected: dict[str, str]
) -> Measurement:
    from speechbrain.inference.interfaces import Pretrained

    if installs:
        lowmem_ckpt.install()
    loaded: list[Any] = []

    def load(source: Path) -> None:
        loaded.append(Pretrained.from_hparams(str(source), run_opts={"device": "cpu"}))

    load(warm_up)  # So that lazy imports do not count.
    page_cache.warm(folder)
    measurement = stopwatch.measure(partial(load, folder), "cpu", 2 * nbytes)
    found = _fingerprints(loaded[-1].mods.model.state_dict())
    measurement.wrong_values = values.differences(expected, found)
    return measurement


def _fingerprints(state: dict[str, torch.Tensor]) -> dict[str, str]:
    return {key: values.fingerprint(tensor) for key, tensor in state.items()}
