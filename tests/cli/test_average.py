import math
import os

import pytest
import safetensors.torch
import torch
from speechbrain.utils import checkpoints as plain

import lowmem_ckpt
from tests.cli.commands import KINDS, Run, call, contents, cut, fails, flip_weight, last_weight
from tests.support import ROOT, assert_same, save_state


def mean(states):
    return {k: (sum(s[k] for s in states) / len(states)).to(v.dtype) for k, v in states[0].items()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_checkpoint_loads_into_the_recipe_and_is_not_resumed_from(tmp_path, kind):
    run = Run(tmp_path, kind)
    report = call("average", tmp_path, "--best", 2, "--min-key", "loss", "-o", tmp_path, "--json")
    assert report.json["sources"] == [str(run.saved[n].path) for n in (1, 2)]
    call("verify", tmp_path)
    expected = mean(run.states[1:3])
    found = run.checkpointer.recover_if_possible(ckpt_predicate=lambda c: "average-of" in c.meta)
    assert_same(run.model.state_dict(), expected)
    assert (found.path.name, found.meta["epoch"], run.counter.current) == ("CKPT+average", 2, 2)
    assert run.checkpointer.recover_if_possible(min_key="loss") == run.saved[1]
    # The function gives the same. As in SpeechBrain, that of an AdaptedModel has no base weights.
    run.model.load_state_dict(run.states[0])
    result = lowmem_ckpt.average_checkpoints(run.saved[1:3], "model")
    run.model.load_state_dict(result, strict=kind != "adapted")
    assert_same(run.model.state_dict(), expected)

    call("average", tmp_path, "--latest", 4, "-o", tmp_path, "--force", "--without", "optimizer")
    assert run.checkpointer.recover_if_possible() == run.saved[3]
    assert not (found.path / "optimizer.ckpt").exists() and len(os.listdir(tmp_path)) == 5
    run.checkpointer.load_checkpoint(run.checkpointer.find_checkpoints()[1], only="model")
    assert_same(run.model.state_dict(), mean(run.states[::-1]))


def test_old_checkpoints_give_what_speechbrain_gives(tmp_path):
    folder = ROOT / "tests/legacy_recipe/save"
    expected = plain.average_checkpoints(
        lowmem_ckpt.Checkpointer(folder).find_checkpoints(), "model"
    )
    for name, read in [("a.ckpt", torch.load), ("a.safetensors", safetensors.torch.load_file)]:
        call("average", folder, "--latest", 2, "-o", tmp_path / "new" / name)
        assert_same(read(tmp_path / "new" / name), expected)
    call("average", *folder.iterdir(), "-o", tmp_path / "save/CKPT+mean")
    (found,) = plain.Checkpointer(tmp_path / "save").list_checkpoints()
    assert_same(torch.load(found.paramfiles["model"]), expected)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_dtypes_ties_and_strides(tmp_path, suffix):
    def state():
        weight = torch.randn(6, 4).bfloat16().T
        return {"in": weight, "n": torch.randint(99, (3,)), "out": weight, "b": torch.randn(5)}

    saved = [save_state(tmp_path, state()) for _ in range(3)]
    call("average", *(c.path for c in saved), "-o", output := tmp_path / f"mean{suffix}")
    found = lowmem_ckpt.Checkpoint(tmp_path, {}, {"model": output})
    result = lowmem_ckpt.average_checkpoints([found], "model")
    assert_same(result, lowmem_ckpt.average_checkpoints(saved, "model"))
    assert result["in"] is result["out"]


def test_links_nan_and_damage_are_not_averaged(tmp_path):
    run = Run(tmp_path, losses=[0.1, math.nan, 0.2, 0.3])
    (tmp_path / "CKPT+best").symlink_to(run.saved[0].path.name)
    cut(run.file(2))
    outcome = call("average", tmp_path, "--best", 4, "--min-key", "loss", "-o", tmp_path / "a.pt")
    assert "only 2" in outcome.err and f"{run.saved[2].path} is left out" in outcome.err
    assert_same(torch.load(tmp_path / "a.pt"), mean([run.states[0], run.states[3]]))
    assert "cut short" in fails("average", run.saved[2].path, "-o", tmp_path / "b.pt", status=1)


@pytest.mark.parametrize("output", ["mean.ckpt", "CKPT+mean"])
def test_a_bad_checksum_leaves_no_output_and_is_noted(tmp_path, output):
    run = Run(tmp_path)
    flip_weight(run.file(2), last_weight(run.states[2]))
    arguments = "average", tmp_path, "--latest", 2, "-o", tmp_path / output
    assert f"{run.file(2)} is damaged" in fails(*arguments, status=1)
    assert len(os.listdir(tmp_path)) == 4
    assert call(*arguments, "--json").json["sources"] == [str(run.saved[n].path) for n in (3, 1)]


def test_damage_is_not_copied(tmp_path):
    run = Run(tmp_path / "save", "link")
    flip_weight(run.file(3, "optimizer"), run.optimizer.state_dict()["state"][0]["exp_avg"])
    arguments = "average", run.folder, "--latest", 2, "-o", tmp_path / "out"
    assert "optimizer.ckpt is damaged" in fails(*arguments, status=1)
    run.file(0, "encoder").chmod(0o644)
    torch.save({"w": torch.ones(2)}, run.file(0, "encoder"))
    assert "has been written to" in call(*arguments, status=1).err
    with pytest.raises(lowmem_ckpt.DamagedCheckpointError, match="has been written to"):
        lowmem_ckpt.average_checkpoints(run.saved[:1], "encoder")


def test_a_file_says_what_it_lacks(tmp_path):
    Run(tmp_path, "adapted")
    outcome = call("average", tmp_path, "--latest", 2, "-o", tmp_path / "a.ckpt")
    assert "lacks its frozen tensors and its buffers" in outcome.err


def test_checkpoints_from_before_and_after_an_unfreeze(tmp_path):
    run = Run(tmp_path, "skip", losses=[1])
    run.model.requires_grad_(True)
    run.save({})
    error = fails("average", tmp_path, "--latest", 2, "-o", tmp_path, status=1)
    assert "0.0.weight was left out of the latter only, as frozen" in error


def test_misuse_changes_nothing(tmp_path):
    run = Run(tmp_path / "save", "link")
    (old := tmp_path / "old.pt").write_text("mine")
    (tmp_path / "CKPT+notes").mkdir()
    before, two = contents(tmp_path), ["--latest", 2, "-o"]
    for message, *options in [
        ("--latest N or --best N", "-o", tmp_path),
        ("needs --min-key", "--best", 2, "-o", tmp_path),
        ("from 1 up", "--latest", 0, "-o", tmp_path),
        ("pass --force", *two, old),
        ("not a folder", *two, old / "x.pt"),
        ("choose among encoder, model", *two, tmp_path / "new.pt"),
        ('no "modle"', *two, tmp_path, "--only", "modle"),
        ("what is being averaged", *two, run.saved[3].path, "--force"),
        ("is a checkpoint", *two, run.file(0), "--force"),
        ("is no checkpoint", *two, tmp_path / "CKPT+notes", "--force"),
    ]:
        assert message in fails("average", run.folder, *options)
    assert "no file of tensors" in fails(
        "average", run.folder, *two, tmp_path, "--only", "counter", status=1
    )
    assert contents(tmp_path) == before


def test_checkpoints_of_two_models(tmp_path):
    for size in (2, 3):
        save_state(tmp_path, {"w": torch.ones(size)})
    arguments = "average", tmp_path, "--latest", 2, "-o", tmp_path / "a.pt"
    assert "w is [3] in the former and [2]" in fails(*arguments, status=1)
