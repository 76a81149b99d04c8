"""A classifier of tones. Its test leaves the signals and their scores in tested.pt."""

import sys

import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.dataio.encoder import CategoricalEncoder

import lowmem_ckpt

PITCHES = {"low": 300, "middle": 1200, "high": 4000}


class Classifier(lowmem_ckpt.Brain):
    def compute_forward(self, batch, stage):
        signals, lengths = batch[0], torch.ones(len(batch[0]))
        features = self.modules.normalize(self.modules.compute_features(signals), lengths)
        return self.modules.classifier(self.modules.embedding_model(features, lengths)).squeeze(1)

    def compute_objectives(self, scores, batch, stage):
        if stage == sb.Stage.TEST:
            torch.save({"signals": batch[0], "scores": scores}, "tested.pt")
        return torch.nn.functional.cross_entropy(scores, batch[1])

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.VALID:
            self.checkpointer.save_checkpoint({"loss": stage_loss})


def tones(count):
    """Each has one tone of each class."""
    pitches = torch.tensor(list(PITCHES.values()))[:, None]
    clean = torch.sin(2 * torch.pi * pitches * torch.arange(1600) / 16000)
    batches = [(clean + torch.randn_like(clean) / 4, torch.arange(3)) for _ in range(count)]
    return torch.utils.data.DataLoader(batches, batch_size=None)


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory("results", hparams_file, overrides, save_env_desc=False)
    CategoricalEncoder().load_or_create("results/save/label_encoder.txt", [PITCHES])
    train, valid, test = tones(4), tones(2), tones(1)
    brain = Classifier(
        hparams["modules"], hparams["opt_class"], hparams, run_opts, hparams["checkpointer"]
    )
    brain.fit(hparams["epoch_counter"], train, valid)
    brain.evaluate(test, min_key="loss")
