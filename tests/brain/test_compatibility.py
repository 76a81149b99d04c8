"""Checkpoints of other writers, readers other than ours, and what is said about inexactness."""

import random

import pytest
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

import lowmem_ckpt
from tests.brain.runs import (
    HandingOverAnObject,
    Job,
    Killed,
    Periodic,
    PlainBrain,
    Samples,
    Steps,
    caveats,
    kill,
)
from tests.support import assert_same, flip_bit, record_start


def latest(job):
    return job.checkpointer.find_checkpoint().path


def test_a_checkpoint_without_random_states_still_resumes(tmp_path, caplog):
    with pytest.raises(Killed):
        Periodic(tmp_path, PlainBrain, at=3, action=kill).fit()
    job = Periodic(tmp_path).fit()
    assert (job.ticks.count("TRAIN"), job.brain.optimizer_step) == (6, 8)
    (caveat,) = caveats(caplog)
    assert "has no RESUME.pt" in caveat


@pytest.mark.parametrize(("at", "batches_left"), [(2, 6), (6, 4), (8, 4)])
def test_plain_speechbrain_goes_on_from_a_preemption(tmp_path, at, batches_left):
    Job(tmp_path, at=at).preempted()
    job = Job(tmp_path, PlainBrain, PlainCheckpointer).fit()
    assert (job.ticks.count("TRAIN"), job.brain.optimizer_step) == (batches_left, 8)
    assert list(job.log) == ([2] if at == 8 else [1, 2])


def test_a_stale_record_is_ignored(tmp_path, caplog):
    brain_file = latest(Job(tmp_path, at=2).preempted()) / "brain.ckpt"
    brain_file.write_text(brain_file.read_text().replace("optimizer_step: 2", "optimizer_step: 50"))
    assert Job(tmp_path).fit().brain.optimizer_step == 56
    assert "from another step" in caveats(caplog)[0]


@pytest.mark.parametrize("damage", ["flipped", "cut", "foreign"])
def test_a_damaged_record_falls_back_exactly(tmp_path, damage):
    path = latest(Job(tmp_path / "save", at=10).preempted()) / "RESUME.pt"
    if damage == "flipped":
        flip_bit(path, record_start(path, "data/0"))
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        torch.save({"version": 1, "ranks": [{}]}, path)
    with pytest.warns(UserWarning, match="RESUME.pt is damaged"):
        resumed = Job(tmp_path / "save", seed=1).fit().outcome()
    assert_same(resumed, Job(tmp_path / "whole").fit().outcome())


def test_a_record_of_a_later_release_is_refused(tmp_path):
    torch.save({"version": 2}, latest(Job(tmp_path, at=1).preempted()) / "RESUME.pt")
    with pytest.raises(lowmem_ckpt.CheckpointError, match="is in version 2"):
        Job(tmp_path).fit()


@pytest.mark.parametrize("is_made_before", [False, True])
def test_install_gives_all_this_to_a_subclass_of_speechbrains(tmp_path, is_made_before):
    def start(**options):
        def make():
            return Job(tmp_path / "save", PlainBrain, PlainCheckpointer, **options)

        early = make() if is_made_before else None
        with lowmem_ckpt.install():
            job = early or make()
            return job.preempted() if "at" in options else job.fit()

    expected = Job(tmp_path / "whole", PlainBrain).fit().outcome()
    start(at=2)
    assert_same(start(seed=1).outcome(), expected)


class DrawingAfterTheSave(Job):
    def end_stage(self, *args):
        super().end_stage(*args)
        random.random()


class Uncounted(Job):
    def fit(self):
        del self.checkpointer.recoverables["counter"]
        super().fit()


class LoopingValidation(Job):
    def valid_data(self):
        return Samples(3), {"looped_nominal_epoch": 2}


class WarmingUp(Job):
    run_opts = {"ckpt_interval_steps": 4}  # noqa: RUF012

    class steps(Steps):
        def init_optimizers(self):
            layers = {"encoder": self.job.model[0], "head": self.job.model[2]}
            self.optimizers_dict = {k: self.opt_class(v.parameters()) for k, v in layers.items()}
            self.checkpointer.add_recoverables(self.optimizers_dict)

        def freeze_optimizers(self, optimizers):
            return optimizers if self.optimizer_step > 5 else {"head": optimizers["head"]}


class WithItsOwnLoop(Job):
    class steps(Steps):
        _fit_train = PlainBrain._fit_train


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (DrawingAfterTheSave, "after it saves"),
        (Uncounted, "the epoch counter is no recoverable"),
        (HandingOverAnObject, "self.metric"),
        (LoopingValidation, "a looped validation set"),
        (WarmingUp, "frozen holds gradients"),
        (WithItsOwnLoop, "replaces `_fit_train`"),
    ],
)
def test_what_keeps_a_run_from_being_exact_is_logged_once(tmp_path, caplog, kind, cause):
    kind(tmp_path).fit()
    (caveat,) = caveats(caplog)
    assert cause in caveat


def test_an_exact_run_logs_no_caveat(tmp_path, caplog):
    Job(tmp_path, at=2).preempted()
    Job(tmp_path).fit()
    assert caveats(caplog) == []
