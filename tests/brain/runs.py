"""A small recipe that uses every source of randomness, and ways to interrupt it."""

import functools
import logging
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import speechbrain as sb
import torch
import torch.distributed as dist
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from tests.support import assert_same

PlainBrain = sb.Brain
PREEMPTED = 75
Background = functools.partial(lowmem_ckpt.Checkpointer, background=True)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Killed(BaseException):
    """Stands for SIGKILL: nothing is saved."""


def kill():
    raise Killed


def terminate(number=signal.SIGTERM):
    assert signal.getsignal(number) is not signal.SIG_DFL
    os.kill(os.getpid(), number)


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, is_noisy=False):
        self.rows = torch.arange(count * 4.0).view(count, 4).sin()
        self.is_noisy = is_noisy

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (torch.rand(()) + random.random() if self.is_noisy else 0)


class Steps:
    """What a recipe adds to either Brain. `tick` is called at each point of interruption."""

    def compute_forward(self, batch, stage):
        self.job.tick(stage.name)
        if stage == sb.Stage.TRAIN:
            batch = batch + 0.1 * (random.gauss(0, 1) + np.random.randn())
        return self.modules.model(self.job.augment(self, batch))

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch[:, :3]).square().mean()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.TRAIN:
            self.train_stats = {"loss": np.float64(stage_loss)}
        self.job.end_stage(self, stage, stage_loss, epoch)
        self.job.tick(f"end of {stage.name}")


class Job:
    """One start of the recipe. Subclasses vary it."""

    epochs = 2
    run_opts = {}  # noqa: RUF012
    steps = Steps

    def __init__(self, folder, base=None, checkpointer=None, seed=0, at=None, action=terminate):
        self.folder, self.at, self.action = Path(folder), at, action
        self.ticks, self.log = [], {}
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 3)
        )
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(100 * seed + rank())
        self.counter = self.make_counter()
        self.checkpointer = (checkpointer or lowmem_ckpt.Checkpointer)(
            folder, {"model": self.model, "counter": self.counter}
        )
        options = {"device": "cpu", "noprogressbar": True, "distributed_backend": "gloo"}
        # As an attribute of the class, the test's own bookkeeping is not restored.
        self.brain = type("Recipe", (self.steps, base or lowmem_ckpt.Brain), {"job": self})(
            {"model": self.model},
            lambda parameters: torch.optim.Adam(parameters, lr=0.01),
            self.hparams(),
            {**options, **self.run_opts},
            self.checkpointer,
        )

    def make_counter(self):
        return EpochCounter(self.epochs)

    def hparams(self):
        return {}

    def data(self):
        """The training set and the arguments of its loader."""
        return Samples(8, is_noisy=True), {"batch_size": 2, "shuffle": True}

    def valid_data(self):
        return Samples(4), {"batch_size": 2}

    def augment(self, brain, batch):
        return batch

    def end_stage(self, brain, stage, loss, epoch):
        if stage == sb.Stage.VALID:
            self.log[epoch] = float(brain.train_stats["loss"]), loss
            self.checkpointer.save_and_keep_only(
                {"loss": loss}, min_keys=["loss"], importance_keys=[]
            )

    def tick(self, place):
        self.ticks.append(place)
        if len(self.ticks) == self.at:
            self.action()

    def fit(self):
        (train_set, train_options), (valid_set, valid_options) = self.data(), self.valid_data()
        self.brain.fit(self.counter, train_set, valid_set, None, train_options, valid_options)
        return self

    def outcome(self):
        brain = self.brain
        draws = torch.rand(1), random.random(), np.random.rand()
        counts = self.counter.current, brain.optimizer_step, brain.step
        return self.model.state_dict(), brain.optimizer.state_dict(), counts, draws

    def preempted(self):
        with pytest.raises(SystemExit) as exit_info:
            self.fit()
        assert exit_info.value.code == PREEMPTED
        return self


class Periodic(Job):
    run_opts = {"ckpt_interval_steps": 1}  # noqa: RUF012


class HandingOverAnObject(Job):
    def end_stage(self, brain, *args):
        brain.metric = object()
        super().end_stage(brain, *args)


def assert_exact_from_everywhere(kind, folder, action=terminate, checkpointer=None, every=1):
    """Interrupt at each point in turn, and compare with SpeechBrain's uninterrupted run."""
    whole = kind(folder / "whole", PlainBrain, checkpointer).fit()
    expected = whole.outcome()
    assert_same(kind(folder / "ours", None, checkpointer).fit().outcome(), expected)
    for at in range(1, len(whole.ticks) + 1, every):
        first = kind(folder / str(at), None, checkpointer, at=at, action=action)
        with pytest.raises(Killed if action is kill else SystemExit):
            first.fit()
        # Another seed shows what is not restored.
        seed = 1 if first.checkpointer.list_checkpoints() else 0
        second = kind(folder / str(at), None, checkpointer, seed=seed).fit()
        assert_same(second.outcome(), expected, f"after {at}, in {first.ticks[at - 1]}")
        assert {**first.log, **second.log} == whole.log, at
        if action is not kill:
            trained = first.ticks.count("TRAIN") + second.ticks.count("TRAIN")
            assert trained == whole.ticks.count("TRAIN"), at


def assert_exact_in_a_row(kind, folder, turns=(2, 4, 4)):
    """Each start is preempted after so many points, and the last gets to the end."""
    whole, log = kind(folder / "whole", PlainBrain).fit(), {}
    expected = whole.outcome()
    for number, at in enumerate([*turns, None]):
        job = kind(folder / "save", seed=number, at=at)
        log.update((job.preempted() if at else job.fit()).log)
    assert_same(job.outcome(), expected)
    assert log == whole.log


def caveats(caplog):
    records = [r for r in caplog.records if r.name.endswith("resuming")]
    assert all(record.levelno == logging.WARNING for record in records)
    return [record.getMessage() for record in records]
