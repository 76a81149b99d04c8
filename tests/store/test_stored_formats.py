"""Checkpoints that releases have written stay loadable. Never change the files in `formats/`."""

import shutil
from pathlib import Path

import torch
from speechbrain.lobes.models.transformer.Transformer import TransformerDecoderLayer
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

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
