"""The commands, `average_checkpoints` and `load_model` take sharded checkpoints in one process."""

import os
import shutil

import pytest
import safetensors.torch
import torch

from lowmem_ckpt import Checkpointer, average_checkpoints, load_model
from lowmem_ckpt.cli.main import main
from tests.sharded.models import Net, build, full, train
from tests.sharded.ranks import on_ranks
from tests.sharded.test_faults import spoil_a_shard_of_rank_1
from tests.support import assert_same

LOSSES = {"a": 2.0, "b": 1.0, "c": 3.0}


def save_three(root):
    """The last is cut up in another way than the others."""
    models = {}
    for seed, (name, loss) in enumerate(LOSSES.items()):
        state = build("tp" if name == "c" else "fsdp", seed)
        train(state)
        Checkpointer(root, state).save_checkpoint(meta={"loss": loss}, name=name)
        models[name] = full(state["model"])
    return models


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    return root, on_ranks(2, save_three, root)[0]


@pytest.fixture
def root(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "save")


@pytest.fixture
def models(saved):
    return saved[1]


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        assert main(list(map(str, args))) == status
        return capsys.readouterr().out

    return run


def assert_is_mean(state, models):
    mean = {key: sum(model[key] for model in models.values()) / 3 for key in models["a"]}
    torch.testing.assert_close(dict(state), mean)


def test_list_counts_all_shards_and_sees_a_short_one(root, run):
    size = sum(path.stat().st_size for path in (root / "CKPT+a").rglob("*") if path.is_file())
    assert str(size) in run("list", root, "--json")
    assert "cut short" not in run("list", root)
    os.truncate(root / "CKPT+c/model.ckpt/__1_0.distcp", 100)
    assert "model.ckpt/__1_0.distcp" in run("list", root, "--json", status=1)


def test_show_gives_whole_shapes(root, run):
    lines = run("show", root / "CKPT+a").splitlines()
    assert any("block.0.weight" in line and "8, 6" in line for line in lines), lines
    assert any("state.1.exp_avg" in line and "8, 6" in line for line in lines), lines


def test_verify_names_the_shard_and_prune_removes_its_checkpoint(root, run):
    run("verify", root)
    spoil_a_shard_of_rank_1(root, "b")
    assert "optimizer.ckpt/__1_0.distcp" in run("verify", root, "--json", status=1)
    assert {c.path.name for c in Checkpointer(root).list_checkpoints()} == {"CKPT+a", "CKPT+c"}
    run("prune", root, "--damaged", "--apply")
    assert sorted(os.listdir(root)) == ["CKPT+a", "CKPT+c"]


def test_verify_finds_a_lost_shard(root, run):
    (root / "CKPT+a/model.ckpt/__1_0.distcp").unlink()
    assert "__1_0.distcp" in run("verify", root / "CKPT+a", "--json", status=1)


def test_prune_keeps_and_strips(root, run, models):
    run("prune", root, "--best=1", "--min-key=loss", "--latest=1", "--strip=optimizer", "--apply")
    assert sorted(path.parent.name for path in root.glob("*/model.ckpt")) == ["CKPT+b", "CKPT+c"]
    assert [path.parent.name for path in root.glob("*/optimizer.ckpt")] == ["CKPT+c"]
    run("verify", root)
    Checkpointer(root, {"model": (model := Net(9))}).recover_if_possible(min_key="loss")
    assert_same(full(model), models["b"])


def test_average_into_a_file_and_into_a_checkpoint(root, run, models, tmp_path):
    run("average", root, "--latest=3", "--output", tmp_path / "mean.pt")
    assert_is_mean(torch.load(tmp_path / "mean.pt"), models)
    run("average", root, "--latest=3", "--output", tmp_path / "mean")
    run("verify", tmp_path / "mean")
    state = build(None, seed=9)
    Checkpointer(tmp_path / "mean", state).recover_if_possible()
    assert_is_mean(full(state["model"]), models)
    assert state["optimizer"].state


def test_export_for_safetensors_and_for_plain_torch(root, run, models, tmp_path):
    run("export", root / "CKPT+a", tmp_path / "model.safetensors", "--untie")
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same({key: exported[key] for key in models["a"]}, models["a"])
    run("export", root / "CKPT+c", tmp_path / "plain")
    assert os.listdir(tmp_path / "plain") == ["model.ckpt"]
    assert_same(dict(torch.load(tmp_path / "plain/model.ckpt")), models["c"])


def test_load_model_fills_a_model_from_the_meta_device(root, models):
    with torch.device("meta"):
        model = Net()
    load_model(model, root / "CKPT+a/model.ckpt")
    assert_same(full(model), models["a"])


def test_average_checkpoints(root, models):
    average = average_checkpoints(Checkpointer(root).find_checkpoints(), "model")
    assert_is_mean(average, models)
