"""`lowmem-ckpt export --hparams`, read back by SpeechBrain's own `from_hparams`."""

import codecs
import io
import os
import shutil
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from hyperpyyaml import load_hyperpyyaml, resolve_references
from speechbrain.dataio.encoder import CategoricalEncoder

from tests.cli.commands import call, contents, fails, flip_weight
from tests.support import assert_same

try:
    from speechbrain.inference.interfaces import Pretrained, foreign_class
except ImportError:
    from speechbrain.pretrained.interfaces import Pretrained, foreign_class

OBJECTS = """\
width: 4
enc: !new:torch.nn.Linear
    in_features: !ref <width>
    out_features: !ref <width> * 2
dec: !new:torch.nn.BatchNorm1d [8]
head: !new:torch.nn.Linear [8, 8]
lm_model: !new:torch.nn.Embedding [5, 3]
tokenizer: !new:sentencepiece.SentencePieceProcessor
modules: {enc: !ref <enc>}
"""
TRAINING = """\
normalize: !new:speechbrain.processing.features.InputNormalization
    norm_type: global
model: !new:torch.nn.ModuleList
    - [!ref <enc>, !ref <dec>, !ref <head>]
checkpointer: !new:lowmem_ckpt.Checkpointer
    checkpoints_dir: run/save
    recoverables:
        model: !ref <model>
        normalizer: !ref <normalize>
"""
# As on the hub: other names than in training, and paths that lead to another model.
INFERENCE = """\
# A comment that stays.
pretrained_path: someone/asr-model
mean_var_norm: !new:speechbrain.processing.features.InputNormalization
    norm_type: global
asr_model: !new:torch.nn.ModuleList
    - [!ref <enc>, !ref <dec>, !ref <head>]
label_encoder: !new:speechbrain.dataio.encoder.CategoricalEncoder
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables:
        asr: !ref <asr_model>
        mean_var_norm: !ref <mean_var_norm>
        lm: !ref <lm_model>
        tokenizer: !ref <tokenizer>
        label_encoder: !ref <label_encoder>
    paths:
        asr: !ref <pretrained_path>/asr.ckpt
        lm: someone/language-model/model.ckpt
        tokenizer: !ref <pretrained_path>/tokenizer.ckpt
        label_encoder: !ref <pretrained_path>/label_encoder.txt
"""
pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")
EXPORT = ("export", "run/save", "out", "--latest", "--hparams", "recipe/inference.yaml")


@pytest.fixture(autouse=True)
def own_folder_and_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def edit(old, new, path="recipe/inference.yaml"):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    write(path, text.replace(old, new))


def infer_with(loadables, objects=""):
    pretrainer = "pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer"
    write(
        "recipe/inference.yaml", f"{OBJECTS}{objects}\n{pretrainer}\n    loadables: {loadables}\n"
    )


def write_tokenizer(path, size):
    with open(path, "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["one two three", "four five six"]),
            model_writer=file,
            model_type="char",
            vocab_size=size,
            minloglevel=2,
        )


def train(text=OBJECTS + TRAINING):
    """Leave what a recipe leaves, and return its objects."""
    write("run/hyperparams.yaml", resolve_references(io.StringIO(text)).read())
    hparams = load_hyperpyyaml(text)
    hparams["dec"](torch.randn(5, 8))
    hparams["normalize"](torch.randn(2, 5, 4), torch.ones(2))
    hparams["checkpointer"].recover_if_possible()
    hparams["saved"] = hparams["checkpointer"].save_checkpoint().path
    torch.save(hparams["lm_model"].state_dict(), "run/save/lm.ckpt")
    write_tokenizer("run/save/10_char.model", 10)
    labels = CategoricalEncoder()
    labels.update_from_iterable(["né", "b"])
    labels.save("run/save/label_encoder.txt")
    write("recipe/inference.yaml", OBJECTS + INFERENCE)
    return hparams


@pytest.fixture
def trained():
    return train()


def load_elsewhere(load=Pretrained.from_hparams, **options):
    """Move the export, delete all else, and load it from another folder."""
    os.rename("out", "moved")
    for name in set(os.listdir()) - {"moved"}:
        shutil.rmtree(name)
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    return load("../moved", **options).hparams


def assert_loaded(loaded, trained, *names):
    for name in names:
        assert_same(getattr(loaded, name).state_dict(), trained[name].state_dict())


@pytest.mark.parametrize(("savedir", "format"), [(None, "torch"), ("cache", "safetensors")])
def test_all_that_the_pretrainer_names_is_exported(savedir, format):
    trained = train(f"{OBJECTS}{TRAINING}    format: {format}\n")
    # What a fine-tuning started from.
    torch.save({"0.weight": torch.zeros(8, 4)}, "run/save/asr.ckpt")
    outcome = call(*EXPORT, "--json")
    assert {name: Path(found).name for name, (found,) in outcome.json["sources"].items()} == {
        "asr": "model",
        "mean_var_norm": "normalizer",
        "lm": "lm.ckpt",
        "tokenizer": "10_char.model",
        "label_encoder": "label_encoder.txt",
    }
    (warning,) = outcome.json["warnings"]
    assert '"lm" are those of' in warning
    assert "# A comment that stays." in Path("out/hyperparams.yaml").read_text()
    loaded = load_elsewhere(savedir=savedir)
    assert_loaded(loaded, trained, "enc", "dec", "head", "lm_model")
    assert_same(loaded.mean_var_norm.glob_mean, trained["normalize"].glob_mean)
    assert loaded.tokenizer.vocab_size() == 10
    assert loaded.label_encoder.lab2ind == {"né": 0, "b": 1}


@pytest.mark.parametrize(
    ("container", "names"),
    [
        ("!ref <head>", ["head"]),
        ("!new:torch.nn.ModuleList [[!ref <head>, !ref <enc>]]", ["head", "enc"]),
        ("!new:torch.nn.ModuleDict [{a: !ref <dec>, b: !ref <enc>}]", ["dec", "enc"]),
        ("!new:torch.nn.Sequential [!new:torch.nn.ReLU , !ref <dec>]", ["dec"]),
        ("!new:speechbrain.nnet.containers.Sequential {last: !ref <head>}", ["head"]),
    ],
)
def test_a_loadable_is_put_together_from_parts_of_a_recoverable(trained, container, names):
    infer_with("{model: !ref <parts>}", f"parts: {container}")
    call(*EXPORT)
    exported, loaded = torch.load("out/model.ckpt"), load_elsewhere()
    assert exported.keys() == loaded.parts.state_dict().keys()
    assert_loaded(loaded, trained, *names)


def test_a_loadable_is_put_together_from_several_recoverables():
    apart = "first: !ref <enc>\n        last: !ref <head>"
    trained = train(OBJECTS + TRAINING.replace("model: !ref <model>", apart))
    infer_with("{asr: !ref <both>}", "both: !new:torch.nn.ModuleList [[!ref <enc>, !ref <head>]]")
    outcome = call(*EXPORT)
    assert "from first, last" in outcome.out
    assert outcome.err == 'warning: No loadable takes the weights of "normalizer".\n'
    assert_loaded(load_elsewhere(), trained, "enc", "head")


def test_all_that_is_not_found_is_named_and_can_be_given(trained):
    """Without the run's YAML, nothing shows which weights are the run's."""
    torch.save({"0.weight": torch.zeros(8, 4)}, "run/save/asr.ckpt")
    os.remove("run/hyperparams.yaml")
    os.rename("run/save/label_encoder.txt", "recipe/classes.txt")
    write_tokenizer("run/save/12_char.model", 12)
    message = fails(*EXPORT, "--take", "asr=model", status=1)
    assert '"mean_var_norm" is not in the checkpoint' in message
    assert '"label_encoder" is not in the checkpoint' in message
    assert "lm.ckpt may be from before training" in message
    assert "10_char.model or " in message and "12_char.model" in message
    given = ["mean_var_norm=normalizer", "lm=run/save/lm.ckpt", "label_encoder=recipe/classes.txt"]
    given += ["tokenizer=run/save/12_char.model"]
    assert "asr.ckpt may be from before training" in fails(*EXPORT, "--take", *given, status=1)
    assert not Path("out").exists()
    call(*EXPORT, "--take", "asr=model.ckpt", *given)
    loaded = load_elsewhere()
    assert_loaded(loaded, trained, "enc", "lm_model")
    assert (loaded.tokenizer.vocab_size(), len(loaded.label_encoder.lab2ind)) == (12, 2)


def test_a_part_can_be_given(trained):
    infer_with("{last: !ref <other>}", "other: !new:torch.nn.Linear [8, 8]")
    assert "model.7 holds nothing" in fails(*EXPORT, "--take", "last=model.7", status=1)
    call(*EXPORT, "--take", "last=model.2")
    assert_same(load_elsewhere().other.state_dict(), trained["head"].state_dict())


def test_nothing_stands_in_for_a_file_that_has_left_the_checkpoint(trained):
    os.rename(trained["saved"] / "model.ckpt", "run/save/asr.ckpt")
    message = fails("export", trained["saved"], "out", *EXPORT[-2:], status=1)
    assert '"asr" is in model.ckpt, which the checkpoint lacks' in message


def test_an_object_of_the_same_class_is_not_taken_for_another(trained):
    normalizer = "!new:speechbrain.processing.features.InputNormalization"
    infer_with("{of_embeddings: !ref <second>}", f"normalize: {normalizer}\nsecond: {normalizer}")
    assert '"of_embeddings" is not in the checkpoint' in fails(*EXPORT, status=1)


def test_a_file_of_another_run_is_not_taken_for_the_recoverable_of_its_name(trained):
    """The run has never had this language model, whose file is a `model.ckpt` too."""
    edit("torch.nn.Embedding [5, 3]", "torch.nn.GRU [5, 3]")
    os.remove("run/save/lm.ckpt")
    assert '"lm" is not in the checkpoint' in fails(*EXPORT, status=1)


def test_frozen_weights_that_were_not_saved_are_warned_of():
    freeze = "__freeze: !apply:torch.nn.Module.requires_grad_ [!ref <enc>, False]\n"
    trained = train(f"{OBJECTS}{freeze}{TRAINING}    frozen: skip\n")
    infer_with("{head: !ref <head>, enc: !ref <enc>}")
    assert "lacks its 2 frozen tensors" in call(*EXPORT).err
    assert not torch.load("out/enc.ckpt")
    assert_loaded(load_elsewhere(), trained, "head")


def test_the_runs_own_labels_win_over_those_that_it_started_from(trained):
    write("run/save/label_encoder.ckpt", "'other' => 0\n")
    edit("label_encoder.txt", "label_encoder.ckpt")
    call(*EXPORT)
    assert list(load_elsewhere().label_encoder.lab2ind) == ["né", "b"]


def test_a_tokenizer_is_found_where_training_took_it_from():
    pretrainer = INFERENCE[INFERENCE.index("pretrainer:") : INFERENCE.index("    loadables")]
    pretrainer += "    loadables: {sp: !ref <tokenizer>}\n    paths: {sp: recipe/pieces}\n"
    train(OBJECTS + TRAINING + pretrainer)
    os.rename("run/save/10_char.model", "recipe/pieces")
    call(*EXPORT)
    assert load_elsewhere().tokenizer.vocab_size() == 10


@pytest.mark.parametrize("savedir", [None, "cache"])
def test_own_modules_and_included_files_come_along_and_are_not_run(trained, savedir):
    write("recipe/own_layers/unused.py", "")
    write("recipe/own_model.py", "open('ran', 'w').close()\nfrom own_layers.heads import Head\n")
    write("recipe/own_layers/heads.py", "from . import base\nclass Head(base.Linear): pass\n")
    write("recipe/own_layers/base.py", "from torch.nn import Linear\ndef size(): return 8\n")
    write("shared/sizes.yaml", "size: !applyref:own_layers.base.size\nunset: !PLACEHOLDER\n")
    edit("width: 4", "width: 4\nsizes: !include:../shared/sizes.yaml\n    unset: 8")
    edit("torch.nn.Linear [8, 8]", "own_model.Head [!ref '<sizes[size]>', !ref '<sizes[unset]>']")
    for _ in range(2):
        call(*EXPORT, "--take", "asr=model", "--force")
    assert not Path("ran").exists() and "own_layers" not in sys.modules
    assert sorted(p.as_posix() for p in contents(Path("out")) if p.suffix != ".ckpt") == [
        "hyperparams.yaml",
        "own_layers/base.py",
        "own_layers/heads.py",
        "own_model.py",
        "sizes.yaml",
    ]
    loaded = load_elsewhere(savedir=savedir)
    assert type(loaded.head).__name__ == "Head"
    assert_loaded(loaded, trained, "head")


def test_an_interface_for_foreign_class_comes_along(trained):
    source = f"from {Pretrained.__module__} import Pretrained\nclass Mine(Pretrained): pass\n"
    write("recipe/custom_interface.py", source)
    call(*EXPORT)
    loaded = load_elsewhere(foreign_class, pymodule_file="custom_interface.py", classname="Mine")
    assert_loaded(loaded, trained, "enc")


def test_what_is_switched_off_or_only_for_the_paths_need_not_be_there(trained):
    os.remove("run/save/lm.ckpt")
    edit("pretrained_path: someone/asr-model", "pretrained_path: !PLACEHOLDER\nuse_lm: False")
    edit("    paths:", "    conditions:\n        lm: !ref <use_lm>\n    paths:")
    assert call(*EXPORT).err == ""
    assert_loaded(load_elsewhere(), trained, "enc")


def test_warnings_name_what_would_not_work_as_in_training(trained):
    write("recipe/words.arpa", "")
    edit("width: 4", "width: 6\nbeam: !PLACEHOLDER\nscorer: !name:open {file: recipe/words.arpa}")
    warnings = call(*EXPORT).err
    assert 'in_features of "enc" is 6, and 4 in' in warnings
    assert '"beam" is a placeholder' in warnings
    assert "uses recipe/words.arpa, which is not exported" in warnings


@pytest.mark.parametrize("mark", [codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_a_yaml_as_windows_saves_it(trained, mark):
    text = f"note: né\n{OBJECTS}{INFERENCE}".replace("\n", "\r\n")
    encoding = "utf-8" if mark == codecs.BOM_UTF8 else "utf-16-le"
    Path("recipe/inference.yaml").write_bytes(mark + text.encode(encoding))
    call(*EXPORT)
    assert load_elsewhere().note == "né"


@pytest.mark.parametrize(
    ("old", "new", "message", "status"),
    [
        ("pretrainer:", "loader:", "is no inference YAML", 2),
        ("width: 4", "width: [4", "cannot be read as YAML", 2),
        ("width: 4", "breadth: 4", 'The reference "width" is not valid', 2),
        ("width: 4", "width: !include:absent.yaml", "absent.yaml is no file", 2),
        ("  lm: !ref", "  ../lm: !ref", "needs a name that a file can have", 2),
        ("torch.nn.Embedding", "own_absent.Embedding", 'module "own_absent" is not installed', 1),
    ],
)
def test_a_yaml_that_cannot_be_used(trained, old, new, message, status):
    edit(old, new)
    assert message in fails(*EXPORT, status=status)
    assert not Path("out").exists()


def test_misuse(trained):
    assert "no loadable" in fails(*EXPORT, "--take", "model=model")
    assert "is not like" in fails(*EXPORT, "--take", "model")
    assert "no recoverable and no file" in fails(*EXPORT, "--take", "asr=modle", status=1)
    assert "needs --hparams" in fails(*EXPORT[:-2], "--take", "asr=model")
    assert "--only" in fails(*EXPORT, "--only", "model")
    assert "--whole" in fails(*EXPORT, "--whole")
    assert "OUTPUT is a folder" in fails("export", "run/save", "a.safetensors", *EXPORT[3:])
    before = contents(Path("run"))
    for output in ("run", "run/save"):
        assert "being exported" in fails("export", "run/save", output, *EXPORT[3:], "--force")
    assert contents(Path("run")) == before
    infer_with("{lm: !ref <lm_model>}")
    assert "not the one for training" in fails(*EXPORT)


def test_damage_leaves_an_earlier_export_as_it_was(trained):
    call(*EXPORT)
    before = contents(Path("out"))
    assert "--force" in fails(*EXPORT)
    flip_weight(trained["saved"] / "model.ckpt", trained["head"].weight.detach())
    assert "is damaged" in fails(*EXPORT, "--force", status=1)
    assert contents(Path("out")) == before
