"""Outputs are freed before backward, unless `on_fit_batch_end` might look at them."""

import functools

import pytest
import speechbrain as sb
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import lowmem_ckpt
from tests.brain.runs import Job, PlainBrain
from tests.support import assert_same


class Watching:
    def compute_forward(self, batch, stage):
        logits = self.modules.model(batch[0])
        storage = StorageWeakRef(logits.untyped_storage())
        logits.register_hook(lambda _: setattr(self, "was_freed", storage.expired()))
        return logits

    def compute_objectives(self, logits, batch, stage):
        return torch.nn.functional.cross_entropy(logits, batch[1])


def fitted(*bases, hparams=None, **attributes):
    brain = type("Recipe", (Watching, *bases), attributes)(
        {"model": torch.nn.Linear(2, 3)}, torch.optim.Adam, hparams, {"device": "cpu"}
    )
    brain.fit(range(1), [(torch.ones(2), torch.tensor(1))], progressbar=False)
    return brain


class Ignoring:
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.seen = loss.shape, should_step


class Deleting:
    def on_fit_batch_end(self, batch, predictions, loss, should_step):
        del predictions


class HandingOn:
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        super().on_fit_batch_end(batch, outputs, loss, should_step)


class Reading:
    def on_fit_batch_end(self, batch, predictions, loss, should_step):
        self.seen = predictions


class ReadingInAClosure:
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.seen = (lambda: outputs)()


class ReadingLocals:
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.seen = locals()["outputs"]


class Starred:
    def on_fit_batch_end(self, *args):
        self.seen = args[1]


class Decorated:
    on_fit_batch_end = torch.no_grad()(Reading.on_fit_batch_end)


class Partial:
    on_fit_batch_end = functools.partialmethod(Reading.on_fit_batch_end)


class Swapping:
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        super().on_fit_batch_end(outputs, batch, loss, should_step)


class ReadingTheBatch:
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.seen = batch


@pytest.mark.parametrize(
    "hooks",
    [(), (Ignoring,), (Deleting,), (HandingOn,), (HandingOn, Ignoring), (Ignoring, Reading)],
)
def test_freed_where_the_hook_ignores_them(hooks):
    assert fitted(*hooks, lowmem_ckpt.Brain).was_freed
    assert not fitted(*hooks, sb.Brain).was_freed


@pytest.mark.parametrize(
    "hooks",
    [
        (Reading,),
        (ReadingInAClosure,),
        (ReadingLocals,),
        (Starred,),
        (Decorated,),
        (Partial,),
        (HandingOn, Reading),
        (Swapping, ReadingTheBatch),
    ],
)
def test_kept_where_it_might_read_them(hooks):
    assert fitted(*hooks, lowmem_ckpt.Brain).seen.shape == (1, 3)


def test_a_hook_that_is_set_on_the_instance():
    def on_fit_start(self):
        lowmem_ckpt.Brain.on_fit_start(self)
        self.on_fit_batch_end = lambda *args: setattr(self, "seen", args[1])

    assert fitted(lowmem_ckpt.Brain, on_fit_start=on_fit_start).seen.shape == (1, 3)


def test_the_option_forces_it_either_way():
    forced = fitted(Reading, lowmem_ckpt.Brain, free_outputs=True)
    assert forced.was_freed and forced.seen is None
    assert not fitted(lowmem_ckpt.Brain, free_outputs=False).was_freed
    assert not fitted(
        lowmem_ckpt.Brain, hparams={"free_outputs": False}, free_outputs=True
    ).was_freed
    with pytest.raises(ValueError, match="free_outputs must be True, False or None, not 'no'"):
        fitted(lowmem_ckpt.Brain, hparams={"free_outputs": "no"})


def test_the_step_of_another_base_class_is_kept():
    class Stepping(PlainBrain):
        def fit_batch(self, batch):
            self.seen = "own step"
            return super().fit_batch(batch)

    assert fitted(lowmem_ckpt.Brain, Stepping).seen == "own step"


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"grad_accumulation_factor": 2}])
def test_results_do_not_change(tmp_path, options):
    kind = type("Kind", (Job,), {"run_opts": options})
    expected = kind(tmp_path / "plain", PlainBrain).fit().outcome()
    assert_same(kind(tmp_path / "ours").fit().outcome(), expected)
