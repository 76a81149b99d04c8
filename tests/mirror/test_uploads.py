"""What goes to the bucket, what stays there, and what happens when it fails."""

import copy
import json
import random

import pytest
import torch

from benchmarks.buckets.proxy import LOSE_REPLY, answer
from lowmem_ckpt import CheckpointError, DamagedCheckpointError
from lowmem_ckpt.store.mirror import remote
from tests.crashes.training import NAMES, Training, listed_steps
from tests.mirror.support import DENIED, DOWN, folders, large, puts_part, puts_record
from tests.support import MIB, assert_same, flip_bit


def keep_only(training, step, name=None, loss=None):
    training.go_to(step)
    meta = {"step": step, "loss": step if loss is None else loss}
    training.checkpointer.save_and_keep_only(meta, name=name, min_keys=["loss"])


@pytest.mark.parametrize("background", [False, True])
def test_uploads_that_fall_behind_skip_what_was_pruned(bucket, tmp_path, background):
    training = bucket.training(tmp_path, background=background)
    with bucket.counting() as requests:
        with bucket.holding(puts_part) as is_held:
            keep_only(training, 1, loss=5)
            is_held()
            for step, loss in [(2, 4), (3, 1), (4, 7), (5, 8)]:
                keep_only(training, step, loss=loss)
            assert listed_steps(tmp_path) == [3, 5] and bucket.steps() == []
        training.checkpointer.wait()
    assert bucket.steps() == [3, 5] and len(list(filter(puts_record, requests))) == 3
    bucket.assert_tidy()


def test_an_empty_disk_keeps_the_buckets_best(bucket, tmp_path):
    old = bucket.training(tmp_path / "old")
    for step in (1, 2):
        keep_only(old, step)
    old.checkpointer.wait()
    new = bucket.training(tmp_path / "new")
    for step in (3, 4):
        keep_only(new, step)
    new.checkpointer.wait()
    assert (bucket.steps(), listed_steps(tmp_path / "new")) == ([1, 4], [4])
    bucket.assert_tidy()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("by_predicate", [False, True])
def test_a_checkpoint_goes_only_after_its_successor_is_there(bucket, tmp_path, name, by_predicate):
    training = bucket.fill(tmp_path, [1], name)
    checkpointer = training.checkpointer
    with bucket.answering(DOWN, puts_record):
        training.go_to(2)
        training.save(name)
        only_first = {"num_to_keep": 0, "ckpt_predicate": lambda c: c.meta["step"] == 1}
        checkpointer.delete_checkpoints(**(only_first if by_predicate else {}))
        with pytest.raises(CheckpointError, match="503"):
            checkpointer.wait()
        assert bucket.steps() == [1]
        assert [c.meta["step"] for c in checkpointer.list_checkpoints()] == [2]
    checkpointer.wait()
    assert bucket.steps() == [2]
    bucket.assert_tidy()


def test_a_bucket_that_is_down_stops_no_save(bucket, tmp_path, caplog):
    training = bucket.training(tmp_path)
    with bucket.answering(DOWN):
        for step in range(3):
            keep_only(training, step)
        with pytest.raises(CheckpointError, match="503"):
            training.checkpointer.wait()
    assert listed_steps(tmp_path) == [0, 2] and "mirror is not up to date" in caplog.text
    training.checkpointer.wait()
    assert bucket.steps() == [0, 2]
    with bucket.answering(DOWN):
        assert len(training.checkpointer.find_checkpoints()) == 2


def test_a_successor_that_is_damaged_on_the_disk_displaces_nothing(bucket, tmp_path):
    training = bucket.fill(tmp_path, [1])
    with bucket.holding(lambda request: request.path.endswith(".claim")):
        keep_only(training, 2)
        path = tmp_path / folders(tmp_path)[0] / "model.ckpt"
        flip_bit(path, path.read_bytes().index(torch.full((6,), 2.0).numpy().tobytes()))
    with pytest.raises(DamagedCheckpointError, match=r"model\.ckpt is damaged"):
        training.checkpointer.wait()
    assert bucket.steps() == [1]
    with pytest.warns(UserWarning, match="damaged"):
        assert training.resume() == 1


def test_keys_that_cannot_delete_still_upload(bucket, tmp_path):
    training = bucket.fill(tmp_path, [1])
    with bucket.answering(DENIED, lambda request: request.method in ("POST", "DELETE")):
        for step in (2, 3):
            keep_only(training, step, loss=-step)
            with pytest.raises(CheckpointError, match="cannot be deleted"):
                training.checkpointer.wait()
    assert bucket.steps() == [1, 2, 3]


def test_a_store_without_conditional_puts(bucket, tmp_path):
    with bucket.answering(answer("501 Not Implemented"), lambda r: b"if-none-match" in r.head):
        bucket.fill(tmp_path / "old", [1])
    assert any(request.fate for request in bucket.proxy.requests)
    assert bucket.training(tmp_path / "new").resume() == 1


@pytest.mark.parametrize("name", NAMES)
def test_lost_replies_lose_nothing(bucket, tmp_path, name):
    rng, training = random.Random(0), bucket.training(tmp_path / "old")
    with bucket.answering(LOSE_REPLY, lambda request: rng.random() < 0.2):
        for step in range(3):
            keep_only(training, step, name, loss=-step)
            training.checkpointer.wait()
            assert bucket.steps() == [step]
        assert bucket.training(tmp_path / "new").resume() == 2


@pytest.mark.parametrize("options", [{}, {"frozen": "link"}, {"format": "safetensors"}], ids=str)
@pytest.mark.filterwarnings("ignore:SpeechBrain's own")
def test_unchanged_weights_are_uploaded_once(bucket, tmp_path, options):
    # The first is frozen, and only the end of the second changes.
    state = {"encoder": large(0, mib=1), "model": large(1, mib=17)}
    saver = bucket.kind(tmp_path / "old", state, **options)
    sent = []
    for _ in range(3):
        state["model"].small199.add_(1)
        with bucket.counting() as requests:
            saver.save_and_keep_only()
            saver.wait()
        sent.append(sum(request.sent for request in requests) / MIB)
    # The header of a safetensors file has the checksums, so its first part changes too.
    assert 19 < sent[0] < 20 and max(sent[1:]) < (10 if "format" in options else 2)
    bucket.assert_tidy()
    loaded = {"encoder": large(2, mib=1), "model": large(3, mib=17)}
    bucket.kind(tmp_path / "new", loaded).recover_if_possible()
    for name, module in state.items():
        assert_same(loaded[name].state_dict(), module.state_dict())


@pytest.mark.parametrize("format", ["torch", "safetensors"])
@pytest.mark.filterwarnings("ignore:SpeechBrain's own")
def test_frozen_weights_among_others_are_uploaded_once(bucket, tmp_path, format):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))
    saver = bucket.kind(tmp_path, {"model": model}, format=format)
    for _ in range(2):
        for layer in model:
            layer.weight.requires_grad_(False)
            layer.bias.data += 1
        with bucket.counting() as requests:
            saved = saver.save_checkpoint()
            saver.wait()
    assert sum(request.sent for request in requests) < (9 if format == "safetensors" else 1) * MIB
    path = saved.paramfiles["model"]
    for mmap in (False, True) if format == "torch" else ():
        loaded = torch.load(path, mmap=mmap)
        assert list(loaded) == list(model.state_dict())
        assert_same(loaded, model.state_dict())
    bucket.kind(
        tmp_path / "new", {"model": (other := copy.deepcopy(model).apply(_reset))}
    ).recover_if_possible()
    assert_same(other.state_dict(), model.state_dict())


def _reset(module):
    for parameter in module.parameters():
        parameter.data.zero_()


def test_a_part_that_has_gone_is_uploaded_again(bucket, tmp_path):
    saver = bucket.kind(tmp_path, {"model": large(mib=1)})
    for _ in range(2):
        for key in bucket.keys("/data/"):
            bucket.delete(key)
        saver.save_and_keep_only()
        saver.wait()
        bucket.assert_tidy()


def test_a_second_writer_spares_the_parts_that_an_upload_relies_on(bucket, tmp_path):
    first = bucket.kind(tmp_path / "a", {"model": (model := large(mib=1))})
    first.save_checkpoint({"step": 1})
    first.wait()
    with bucket.holding(puts_record) as is_held:
        first.save_checkpoint({"step": 2})
        is_held()
        second = bucket.kind(tmp_path / "b", {})
        second.delete_checkpoints(num_to_keep=0)
        second.wait()
        assert bucket.steps() == []
    first.wait()
    bucket.kind(tmp_path / "c", {"model": (loaded := large(1, mib=1))}).recover_if_possible()
    assert_same(loaded.state_dict(), model.state_dict())


def test_two_writers_that_take_the_same_time_stamp(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "2026-01-01+00-00-00")
    for step in (1, 2):
        bucket.fill(tmp_path / str(step), [step])
    for root in ("1", "new"):
        training = bucket.training(tmp_path / root)
        for step, checkpoint in enumerate(
            training.checkpointer.find_checkpoints(min_key="step"), 1
        ):
            training.checkpointer.load_checkpoint(checkpoint)
            assert training.counter.current == step
        assert len(folders(tmp_path / root)) == len(training.checkpointer.list_checkpoints()) == 2


def test_another_machines_upload_is_cleared_only_once_it_is_idle(bucket, tmp_path, monkeypatch):
    token = "0" * 24
    claim = json.dumps({"owner": "elsewhere 1 2 3", "pins": []})
    bucket.put(f"run/_mirror/index/{token}.claim", claim.encode())
    bucket.put(f"run/_mirror/data/{token}/{'0' * 32}", b"data")
    bucket.put("run/notes.txt", b"a user's")
    bucket.fill(tmp_path, [1])
    assert len(bucket.keys(token)) == 2
    monkeypatch.setattr(remote, "IDLE_SECONDS", -1)
    bucket.fill(tmp_path, [2])
    bucket.assert_tidy()
    assert bucket.get("run/notes.txt") == b"a user's"


def test_links_and_a_users_files_come_back_as_files(bucket, tmp_path):
    saved = Training(tmp_path / "old", 1).save()
    (saved.path / "empty").mkdir()
    (saved.path / "blank é").touch()
    for name, target in [("link", "notes.ckpt"), ("loop", ".."), ("broken", "nothing")]:
        (saved.path / name).symlink_to(target)
    old = bucket.training(tmp_path / "old")
    old.resume()
    old.checkpointer.wait()
    assert bucket.training(tmp_path / "new").resume() == 1
    path = tmp_path / "new" / saved.path.name
    assert (path / "empty").is_dir() and (path / "blank é").read_bytes() == b""
    assert (path / "link").read_text() == "1" and not (path / "loop").exists()
