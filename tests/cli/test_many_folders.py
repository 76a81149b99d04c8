"""`list`, `verify` and `prune` over several experiments, and a run's folder for a checkpoint."""

import contextlib
import os
import shutil
import time

import pytest
import torch

from lowmem_ckpt.store import publishing
from tests.cli.commands import Run, call, cut, fails


def old_run(folder, losses, kind="torch"):
    run = Run(folder, kind, losses=[])
    for number, loss in enumerate(losses):
        run.save({"loss": loss, "unixtime": time.time() - 1e6 + number})
    return run


def on_disk(folder):
    return sum(
        {(s := p.stat()).st_ino: s.st_size for p in folder.rglob("*") if p.is_file()}.values()
    )


def test_list_and_verify_take_each_experiment_by_itself(tmp_path):
    linked = Run(tmp_path / "a/1/save", "link", losses=[2, 1, 3])
    plain = Run(tmp_path / "b/save", "plain", losses=[7, 8])
    Run(tmp_path / "c", losses=[]).save({"other": 1})
    (tmp_path / "a/loop").symlink_to(tmp_path)
    rows = call("list", tmp_path, tmp_path / "b", "-r", "--min-key", "loss", "--json").json
    assert [row["meta"]["loss"] for row in rows if row["resume"]] == [1, 7] and len(rows) == 6
    assert [(row["epoch"], row["learning_rate"]) for row in rows[3:5]] == [(1, 0.1), (2, 0.1)]
    assert rows[0]["folder_size"] == on_disk(linked.folder) < sum(row["size"] for row in rows[:3])
    out = call("list", linked.folder, plain.folder).out
    assert f"{plain.folder}: 2 checkpoints, " in out and "2 folders, 5 checkpoints" in out
    assert "epoch, loss, other" in fails("list", tmp_path, "-r", "--min-key", "typo")
    outcome = call("list", tmp_path / "c/", plain.saved[0].path, "--json", status=1)
    assert len(outcome.json) == 1 and "is one checkpoint" in outcome.err
    cut(plain.file(1))
    out = call("verify", tmp_path, "--recursive", status=1).out
    assert f"{plain.folder}: 1 of 2 passed" in out and "\n5 of 6 passed" in out
    assert len(call("verify", tmp_path, "--recursive", "--latest", "--json").json) == 3


def test_prune_says_what_is_really_freed(tmp_path):
    runs = [old_run(tmp_path / "a", [2, 1, 3], "link"), old_run(tmp_path / "b", [7, 8, 9])]
    shutil.copytree(tmp_path / "b", tmp_path / "fork", copy_function=os.link)
    (tmp_path / "c").mkdir()
    (tmp_path / "c/CKPT+start").symlink_to(runs[0].saved[0].path)
    Run(tmp_path / "d", losses=[]).save({"other": 1})
    command = "prune", tmp_path, "--recursive", "--best", 1, "--min-key", "loss"
    before, planned = on_disk(tmp_path), call(*command, "--json", status=1)
    assert f'{tmp_path / "d"} is left out: No checkpoint has "loss"' in planned.err
    assert f"{tmp_path / 'b'}: 0 B of " in call(*command, status=1).out
    assert on_disk(tmp_path) == before
    applied = call(*command, "--apply", "--json", status=1).json
    assert applied["freed"] == planned.json["freed"] == before - on_disk(tmp_path) > 0
    assert [run.left() for run in runs] == [[0, 1], [0]]


def test_one_that_is_training_is_safe(tmp_path):
    recent = Run(tmp_path / "recent", "plain", losses=[1, 2, 3, 4])
    cut(recent.file(3, "optimizer"))  # As while plain SpeechBrain writes it.
    saving = old_run(tmp_path / "saving", [1, 2, 3])
    options = "--best", 1, "--min-key", "loss", "--damaged", "--strip", "optimizer", "--apply"
    with contextlib.closing(publishing.Staged(saving.folder)) as staged:
        assert "may still be training" in call("prune", tmp_path, "-r", *options, status=1).out
        call("prune", saving.folder, *options)
        assert staged.folder.exists()
    assert (recent.left(), saving.left()) == ([0, 2, 3], [0, 2])
    with pytest.warns(UserWarning, match="is damaged"):
        assert recent.checkpointer.recover_if_possible().path == recent.saved[2].path


def test_a_runs_folder_stands_for_a_checkpoint(tmp_path):
    runs = [Run(tmp_path / name / "save", losses=[2, 1, 3, 2.5]) for name in "ab"]
    for choice, number in (("--latest", 3), ("--min-key loss", 1), ("--max-key loss", 2)):
        for folder in (runs[0].folder, tmp_path / "a"):
            shown = call("show", folder, *choice.split(), "--json").json
            assert (shown["path"], shown["epoch"]) == (str(runs[0].saved[number].path), number + 1)
    assert "\nepoch 4, lr 0.1\n" in call("show", tmp_path / "a", "--latest").out
    assert "holds no checkpoints" in fails("show", tmp_path, "--latest")
    mean = tmp_path / "mean.pt"
    found = call(
        "average", tmp_path / "a", tmp_path / "b", "--min-key", "loss", "-o", mean, "--json"
    )
    assert found.json["sources"] == [str(run.saved[1].path) for run in runs]
    assert torch.equal(torch.load(mean)["1.weight"], runs[0].states[1]["1.weight"])
    assert "needs the number" in fails("average", runs[0].folder, "--latest", "-o", mean)
