"""What SpeechBrain's wav2vec2 wrapper leaves out: the CTC head, the vocabulary and adapters."""

import copy

import torch
from speechbrain.nnet.adapters import AdaptedModel, LoRA
from transformers import AutoModelForCTC, AutoTokenizer
from vocabulary import Vocabulary  # type: ignore[import-not-found]


def adapt(encoder: torch.nn.Module, tune: str, rank: int) -> torch.nn.Module:
    if tune != "lora":
        return encoder
    layers = ["*.q_proj", "*.v_proj"]
    return AdaptedModel(encoder, LoRA, target_layers=layers, adapter_kwargs={"rank": rank})


def load_ctc_head(source: str, download_folder: str) -> torch.nn.Linear:
    model, report = AutoModelForCTC.from_pretrained(
        source, cache_dir=download_folder, output_loading_info=True
    )
    # transformers would go on with a random head.
    if "lm_head.weight" in report["missing_keys"]:
        raise ValueError(
            f"{source} has no CTC head. Set `source` to a model that was fine-tuned with CTC, "
            "such as facebook/wav2vec2-base-960h."
        )
    # A copy, since the original can keep the whole model's file mapped.
    return copy.deepcopy(model.lm_head)


def load_vocabulary(source: str, download_folder: str) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(source, cache_dir=download_folder)
    return Vocabulary(
        tokenizer.get_vocab(),
        blank=str(tokenizer.pad_token),
        unknown=str(tokenizer.unk_token),
        space=str(tokenizer.word_delimiter_token),
    )
