"""Kills, exits, signals, forks and ranks."""

import contextlib
import itertools
import os
import signal
import time

import pytest
import torch.distributed as dist

from benchmarks.buckets.proxy import LOSE_REPLY
from lowmem_ckpt import Checkpointer, CheckpointError
from lowmem_ckpt.store.mirror import syncing
from tests.brain.runs import Job, PlainBrain
from tests.crashes.processes import PATIENCE, exit_code, running
from tests.crashes.training import NAMES, Training
from tests.mirror.support import DENIED, folders, is_part, puts_part, puts_record
from tests.sharded.agents import own_disk
from tests.sharded.models import build, full, train
from tests.sharded.ranks import on_ranks, started
from tests.support import assert_same


def save_and_exit(kind, root, step, name=None):
    syncing.PAUSES = ()
    Training(root, step, kind).checkpointer.save_and_keep_only({"step": step}, name=name)


@pytest.mark.parametrize("name", NAMES)
def test_a_kill_after_each_request_that_changes_the_bucket(bucket, tmp_path, name):
    bucket.fill(tmp_path / "first", [0], name)
    outcomes = []
    for number in itertools.count():
        step, count, victims = number + 1, itertools.count(), []

        def kill(request, number=number, count=count, victims=victims):
            # The hooks' tiny parts are left out, to save time.
            is_tiny = puts_part(request) and request.sent < 100
            if request.method != "GET" and not is_tiny and next(count) == number:
                os.kill(victims[0].pid, signal.SIGKILL)
                return True

        with bucket.answering(LOSE_REPLY, kill):
            with started(save_and_exit, bucket.kind, tmp_path / str(step), step, name) as process:
                victims.append(process)
                status = exit_code(process)
            time.sleep(0.02)  # The store has yet to act on the last request.
        resumed = bucket.training(tmp_path / f"new {step}").resume()
        outcomes.append(resumed - step)
        assert bucket.named_parts() <= set(bucket.keys())
        if status == 0:
            break
        assert status == -signal.SIGKILL
        # The next run clears up, and leaves the bucket as this one has found it.
        save = bucket.training(tmp_path / f"new {step}", step).checkpointer
        save.save_and_keep_only({"step": step}, name=name)
        save.wait()
        bucket.assert_tidy()
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [-1, 0] and number >= 5
    assert bucket.steps() == [step]


def test_the_exit_waits_for_the_upload_and_fails_with_it(bucket, tmp_path, capfd):
    with bucket.holding(puts_record) as is_held, contextlib.ExitStack() as later:
        process = later.enter_context(started(save_and_exit, bucket.kind, tmp_path, 1))
        is_held()
        assert process.is_alive()
        stack = later.pop_all()
    with stack:
        assert (exit_code(process), bucket.steps()) == (0, [1])
    with bucket.answering(DENIED, puts_part), started(save_and_exit, bucket.kind, tmp_path, 2) as p:
        assert (exit_code(p), bucket.steps()) == (1, [1])


def test_a_preempted_job_goes_on_exactly_on_an_empty_disk(bucket, tmp_path):
    bucket.proxy.latency = 0.01
    Job(tmp_path / "old", None, bucket.kind, at=10).preempted()
    assert any("preemption" in r["inline"]["CKPT.yaml"] for r in bucket.records().values())
    bucket.proxy.latency = 0
    expected = Job(tmp_path / "whole", PlainBrain).fit().outcome()
    assert_same(Job(tmp_path / "new", None, bucket.kind, seed=1).fit().outcome(), expected)
    assert not any("preemption" in r["inline"]["CKPT.yaml"] for r in bucket.records().values())


def test_failed_uploads_stop_neither_training_nor_a_requeue(bucket, tmp_path):
    with bucket.answering(DENIED, puts_part):
        Job(tmp_path, None, bucket.kind, at=10).preempted()
        job = Job(tmp_path, None, bucket.kind).fit()
        with pytest.raises(CheckpointError, match="SignatureDoesNotMatch"):
            job.checkpointer.wait()


def test_a_forked_child_gets_an_error_and_no_hang(bucket, tmp_path):
    training = bucket.fill(tmp_path, [1])

    def resume():
        with pytest.raises(CheckpointError, match="forked"):
            training.resume()

    with running(resume) as process:
        process.join(PATIENCE)
        assert process.exitcode == 0
    assert training.resume() == 1


def save_and_move(url, options, root, how):
    def checkpointer(disk, state):
        folder = root / disk if how else own_disk(root / disk)
        return Checkpointer(folder, state, mirror=url, storage_options=options)

    first, second = build(how), build(how, seed=1)
    saver = checkpointer("old", first)
    for step in range(2):
        train(first, [step])
        saver.save_and_keep_only({"step": step})
        assert [c.meta["step"] for c in saver.list_checkpoints()] == [step]
        saver.wait()
    dist.barrier()
    assert checkpointer("new", second).recover_if_possible().meta["step"] == 1
    assert_same(full(second), full(first))


@pytest.mark.parametrize("how", ["fsdp", None], ids=["shards", "a disk on each node"])
def test_ranks_send_each_byte_once_and_fetch_it_once_for_each_disk(bucket, tmp_path, how):
    with bucket.counting() as requests:
        on_ranks(2, save_and_move, bucket.url, bucket.options, tmp_path, how, per_node=1)
    sent = [request.path for request in filter(puts_part, requests)]
    fetched = [r.path for r in requests if r.method == "GET" and is_part(r)]
    disks = [tmp_path / "new"] if how else list((tmp_path / "new").iterdir())
    files = list(disks[0].glob("CKPT*/*.ckpt/*" if how else "CKPT*/*.ckpt"))
    assert len(list(filter(puts_record, requests))) == 2 and len(sent) == 2 * len(files)
    assert len(fetched) == len(files) * len(disks) and all(len(folders(d)) == 1 for d in disks)
    bucket.assert_tidy()
