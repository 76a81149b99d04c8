"""SIGTERM and SIGUSR1 on one process."""

import logging
import multiprocessing
import os
import signal
import threading

import pytest
import speechbrain as sb
import torch

from tests.brain.runs import (
    PREEMPTED,
    Background,
    Job,
    Periodic,
    PlainBrain,
    Samples,
    assert_exact_from_everywhere,
    terminate,
)
from tests.sharded.ranks import PATIENCE, SERVER, started
from tests.support import assert_same

# In a `Job`, an epoch has these points: four batches, the end of training, two batches, the end.
IN_VALIDATION, IN_EPOCH_2 = 6, 10


def metas(job):
    return [checkpoint.meta for checkpoint in job.checkpointer.find_checkpoints()]


def assert_resumes_exactly(kind, folder):
    expected = kind(folder / "whole", PlainBrain).fit().outcome()
    assert_same(kind(folder / "save", seed=1).fit().outcome(), expected)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_step_is_finished_and_saved(tmp_path, number):
    job = Job(tmp_path, at=IN_EPOCH_2, action=lambda: terminate(number)).preempted()
    assert (job.brain.optimizer_step, len(job.ticks)) == (6, IN_EPOCH_2)
    assert (metas(job)[0]["epoch"], metas(job)[0]["end-of-epoch"]) == (2, False)
    assert (tmp_path / "PREEMPTED").read_text() == "epoch 2\n"
    assert signal.getsignal(number) is signal.SIG_DFL
    Job(tmp_path).fit()
    assert not (tmp_path / "PREEMPTED").exists()


def test_the_marker_can_be_put_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWMEM_CKPT_MARKER", str(marker := tmp_path / "new é" / "job 1"))
    Job(tmp_path / "save", at=1).preempted()
    assert marker.exists() and not (tmp_path / "save/PREEMPTED").exists()
    monkeypatch.setenv("LOWMEM_CKPT_MARKER", str(marker.parent))
    with pytest.raises(ValueError, match="LOWMEM_CKPT_MARKER must name a file"):
        Job(tmp_path / "save").fit()


def test_validation_is_abandoned_and_begun_anew(tmp_path):
    assert Job(tmp_path, at=IN_VALIDATION).preempted().ticks[-2:] == ["end of TRAIN", "VALID"]
    assert Job(tmp_path).fit().ticks[:4] == ["VALID", "VALID", "end of VALID", "TRAIN"]


@pytest.mark.parametrize("checkpointer", [None, Background], ids=["foreground", "background"])
@pytest.mark.parametrize("save", [2, 5], ids=["periodic", "end of epoch"])
def test_signals_during_saves(tmp_path, save, checkpointer):
    def signal_from_then_on(*_):
        saves.append(None)
        if len(saves) >= save:
            terminate()

    job, saves = Periodic(tmp_path / "save", None, checkpointer), []
    job.model.register_state_dict_pre_hook(signal_from_then_on)
    job.preempted()
    assert len(saves) > save and "epoch" in metas(job)[0]
    assert {path.name[:5] for path in job.folder.iterdir()} == {"CKPT+", "PREEM"}
    assert_resumes_exactly(Periodic, tmp_path)


def test_with_saves_in_the_background(tmp_path):
    assert_exact_from_everywhere(Job, tmp_path, checkpointer=Background, every=2)


def test_a_failed_save_is_no_preemption(tmp_path):
    job = Job(tmp_path, at=2)
    job.model.register_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.fit()
    assert not list(tmp_path.iterdir())


PRUNING = {
    "by epoch": {"ckpt_predicate": lambda c: c.meta["epoch"] % 2},
    "by a metric": {"ckpt_predicate": lambda c: c.meta["loss"] > 0},
    "by a key": {"importance_keys": [lambda c: -c.meta["loss"]]},
    "the last two": {"num_to_keep": 2},
    "the best alone": {"min_keys": ["loss"], "keep_recent": False},
}


@pytest.mark.parametrize("checkpointer", [None, Background], ids=["foreground", "background"])
@pytest.mark.parametrize("name", PRUNING)
def test_pruning_keeps_what_it_would_have_kept(tmp_path, name, checkpointer):
    class Pruning(Job):
        def end_stage(self, brain, stage, loss, epoch):
            if stage == sb.Stage.VALID:
                self.checkpointer.save_and_keep_only(
                    {"epoch": epoch, "loss": loss}, **PRUNING[name]
                )

    def kept(job):
        return [(meta["epoch"], meta["loss"]) for meta in metas(job)]

    Pruning(tmp_path / "save", None, checkpointer, at=IN_EPOCH_2).preempted()
    resumed = Pruning(tmp_path / "save", None, checkpointer).fit()
    assert kept(resumed) == kept(Pruning(tmp_path / "whole").fit())
    assert "save_checkpoint" not in vars(resumed.checkpointer)


def test_it_stays_until_another_is_published(tmp_path):
    first = metas(Job(tmp_path, at=2).preempted())
    job = Job(tmp_path)
    job.model.register_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.fit()
    assert metas(job) == first
    (second,) = metas(Job(tmp_path, at=1).preempted())
    assert second["unixtime"] > first[0]["unixtime"]


def test_it_goes_when_training_ends_without_a_save(tmp_path):
    class NeverSaving(Job):
        def end_stage(self, *_):
            pass

    NeverSaving(tmp_path, at=2).preempted()
    assert metas(NeverSaving(tmp_path).fit()) == []


@pytest.mark.parametrize("at", [10, 14, 16])
def test_preempted_in_a_second_fit(tmp_path, at):
    class TwoStages(Job):
        epochs = 1

        def fit(self):
            super().fit()
            self.counter.limit = 2
            return super().fit()

        def end_stage(self, brain, stage, loss, epoch):
            if stage == sb.Stage.VALID and epoch == 1:
                self.checkpointer.save_checkpoint()

    TwoStages(tmp_path / "save", at=at).preempted()
    assert_resumes_exactly(TwoStages, tmp_path)


def test_a_handler_of_the_users_stays(tmp_path, caplog):
    received = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    try:
        Job(tmp_path, at=2, action=lambda: terminate(signal.SIGUSR1)).fit()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert received == [signal.SIGUSR1]
    assert caplog.record_tuples.count(
        (
            "lowmem_ckpt.brain.preemption",
            logging.WARNING,
            "SIGUSR1 is handled elsewhere, so it saves no checkpoint.",
        )
    )


def test_fit_on_another_thread(tmp_path):
    job = Job(tmp_path)
    thread = threading.Thread(target=job.fit)
    thread.start()
    thread.join()
    assert job.brain.optimizer_step == 8


def test_other_children_can_still_be_terminated(tmp_path):
    def start_and_terminate():
        child = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
        child.start()
        child.terminate()
        child.join(PATIENCE)
        child.kill()
        assert child.exitcode == -signal.SIGTERM

    assert Job(tmp_path, at=2, action=start_and_terminate).fit().brain.optimizer_step == 8


class WithWorkers(Job):
    def data(self):
        return Samples(16), {"batch_size": 2, "shuffle": True, **self.workers}

    workers = {}  # noqa: RUF012


def train_until_signalled(folder, pipe, method, at):
    """Leads a process group, as a job does. With `at=0`, waits as soon as the worker exists."""
    os.setsid()

    def wait_for_signal():
        pipe.send("ready")
        pipe.recv()

    class Loader(sb.dataio.dataloader.SaveableDataLoader):
        def __iter__(self):
            iterator = super().__iter__()
            if not at:
                wait_for_signal()
            return iterator

    sb.dataio.dataloader.SaveableDataLoader = Loader
    job = WithWorkers(folder, at=at, action=wait_for_signal)
    # With accumulation, the worker has to deliver more batches after the signal.
    job.brain.grad_accumulation_factor = 4
    job.workers = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": method}
    job.fit()


@pytest.mark.parametrize(
    ("method", "at", "number"),
    [
        ("fork", 1, signal.SIGTERM),
        ("fork", 1, signal.SIGUSR1),
        ("fork", 0, signal.SIGTERM),
        ("spawn", 0, signal.SIGTERM),
    ],
)
def test_a_real_signal_to_the_job_and_its_loader_workers(tmp_path, method, at, number):
    ours, theirs = SERVER.Pipe()
    with started(train_until_signalled, tmp_path / "save", theirs, method, at) as process:
        theirs.close()
        assert ours.recv() == "ready"
        os.killpg(process.pid, number)
        ours.send("go on")
        process.join(PATIENCE)
        assert process.exitcode == PREEMPTED
    record = torch.load(next(tmp_path.glob("save/CKPT*/RESUME.pt")))["ranks"][0]
    assert (record["step"], record["optimizer_step"]) == (4, 1)
    accumulating = type("Kind", (WithWorkers,), {"run_opts": {"grad_accumulation_factor": 4}})
    assert_resumes_exactly(accumulating, tmp_path)
