import errno
import itertools
import json
import math
import os
import shutil

import pytest
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

from lowmem_ckpt import Checkpointer, CheckpointError
from lowmem_ckpt.tools.prune import Plan
from tests.cli.commands import KINDS, Run, call, contents, cut, fails, flip_weight, last_weight
from tests.crashes.processes import kill_before
from tests.storage_calls import LOOKS, calls_of, intercepted
from tests.support import assert_same, load_plainly

BEST = "--min-key", "loss", "--best"


def disk_usage(folder):
    return sum({s.st_ino: s.st_size for s in map(os.stat, folder.glob("*/*"))}.values())


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["--latest", 2], [2, 3]),
        ([*BEST, 2], [1, 2]),
        ([*BEST, 1, "--latest", 1], [1, 3]),
        (["--max-key", "loss", "--best", 1], [0]),
        (["--latest", 9], [0, 1, 2, 3]),
    ],
)
def test_the_plan_is_printed_and_then_applied(tmp_path, options, left):
    run = Run(tmp_path, "link")
    before, usage = contents(tmp_path), disk_usage(tmp_path)
    outcome = call("prune", tmp_path, *options)
    assert outcome.out.count("delete ") == 4 - len(left)
    assert ("a resume takes" in outcome.err) == (3 not in left)
    plan = call("prune", tmp_path, *options, "--json").json
    assert contents(tmp_path) == before
    assert call("prune", tmp_path, *options, "--json", "--apply").json == {**plan, "applied": True}
    assert run.left() == left and len(os.listdir(tmp_path)) == len(left)
    assert plan["freed"] == usage - disk_usage(tmp_path)
    call("verify", tmp_path)


def test_what_cannot_be_ranked(tmp_path):
    run = Run(tmp_path, losses=[0.2, math.nan, 0.3, 0.4])
    run.save({}, end_of_epoch=False)
    (tmp_path / "CKPT+pinned").symlink_to(run.saved[3].path.name)
    call("average", tmp_path, "--latest", 2, "-o", tmp_path)
    call("prune", tmp_path, *BEST, 1, "--apply")
    assert run.left() == [0, 3, 4]
    assert (tmp_path / "CKPT+average").exists() and (tmp_path / "CKPT+pinned").exists()


@pytest.mark.parametrize("kind", ["plain", "safetensors"])
def test_hidden_damage_never_costs_a_good_checkpoint(tmp_path, kind):
    run = Run(tmp_path, kind)
    for number in (0, 3):
        flip_weight(run.file(number), last_weight(run.states[number]))
    unread = call("prune", tmp_path, "--latest", 1, "--no-verify", "--json").json
    assert [step["action"] for step in unread["checkpoints"]] == 3 * ["delete"] + ["keep"]
    call("prune", tmp_path, "--strip", "optimizer", "--apply", status=1)
    assert [run.file(n, "optimizer").exists() for n in range(4)] == [False, False, True, True]
    call("prune", tmp_path, "--latest", 2, "--damaged", "--apply")
    assert run.left() == [1, 2]


def test_only_damage_is_removed_as_damage(tmp_path):
    run = Run(tmp_path, losses=range(6))
    flip_weight(run.file(0), last_weight(run.states[0]))
    (run.saved[1].path / "CKPT.yaml").write_text("")
    run.file(2, "optimizer").unlink()
    run.file(3, "counter").write_text("12")
    (run.saved[4].path / "MANIFEST.json").write_text("{")
    with open(run.saved[5].path / "CKPT.yaml", "a") as file:
        file.write("note: best: so far\n")
    assert "correct that" in call("prune", tmp_path, "--damaged", "--apply", status=1).out
    assert run.left() == [2, 3, 4, 5]


def test_a_torn_checkpoint_stays_known_without_the_older_ones(tmp_path):
    run = Run(tmp_path, "plain")
    run.file(1, "optimizer").unlink()
    call("prune", tmp_path, "--latest", 1, "--no-verify", "--apply", status=1)
    assert run.left() == [1, 3]
    assert run.checkpointer.list_checkpoints() == [run.saved[3]]
    call("prune", tmp_path, "--damaged", "--apply", status=1)
    assert run.left() == [1, 3]


def test_a_checkpoint_that_only_looks_torn_is_never_deleted(tmp_path):
    run = Run(tmp_path, "plain")
    run.file(1, "optimizer").unlink()
    cut(run.file(1))
    for path in run.saved[2].paramfiles.values():
        path.unlink()
    tested = PlainCheckpointer(tmp_path, {"model": run.model}).save_checkpoint()
    outcome = call("prune", tmp_path, "--damaged", "--apply", status=1)
    assert "perhaps on purpose" in outcome.out and run.left() == [0, 3]
    call("prune", tmp_path, "--damaged", "--latest", 1, "--apply", status=1)
    assert run.left() == [3]
    assert Checkpointer(tmp_path, {"model": run.model}).recover_if_possible() == tested
    outcome = call("average", tested.path, run.saved[3].path, "-o", tmp_path)
    assert "has no counter, optimizer, so neither" in outcome.err


def test_a_torn_first_save_does_not_displace_the_best_whole_one(tmp_path):
    run = Run(tmp_path, "plain", losses=[1, 3, 2])
    run.file(0).unlink()
    call("prune", tmp_path, *BEST, 1, "--apply")
    assert run.left() == [0, 2]


@pytest.mark.parametrize("kind", ["plain", "torch"])
def test_a_broken_file_of_the_users_does_not_cost_the_checkpoint(tmp_path, kind):
    run = Run(tmp_path, kind, losses=[1])
    (run.saved[0].path / "half.pt").write_bytes(run.file(0).read_bytes()[:-40])
    assert "half.pt is unreadable" in call("verify", tmp_path, status=1).out
    call("prune", tmp_path, "--damaged", "--apply")
    assert run.checkpointer.list_checkpoints() == run.saved


def test_a_checkpoint_without_an_optimizer_does_not_displace_the_last_with_one(tmp_path):
    run = Run(tmp_path)
    for _ in range(2):
        Checkpointer(tmp_path, {"model": run.model}).save_checkpoint()
    call("prune", tmp_path, "--latest", 1, "--strip", "optimizer", "--apply")
    assert run.left() == [3] and run.file(3, "optimizer").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stripped_checkpoint_is_whole(tmp_path, kind):
    run = Run(tmp_path, kind)
    manifest = run.saved[1].path / "MANIFEST.json"
    before = None if kind == "plain" else json.loads(manifest.read_bytes())
    # The oldest keeps its file, beside which a plain checkpoint without one would look torn.
    aside = run.saved[0].path.rename(tmp_path / "aside")
    call("prune", tmp_path, "--strip", "optimizer", "--apply")
    aside.rename(run.saved[0].path)
    assert [run.file(n, "optimizer").exists() for n in range(4)] == [True, False, False, True]
    assert "is ok" in call("verify", run.saved[1].path).out
    assert len(run.checkpointer.list_checkpoints()) == 4
    with pytest.raises(CheckpointError, match="To load without it"):
        run.checkpointer.recover_if_possible(min_key="loss")
    run.checkpointer.recover_if_possible(min_key="loss", only="model")
    assert_same(run.model.state_dict(), run.states[1])
    assert run.checkpointer.recover_if_possible() == run.saved[3]
    if before:
        del before["files"]["optimizer.ckpt"]
        assert {**json.loads(manifest.read_bytes()), "crc32": 0} == {**before, "crc32": 0}
    else:
        load_plainly(tmp_path, model=run.model, optimizer=run.optimizer)


def test_a_rest_goes_with_its_recoverable(tmp_path):
    run = Run(tmp_path, "adapted", losses=[1, 2])
    call("prune", tmp_path, "--strip", "model.ckpt", "--apply")
    assert [path.parent for path in tmp_path.glob("*/model.*")] == 2 * [run.saved[1].path]
    call("verify", tmp_path)


@pytest.mark.parametrize("kind", ["plain", "torch"])
def test_a_kill_at_any_moment(tmp_path, kind):
    run, folder = Run(tmp_path / "original", kind, losses=range(3)), tmp_path / "save"

    def prune():
        call("prune", folder, "--latest", 2, "--strip", "optimizer", "--no-verify", "--apply")

    run.copy_to(folder)
    changes = [c for c in calls_of(folder, prune) if c.name not in (*LOOKS, "close")]
    expected = contents(folder)
    # Each step is on disk before the next, so a power cut is no worse than a kill.
    stripped = folder / run.saved[1].path.name
    steps = [c.name for c in changes if stripped in (c.path, c.path.parent) and c.name != "delete"]
    assert steps == ["create", "write", "sync", "rename", "sync", "rename", "sync"]
    for fatal in range(len(changes)):
        run.copy_to(folder)
        counter = itertools.count()

        def is_fatal(call, counter=counter, fatal=fatal):
            return call.name not in (*LOOKS, "close") and next(counter) == fatal

        kill_before(is_fatal, folder, prune)
        assert len(call("verify", folder, "--read-only", "--json").json) >= 2
        prune()
        assert contents(folder) == expected


def test_stripping_on_a_full_disk(tmp_path):
    run = Run(tmp_path, losses=[1, 2])

    def fill(call, perform):
        if call.name == "write" and run.file(0, "optimizer").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return perform()

    with intercepted(tmp_path, fill):
        call("prune", tmp_path, "--strip", "optimizer", "--apply")
    assert not run.file(0, "optimizer").exists()
    call("verify", tmp_path)


def test_nothing_goes_if_a_trainer_removes_what_was_to_stay(tmp_path, monkeypatch):
    run = Run(tmp_path)
    monkeypatch.setattr(Plan, "warnings", lambda _: shutil.rmtree(run.saved[3].path) or ())
    assert "changed meanwhile" in fails("prune", tmp_path, "--latest", 1, "--apply", status=1)
    assert run.left() == [0, 1, 2]


def test_misuse_and_a_folder_of_damage_lose_nothing(tmp_path):
    run = Run(tmp_path)
    for message, *options in [
        ("Say what to do",),
        ("from 1 up", "--latest", 0),
        ("need --best", "--latest", 1, "--min-key", "loss"),
        ('has "WER"', "--best", 1, "--min-key", "WER", "--latest", 1),
        ('no "optimiser"', "--strip", "optimiser", "--latest", 1),
    ]:
        assert message in fails("prune", tmp_path, *options, "--apply")
    for number in range(4):
        cut(run.file(number))
    call("prune", tmp_path, "--latest", 1, "--apply", status=1)
    assert "from scratch" in call("prune", tmp_path, "--damaged").err
    assert run.left() == [0, 1, 2, 3]
