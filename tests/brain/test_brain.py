"""Inside a real `Brain`, on one process and on two."""

import pytest
import speechbrain as sb
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import Checkpointer
from tests.sharded.ranks import on_ranks
from tests.support import assert_same, mlp
from tests.versions.support import IS_0_5


class Interrupted(Exception):
    pass


class Regression(sb.Brain):
    batches_left = float("inf")

    def compute_forward(self, batch, stage):
        if stage == sb.Stage.TRAIN:
            self.batches_left -= 1
            if self.batches_left < 0:
                raise Interrupted
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch[0][:, :3]).square().mean()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.VALID:
            self.checkpointer.save_and_keep_only({"loss": stage_loss}, min_keys=["loss"])


def run(kind, folder, seed=0, batches=float("inf"), **run_opts):
    torch.manual_seed(seed)
    model, counter = mlp(), EpochCounter(3)
    brain = Regression(
        {"model": model},
        torch.optim.AdamW,
        hparams={},
        run_opts={"device": "cpu", "ckpt_interval_steps": 2, "noprogressbar": True, **run_opts},
        checkpointer=kind(folder, {"model": model, "counter": counter}),
    )
    brain.batches_left = batches
    data = torch.utils.data.TensorDataset(torch.arange(80.0).view(20, 4).sin())
    loader = {"batch_size": 2}
    brain.fit(counter, data, data, train_loader_kwargs=loader, valid_loader_kwargs=dict(loader))
    loss = brain.evaluate(data, min_key="loss", test_loader_kwargs=dict(loader))
    return loss, model.state_dict(), brain.optimizer.state_dict()


@pytest.mark.parametrize("batches", [3, 10, 15])
@pytest.mark.parametrize(
    ("before", "after"),
    [(Checkpointer,) * 2, (PlainCheckpointer, Checkpointer), (Checkpointer, PlainCheckpointer)],
    ids=["own", "from_speechbrain", "to_speechbrain"],
)
def test_an_interrupted_run_ends_like_an_uninterrupted_one(tmp_path, before, after, batches):
    expected = run(PlainCheckpointer, tmp_path / "whole")
    with pytest.raises(Interrupted):
        run(before, tmp_path / "save", batches=batches)
    assert_same(run(after, tmp_path / "save", seed=1), expected)


def test_debug_mode_moves_the_folder(tmp_path):
    run(Checkpointer, tmp_path, debug=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(IS_0_5, reason="the ranks of its own checkpointer race to delete")
def test_two_processes(tmp_path):
    assert on_ranks(2, on_each_rank, tmp_path) == ["resumed"] * 2


def on_each_rank(folder):
    options = {"distributed_backend": "gloo"}
    expected = run(PlainCheckpointer, f"{folder}/whole", **options)
    with pytest.raises(Interrupted):
        run(Checkpointer, f"{folder}/save", batches=8, **options)
    assert_same(run(Checkpointer, f"{folder}/save", seed=1, **options), expected)

    model, is_main = mlp(), torch.distributed.get_rank() == 0
    wrapped = Checkpointer(
        f"{folder}/ddp", {"model": torch.nn.parallel.DistributedDataParallel(model)}
    )
    assert (wrapped.save_checkpoint() is not None) == is_main
    if not is_main:  # A load on one rank alone must wait for no other.
        bare = mlp()
        Checkpointer(f"{folder}/ddp", {"model": bare}).recover_if_possible()
        assert_same(bare.state_dict(), model.state_dict())
    return "resumed"
