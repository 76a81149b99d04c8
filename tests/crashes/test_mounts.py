"""Wherever SpeechBrain can save, we can, and with the same promises."""

import errno
import itertools
import os
import sys
import warnings

import pytest
import torch

from lowmem_ckpt import Checkpointer, storage
from lowmem_ckpt.storage import local, mounts
from tests.cli.commands import Run, call
from tests.crashes.mounts import Gcsfuse, Mountpoint, Rclone, S3fs, Unknown
from tests.crashes.processes import kill_at_each_call
from tests.crashes.training import (
    NAMES,
    Training,
    assert_next_save_tidies,
    leftovers,
    listed_steps,
    make_history,
    resumed_step,
)
from tests.storage_calls import calls_of
from tests.support import MIB, Buffers, assert_same, load, load_plainly


@pytest.fixture
def mount(request, monkeypatch):
    place = request.param()
    monkeypatch.setattr(storage, "at", lambda path: place)


def on(*kinds):
    return pytest.mark.parametrize("mount", kinds, indirect=True)


everywhere = on(Gcsfuse, S3fs, Rclone, Mountpoint, Unknown)


@everywhere
@pytest.mark.parametrize(
    "options",
    [{}, {"format": "safetensors"}, {"background": True}, {"frozen": "link"}],
    ids=str,
)
def test_saves_of_every_kind(root, mount, options):
    model = Buffers(large=torch.randn(3 * MIB), turned=torch.randn(300, 70).T, small=torch.ones(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checkpointer = Checkpointer(root, {"model": model}, **options)
    for name in (None, None, "latest", "latest"):
        model.small.add_(1)
        checkpointer.save_and_keep_only(name=name)
    checkpointer.wait()
    assert os.listdir(root) == ["CKPT+latest"]
    call("verify", root)
    for load_it in [load] if "format" in options else [load, load_plainly]:
        loaded = Buffers(**{key: torch.zeros_like(t) for key, t in model.state_dict().items()})
        load_it(root, model=loaded)
        assert_same(loaded.state_dict(), model.state_dict())


@on(Gcsfuse, Mountpoint, Unknown)
def test_commands(root, mount):
    run = Run(root)
    call("average", root, "--latest", 2, "-o", root)
    for _ in range(2):
        call("export", run.saved[0].path, root.parent / "out" / "model.safetensors", "--force")
    call("prune", root, "--latest", 2, "--strip", "optimizer", "--apply")
    assert run.left() == [2, 3] and not run.file(2, "optimizer").exists()
    assert "3 of 3 passed" in call("verify", root).out


@everywhere
def test_the_meta_comes_last_and_goes_first(root, mount):
    training = Training(root, 1)
    calls = calls_of(root, lambda: training.save("x"))
    calls += calls_of(root, lambda: training.checkpointer.delete_checkpoints(num_to_keep=0))

    def names(kind):
        inside = (c for c in calls if c.name == kind and c.path.parent.name == "CKPT+x")
        return [c.path.name for c in inside]

    assert "CKPT.yaml" in names("create")[-1]
    assert next(n for n in names("delete") if not n.startswith(".")) == "CKPT.yaml"
    assert os.listdir(root) == []


@on(S3fs)
@pytest.mark.parametrize("name", NAMES)
def test_kills(root, mount, name):
    make_history(root, name)
    training, steps = Training(root, 4), []
    for _ in kill_at_each_call(root, lambda: (training.save(name), training.prune()), NAMING):
        steps.append(resumed_step(root))
        assert 0 in listed_steps(root)
        assert_next_save_tidies(root, name)
    assert [step for step, _ in itertools.groupby(steps)] == [2, 4]


@on(Mountpoint)
@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_kills_where_nothing_can_be_renamed(root, mount):
    """Here, unlike on the real mount, a file shows before it is closed, and may be empty."""
    make_history(root, "latest")
    training, steps = Training(root, 4), []
    for _ in kill_at_each_call(root, lambda: training.save("latest"), NAMING):
        steps.append(Training(root).resume())
        assert_next_save_tidies(root, "latest")
    assert [step for step, _ in itertools.groupby(steps)] == [2, 4] and not leftovers(root)


# Between two of these, a kill leaves only more or less of a file that nobody lists.
NAMING = ("create", "rename", "delete", "make_folder")


def test_a_rename_that_a_reader_blocks_on_windows_is_tried_again(tmp_path, monkeypatch):
    refusals, rename = [True, True], os.rename

    def blocked(*paths):
        if refusals and refusals.pop():
            raise PermissionError(errno.EACCES, "in use")
        rename(*paths)

    (tmp_path / "old").mkdir()
    monkeypatch.setattr(os, "rename", blocked)
    monkeypatch.setattr(local, "sys", type("Windows", (), {"platform": "win32"}))
    storage.rename(tmp_path / "old", tmp_path / "new")
    assert os.listdir(tmp_path) == ["new"]
    refusals.append(True)
    monkeypatch.setattr(local, "_BLOCKED_RENAME_SECONDS", -1)
    with pytest.raises(PermissionError):
        storage.rename(tmp_path / "new", tmp_path / "old")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the type of a mount")
@pytest.mark.parametrize(
    ("kind", "is_like_a_disk"),
    [("nfs4", True), ("fuse.sshfs", True), ("fuse.s3fs", False), ("fuse", False)],
)
def test_mounts_are_known_by_their_type(tmp_path, monkeypatch, kind, is_like_a_disk):
    lines = f"1 0 0:7 / / rw - tmpfs none rw\n2 1 0:77 / /my\\040mount rw shared:1 - {kind} x rw\n"
    (tmp_path / "mountinfo").write_text(lines)
    monkeypatch.setattr(mounts, "_MOUNTS", str(tmp_path / "mountinfo"))
    assert mounts.is_like_a_disk(os.makedev(0, 77)) is is_like_a_disk
