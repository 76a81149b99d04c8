"""A rollback holds in both places, wherever it was made."""

import shutil

import pytest

from tests.cli.commands import call, fails
from tests.mirror.support import DENIED, folders, is_part, puts_record

pytestmark = pytest.mark.filterwarnings("ignore")


def resumed(bucket, root):
    training = bucket.training(root)
    step = training.resume()
    training.checkpointer.wait()
    return step, training


def go_on(training, step, name=None):
    training.go_to(step)
    training.checkpointer.save_and_keep_only({"step": step}, name=name)
    training.checkpointer.wait()


@pytest.mark.parametrize("place", ["disk", "mirror"])
def test_it_holds_on_any_disk_and_can_be_undone(bucket, tmp_path, place):
    root = tmp_path / "save"
    bucket.fill(root, [1], "first")
    bucket.fill(root, [2], "latest")
    stale = shutil.copytree(root, tmp_path / "stale")
    shutil.rmtree(stale / "CKPT+first")
    bucket.fill(shutil.copytree(root, tmp_path / "other"), [3])
    where = root if place == "disk" else bucket.url
    assert ("mirror's URL" in call("rollback", f"{where}/CKPT+first").err) == (place == "disk")
    step, training = resumed(bucket, root)
    assert (step, folders(root)) == (1, ["CKPT+first"])
    assert resumed(bucket, tmp_path / "empty")[0] == 1
    # Neither its pruning nor its name costs what is set aside.
    go_on(training, 4, "latest")
    assert bucket.steps() == [2, 3, 4]
    for folder in (bucket.url, tmp_path / "empty"):
        assert not call("rollback", f"{folder}/CKPT+first", "--json").json["has_acted"]
    assert resumed(bucket, stale)[0] == 4
    call("rollback", "--undo", where)
    for disk in (root, tmp_path / "empty again"):
        assert resumed(bucket, disk)[0] == 3
    assert (root / "CKPT+latest/counter.ckpt").read_text() == "2"
    assert bucket.steps() == [2, 3, 4]
    (shelved,) = call("list", f"{bucket.url}/set-aside", "--recursive", "--json").json
    assert shelved["step"] == 4 and call("verify", shelved["path"])
    call("prune", bucket.url, "--set-aside", "--apply")
    assert bucket.steps() == [2, 3] and set(bucket.keys("/data/")) == bucket.named_parts()


def test_an_upload_that_was_under_way_is_set_aside_too(bucket, tmp_path):
    training = bucket.fill(tmp_path / "save", [1], "first")
    with bucket.holding(puts_record) as wait:
        training.go_to(2)
        training.checkpointer.save_and_keep_only({"step": 2})
        wait()
        call("rollback", f"{bucket.url}/CKPT+first")
    training.checkpointer.wait()
    assert bucket.steps() == [1, 2]
    assert resumed(bucket, tmp_path / "empty")[0] == resumed(bucket, tmp_path / "save")[0] == 1


def test_keys_that_only_read(bucket, tmp_path):
    bucket.fill(tmp_path, [1], "first")
    bucket.fill(tmp_path, [2])
    with bucket.answering(DENIED, lambda request: request.method != "GET"):
        assert "cannot be written" in fails("rollback", f"{bucket.url}/CKPT+first", status=1)
        call("rollback", tmp_path / "CKPT+first")
        assert bucket.training(tmp_path).resume() == 1
    bucket.copy_in(tmp_path / "CKPT+first", "copied/CKPT+first")
    assert "is no mirror" in fails("rollback", f"s3://{bucket.name}/copied/CKPT+first")


def test_positions_sizes_and_differences_in_a_mirror(bucket, tmp_path):
    bucket.fill(tmp_path, [1, 2])
    with bucket.counting() as requests:
        rows = call("list", f"s3://{bucket.name}", "--recursive", "--json").json
    assert [(row["epoch"], row["learning_rate"]) for row in rows] == [(1, 0.1), (2, 0.1)]
    assert not any(map(is_part, requests))
    found = call("diff", rows[0]["path"], bucket.url, "--latest", "--json").json
    assert [(row["relative"], row["largest"]) for row in found["moved"]] == [(1, 1)] * 2

    def stored():
        inline = (text for r in bucket.records().values() for text in r["inline"].values())
        return sum(map(len, [*inline, *map(bucket.get, bucket.keys("/data/"))]))

    assert rows[0]["folder_size"] == (before := stored())
    freed = call("prune", bucket.url, "--latest", 1, "--apply", "--json").json["freed"]
    assert freed == before - stored() > 0


def test_the_best_is_chosen_in_the_mirror(bucket, tmp_path):
    bucket.fill(tmp_path / "old disk", [1], "best")
    bucket.fill(tmp_path / "old disk", [2])
    assert resumed(bucket, root := tmp_path / "save")[0] == 2
    assert "mirror's URL" in fails("rollback", root, "--min-key", "step")
    call("rollback", bucket.url, "--min-key", "step")
    assert resumed(bucket, root)[0] == 1
