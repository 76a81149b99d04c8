"""`lowmem-ckpt export`, read back by the programs that it exports for."""

import errno
import itertools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.epoch_loop import EpochCounter
from speechbrain.utils.parameter_transfer import Pretrainer as PlainPretrainer
from torch import nn

from lowmem_ckpt import Checkpointer, DamagedCheckpointError, Pretrainer, load_model, torch_recovery
from lowmem_ckpt.cli.main import main
from lowmem_ckpt.dropin import versions
from tests.dropin.test_frozen import adapted, skipping, step, tuned
from tests.formats.test_files import CHANGES
from tests.formats.test_safetensors import Tied, WithExtraState, flat_lstm, header_end
from tests.sharded import models
from tests.sharded.ranks import on_ranks
from tests.storage_calls import failing
from tests.support import (
    ROOT,
    Buffers,
    assert_same,
    flip_bit,
    mlp,
    record_start,
    save,
    save_own,
    save_state,
    trained,
)
from tests.torch_versions import needs_shards, needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")
both_outputs = pytest.mark.parametrize("output", ["out/model.safetensors", "out"])


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            found = main(["export", *map(str, arguments)])
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        assert not status or (len(err.splitlines()), out) == (1, "")
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def saved(tmp_path):
    model, optimizer = trained()
    normalizer = InputNormalization()
    normalizer(torch.randn(2, 5, 4), torch.ones(2))
    objects = {"model": model, "optimizer": optimizer, "normalizer": normalizer}
    checkpoint = save_own(tmp_path / "save", counter=EpochCounter(3), **objects)
    return SimpleNamespace(path=checkpoint.path, **objects)


def exported(output):
    return load_file(output) if output.endswith("safetensors") else torch.load("out/model.ckpt")


def files_below(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def transfer(pretrainer_class=PlainPretrainer, **loadables):
    pretrainer = pretrainer_class("collected", loadables)
    pretrainer.collect_files(default_source="out")
    pretrainer.load_collected()


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_plain_speechbrains_pretrainer_reads_a_folder(export, saved, format):
    objects = {"tied": Tied(), "lstm": flat_lstm(), "normalizer": saved.normalizer}
    all_objects = {**objects, "optimizer": saved.optimizer, "counter": EpochCounter(1)}
    export(Checkpointer("run", all_objects, format=format).save_checkpoint().path, "out")
    assert sorted(os.listdir("out")) == ["lstm.ckpt", "normalizer.ckpt", "tied.ckpt"]
    transfer(
        tied=(tied := Tied()), lstm=(lstm := flat_lstm()), normalizer=(n := InputNormalization())
    )
    assert_same(tied.state_dict(), objects["tied"].state_dict())
    assert_same(lstm.state_dict(), objects["lstm"].state_dict())
    assert_same(n.glob_mean, saved.normalizer.glob_mean)
    state = torch.load("out/tied.ckpt")
    assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()


def test_any_recoverable_can_be_chosen_for_a_folder(export, saved):
    result = export(saved.path, "out", "--only", "counter", "optimizer.ckpt", "--dtype", "fp16")
    assert Path("out/counter.ckpt").read_text() == "0"
    assert_same(torch.load("out/optimizer.ckpt"), saved.optimizer.state_dict())
    assert result.err == 'warning: "optimizer" is no model\'s state dict, so it is not cast.\n'


def test_several_recoverables_get_the_keys_of_a_module_dict(export):
    modules = nn.ModuleDict({"encoder": mlp(), "norm": nn.BatchNorm1d(2)})
    export(save("run", **modules).path, "all.safetensors")
    assert_same(load_file("all.safetensors"), modules.state_dict())


@pytest.mark.parametrize("shard_size", ["5GB", "3kB"])
def test_transformers_reads_it(export, shard_size):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    config.save_pretrained("hub")
    path = save_own("run", lm=nn.ModuleDict({"model": model})).path
    export(path, "hub/model.safetensors", "--strip-prefix", "model", "--max-shard-size", shard_size)
    assert Path("hub/model.safetensors.index.json").exists() == (shard_size == "3kB")
    loaded, problems = transformers.GPT2LMHeadModel.from_pretrained("hub", output_loading_info=True)
    assert not any(problems.values())
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_shards_stay_below_their_size_and_load_model_reads_them(export):
    def build(extra=None):
        return nn.Sequential(Tied(), nn.Linear(10, 10), WithExtraState(extra), mlp())

    model = build({"step": 3})
    model[3][0].bias = model[3][2].bias = model[0].head.bias
    export(save_own("run", model=model).path, "hub/model.safetensors", "--max-shard-size", "110")
    index = json.loads(Path("hub/model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in Path("hub").glob("*.safetensors")}
    assert index["weight_map"] == {key: name for name in shards for key in shards[name]}
    sizes = [[tensor.nbytes for tensor in shard.values()] for shard in shards.values()]
    assert all(sum(shard) <= 110 or len(shard) == 1 for shard in sizes)
    assert index["metadata"]["total_size"] == sum(map(sum, sizes))
    assert sorted(shards) == [f"model-0000{n}-of-00005.safetensors" for n in range(1, 6)]
    other = build()
    other[3][0].bias, other[3][2].bias = (nn.Parameter(torch.zeros(5)) for _ in range(2))
    load_model(other, "hub")
    assert_same(other.state_dict(), model.state_dict())


def test_an_optimizer_is_sharded_too(export, saved):
    export(saved.path, "whole.safetensors", "--only", "optimizer")
    export(saved.path, "hub/a.safetensors", "--only", "optimizer", "--max-shard-size", "150")
    shards = list(map(load_file, Path("hub").glob("*.safetensors")))
    assert max(sum(tensor.nbytes for tensor in shard.values()) for shard in shards) <= 150
    assert_same(
        {k: v for shard in shards for k, v in shard.items()}, load_file("whole.safetensors")
    )


def test_ties_are_reported_or_written_twice(export):
    path = save_own("run", model=(model := Tied())).path
    assert "head.weight is tied to embedding.weight" in export(path, "a.safetensors").out
    assert "tied" not in export(path, "b.safetensors", "--untie").out
    assert_same(load_file("b.safetensors"), model.state_dict())


@both_outputs
@pytest.mark.parametrize(("word", "dtype"), [("bfloat16", torch.bfloat16), ("FP16", torch.half)])
@needs_torch("2.3", "a `torch.save` that takes float8")
def test_a_dtype_applies_to_floating_point_weights_alone(export, output, word, dtype):
    weights = {"wide": torch.randn(600, 500).t(), "double": torch.randn(3).double()}
    others = {
        "count": torch.tensor(2**40),
        "mask": torch.rand(3) < 0.5,
        "fp8": torch.randn(3).to(torch.float8_e4m3fn),
        "0._extra_state": torch.tensor(1 / 3),
    }
    assert not export(save_state("run", weights | others).path, output, "--dtype", word).err
    assert_same(exported(output), {key: t.to(dtype) for key, t in weights.items()} | others)


def test_a_cast_that_overflows_warns(export):
    path = save("run", model=Buffers(big=torch.tensor([1e5]), mask=torch.tensor([-torch.inf]))).path
    (warning,) = export(path, "out", "--dtype", "float16").err.splitlines()
    assert "big" in warning and "infinite" in warning


@both_outputs
@pytest.mark.parametrize("change", ["deflated", "reordered", "before_1_6"])
def test_one_file_in_any_of_torchs_formats(export, output, change):
    path = save("run", model=(model := flat_lstm())).paramfiles["model"]
    CHANGES[change](path)
    export(path, output)
    assert_same(exported(output), model.state_dict())


def test_a_checkpoint_of_speechbrain_0_5(export):
    path = max((ROOT / "tests/legacy_recipe/save").iterdir())
    export(path, "model.safetensors", "--only", "model")
    as_loaded = versions.rename_old_keys(torch.load(path / "model.ckpt"))
    assert_same(load_file("model.safetensors"), as_loaded)


def test_an_export_has_checksums(export, saved):
    export(saved.path, path := Path("model.safetensors"), "--only", "model")
    flip_bit(path, header_end(path))
    with pytest.raises(DamagedCheckpointError, match="CRC32"):
        torch_recovery(mlp(), path, True)


def save_sharded(folder):
    models.train(state := models.build())
    Checkpointer(folder, state).save_checkpoint(name="sharded")
    return models.full(state["model"])


@needs_shards
def test_a_sharded_checkpoint_becomes_whole_tensors(export, tmp_path):
    expected, _ = on_ranks(2, save_sharded, tmp_path)
    path = tmp_path / "CKPT+sharded"
    export(path, "out")
    assert os.listdir("out") == ["model.ckpt"]
    transfer(model=(model := models.Net(seed=1)))
    assert_same(model.state_dict(), expected)
    export(path / "model.ckpt", "half.safetensors", "--dtype", "float16")
    del expected["head.weight"]
    assert_same(load_file("half.safetensors"), {k: t.half() for k, t in expected.items()})

    shard = max((path / "model.ckpt").glob("*.distcp"))
    flip_bit(shard, shard.read_bytes().index(expected["embedding.weight"][-1].numpy().tobytes()))
    assert shard.name in export(path, "again", status=1).err
    shard.unlink()
    assert shard.name in export(path, "again", status=1).err
    assert not os.path.exists("again")


@both_outputs
def test_skipped_frozen_weights_are_named_and_the_rest_goes_on_top(export, output, caplog):
    checkpointer = skipping("run", model := tuned())
    step(model)
    frozen = [key for key, p in model.named_parameters() if not p.requires_grad]
    warning = export(checkpointer.save_checkpoint().path, output).err
    assert f"lacks its {len(frozen)} frozen tensors, such as {frozen[0]}" in warning
    assert exported(output).keys() == model.state_dict().keys() - {*frozen}
    for seed in (0, 1):
        paths = {"model": output if "." in output else "out/model.ckpt"}
        pretrainer = Pretrainer("collected", {"model": (other := tuned(seed=seed))}, paths)
        pretrainer.collect_files()
        pretrainer.load_collected()
        assert ("other base weights" in caplog.text) == bool(seed)
        if not seed:
            assert_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("pretrainer_class", [PlainPretrainer, Pretrainer])
def test_an_adapted_model_takes_its_buffers_along(export, pretrainer_class):
    checkpointer = skipping("run", model := adapted())
    step(model)
    export(path := checkpointer.save_checkpoint().path, "out")
    transfer(pretrainer_class, model=(other := adapted()))
    assert_same(other.state_dict(), model.state_dict())
    (path / "model.rest").unlink()
    assert "model.rest is missing" in export(path, "again", status=1).err


@pytest.mark.parametrize(
    ("choice", "number"), [("--min-key loss", 1), ("--max-key loss", 0), ("--latest", 2)]
)
def test_a_checkpoint_is_chosen_from_a_runs_folder(export, choice, number):
    models = [mlp() for _ in range(3)]
    saves = [save_own("run", {"loss": n}, model=m) for n, m in zip((3, 1, 2), models, strict=True)]
    assert saves[number].path.name in export("run", "out", *choice.split()).out
    assert_same(exported("out"), models[number].state_dict())
    export("run", "copy", "--whole", *choice.split())
    assert os.listdir("copy") == [saves[number].path.name]


def test_a_folder_without_weights_is_no_checkpoint(export):
    assert "is no checkpoint" in export(".", "out", status=2).err


def test_the_report_as_json(export):
    path = save_own("run", model=Tied()).path
    assert json.loads(export(path, "a.safetensors", "--json").out) == {
        "checkpoint": str(path),
        "sources": {},
        "recoverables": ["model"],
        "files": [{"path": "a.safetensors", "size": os.path.getsize("a.safetensors")}],
        "tied": {"head.weight": "embedding.weight"},
        "warnings": [],
    }


@pytest.mark.skipif(sys.platform == "win32", reason="no such file names")
def test_names_are_printed_as_text(export):
    name, big = "[red]\x1b[2J\u202e", torch.tensor([1e9])
    path = save_state("run", {name: big, f"{name}2": big}, name=name).path
    done = export(path, "a.safetensors", "--dtype", "float16")
    for text in (done.out, done.err, export(path, "b", "--only", "x", status=2).err):
        assert "[red]\\x1b[2J\\u202e" in text and text.replace("\n", "").isprintable()


def test_help_has_an_example(export):
    assert "lowmem-ckpt export save/" in export("--help").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent out", "absent does not exist"),
        ("save out", "holds checkpoints. Name one"),
        (". out", "save holds checkpoints"),
        ("{}/.. out --max-key WER", 'No checkpoint has "WER"'),
        ("{} out --only modle", 'has no "modle". It has counter, model,'),
        ("{}/model.ckpt out --only optimizer", "is one file"),
        ("{} a.safetensors --only counter", '"counter" is no state dict'),
        ("{}/CKPT.yaml out", "is no checkpoint, and no file of"),
        ("{} out --dtype int8", "invalid choice"),
        ("{} a.safetensors --max-shard-size 0", "is no size"),
        ("{} out --max-shard-size 1GB", "needs an OUTPUT that ends in .safetensors"),
        ("{} out --strip-prefix module", 'No key starts with "module."'),
        ("{} model.pt", "looks like neither"),
        ("{0} {0} --force", "is a checkpoint"),
        ("{0} {0}/model.ckpt/deeper/out", "is not a folder"),
        ("{}", "OUTPUT"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(export, saved, arguments, cause):
    before = files_below()
    assert cause in export(*arguments.format(os.path.relpath(saved.path)).split(), status=2).err
    assert files_below() == before


@both_outputs
def test_nothing_is_overwritten_without_force(export, output):
    export(save("first", model=mlp()).path, output)
    Path("out/config.json").write_text("{}")
    before, path = files_below("out"), save("second", model=(model := mlp())).path
    assert "--force" in export(path, output, status=2).err
    assert files_below("out") == before
    export(path, output, "--force")
    assert_same(exported(output), model.state_dict())
    assert files_below("out").keys() == before.keys()
    (source,) = Path("out").glob("model.*")
    assert "is what is being exported" in export(source, output, "--force", status=2).err


def test_force_leaves_no_shard_of_an_earlier_export(export, saved):
    arguments = saved.path, "out/model.safetensors", "--only", "model"
    export(*arguments, "--max-shard-size", "1")
    export(*arguments, status=2)
    export(*arguments, "--force", "--max-shard-size", "200")
    assert len(os.listdir("out")) == 3
    export(*arguments, "--force")
    assert os.listdir("out") == ["model.safetensors"]


@pytest.mark.parametrize("call", ["write", "sync", "rename"])
def test_a_full_disk_leaves_the_earlier_export(export, saved, call):
    arguments = saved.path, "out/model.safetensors", "--force", "--max-shard-size"
    export(*arguments, "100")
    before, calls = files_below(), itertools.count(1)
    with failing(errno.ENOSPC, call, when=lambda _: next(calls) == 2):
        assert "No space left" in export(*arguments, "200", status=1).err
    assert files_below() == before


DAMAGE = {
    "data": lambda path: flip_bit(path, record_start(path, "data/0") + 99),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "empty": lambda path: path.write_bytes(b""),
    "blank": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@both_outputs
@pytest.mark.parametrize("saver", [save, save_own])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_a_finding_and_nothing_is_written(export, output, saver, kind):
    checkpoint = saver("run", model=flat_lstm(), head=mlp())
    DAMAGE[kind](checkpoint.paramfiles["model"])
    assert "model.ckpt is damaged" in export(checkpoint.path, output, status=1).err
    assert os.listdir() == ["run"]
    export(checkpoint.path, output, "--only", "head")


def test_a_lost_file_is_not_passed_over(export):
    checkpoint = save_own("run", model=mlp(), head=mlp())
    checkpoint.paramfiles["model"].unlink()
    assert "model.ckpt was saved, but is missing" in export(checkpoint.path, "out").err


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_a_files_code_is_not_run(export):
    path = save_state("run", {"weight": torch.ones(1), "more": MakesAFolder()}).path
    assert "mkdir" in export(path, "out", status=1).err
    assert os.listdir() == ["run"]


@pytest.mark.filterwarnings("ignore:Validating sparse")
def test_a_sparse_tensor_needs_a_folder(export):
    model = Buffers(graph=torch.eye(3).to_sparse(), weight=torch.ones(1))
    path = save("run", model=model).path
    assert "'graph'" in export(path, "a.safetensors", status=1).err
    export(path, "out")
    assert_same(torch.load("out/model.ckpt"), model.state_dict())
