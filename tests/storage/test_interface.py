"""What the layers above ask of a storage."""

import collections
import errno
import os
from pathlib import Path

import pytest

import lowmem_ckpt
from lowmem_ckpt import storage
from lowmem_ckpt.storage.interface import BytesSource, Listed, Status, Storage
from tests.cli.commands import KINDS, Run, call, contents
from tests.storage_calls import calls_of
from tests.support import assert_same, snapshot, train

DESCRIPTIONS = ("CKPT.yaml", "MANIFEST.json")


class Objects(Storage):
    """Only the five required methods, over flat names, as in a bucket. It is read-only."""

    def __init__(self, files):
        self._files = files

    def list(self, folder):
        below = [p.relative_to(folder).parts for p in self._files if Path(folder) in p.parents]
        return {parts[0]: Listed(is_folder=len(parts) > 1) for parts in below}

    def status(self, path, follow_links=True):
        return Status("folder", 0) if self.list(path) else self.open(path).status

    def open(self, path):
        if Path(path) not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return BytesSource(self._files[Path(path)], path)

    def create(self, path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    delete = create


@pytest.mark.parametrize("kind", KINDS)
def test_five_methods_are_enough_for_every_reader(tmp_path, monkeypatch, kind):
    run, root, local = Run(tmp_path / "save", kind, [0.1, 0.2]), tmp_path / "bucket", storage.at("")
    objects = Objects({root / name: data for name, data in contents(run.folder).items()})
    monkeypatch.setattr(storage, "at", lambda p: objects if Path(p).is_relative_to(root) else local)
    latest = root / run.saved[1].path.name

    assert [row["resume"] for row in call("list", root, "--json").json] == [False, True]
    call("verify", root)
    call("export", latest, tmp_path / "exported")
    call("average", root, "--latest", 2, "-o", tmp_path / "averaged")
    run.checkpointer.checkpoints_dir = root
    for load in (
        lambda: run.checkpointer.recover_if_possible(only=["model", "optimizer"]),
        lambda: lowmem_ckpt.load_model(run.model, latest),
    ):
        train(run.model, run.optimizer, steps=1)
        load()
        assert_same(snapshot(run.model), run.states[1])
    assert not root.exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_reads_each_description_once(tmp_path, kind):
    run = Run(tmp_path, kind)
    calls = calls_of(tmp_path, run.checkpointer.recover_if_possible)
    seen = collections.Counter(
        (call.name, call.path)
        for call in calls
        if call.path.name in DESCRIPTIONS and call.name in ("open", "read")
    )
    present = [path for name in DESCRIPTIONS for path in tmp_path.glob(f"*/{name}")]
    assert seen == {(name, path): 1 for name in ("open", "read") for path in present}
    listed = [call.path for call in calls if call.name == "list" and call.path != tmp_path]
    assert sorted(listed) == [saved.path for saved in run.saved]
