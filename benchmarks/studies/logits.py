"""The peak memory of a training step with large logits, with and without freeing them."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import lowmem_ckpt
from benchmarks import devices, isolation, stopwatch, values
from benchmarks.markdown import table
from benchmarks.results import MIB, Measurement, Outcome
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import Verdict

_TOKENS, _WIDTH, _VOCABULARY = 4096, 64, 32768
# Of one copy of the logits.
_MIN_SAVING = 0.9
_SPEECHBRAIN, _KEPT, _FREED = "SpeechBrain", "lowmem_ckpt, `free_outputs: False`", "lowmem_ckpt"


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["lowmem_ckpt.brain.brain"])
    tokens = max(1, round(_TOKENS * settings.scale))
    outcomes = {name: Outcome() for name in (_SPEECHBRAIN, _KEPT, _FREED)}
    results = set()
    for _ in range(settings.rounds):
        for name, outcome in outcomes.items():
            measure = partial(_measure, name, tokens, settings.device)
            measurement, weights = isolation.call(measure)
            outcome.rounds.append(measurement)
            results.add(weights)
    size = _logit_bytes(tokens)
    figure = "device_peak" if settings.device == "cuda" else "host_peak"
    peaks = {name: outcome.worst(figure) for name, outcome in outcomes.items()}
    rows = [
        (name, f"{peak / MIB:,.0f} MiB", f"{peak / size:.2f}", f"{outcomes[name].seconds:.2f} s")
        for name, peak in peaks.items()
    ]
    text = f"## A step with large logits\n\n{size / MIB:,.0f} MiB of logits.\n\n"
    text += table(("", "peak memory of the step", "copies of the logits", "time"), rows)
    saving = min(peaks[_SPEECHBRAIN], peaks[_KEPT]) - peaks[_FREED]
    findings = [
        ("same weights afterwards", len(results) == 1, f"{len(results)} distinct result(s)"),
        (
            "one copy of the logits less",
            saving >= _MIN_SAVING * size,
            f"{saving / MIB:,.0f} MiB less, with logits of {size / MIB:,.0f} MiB",
        ),
    ]
    verdicts = [Verdict.of("logits", t, is_met, f) for t, is_met, f in findings]
    return Study(text, verdicts, {name: asdict(outcome) for name, outcome in outcomes.items()})


def _logit_bytes(tokens: int) -> int:
    return 4 * tokens * _VOCABULARY


def _measure(name: str, tokens: int, device: str) -> tuple[Measurement, str]:
    import speechbrain as sb
    import torch

    class Steps:
        modules: Any

        def compute_forward(self, batch: Any, stage: object) -> torch.Tensor:
            return self.modules.head(batch[0])

        def compute_objectives(self, logits: Any, batch: Any, stage: object) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(logits, batch[1])

    devices.set_up(device)
    torch.manual_seed(0)
    head = torch.nn.Linear(_WIDTH, _VOCABULARY)
    brain = type("Recipe", (Steps, sb.Brain if name == _SPEECHBRAIN else lowmem_ckpt.Brain), {})(
        {"head": head},
        torch.optim.AdamW,
        {"free_outputs": False} if name == _KEPT else {},
        {"device": "cuda:0" if device == "cuda" else "cpu"},
    )
    brain.on_fit_start()
    batch = torch.randn(tokens, _WIDTH).to(device), torch.randint(_VOCABULARY, [tokens]).to(device)
    # The first step makes the optimizer's state.
    brain.fit_batch([part[:1] for part in batch])
    measurement = stopwatch.measure(
        partial(brain.fit_batch, batch), device, 4 * _logit_bytes(tokens)
    )
    return measurement, values.fingerprint(head.weight.detach(), None)
