"""A small recipe, for tests that start it again and again with other settings."""

import functools
import logging

import pytest
import speechbrain as sb
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from tests.support import mlp

PlainBrain = sb.Brain
BRAINS = {"plain": PlainBrain, "ours": lowmem_ckpt.Brain}
RUN_OPTIONS = {"device": "cpu", "noprogressbar": True, "distributed_backend": "gloo"}
DATA = torch.arange(32.0).view(8, 4).sin()
# So the second checkpoint is the best.
ERRORS = {1: 0.5, 2: 0.2, 3: 0.3}

either_brain = pytest.mark.parametrize("brain", BRAINS.values(), ids=BRAINS)
either_saver = pytest.mark.parametrize("plain", [False, True], ids=["our save", "plain save"])


class Steps:
    def compute_forward(self, batch, stage):
        if stage == sb.Stage.TRAIN:
            self.recipe.rates.append(self.optimizer.param_groups[0]["lr"])
        return self.modules.model(batch)

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch[:, :3]).square().mean()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.VALID:
            self.end_epoch(epoch)
            self.checkpointer.save_checkpoint({"error": ERRORS.get(epoch, 0.9)}, name=str(epoch))

    def end_epoch(self, epoch):
        pass


class Recipe:
    """One start. `hooks` is a class with the methods that the recipe overrides."""

    def __init__(
        self,
        root,
        epochs=3,
        brain=PlainBrain,
        hooks=None,
        optimizer=None,
        others=(),
        plain=False,
        run_options=(),
        **options,
    ):
        self.model, self.counter, self.rates = mlp(), EpochCounter(epochs), []
        recoverables = {"model": self.model, "counter": self.counter, **dict(others)}
        kind = PlainCheckpointer if plain else lowmem_ckpt.Checkpointer
        self.checkpointer = kind(root, recoverables, **options)
        self.brain = type("Brain", (*filter(None, [hooks]), Steps, brain), {"recipe": self})(
            {"model": self.model},
            optimizer or adam(),
            dict(others),
            {**RUN_OPTIONS, **dict(run_options)},
            self.checkpointer,
        )

    @property
    def group(self):
        return self.brain.optimizer.param_groups[0]

    def fit(self):
        self.brain.fit(self.counter, loader(), loader())
        return self

    def evaluate(self, **keys):
        return self.brain.evaluate(loader(), **keys)


def adam(lr=0.01, **settings):
    return functools.partial(torch.optim.Adam, lr=lr, **settings)


def loader():
    return torch.utils.data.DataLoader(DATA, batch_size=4)


def said(caplog, level=logging.WARNING):
    """Take what the checkpointer has logged since the last call."""
    records = [r for r in caplog.records if r.name.startswith("lowmem_ckpt.dropin")]
    caplog.clear()
    return [record.getMessage() for record in records if record.levelno >= level]
