"""Train a pitch classifier on generated tones.

    python train.py hparams.yaml

The same command resumes an interrupted run.
"""

import sys
from typing import Any

import speechbrain as sb
import torch
import torch.nn.functional as F
from hyperpyyaml import load_hyperpyyaml
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.dataio.encoder import CategoricalEncoder


class PitchBrain(sb.Brain):
    def compute_forward(self, batch: PaddedBatch, stage: sb.Stage) -> torch.Tensor:
        signals, _ = batch.to(self.device).sig
        spectrum = self.modules.compute_features(signals).mean(dim=1, keepdim=True)
        spectrum = F.layer_norm(spectrum, spectrum.shape[-1:])
        return self.modules.model(spectrum).squeeze(1)

    def compute_objectives(
        self, logits: torch.Tensor, batch: PaddedBatch, stage: sb.Stage
    ) -> torch.Tensor:
        labels = batch.label.to(self.device)
        self.mistakes += (logits.argmax(dim=-1) != labels).tolist()
        return F.cross_entropy(logits, labels)

    def on_stage_start(self, stage: sb.Stage, epoch: int | None = None) -> None:
        self.mistakes: list[bool] = []

    def on_stage_end(self, stage: sb.Stage, stage_loss: float, epoch: int | None = None) -> None:
        if stage == sb.Stage.TRAIN:
            self.train_stats = {"loss": stage_loss}
            return

        stats = {"loss": stage_loss, "error": sum(self.mistakes) / len(self.mistakes)}
        if stage == sb.Stage.VALID:
            self.hparams.train_logger.log_stats(
                {"epoch": epoch}, train_stats=self.train_stats, valid_stats=stats
            )
            self.checkpointer.save_and_keep_only(
                meta={"epoch": epoch, **stats},
                num_to_keep=self.hparams.ckpts_to_keep,
                min_keys=["loss"],
            )
        else:
            self.hparams.train_logger.log_stats(
                {"epoch loaded": self.hparams.epoch_counter.current}, test_stats=stats
            )


def generate_tones(count: int, hparams: dict[str, Any]) -> DynamicItemDataset:
    """Return `count` noisy tones, each labelled with the index of its pitch."""
    time = torch.arange(0, hparams["tone_seconds"], 1 / hparams["sample_rate"])
    tones = {}
    for index in range(count):
        label = index % len(hparams["pitches"])
        tone = torch.sin(2 * torch.pi * hparams["pitches"][label] * time)
        noise = hparams["noise_level"] * torch.randn_like(tone)
        tones[f"tone-{index}"] = {"sig": tone + noise, "label": label}
    return DynamicItemDataset(tones, output_keys=["sig", "label"])


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory(
        hparams["output_folder"], hparams_file, overrides, save_env_desc=False
    )

    # The names of the classes, for inference.
    labels = CategoricalEncoder()
    labels.update_from_iterable(f"{pitch} Hz" for pitch in hparams["pitches"])
    labels.save(f"{hparams['output_folder']}/label_encoder.txt")

    datasets = {
        split: generate_tones(count, hparams) for split, count in hparams["tones_per_split"].items()
    }
    brain = PitchBrain(
        modules=hparams["modules"],
        opt_class=hparams["opt_class"],
        hparams=hparams,
        run_opts=run_opts,
        checkpointer=hparams["checkpointer"],
    )
    brain.fit(
        hparams["epoch_counter"],
        datasets["train"],
        datasets["valid"],
        train_loader_kwargs=hparams["train_loader"],
        valid_loader_kwargs=hparams["eval_loader"],
    )
    brain.evaluate(datasets["test"], min_key="loss", test_loader_kwargs=hparams["eval_loader"])
