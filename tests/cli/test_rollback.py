import itertools
import os
import re
import shlex
import shutil
import threading

import pytest

from lowmem_ckpt import storage
from lowmem_ckpt.cli.main import main
from lowmem_ckpt.store import publishing
from tests.cli.commands import call, contents, cut, fails
from tests.crashes.mounts import Mountpoint
from tests.crashes.processes import kill_at_each_call
from tests.crashes.training import Training, listed_steps, resumed_step
from tests.support import ROOT, PlainCheckpointer


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return tmp_path / "save"


def save(root, *steps, name=None):
    """By default each has its step as its name."""
    return [Training(root, step).save(name or step).path for step in steps]


def steps_anywhere(root):
    whole = [path.parent for path in root.rglob("CKPT.yaml") if path.stat().st_size]
    return sorted({int((folder / "counter.ckpt").read_text()) for folder in whole})


def test_both_checkpointers_go_on_from_it_and_undo_restores_all(root):
    paths = save(root, 1, 2, 3, 4)
    before = contents(root)
    out = call("rollback", paths[1]).out
    assert "Set aside 2 checkpoints" in out and f"takes {paths[1]} (epoch 2, step 2, lr 0.1)" in out
    assert (resumed_step(root), listed_steps(root), steps_anywhere(root)) == (
        2,
        [1, 2],
        [1, 2, 3, 4],
    )
    assert "2 checkpoints, and 2 set aside" in call("list", root).out
    assert len(call("list", root.parent, "--recursive", "--json").json) == 2
    found = call("rollback", "--undo", root, "--json").json
    assert (found["brought_back"], found["resume"]) == ([*map(str, paths[2:])], str(paths[3]))
    assert {p: data for p, data in contents(root).items() if p.parts[0] != "ROLLBACKS"} == before
    assert "no rollback to undo" in fails("rollback", "--undo", root)
    call("rollback", paths[1])
    assert resumed_step(root) == 2


@pytest.mark.parametrize("request_", ["CKPT+1", "CKPT+2", "--min-key step", "--latest"])
def test_a_requeued_job_does_not_roll_back_again(root, request_):
    save(root, 1, 2)
    command = [root / request_] if "CKPT" in request_ else [root.parent, *request_.split()]
    assert call("rollback", *command, "--json").json["has_acted"]
    save(root, 5, 6)
    assert "was made before" in call("rollback", *command).out
    assert resumed_step(root) == 6
    Training(root).checkpointer.delete_checkpoints()
    shutil.rmtree(root / "set-aside", ignore_errors=True)
    assert not call("rollback", *command, "--json").json["has_acted"]
    assert listed_steps(root) == [6]


def test_several_rollbacks_and_what_was_saved_between_them(root):
    first, _ = save(root, 1, 2)
    save(root, 3, name="best")
    call("rollback", first)
    save(root, 4)
    save(root, 5, name="best")
    call("rollback", first, "--again")
    assert resumed_step(root) == 1
    call("rollback", "--undo", first)
    assert listed_steps(root) == [1, 4, 5]
    aside = call("rollback", "--undo", root, "--json").json["set_aside"]
    assert (listed_steps(root), steps_anywhere(root)) == ([1, 2, 3], [1, 2, 3, 4, 5])
    assert (root / "CKPT+best/counter.ckpt").read_text() == "3"
    assert aside[0] in fails("rollback", root / "CKPT+4")
    call("rollback", aside[0])
    assert (listed_steps(root), resumed_step(root)) == ([1, 4], 4)
    call("rollback", "--undo", root)
    assert listed_steps(root) == [1, 2, 3]


def test_only_prune_deletes_what_is_set_aside(root):
    call("rollback", save(root, 1, 2, 3)[0])
    save(root, 4)
    call("prune", root, "--latest", 1, "--apply")
    assert steps_anywhere(root) == [2, 3, 4]
    size = sum(map(len, contents(root / "set-aside").values()))
    assert call("prune", root, "--set-aside", "--apply", "--json").json["freed"] == size
    assert sorted(os.listdir(root)) == ["CKPT+4", "ROLLBACKS"]
    assert "nothing to go back to" in fails("rollback", "--undo", root)


def test_links_and_broken_ones_do_not_mislead_plain_speechbrain(root, monkeypatch):
    paths = [Training(root, step, PlainCheckpointer).save().path for step in (1, 2, 3)]
    (root / "CKPT+relative").symlink_to(paths[1].name)
    (root / "CKPT+absolute").symlink_to(paths[1])
    (root / "first").symlink_to(paths[0])
    (paths[2] / "CKPT.yaml").write_text("")
    names = {*os.listdir(root), "ROLLBACKS"}
    monkeypatch.chdir(root)
    for path in ("first", f"{paths[0].name}/"):
        call("rollback", path)
        assert Training(root, kind=PlainCheckpointer).resume() == 1
        call("rollback", "--undo", ".")
        assert set(os.listdir(root)) == names and (root / "CKPT+absolute/model.ckpt").exists()


def test_what_no_resume_would_take_is_refused(root):
    paths = save(root, 1, 2)
    spoilt = Training(root, 3)
    spoilt.model.weight.data.fill_(float("nan"))
    spoilt.save("nan")
    cut(paths[0] / "model.ckpt")
    before = contents(root)
    assert "model.ckpt is damaged" in fails("rollback", paths[0], status=1)
    assert "Choose an earlier" in fails("rollback", root / "CKPT+nan", status=1)
    assert "--latest, --min-key or --max-key" in fails("rollback", root)
    assert "no checkpoint" in fails("rollback", paths[1] / "model.ckpt")
    assert "does not exist" in fails("rollback", root / "CKPT+typo")
    assert "nothing to choose" in fails("rollback", root, "--undo", "--latest")
    assert contents(root) == before
    call("rollback", root, "--latest")
    assert listed_steps(root) == [2]
    next(root.glob("ROLLBACKS/*.rollback")).write_text("{")
    assert "delete it to forget" in fails("rollback", root, "--undo", status=1)


def test_a_save_that_is_under_way_is_waited_for(root, monkeypatch):
    first, second = save(root, 1, 2)
    staged, wait_for = publishing.Staged(root, "late"), publishing.wait_for
    shutil.copytree(second, staged.folder, dirs_exist_ok=True)

    def wait_while_it_ends(*arguments):
        threading.Thread(target=lambda: (staged.publish(), staged.close())).start()
        wait_for(*arguments)

    monkeypatch.setattr(publishing, "wait_for", wait_while_it_ends)
    assert "Stop the job" in call("rollback", first).err
    assert listed_steps(root) == [1] and len(list(root.glob("set-aside/*/CKPT*"))) == 2


@pytest.mark.parametrize(("is_undo", "has_renames"), [(False, True), (True, True), (False, False)])
def test_a_kill_loses_nothing_and_the_same_command_finishes(
    root, monkeypatch, is_undo, has_renames
):
    first, _ = save(root, 1, 2)
    save(root, 3, name="latest")
    command, old, new = ["rollback", first], 3, 1
    if is_undo:
        call(*command)
        save(root, 4, name="latest")
        shutil.rmtree(first)
        command, old, new = ["rollback", "--undo", root], 4, 3
    everything, steps = steps_anywhere(root), []
    if not has_renames:
        place = Mountpoint()
        monkeypatch.setattr(storage, "at", lambda path: place)
    calls = ["rename"] if has_renames else ["make_folder"]
    for _ in kill_at_each_call(root, lambda: call(*command), calls):
        steps.append(resumed_step(root))
        assert steps_anywhere(root) == everything
        # The last kills come after an undo is complete, and then there is none left to make.
        assert main(list(map(str, command))) == 0 or (is_undo and steps[-1] == new)
        assert listed_steps(root) == ([2, 3] if is_undo else [1])
        assert steps_anywhere(root) == everything
    assert [step for step, _ in itertools.groupby(steps)] in ([old], [old, new]) and steps[3:]


def test_the_stored_example(root):
    shutil.copytree(ROOT / "tests/store/rollback_1", root)
    assert not call("rollback", root / "CKPT+1", "--json").json["has_acted"]
    assert call("rollback", "--undo", root, "--json").json["resume"] == str(root / "CKPT+2")


def test_undo_passes_over_a_rollback_that_has_moved_nothing(root):
    call("rollback", save(root, 1, 2, 3)[0])
    call("rollback", root, "--min-key", "step")
    save(root, 4)
    call("rollback", "--undo", root)
    assert listed_steps(root) == [1, 2, 3]


def test_checkpoints_that_were_moved_back_by_hand(root):
    paths = save(root, 1, 2, 3, 4)
    call("rollback", paths[0])
    for path in list(root.glob("set-aside/*/CKPT*")):
        path.rename(root / path.name)
    call("rollback", paths[2])
    assert (listed_steps(root), steps_anywhere(root)) == ([1, 2, 3], [1, 2, 3, 4])


def test_a_second_divergence_gets_a_command_that_acts(root, caplog):
    save(root, 1)
    for step in (2, 3):
        spoilt = Training(root, step)
        spoilt.model.weight.data.fill_(float("nan"))
        spoilt.save()
        Training(root).resume()
        command = re.findall("`lowmem-ckpt (.*)`", caplog.text)[-1]
        assert call(*shlex.split(command), "--json").json["set_aside"]


def test_an_empty_folder(root):
    root.mkdir()
    assert "holds no checkpoints" in fails("rollback", root, "--min-key", "step")
