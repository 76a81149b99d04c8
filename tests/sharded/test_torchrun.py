"""Under torchrun, where two agents stand in for two nodes."""

import os
import shutil

import pytest
import torch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import Brain, Checkpointer
from tests.sharded.agents import on_nodes, own_disk
from tests.sharded.models import WORDS, Net, build, full, train
from tests.sharded.ranks import on_main
from tests.support import assert_same
from tests.torch_versions import needs_shards

NEXT_STEPS = range(2, 5)


def save(root):
    state = build()
    train(state)
    Checkpointer(root, state).save_checkpoint()
    return full(state), train(state, NEXT_STEPS)


def resume(root):
    state = build(seed=1)
    Checkpointer(root, state).recover_if_possible()
    return full(state), train(state, NEXT_STEPS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    return root, *on_nodes([1, 1], save, root)[0]


@pytest.mark.parametrize("workers", [[1], [2, 1], [2, 2]], ids=str)
@needs_shards
def test_saved_on_two_ranks_and_resumed_on_others(saved, workers):
    root, expected, expected_losses = saved
    for state, losses in on_nodes(workers, resume, root):
        assert_same(state, expected)
        # Gradients are averaged over another number of ranks, which rounds differently.
        assert losses[0] == expected_losses[0]
        assert losses == pytest.approx(expected_losses, rel=1e-6)


class WordBrain(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch.words.data)

    def compute_objectives(self, logits, batch, stage):
        return torch.nn.functional.cross_entropy(logits.mT, batch.words.data.roll(1, 1))

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams.note_epoch(epoch)
        self.checkpointer.save_and_keep_only(name=str(epoch), num_to_keep=2)


def fit(folder, epochs):
    """Return the epochs that were trained, and the final state."""
    model, counter, trained = Net(), EpochCounter(epochs), []
    data = {str(i): {"words": words} for i, words in enumerate(torch.randint(WORDS, (12, 5)))}
    checkpointer = Checkpointer(folder, {"model": model, "counter": counter})
    options = {"device": "cpu", "distributed_backend": "gloo", "noprogressbar": True}
    options["find_unused_parameters"] = True  # Otherwise DDP rounds differently after each start.
    brain = WordBrain(
        {"model": model}, torch.optim.AdamW, {"note_epoch": trained.append}, options, checkpointer
    )
    brain.fit(
        counter, DynamicItemDataset(data, [], ["words"]), train_loader_kwargs={"batch_size": 2}
    )
    return trained, full({"model": model, "optimizer": brain.optimizer})


def disagree_on_the_newest(root):
    _, expected = fit(own_disk(root / "uninterrupted"), 3)
    for node in (0, 1):
        folder = own_disk(root / f"lost-on-{node}")
        fit(folder, 2)
        on_main(lambda: shutil.rmtree(folder.with_name(f"node-{node}") / "CKPT+2"))  # noqa: B023
        with pytest.warns(UserWarning, match=r"CKPT\+2.*CKPT\+1"):
            trained, state = fit(folder, 3)
        assert trained == [2, 3]
        assert_same(state, expected)
        assert sorted(os.listdir(folder)) == ["CKPT+2", "CKPT+3"]


def test_a_brain_resumes_from_the_newest_checkpoint_that_all_nodes_have(tmp_path):
    on_nodes([1, 2], disagree_on_the_newest, tmp_path)
