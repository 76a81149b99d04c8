"""Fine-tune wav2vec2 with CTC on SpeechBrain manifests.

    python train.py hparams.yaml --train_manifest train.json --valid_manifest valid.json

The same command resumes an interrupted run, also in the middle of an epoch.
"""

import logging
import sys

import speechbrain as sb
import torch
from dataset import load_dataset  # type: ignore[import-not-found]
from hyperpyyaml import load_hyperpyyaml
from manifest import ManifestError  # type: ignore[import-not-found]
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.decoders.ctc import ctc_greedy_decode
from speechbrain.nnet.losses import ctc_loss

import lowmem_ckpt

logger = logging.getLogger(__name__)


class CTCBrain(lowmem_ckpt.Brain):
    def compute_forward(self, batch: PaddedBatch, stage: sb.Stage) -> torch.Tensor:
        signals, lengths = batch.to(self.device).sig
        # A model that was pretrained without a padding mask, like the default one, must get none.
        takes_mask = self.hparams.wav2vec2.feature_extractor.return_attention_mask
        features = self.modules.wav2vec2(signals, lengths if takes_mask else None)
        return self.modules.ctc_head(features).log_softmax(dim=-1)

    def compute_objectives(
        self, log_probs: torch.Tensor, batch: PaddedBatch, stage: sb.Stage
    ) -> torch.Tensor:
        vocabulary = self.hparams.vocabulary
        _, lengths = batch.sig
        tokens, token_lengths = batch.tokens
        if stage != sb.Stage.TRAIN:
            best_paths = ctc_greedy_decode(log_probs, lengths, vocabulary.blank_index)
            self.wer.append(batch.id, [vocabulary.decode(path) for path in best_paths], batch.words)
        return ctc_loss(log_probs, tokens, lengths, token_lengths, vocabulary.blank_index)

    def on_stage_start(self, stage: sb.Stage, epoch: int | None = None) -> None:
        if stage != sb.Stage.TRAIN:
            self.wer = self.hparams.error_rate_computer()
        elif self.step > 0:
            logger.info("Resuming epoch %d after batch %d", epoch, self.step)

    def on_stage_end(self, stage: sb.Stage, stage_loss: float, epoch: int | None = None) -> None:
        if stage == sb.Stage.TRAIN:
            self.train_stats = {"loss": stage_loss}
            return

        stats = {"loss": stage_loss, "WER": self.wer.summarize("WER")}
        if stage == sb.Stage.VALID:
            self.hparams.train_logger.log_stats(
                {"epoch": epoch}, train_stats=self.train_stats, valid_stats=stats
            )
            self.checkpointer.save_and_keep_only(meta={"epoch": epoch, **stats}, min_keys=["WER"])
        else:
            self.hparams.train_logger.log_stats(
                {"epoch loaded": self.hparams.epoch_counter.current}, test_stats=stats
            )
            with open(self.hparams.wer_file, "w", encoding="utf-8") as file:
                self.wer.write_stats(file)


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory(hparams["output_folder"], hparams_file, overrides)

    try:
        train_set = load_dataset(hparams["train_manifest"], hparams)
        valid_set = load_dataset(hparams["valid_manifest"], hparams)
        test_set = load_dataset(hparams["test_manifest"], hparams)
    except ManifestError as error:
        sys.exit(str(error))

    brain = CTCBrain(
        modules=hparams["modules"],
        opt_class=hparams["opt_class"],
        hparams=hparams,
        run_opts=run_opts,
        checkpointer=hparams["checkpointer"],
    )
    brain.fit(
        hparams["epoch_counter"],
        train_set,
        valid_set,
        train_loader_kwargs=hparams["train_loader"],
        valid_loader_kwargs=hparams["eval_loader"],
    )
    brain.evaluate(test_set, min_key="WER", test_loader_kwargs=hparams["eval_loader"])
