"""Copies that were cut off, forks, users' files, clocks, stale caches and few descriptors."""

import errno
import os
import resource
import shutil
import threading
import time
import warnings

import pytest
import torch

from lowmem_ckpt import Checkpointer, CheckpointError, DamagedCheckpointError
from tests.cli.commands import call
from tests.crashes.processes import exit_code, running
from tests.crashes.training import Training, listed_steps
from tests.storage_calls import failing, injecting, is_of_tensors
from tests.support import PlainCheckpointer, flip_bit


def history(root):
    return [Training(root, step).save().path for step in (1, 2)]


def take_away(folder, pattern):
    away = folder.parent.with_name("away")
    away.mkdir()
    for path in list(folder.glob(pattern)):
        path.rename(away / path.name)
    return away


@pytest.mark.parametrize(
    ("pattern", "temporary"),
    [
        ("*.ckpt", None),
        ("model.ckpt", ".model.ckpt.Ab3xZ9"),
        ("model.ckpt", "model.ckpt.1a2b3c4d.partial"),
        ("model.ckpt", "model.ckpt_.gstmp"),
    ],
)
@pytest.mark.parametrize("is_partial_allowed", [False, True])
def test_a_half_arrived_checkpoint_waits_for_the_rest(root, pattern, temporary, is_partial_allowed):
    _, newest = history(root)
    training = Training(root)
    training.checkpointer.allow_partial_load = is_partial_allowed
    named = training.checkpointer.find_checkpoint()
    away = take_away(newest, pattern)
    if temporary:
        (newest / temporary).write_bytes(b"PK")
    with pytest.warns(UserWarning, match="has not arrived"):
        assert training.resume() == 1
    with pytest.raises(DamagedCheckpointError, match="has not arrived"):
        training.checkpointer.load_checkpoint(named)
    assert [row["resume"] for row in call("list", root, "--json", status=1).json] == [True, False]
    training.prune()
    call("prune", root, "--damaged", "--apply", status=1)
    shutil.copytree(away, newest, dirs_exist_ok=True)
    assert Training(root).resume() == 2


def test_a_file_that_was_removed_on_purpose_is_an_error_that_names_both_ways(root):
    _, newest = history(root)
    (newest / "optimizer.ckpt").rename(newest / "optimizer.ckpt.bak")
    with pytest.raises(CheckpointError, match=r"allow_partial_load.*moving its folder away"):
        Training(root).resume()
    assert Training(root).checkpointer.recover_if_possible(only="model").path == newest


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
def test_only_an_unreadable_checkpoint_that_may_be_the_latest_stops_a_resume(root, code):
    oldest, newest = history(root)
    with failing(code, "list", when=lambda call: call.path == oldest):
        with pytest.warns(UserWarning, match="cannot be read"):
            assert Training(root).resume() == 2
        Training(root).checkpointer.delete_checkpoints()
    with failing(code, "list", when=lambda call: call.path == newest), pytest.raises(OSError):
        Training(root).resume()
    assert listed_steps(root) == [1, 2]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it lists descriptors in /proc")
def test_a_worker_that_is_forked_during_a_save_holds_none_of_its_files(root):
    is_writing, may_go_on = threading.Event(), threading.Event()

    def hold(call, perform):
        if is_of_tensors(call):
            is_writing.set()
            may_go_on.wait(60)
        return perform()

    def held():
        targets = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return [target for target in targets if target.endswith(".ckpt")]

    checkpointer = Checkpointer(root, {"model": torch.nn.Linear(2, 2)}, background=True)
    with injecting(hold, "write"):
        checkpointer.save_checkpoint()
        assert is_writing.wait(60) and held()
        with running(lambda: os._exit(len(held()))) as worker:
            status = exit_code(worker)
        may_go_on.set()
        checkpointer.wait()
    assert status == 0
    call("verify", root)


@pytest.mark.parametrize("first", [Checkpointer, PlainCheckpointer])
def test_a_reused_name_keeps_the_users_files(root, first):
    path = Training(root, 1, first).save("best").path
    users = ["README.md", "plots/loss.png", "more/mine.txt", ".hidden"]
    for name in [*users, "old.ckpt", "old.rest", "DAMAGED.json", "RESUME.pt"]:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(name)
    (path / "link").symlink_to("README.md")
    Training(root, 2).save("best")
    assert Training(root).resume() == 2
    assert [(path / name).read_text() for name in users] == users and (path / "link").is_symlink()
    assert not [*path.glob("old.*"), *path.glob("DAMAGED.json"), *path.glob("RESUME.pt")]


@pytest.mark.parametrize("kind", [Checkpointer, PlainCheckpointer])
def test_a_meta_that_is_cut_inside_its_time_is_damage(root, kind):
    Training(root, 1).save()
    meta = Training(root, 2, kind).save().path / "CKPT.yaml"
    text = meta.read_text()
    meta.write_text(text[: text.index("unixtime: ") + 14])
    Training(root).checkpointer.delete_checkpoints()
    assert meta.exists()
    with pytest.warns(UserWarning, match="CKPT.yaml is damaged: it is cut short"):
        assert Training(root).resume() == 1


def test_a_flipped_bit_in_a_copy_is_not_loaded_in_silence(root, caplog):
    path = Training(root, 33).save().path
    copy = shutil.copytree(path, root.with_name("copy") / path.name, copy_function=shutil.copy)
    flip_bit(copy / "counter.ckpt", 0, bit=2)
    training = Training(copy.parent)
    training.checkpointer.recover_if_possible()
    assert training.counter.current == 73
    assert [r.levelname for r in caplog.records if "counter.ckpt was edited" in r.message] == [
        "WARNING"
    ]


def test_a_clock_that_has_stepped_back(root):
    checkpointer, ahead = Training(root, 1).checkpointer, time.time() + 3600
    first = checkpointer.save_checkpoint({"step": 1, "unixtime": ahead})
    stored = (first.path / "CKPT.yaml").read_bytes()
    with pytest.warns(UserWarning, match="clock"):
        second = Training(root, 2).save()
    assert ahead < second.meta["unixtime"] < ahead + 1 and Training(root).resume() == 2
    assert (first.path / "CKPT.yaml").read_bytes() == stored
    assert checkpointer.save_checkpoint({"unixtime": 5}).meta["unixtime"] == 5
    # A damaged one dates nothing.
    for checkpoint in (first, second):
        checkpoint.paramfiles["model"].write_bytes(b"")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Training(root, 3).save().meta["unixtime"] <= time.time()


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE])
@pytest.mark.parametrize("name", ["model.ckpt", "CKPT.yaml"])
def test_a_stale_cache_lists_a_file_that_is_not_there(root, code, name):
    _, newest = history(root)

    def stale(call, perform):
        if call.path == newest / name:
            raise OSError(code, os.strerror(code), str(call.path))
        return perform()

    with injecting(stale, "open"), pytest.warns(UserWarning, match="cache is stale"):
        assert Training(root).resume() == 1
    assert Training(root).resume() == 2


def test_more_recoverables_than_files_may_be_open(root):
    def save_and_load():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        saved, loaded = ({f"m{n}": torch.nn.Linear(1, 1) for n in range(300)} for _ in range(2))
        Checkpointer(root, saved).save_checkpoint()
        Checkpointer(root, loaded).recover_if_possible()
        assert all(torch.equal(saved[name].weight, loaded[name].weight) for name in saved)

    with running(save_and_load) as process:
        assert exit_code(process) == 0
