"""A job comes back on another disk."""

import copy
import logging
import pickle
import shutil
import socket
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import speechbrain
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.utils.checkpoints import average_checkpoints

from benchmarks.buckets import servers
from benchmarks.buckets.proxy import CUT_REPLY
from lowmem_ckpt import Checkpointer, CheckpointError, DamagedCheckpointError
from lowmem_ckpt.store.mirror import download
from tests.crashes.training import NAMES, Training, contents
from tests.mirror.support import DENIED, DOWN, folders, is_part, large
from tests.support import Buffers, PlainCheckpointer, assert_same, flip_bit, mlp


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("background", [False, True])
def test_only_the_checkpoint_that_is_needed_comes_back_and_byte_for_byte(
    bucket, tmp_path, name, background, caplog
):
    training = bucket.training(tmp_path / "old", background=background)
    for step in range(3):
        training.go_to(step)
        saved = training.save(name)
    training.checkpointer.wait()
    assert "adopts" not in caplog.text
    with bucket.counting() as requests:
        assert bucket.training(tmp_path / "new").resume() == 2
    assert folders(tmp_path / "new") == [saved.path.name]
    assert contents(tmp_path / "new" / saved.path.name) == contents(saved.path)
    assert len(list(filter(is_part, requests))) == 5
    assert {request.method for request in requests} == {"GET"}
    assert f"adopts the run {(tmp_path / 'old' / 'RUN_ID').read_text().strip()}" in caplog.text
    assert Training(tmp_path / "new", kind=PlainCheckpointer).resume() == 2


@pytest.mark.parametrize("name", NAMES)
def test_the_best_of_both_places_is_taken(bucket, tmp_path, name):
    bucket.fill(tmp_path / "a", [1], name)
    bucket.fill(tmp_path / "b", [2], name)
    assert bucket.training(tmp_path / "a").resume() == 2
    # A kill has kept this one from the mirror, and the resume makes up for that.
    Training(tmp_path / "a", 3).save(name)
    again = bucket.training(tmp_path / "a")
    assert again.resume() == 3
    again.checkpointer.wait()
    assert bucket.steps() == ([3] if name else [1, 2, 3])


def test_a_reused_name_holds_the_last_save_whatever_its_time(bucket, tmp_path):
    training = bucket.training(tmp_path / "a")
    for step, unixtime in enumerate([9.0, 5.0, 5.0]):
        training.go_to(step)
        training.checkpointer.save_checkpoint({"step": step, "unixtime": unixtime}, name="x")
        training.checkpointer.wait()
        assert bucket.training(tmp_path / str(step)).resume() == step


def test_version_1_of_the_format(bucket, tmp_path):
    """Its second checkpoint names a part of the first."""
    bucket.copy_in(Path(__file__).parent / "stored" / "version_1", "run")
    state = {"model": torch.nn.Linear(3, 2), "frozen": Buffers(ramp=torch.zeros(17000))}
    checkpointer = bucket.kind(tmp_path, state)
    for key, step in (("max_key", 2), ("min_key", 1)):
        assert checkpointer.recover_if_possible(**{key: "step"}).meta["step"] == step
        assert state["model"].weight.unique().tolist() == [step]
        assert torch.equal(state["frozen"].ramp, torch.arange(17000.0))


def test_paramfiles_are_real_files_once_they_are_used(bucket, tmp_path):
    bucket.fill(tmp_path / "old", [1, 2, 6])
    new = bucket.training(tmp_path / "new")
    found = new.checkpointer.find_checkpoints(min_key="step")
    assert all("model" in c.paramfiles and "model.ckpt" in repr(c) and c in found for c in found)
    assert folders(tmp_path / "new") == []
    assert average_checkpoints(found[:2], "model")["bias"].tolist() == [1.5, 1.5]
    assert len(folders(tmp_path / "new")) == 2
    assert pickle.loads(pickle.dumps(found[0])) == found[0]
    new.checkpointer.load_checkpoint(found[2])
    assert new.counter.current == 6


@pytest.mark.parametrize("fault", ["flipped", "cut", "missing"])
@pytest.mark.parametrize("file", ["model.ckpt", "counter.ckpt"])
def test_damage_in_the_bucket_is_passed_over_noted_and_repaired(bucket, tmp_path, fault, file):
    old = bucket.fill(tmp_path / "old", [11, 22])
    key = bucket.part(1, file)
    {
        "flipped": lambda: bucket.flip_bit(key),
        "cut": lambda: bucket.put(key, bucket.get(key)[:-1]),
        "missing": lambda: bucket.delete(key),
    }[fault]()
    with pytest.warns(UserWarning, match=f"{bucket.url}/CKPT.*/{file} is damaged"):
        assert bucket.training(tmp_path / "new").resume() == 11
    assert len(list((tmp_path / "new").iterdir())) == 2  # With the run's id.
    with pytest.warns(UserWarning, match="damaged"), bucket.counting() as requests:
        assert bucket.training(tmp_path / "new").resume() == 11
    assert not any(map(is_part, requests))
    assert old.resume() == 22
    old.checkpointer.wait()
    assert bucket.training(tmp_path / "third").resume() == 22


def test_keys_that_only_read_are_enough_to_fall_back(bucket, tmp_path):
    bucket.fill(tmp_path / "old", [1, 2])
    bucket.flip_bit(bucket.part(1))
    with bucket.answering(DENIED, lambda r: r.method != "GET"), pytest.warns(match="damaged"):
        assert bucket.training(tmp_path / "new").resume() == 1


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("place", ["part", "record"])
def test_a_bucket_with_only_damage_is_not_taken_for_empty(bucket, tmp_path, place):
    bucket.fill(tmp_path / "old", [1])
    bucket.flip_bit(bucket.part(0) if place == "part" else next(iter(bucket.records())), 60)
    with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        bucket.training(tmp_path / "new").resume()


@pytest.mark.parametrize("name", NAMES)
def test_damage_on_the_disk_is_made_up_for_by_the_mirror(bucket, tmp_path, name):
    bucket.fill(tmp_path, [1, 2], name)
    path = tmp_path / folders(tmp_path)[-1] / "model.ckpt"
    flip_bit(path, path.read_bytes().index(torch.full((6,), 2.0).numpy().tobytes()))
    with pytest.warns(UserWarning, match="model.ckpt is damaged"):
        assert bucket.training(tmp_path).resume() == 2
    assert path.exists()


@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        (DOWN, "503 Service Unavailable"),
        (DENIED, "SignatureDoesNotMatch"),
        (b"", "sending request"),
    ],
)
def test_a_bucket_that_fails_stops_a_resume_with_the_cause(bucket, tmp_path, fate, cause, caplog):
    caplog.set_level(logging.DEBUG, "lowmem_ckpt")
    bucket.fill(tmp_path / "old", [1])
    for root, when in [("old", bool), ("new", bool), ("new", is_part)]:
        with bucket.answering(fate, when), pytest.raises(CheckpointError, match=cause) as raised:
            bucket.training(tmp_path / root).resume()
        assert bucket.url in str(raised.value)
        for secret in (servers.KEY, servers.SECRET):
            assert secret not in f"{raised.getrepr(style='native')} {caplog.text}"
    with bucket.answering(fate), pytest.raises(CheckpointError, match=cause):
        bucket.training(tmp_path / "new").checkpointer.find_checkpoint()


def test_a_refused_connection_is_named(bucket, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = {**bucket.options, "endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(CheckpointError, match="refused"):
            bucket.training(tmp_path, storage_options=options).resume()


def test_a_bucket_that_does_not_exist_is_no_fresh_start(bucket, tmp_path):
    with pytest.raises(CheckpointError, match="NoSuchBucket"):
        bucket.training(tmp_path, mirror="s3://mistyped/run").resume()
    assert bucket.training(tmp_path).resume() is None


def test_a_download_goes_on_where_a_reply_broke_off(bucket, tmp_path):
    saver = bucket.kind(tmp_path / "old", {"model": (model := large(mib=10))})
    saver.save_checkpoint()
    saver.wait()
    with bucket.answering(CUT_REPLY, is_part):
        bucket.kind(tmp_path / "new", {"model": (loaded := large(1, 10))}).recover_if_possible()
    assert_same(loaded.state_dict(), model.state_dict())


def test_files_beside_the_checkpoints_are_compared(bucket, tmp_path):
    for root, labels in [("old", "a b"), ("same", "a b"), ("other", "b a")]:
        (tmp_path / root).mkdir()
        (tmp_path / root / "label_encoder.txt").write_text(labels)
        (tmp_path / root / "train_log.txt").write_text(root)
    bucket.fill(tmp_path / "old", [1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bucket.training(tmp_path / "same").resume()
    for root, finding in [("other", "differs"), ("empty", "is missing")]:
        with pytest.warns(UserWarning, match=f"beside: label_encoder.txt {finding}\\."):
            assert bucket.training(tmp_path / root).resume() == 1


@pytest.mark.parametrize("has_id", [True, False])
def test_another_runs_mirror_is_refused(bucket, tmp_path, has_id):
    bucket.fill(tmp_path / "theirs", [7])
    ours = tmp_path / "ours"
    first = bucket.training(ours, 1, mirror=f"{bucket.url}-2" if has_id else None)
    first.save()
    first.checkpointer.wait()
    before, training = bucket.keys(), bucket.training(ours, 2)
    for action in (training.resume, training.checkpointer.save_and_keep_only, training.prune):
        with pytest.raises(CheckpointError, match="mirror of its own"):
            action()
    with pytest.raises(CheckpointError, match="mirror of its own"):
        training.checkpointer.wait()
    assert (training.counter.current, len(folders(ours)), bucket.keys()) == (2, 2, before)
    # As the message says, and as Windows saves it.
    run_id = (tmp_path / "theirs" / "RUN_ID").read_text().replace("\n", "\r\n")
    (ours / "RUN_ID").write_bytes(run_id.encode("utf-16"))
    assert len(training.checkpointer.list_checkpoints()) == 3


def test_two_experiments_that_start_at_once_do_not_join(bucket, tmp_path):
    first, second = (bucket.training(tmp_path / name, step) for step, name in enumerate("ab"))
    assert first.resume() is second.resume() is None
    first.save()
    first.checkpointer.wait()
    second.save()
    for action in (second.checkpointer.wait, second.prune, bucket.training(tmp_path / "b").resume):
        with pytest.raises(CheckpointError, match="mirror of its own"):
            action()
    assert bucket.steps() == [0]


def test_a_download_that_was_killed_on_another_host_is_not_awaited(bucket, tmp_path, monkeypatch):
    bucket.fill(tmp_path / "old", [1])
    with ThreadPoolExecutor() as pool, bucket.holding(is_part) as is_held:
        resumed = pool.submit(bucket.training(tmp_path / "first").resume)
        is_held()
        shutil.copytree(tmp_path / "first", tmp_path / "new")
        (lock,) = (tmp_path / "new").glob("*.lock")
        lock.write_text("elsewhere 1 2 3")
    assert resumed.result() == 1
    monkeypatch.setattr(download, "STALL_SECONDS", 0.05)
    assert bucket.training(tmp_path / "new").resume() == 1


def test_a_file_that_arrives_after_the_upload_follows_it(bucket, tmp_path):
    path = Training(tmp_path / "old", 1).save().paramfiles["optimizer"]
    path.rename(tmp_path / "late")
    old = bucket.kind(tmp_path / "old", {})
    old.recover_if_possible()
    old.wait()
    with pytest.raises(CheckpointError, match="both places"):
        bucket.training(tmp_path / "early").resume()
    (tmp_path / "late").rename(path)
    old.recover_if_possible()
    old.wait()
    assert bucket.training(tmp_path / "new").resume() == 1


def test_a_renamed_checkpoint_counts_once(bucket, tmp_path):
    training = bucket.fill(tmp_path / "old", [1, 2])
    (tmp_path / "old" / folders(tmp_path / "old")[0]).rename(tmp_path / "old" / "CKPT+keep")
    training.resume()
    training.checkpointer.wait()
    for root in ("old", "new"):
        found = bucket.training(tmp_path / root).checkpointer.find_checkpoints(min_key="step")
        assert [c.meta["step"] for c in found] == [1, 2] and found[0].path.name == "CKPT+keep"


def test_an_old_run_gets_a_mirror_and_a_copy_of_its_checkpoint_joins_it(bucket, tmp_path):
    plain = Training(tmp_path / "old", 1, PlainCheckpointer).save()
    bucket.fill(tmp_path / "old", [2])
    assert bucket.steps() == [1, 2]
    shutil.copytree(plain.path, tmp_path / "new" / plain.path.name)
    assert bucket.training(tmp_path / "new").resume() == 2


def test_a_clock_that_is_behind_the_mirror_loses_no_save(bucket, tmp_path):
    old = bucket.training(tmp_path / "old", 1).checkpointer
    old.save_checkpoint({"step": 1, "unixtime": time.time() + 3600})
    old.wait()
    new = bucket.training(tmp_path / "new", 2)
    assert new.checkpointer.find_checkpoint().meta["step"] == 1
    with pytest.warns(UserWarning, match="clock"):
        new.checkpointer.save_and_keep_only({"step": 2})
    new.checkpointer.wait()
    assert bucket.steps() == [2]


@pytest.mark.parametrize("persistently", [False, True])
def test_debug_runs_leave_the_mirror_alone(bucket, tmp_path, persistently):
    checkpointer = bucket.kind(tmp_path, {"model": mlp()})
    options = {"debug": True, "debug_persistently": persistently, "device": "cpu"}
    speechbrain.Brain({}, run_opts=options, checkpointer=checkpointer)
    checkpointer.save_and_keep_only()
    checkpointer.wait()
    assert checkpointer.recover_if_possible() and bucket.proxy.requests == []


def test_yaml_as_users_type_it(bucket, tmp_path):
    hparams = load_hyperpyyaml(f"""
        checkpointer: !new:lowmem_ckpt.Checkpointer
            checkpoints_dir: {tmp_path}
            recoverables:
                model: !new:torch.nn.Linear [2, 2]
            mirror: S3://{bucket.name}/my run/é+1/
            storage_options:
                AWS_ENDPOINT: {bucket.proxy.endpoint}
                access_key_id: 12345
                secret_access_key: {servers.SECRET}
                aws_session_token: "from a file\\n"
                region:
                allow_http: true
                timeout: 60
    """)
    checkpointer = hparams["checkpointer"]
    saved = checkpointer.save_checkpoint(name="a b%é")
    checkpointer.wait()
    assert bucket.keys() == bucket.keys("my run/é+1/_mirror/") != []
    other = copy.deepcopy(checkpointer)
    shutil.rmtree(saved.path)
    assert other.recover_if_possible() == saved


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mirror": "/mnt/bucket"}, "must start with s3://"),
        ({"mirror": "s3://"}, "name of a bucket"),
        ({"mirror": "s3://me:hunter2@bucket/run"}, "storage_options"),
        ({"mirror": "az://box/run?sig=hunter2"}, "storage_options"),
        ({"storage_options": {"endpoint": "127.0.0.1:9000"}}, "must start with https://"),
        ({"storage_options": {"secret_acess_key": "hunter2"}}, "secret_acess_key"),
        ({"storage_options": "hunter2"}, "must be a mapping"),
    ],
)
def test_bad_settings_are_refused_at_once(bucket, tmp_path, options, message):
    with pytest.raises((CheckpointError, TypeError, ValueError), match=message) as raised:
        bucket.kind(tmp_path, **options)
    assert "hunter2" not in str(raised.value) and bucket.proxy.requests == []


def test_a_url_is_no_checkpoints_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("s3://bucket/run", type(tmp_path)("s3://bucket/run")):
        with pytest.raises(ValueError, match="`mirror: s3://bucket/run`"):
            Checkpointer(folder)
    assert list(tmp_path.iterdir()) == []
    saved = Training(tmp_path / "s3:" / "bucket" / "run", 1).save()
    with pytest.raises(ValueError, match=f"has saved in {saved.path.parent}"):
        Checkpointer("s3://bucket/run")


def test_without_obstore_the_error_has_the_command(bucket, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(CheckpointError, match=r"pip install 'lowmem_ckpt\[mirror\]'"):
        bucket.kind(tmp_path)
