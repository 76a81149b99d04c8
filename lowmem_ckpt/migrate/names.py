"""What is replaced, where SpeechBrain 0.5 took `device`, and what 1.1 has moved or removed."""

from lowmem_ckpt.supported import SPEECHBRAIN

PACKAGE = "lowmem_ckpt"
CHECKPOINTS = "speechbrain.utils.checkpoints"

# From SpeechBrain's full name to our public name.
REPLACED = {
    full_name: full_name.rpartition(".")[2]
    for full_name in (
        "speechbrain.Brain",
        "speechbrain.core.Brain",
        "speechbrain.utils.parameter_transfer.Pretrainer",
        f"{CHECKPOINTS}.Checkpointer",
        f"{CHECKPOINTS}.average_checkpoints",
        f"{CHECKPOINTS}.mark_as_loader",
        f"{CHECKPOINTS}.mark_as_saver",
        f"{CHECKPOINTS}.mark_as_transfer",
        f"{CHECKPOINTS}.register_checkpoint_hooks",
        f"{CHECKPOINTS}.torch_parameter_transfer",
        f"{CHECKPOINTS}.torch_recovery",
        f"{CHECKPOINTS}.torch_save",
    )
}

# How many arguments come before `device`, not counting `self`.
FUNCTIONS = {"average_checkpoints": 4, "torch_parameter_transfer": 2, "torch_recovery": 3}
METHODS = {"load_checkpoint": 1, "load_collected": 0, "recover_if_possible": 4}
LOAD_HOOK, TRANSFER_HOOK = 3, 2

# Arguments and attributes that hold a mapping to hooks.
HOOK_TABLES = {
    "DEFAULT_LOAD_HOOKS": LOAD_HOOK,
    "DEFAULT_TRANSFER_HOOKS": TRANSFER_HOOK,
    "custom_hooks": TRANSFER_HOOK,
    "custom_load_hooks": LOAD_HOOK,
}
# SpeechBrain's own load hooks, which some recipes call directly.
HOOK_METHODS = {"_load", "_recover", "_speechbrain_load", "load", "load_if_possible"}

AVERAGE_ON_CPU = "the average is now on the CPU: move it yourself if you need it on the device"

# Modules and names, and where they are now. A name that is not listed follows its module.
# What SpeechBrain 0.5.16 had and 1.1 has elsewhere, or no longer. Names omit `speechbrain.`.
MOVED = {
    "alignment.ctc_segmentation": "integrations.alignment.ctc_seg",
    "core.parse_arguments": "parse_arguments",
    "decoders.ctc.CTCPrefixScorer": "decoders.ctc.CTCPrefixScore",
    "lobes.models.DiffWave.diffwave_mel_spectogram": (
        "lobes.models.DiffWave.diffwave_mel_spectrogram"
    ),
    "lobes.models.huggingface_gpt": "integrations.huggingface.gpt",
    "lobes.models.huggingface_gpt.HuggingFaceGPT": "integrations.huggingface.gpt.GPT",
    "lobes.models.huggingface_wav2vec": "integrations.huggingface.wav2vec2",
    "lobes.models.huggingface_wav2vec.HuggingFaceWav2Vec2": (
        "integrations.huggingface.wav2vec2.Wav2Vec2"
    ),
    "lobes.models.huggingface_wav2vec.HuggingFaceWav2Vec2Pretrain": (
        "integrations.huggingface.wav2vec2.Wav2Vec2Pretrain"
    ),
    "lobes.models.huggingface_wav2vec.WeightedSSLModel": (
        "integrations.huggingface.weighted_ssl.WeightedSSLModel"
    ),
    "lobes.models.huggingface_whisper": "integrations.huggingface.whisper",
    "lobes.models.huggingface_whisper.HuggingFaceWhisper": (
        "integrations.huggingface.whisper.Whisper"
    ),
    "lobes.models.transformer.hypermixing": "nnet.hypermixing",
    "nnet.loss.transducer_loss": "integrations.numba.transducer_loss",
    "pretrained": "inference",
    "pretrained.fetching": "utils.fetching",
    "pretrained.interfaces": "inference",
    "pretrained.training": "utils.pretrained",
    "processing.augmentation": "augment.augmenter",
    "processing.diarization": "integrations.alignment.diarization",
    "processing.speech_augmentation": "augment.time_domain",
    "processing.speech_augmentation.RandomShift": "augment.freq_domain.RandomShift",
    "utils.bleu": "integrations.nlp.bleu",
    "wordemb": "integrations.huggingface.wordemb",
}

# These have no counterpart, and the value is the module that does their job now.
REMOVED = {
    "lobes.augment": "augment",
    "lobes.models.FastSpeech2.PositionalEmbedding": "lobes.models.transformer.Transformer",
    "processing.speech_augmentation.AddBabble": "augment.time_domain",
    "processing.speech_augmentation.muscolar_noise": "augment.time_domain",
    "utils.bleu.merge_words": "integrations.nlp.bleu",
}

for _model in ("FastSpeech2", "HifiGAN", "Tacotron2"):
    MOVED[f"lobes.models.{_model}.mel_spectogram"] = f"lobes.models.{_model}.mel_spectrogram"
for _old in ("pretrained", "pretrained.interfaces"):
    MOVED[f"{_old}.PIQAudioInterpreter"] = "inference.interpretability.PIQAudioInterpreter"
    MOVED[f"{_old}.SNREstimator"] = "inference.metrics.SNREstimator"
    MOVED[f"{_old}.fetch"] = "utils.fetching.fetch"
# The package exported its modules' names too.
for _old in ("decoders", "decoders.seq2seq"):
    for _name in ("TransformerBeam", "TransformerGreedy", "WhisperBeam", "WhisperGreedy"):
        MOVED[f"{_old}.S2S{_name}Search"] = f"decoders.seq2seq.S2S{_name}Searcher"
    for _name in ("batch_filter_seq2seq_output", "filter_seq2seq_output"):
        MOVED[f"{_old}.{_name}"] = f"decoders.utils.{_name}"
    for _name in ("S2SRNNBeamSearchLM", "S2SRNNBeamSearchTransformerLM"):
        REMOVED[f"{_old}.{_name}"] = "decoders.scorer"
for _name in (
    "export",
    "hook_brain_methods",
    "prepare_profiler_for_brain",
    "profile",
    "profile_analyst",
    "profile_optimiser",
    "profile_report",
    "report_memory",
    "report_time",
    "schedule",
    "set_profiler_attr",
):
    REMOVED[f"utils.profiling.{_name}"] = "utils.profiling"

_SPELLINGS = [{"speechbrain", *name.split(".")} for name in (*MOVED, *REMOVED)]


def keeps_device() -> bool:
    """Whether the installed SpeechBrain still takes it. Its own hooks then require it."""
    return _is_installed("0.")


def _is_installed(series: str) -> bool:
    return (SPEECHBRAIN.version() or "").startswith(series)


def public_name(full_name: str | None) -> str | None:
    """Our name for something that is imported from us, or that we replace."""
    package, _, name = (full_name or "").partition(".")
    return name if package == PACKAGE else REPLACED.get(full_name or "")


def may_use_moved(identifiers: set[str]) -> bool:
    return any(spelling <= identifiers for spelling in _SPELLINGS)


def advice_on_moved(full_name: str) -> str | None:
    package, *parts = full_name.removesuffix(".*").split(".")
    if package != "speechbrain":
        return None
    old = ".".join([package, *parts])
    for length in range(len(parts), 0, -1):
        prefix = ".".join(parts[:length])
        if prefix in REMOVED:
            return _for_installed(f"{old} is gone from SpeechBrain: see", REMOVED[prefix])
        if prefix in MOVED:
            return _for_installed(f"{old} has moved to", ".".join([MOVED[prefix], *parts[length:]]))
    return None


def _for_installed(advice: str, new: str) -> str | None:
    if keeps_device():
        return None
    if _is_installed("1.0"):
        if "wordemb" not in new:
            new = new.replace("integrations.huggingface", "lobes.models.huggingface_transformers")
        if "integrations" in new or "mel_spectrogram" in new:
            new += ", which needs SpeechBrain 1.1"
    return f"{advice} speechbrain.{new}"
