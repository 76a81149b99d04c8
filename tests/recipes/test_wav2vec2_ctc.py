import json
import re
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hyperpyyaml import load_hyperpyyaml

from recipes.demo.interrupt import kill_between_saves
from recipes.wav2vec2_ctc.manifest import Utterance
from recipes.wav2vec2_ctc.vocabulary import Vocabulary
from tests.support import assert_same

RECIPE = Path(__file__).parents[2] / "recipes" / "wav2vec2_ctc"
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
INDICES = {token: index for index, token in enumerate(TOKENS)}
UTTERANCES = 60  # Enough that the kill comes in the first epoch on a busy machine.


def tiny_config():
    return transformers.Wav2Vec2Config(
        vocab_size=len(TOKENS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        layerdrop=0.0,
    )


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "model"
    transformers.Wav2Vec2ForCTC(tiny_config()).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(INDICES))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    return folder


@pytest.fixture
def train_command(tmp_path, source):
    random = np.random.default_rng(0)
    entries = {}
    for index in range(UTTERANCES):
        rate, channels = [(16000, 1), (8000, 1), (44100, 2)][index % 3]
        soundfile.write(tmp_path / f"{index}.wav", random.uniform(-1, 1, (rate, channels)), rate)
        entries[f"u{index}"] = {"wav": f"{{data_root}}/{index}.wav", "wrd": "Ten of clubs."}
    (tmp_path / "train.json").write_text(json.dumps(entries))
    (tmp_path / "valid.csv").write_text("ID,wav,start,stop,wrd\nv,$data_root/0.wav,0,8000,ten\n")

    def train_command(output_folder):
        options = {
            "source": source,
            "train_manifest": tmp_path / "train.json",
            "valid_manifest": tmp_path / "valid.csv",
            "data_root": tmp_path,
            "output_folder": output_folder,
            "number_of_epochs": 1,
            "batch_size": 1,
            "ckpt_interval_steps": 7,
            "device": "cpu",
        }
        arguments = [f"--{name}={value}" for name, value in options.items()]
        return [sys.executable, RECIPE / "train.py", RECIPE / "hparams.yaml", *arguments]

    return train_command


def final_state(output_folder):
    (checkpoint,) = (output_folder / "save").iterdir()
    return {
        "model": torch.load(checkpoint / "model.ckpt"),
        "optimizer": torch.load(checkpoint / "optimizer.ckpt")["state"],
    }


def test_run_killed_mid_epoch_ends_like_an_uninterrupted_one(tmp_path, train_command):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with subprocess.Popen(train_command(killed)) as process:
        checkpoint = kill_between_saves(process, killed / "save")
    assert checkpoint is not None
    batches_done = int((checkpoint / "dataloader-TRAIN.ckpt").read_text())
    assert 0 < batches_done < UTTERANCES

    with (
        subprocess.Popen(train_command(killed)) as resumed,
        subprocess.Popen(train_command(whole)) as uninterrupted,
    ):
        assert (resumed.wait(), uninterrupted.wait()) == (0, 0)

    assert f"Resuming epoch 1 after batch {batches_done}\n" in (killed / "log.txt").read_text()
    torch.testing.assert_close(final_state(killed), final_state(whole), rtol=0, atol=0)
    assert {int(state["step"]) for state in final_state(killed)["optimizer"].values()} == {
        UTTERANCES
    }
    assert re.match(r"%WER \d", (killed / "wer_test.txt").read_text())


@pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")
@pytest.mark.parametrize(("tune", "frozen"), [("head", "link"), ("lora", "skip")])
def test_a_frozen_encoder_is_stored_once_at_most(source, tmp_path, monkeypatch, tune, frozen):
    monkeypatch.syspath_prepend(RECIPE)
    options = {
        "source": str(source),
        "output_folder": str(tmp_path),
        "tune": tune,
        "frozen": frozen,
    }

    def build():
        manifests = {"train_manifest": "", "valid_manifest": ""}
        return load_hyperpyyaml((RECIPE / "hparams.yaml").read_text(), options | manifests)

    trained, resumed = build(), build()
    optimizer = trained["opt_class"](trained["model"].parameters())
    for _ in range(3):
        trained["ctc_head"](trained["encoder"](torch.randn(1, 8000))).square().sum().backward()
        optimizer.step()
        trained["checkpointer"].save_checkpoint()
    weight = trained["wav2vec2"].model.feature_projection.projection.weight.numpy().tobytes()
    copies = {p.stat().st_ino for p in tmp_path.glob("save/*/*") if weight in p.read_bytes()}
    assert len(copies) == (frozen == "link")
    resumed["checkpointer"].recover_if_possible()
    assert_same(resumed["model"].state_dict(), trained["model"].state_dict())


def test_head_is_the_pretrained_one_or_an_error(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RECIPE)
    from recipes.wav2vec2_ctc.pretrained import load_ctc_head

    model = transformers.Wav2Vec2ForCTC.from_pretrained(source)
    assert torch.equal(load_ctc_head(str(source), str(tmp_path)).weight, model.lm_head.weight)

    model.wav2vec2.save_pretrained(tmp_path / "headless")
    with pytest.raises(ValueError, match="has no CTC head"):
        load_ctc_head(str(tmp_path / "headless"), str(tmp_path))


def test_audio_is_cut_mixed_down_and_resampled(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RECIPE)
    from recipes.wav2vec2_ctc.dataset import read_audio

    def tone(rate):
        return np.sin(2 * np.pi * 101 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.stack([0.8 * tone(48000), 0.2 * tone(48000)], 1), 48000)
    audio = read_audio(Utterance(tmp_path / "a.wav", 12000, 36000, "text"), 16000)
    expected = 0.5 * tone(16000)[4000:12000]
    np.testing.assert_allclose(audio[50:-50], expected[50:-50], atol=0.01)


def test_transcripts_are_spelled_as_the_model_spells():
    vocabulary = Vocabulary(INDICES, blank="<pad>", unknown="<unk>", space="|")
    words = vocabulary.words("It\u2019s an ill-disposed\u00a0café, no. 4!")
    assert words == ["IT'S", "AN", "ILL", "DISPOSED", "CAFE", "NO", "4"]
    assert vocabulary.unknown_characters(words) == {"4"}
    assert [TOKENS[i] for i in vocabulary.encode(["NO", "4"])] == ["N", "O", "|", "<unk>", "|"]
    assert vocabulary.decode(vocabulary.encode(words)) == words[:-1]
