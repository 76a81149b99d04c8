"""What five kept checkpoints of the wav2vec2 recipe cost, with a frozen encoder and with LoRA."""

import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lowmem_ckpt
from benchmarks import disk, isolation, values
from benchmarks.markdown import table
from benchmarks.results import MIB, Skipped
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import Verdict

_RECIPE = Path(__file__).parents[2] / "recipes" / "wav2vec2_ctc"
_KEPT = 5
_MAX_RATIO = 1.1
# What is trained, and `frozen=`. None stands for SpeechBrain's checkpointer.
_CASES = [("head", None), ("head", "link"), ("head", "skip"), ("lora", None), ("lora", "skip")]
_TITLES = {"head": "frozen encoder", "lora": "LoRA"}


@dataclass
class _Result:
    disk_bytes: int
    frozen_bytes: int
    # Of one checkpoint: what is trained, and its optimizer state.
    trainable_bytes: int
    seconds: list[float]
    wrong_values: list[str]


def run(settings: Settings, work_dir: Path) -> Study:
    isolation.preload(["transformers.models.wav2vec2.modeling_wav2vec2", "speechbrain"])
    results = {}
    for case in _CASES:
        with tempfile.TemporaryDirectory(dir=work_dir) as folder:
            results[case] = isolation.call(partial(_measure, *case, Path(folder)))
    rows = [
        (
            _TITLES[tune],
            f'`frozen="{frozen}"`' if frozen else "SpeechBrain",
            f"{result.disk_bytes / MIB:,.1f} MiB",
            f"{result.seconds[0]:.3f} s",
            f"{statistics.median(result.seconds[1:]):.3f} s",
        )
        for (tune, frozen), result in results.items()
    ]
    header = ("model", "checkpointer", f"{_KEPT} checkpoints", "first save", "later saves")
    frozen_size = results[_CASES[0]].frozen_bytes / MIB
    text = f"## Frozen weights\n\n{frozen_size:,.1f} MiB are frozen.\n\n{table(header, rows, 2)}"
    verdicts = [_verdict(*case, result) for case, result in results.items() if case[1]]
    return Study(text, verdicts, {f"{t}-{f}": asdict(r) for (t, f), r in results.items()})


def _verdict(tune: str, frozen: str | None, result: _Result) -> Verdict:
    limit = _MAX_RATIO * result.frozen_bytes + _KEPT * result.trainable_bytes
    figures = f"{result.disk_bytes / MIB:,.1f} MiB of {limit / MIB:,.1f} MiB"
    if result.wrong_values:
        figures = f"WRONG VALUES in {result.wrong_values[0]}"
    is_met = result.disk_bytes <= limit and not result.wrong_values
    target = f"{_TITLES[tune]}, {frozen}: {_MAX_RATIO}x the frozen weights, and the trainable state"
    return Verdict.of("frozen", target, is_met, figures)


def _measure(tune: str, frozen: Any, folder: Path) -> _Result:
    from speechbrain.utils.checkpoints import Checkpointer

    hparams = _load_recipe(tune, folder)
    model = hparams["model"]
    optimizer = hparams["opt_class"](model.parameters())
    make: Any = partial(lowmem_ckpt.Checkpointer, frozen=frozen) if frozen else Checkpointer
    checkpointer = make(folder / "save", {**hparams["recoverables"], "optimizer": optimizer})
    checkpointer.recover_if_possible()
    seconds = []
    for _ in range(_KEPT):
        optimizer.zero_grad()
        hparams["ctc_head"](hparams["encoder"](torch.randn(1, 16000))).square().mean().backward()
        optimizer.step()
        started = time.perf_counter()
        checkpoint = checkpointer.save_checkpoint()
        if not frozen:
            disk.sync(checkpoint.path, files=True, folders=True)
        seconds.append(time.perf_counter() - started)

    def fingerprints() -> dict[str, str]:
        return {key: values.fingerprint(t, None) for key, t in model.state_dict().items()}

    expected = fingerprints()
    trainable = [p for p in model.parameters() if p.requires_grad]
    for parameter in trainable:
        parameter.data.fill_(values.STALE)
    checkpointer.recover_if_possible()
    files = {(s := path.stat()).st_ino: s.st_size for path in folder.glob("save/*/*")}
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return _Result(
        disk_bytes=sum(files.values()),
        frozen_bytes=sum(p.nbytes for p in model.parameters() if not p.requires_grad),
        trainable_bytes=sum(tensor.nbytes for tensor in (*trainable, *moments)),
        seconds=seconds,
        wrong_values=values.differences(expected, fingerprints()),
    )


def _load_recipe(tune: str, folder: Path) -> dict[str, Any]:
    import transformers
    from huggingface_hub.constants import HF_HUB_CACHE
    from hyperpyyaml import load_hyperpyyaml

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.path.insert(0, str(_RECIPE))
    overrides = {"tune": tune, "output_folder": str(folder), "download_folder": HF_HUB_CACHE}
    overrides |= {"train_manifest": "", "valid_manifest": ""}
    try:
        return load_hyperpyyaml((_RECIPE / "hparams.yaml").read_text("utf-8"), overrides)
    except OSError as error:
        raise Skipped(f"the model could not be downloaded ({type(error).__name__})") from None
