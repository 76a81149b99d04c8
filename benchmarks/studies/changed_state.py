"""What finding the changed state adds to a save and a step, for a Conformer and a large corpus."""

import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import lowmem_ckpt
from benchmarks import isolation
from benchmarks.markdown import table
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import Verdict

_UTTERANCES, _LAYERS, _WIDTH = 300_000, 17, 512
_STEPS = 4
_MAX_SAVE, _MAX_SHARE = 0.050, 0.01


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["lowmem_ckpt.brain.brain", "lowmem_ckpt.dropin.checkpointer"])
    data = isolation.call(partial(_measure, settings.scale, work_dir))
    share = data["in a worker"] / data["step"]
    rows = [
        ("finding and packing the changed state, for each save", data["finding"]),
        (
            "all that `RESUME.pt` holds",
            data["record"],
        ),
        ("the start of an epoch", data["epoch"]),
        ("a training step", data["step"]),
        ("noting a worker's random states, for each batch", data["in a worker"]),
    ]
    text = (
        f"## Finding the changed state\n\nA Conformer with {data['parameters'] / 1e6:.0f}M "
        f"parameters, and {data['utterances']:,} utterances.\n\n"
    )
    text += table(("", "time"), [(name, f"{seconds * 1000:.2f} ms") for name, seconds in rows])
    findings = [
        ("under 50 ms for a save", data["finding"] < _MAX_SAVE, f"{data['finding'] * 1000:.1f} ms"),
        ("under 1% of a step", share < _MAX_SHARE, f"{share:.3%}"),
    ]
    verdicts = [Verdict.of("changed_state", t, met, f) for t, met, f in findings]
    return Study(text, verdicts, data)


def _best(action: Any, count: int = 9) -> float:
    times = []
    for _ in range(count):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)


def _measure(scale: float, folder: Path) -> dict[str, float]:
    import speechbrain as sb
    import torch
    from speechbrain.dataio.sampler import DynamicBatchSampler
    from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
    from speechbrain.nnet.attention import RelPosEncXL
    from speechbrain.nnet.schedulers import NoamScheduler

    from lowmem_ckpt.brain import workers
    from lowmem_ckpt.brain.attributes import changes, saving

    count, layers = max(64, round(_UTTERANCES * scale)), max(1, round(_LAYERS * scale))
    width, rng = _WIDTH if scale > 0.1 else 16, random.Random(0)
    rows = {
        f"{n:09}": {"duration": rng.uniform(1, 4), "wav": f"{n}.wav", "words": "a b"}
        for n in range(count)
    }
    dataset = sb.dataio.dataset.DynamicItemDataset(rows)
    dataset.add_dynamic_item(lambda s: torch.randn(int(25 * s), width), "duration", "frames")
    dataset.set_output_keys(["frames"])
    sampler = DynamicBatchSampler(dataset, 16, num_buckets=4, length_func=lambda r: r["duration"])
    encoder, positions = ConformerEncoder(layers, width, 4 * width, 8), RelPosEncXL(width)
    found: dict[str, Any] = {"utterances": count}
    steps: list[float] = []

    class Recipe(lowmem_ckpt.Brain):
        def compute_forward(self, batch: Any, stage: object) -> torch.Tensor:
            return encoder(frames := batch.frames.data, pos_embs=positions(frames))[0]

        def compute_objectives(self, outputs: Any, batch: Any, stage: object) -> torch.Tensor:
            return outputs.square().mean()

        def fit_batch(self, batch: Any) -> Any:
            started = time.perf_counter()
            loss = super().fit_batch(batch)
            self.hparams.noam(self.optimizer)
            steps.append(time.perf_counter() - started)
            if self.step == _STEPS:
                run: Any = self._lowmem_run
                take = partial(saving.take, run._scope, False, changes.BUDGET)
                found["finding"] = _best(lambda: take()[0].pack())
                found["record"] = _best(run.record)
                found["epoch"] = _best(partial(saving.take_order, run._scope))
            return loss

    modules = {"encoder": encoder, "positions": positions}
    recoverables = {"encoder": encoder, "noam": NoamScheduler(1e-3, 100)}
    recoverables["counter"] = counter = sb.utils.epoch_loop.EpochCounter(1)
    options = {"device": "cpu", "noprogressbar": True, "optimizer_step_limit": _STEPS}
    checkpointer = lowmem_ckpt.Checkpointer(folder, recoverables)
    brain = Recipe(modules, torch.optim.AdamW, recoverables, options, checkpointer)
    brain.fit(counter, dataset, train_loader_kwargs={"batch_sampler": sampler})
    # That is all which happens between two saves, and only with loader workers.
    found["in a worker"] = _best(partial(workers._dump, []), 50)
    return {**found, "step": min(steps), "parameters": sum(p.numel() for p in encoder.parameters())}
