"""Turn a manifest into a dataset of mono audio, words and CTC tokens."""

import logging
from functools import partial
from typing import Any

import soundfile
import torch
from manifest import ManifestError, Utterance, read_manifest  # type: ignore[import-not-found]
from speechbrain.augment.time_domain import Resample
from speechbrain.dataio.dataset import DynamicItemDataset

logger = logging.getLogger(__name__)


def load_dataset(manifest: str, hparams: dict[str, Any]) -> DynamicItemDataset:
    vocabulary = hparams["vocabulary"]
    sample_rate = hparams["wav2vec2"].feature_extractor.sampling_rate
    utterances = read_manifest(
        manifest,
        data_root=hparams["data_root"],
        audio_column=hparams["audio_column"],
        text_column=hparams["text_column"],
        segment_unit=hparams["segment_unit"],
    )

    entries = {}
    unknown: set[str] = set()
    for name, utterance in utterances.items():
        words = vocabulary.words(utterance.text)
        if not words:
            raise ManifestError(f'{manifest}, entry "{name}": {utterance.text!r} has no words.')
        unknown |= vocabulary.unknown_characters(words)
        entries[name] = {"utterance": utterance, "words": words}
    if unknown:
        logger.warning(
            "%s has characters that the model cannot write, which count as errors: %s",
            manifest,
            sorted(unknown),
        )

    dataset = DynamicItemDataset(entries)
    dataset.add_dynamic_item(
        partial(read_audio, sample_rate=sample_rate), takes="utterance", provides="sig"
    )
    dataset.add_dynamic_item(vocabulary.encode, takes="words", provides="token_list")
    dataset.add_dynamic_item(torch.LongTensor, takes="token_list", provides="tokens")
    dataset.set_output_keys(["id", "sig", "words", "tokens"])
    return dataset


def read_audio(utterance: Utterance, sample_rate: int) -> torch.Tensor:
    channels, file_rate = soundfile.read(
        utterance.path, start=utterance.start, stop=utterance.stop, dtype="float32", always_2d=True
    )
    mono = torch.from_numpy(channels).mean(dim=1)
    return Resample(file_rate, sample_rate)(mono.unsqueeze(0)).squeeze(0)
