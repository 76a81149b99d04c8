"""Checkpoints that releases have written stay loadable. Never change the files in `formats/`."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from speechbrain.lobes.models.transformer.Transformer import TransformerDecoderLayer
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from lowmem_ckpt import Checkpointer
from tests.support import assert_same


def copy_of(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / "formats" / name, tmp_path / name)


def recoverables(model):
    return {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "scheduler": NewBobScheduler(1.0),
        "counter": EpochCounter(9),
    }


def test_format_version_1(tmp_path, caplog):
    live = recoverables(torch.nn.Linear(3, 2))
    checkpoint = Checkpointer(copy_of("version_1", tmp_path), live).recover_if_possible()
    assert checkpoint.meta == {"unixtime": 1.0, "end-of-epoch": True, "loss": 0.25}
    assert live["model"].weight.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert live["model"].bias.tolist() == [6, 7]
    state = live["optimizer"].state[live["model"].bias]
    assert {key: value.tolist() for key, value in state.items()} == {
        "step": 1,
        "exp_avg": [0.5, 0.5],
        "exp_avg_sq": [0.25, 0.25],
    }
    assert (live["scheduler"].hyperparam_value, live["counter"].current) == (0.125, 3)
    assert "edited" not in caplog.text

    # The manifest is understood, not just tolerated.
    checkpoint.paramfiles["counter"].write_text("4")
    Checkpointer(checkpoint.path.parent, live).recover_if_possible()
    assert "counter.ckpt was edited" in caplog.text


def test_speechbrain_0_5(tmp_path):
    """Written by 0.5.16 on torch 1.13, with a tensor in its meta and keys of the old spelling."""
    folder, states = copy_of("speechbrain_0_5", tmp_path), []
    (checkpoint,) = Checkpointer(folder).list_checkpoints()
    assert checkpoint.meta["accuracy"] == torch.tensor(1 - checkpoint.meta["loss"]).item()
    for kind in (Checkpointer, PlainCheckpointer):
        layers = torch.nn.Linear(16, 8), TransformerDecoderLayer(16, 2, 8), torch.nn.Linear(8, 2)
        live = recoverables(torch.nn.ModuleList(layers))
        kind(folder, live).load_checkpoint(checkpoint)
        states.append([live["model"].state_dict(), live["optimizer"].state_dict()])
        assert live["counter"].current == 2 and live["optimizer"].state
    assert_same(*states)


class Noisy(lowmem_ckpt.Brain):
    """It notes each batch that it gets, with a number from each generator."""

    def compute_forward(self, batch, stage):
        self.hparams.seen.append(
            [batch.item(), torch.rand(()).item(), random.random(), np.random.rand()]
        )
        return self.modules.model(batch.view(1, 1))

    def compute_objectives(self, predictions, batch, stage):
        return predictions.sum()


def fit(folder, seed):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)
    live, seen = {"model": torch.nn.Linear(1, 1), "counter": EpochCounter(1)}, []
    options = {"device": "cpu", "noprogressbar": True, "ckpt_interval_steps": 3}
    checkpointer = Checkpointer(folder, live)
    brain = Noisy({"model": live["model"]}, torch.optim.Adam, {"seen": seen}, options, checkpointer)
    loading = {"batch_size": 1, "shuffle": True}
    brain.fit(live["counter"], [*torch.arange(5.0)], train_loader_kwargs=loading)
    return seen


def test_the_record_of_a_brain(tmp_path):
    """Saved after the third batch of `fit(folder, seed=0)`."""
    assert fit(copy_of("brain_record_1", tmp_path), seed=1) == fit(tmp_path / "anew", seed=0)[3:]


def version_2_objects():
    """Tied weights for safetensors, a layer to leave out, and buffers beside adapters."""
    tied = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    base = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, affine=False))
    for parameter in base.parameters():
        parameter.data.fill_(0.5)
    adapters = pytest.importorskip("speechbrain.nnet.adapters")
    adapted = adapters.AdaptedModel(
        base, adapters.LoRA, target_layers=["0"], adapter_kwargs={"rank": 1}
    )
    return {**recoverables(tied), "adapted": adapted}


def test_format_version_2(tmp_path, caplog):
    """With `format="safetensors"`: one checkpoint of `frozen="skip"`, and one of `"link"`."""
    folder = copy_of("version_2", tmp_path)
    for name in ("skip", "link"):
        live = version_2_objects()
        checkpointer = Checkpointer(folder, live, verify="first")
        checkpointer.recover_if_possible(ckpt_predicate=lambda c: c.meta["frozen"] == name)  # noqa: B023
        assert live["model"][1].weight.tolist() == [[0, 1], [2, 3]]
        state = live["optimizer"].state[live["model"][1].bias]
        assert (state["step"].item(), state["exp_avg"].tolist()) == (1, [0.5, 0.5])
        assert live["optimizer"].param_groups[0]["betas"] == (0.5, 0.75)
        assert (live["scheduler"].hyperparam_value, live["counter"].current) == (0.125, 3)
        adapted = live["adapted"].adapted_model
        assert adapted[0].adapter_up_proj.weight.tolist() == [[7], [7]]
        assert adapted[1].running_mean.tolist() == ([8, 8] if name == "skip" else [0, 0])
    assert "edited" not in caplog.text

    # The fingerprints are understood, not just tolerated.
    adapted[0].pretrained_module.bias.data += 1
    with pytest.raises(lowmem_ckpt.CheckpointMismatchError, match="bias has other values"):
        checkpointer.recover_if_possible(ckpt_predicate=lambda c: c.meta["frozen"] == "skip")
