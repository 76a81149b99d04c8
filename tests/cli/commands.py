"""Calls commands in this process, and makes each kind of checkpoint for them."""

import contextlib
import io
import json
import shutil
import warnings
from dataclasses import dataclass

import pytest
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import Checkpointer
from lowmem_ckpt.cli.main import main
from tests.support import flip_bit, mlp, snapshot, train

KINDS = {
    "plain": None,
    "torch": {},
    "safetensors": {"format": "safetensors"},
    "link": {"frozen": "link"},
    "skip": {"frozen": "skip"},
    "adapted": {"frozen": "skip", "format": "safetensors"},
}
LOSSES = (0.5, 0.1, 0.3, 0.4)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is no JSON")

        return json.loads(self.out, parse_constant=refuse)


def call(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            found = main(list(map(str, arguments)))
        except SystemExit as exit:
            found = exit.code
    outcome = Outcome(found, out.getvalue(), err.getvalue())
    assert found == status and "-X dev" not in outcome.err, outcome
    return outcome


def fails(*arguments, status=2):
    """Return the one line of an error."""
    outcome = call(*arguments, status=status)
    assert outcome.out == "" and outcome.err.count("\n") == 1, outcome
    return outcome.err


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class Run:
    """A recipe that has saved once for each loss."""

    def __init__(self, folder, kind="torch", losses=LOSSES):
        torch.manual_seed(0)
        self.folder = folder
        model = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(3))
        if kind == "adapted":
            adapters = pytest.importorskip("speechbrain.nnet.adapters")
            options = {"all_linear": True, "adapter_kwargs": {"rank": 2}}
            model = adapters.AdaptedModel(model, adapters.LoRA, **options)
        elif kind == "skip":
            model[0][0].requires_grad_(False)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=0.1)
        self.counter = EpochCounter(99)
        objects = {"counter": self.counter, "model": model, "optimizer": self.optimizer}
        if kind == "link":
            objects["encoder"] = mlp().requires_grad_(False)
        make = PlainCheckpointer if kind == "plain" else Checkpointer
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.saver = make(folder, objects, **(KINDS[kind] or {}))
        self.checkpointer = Checkpointer(folder, objects)
        self.saved, self.states = [], []
        for loss in losses:
            self.save({"loss": loss})

    def save(self, meta, **options):
        train(self.model, self.optimizer, steps=1, seed=next(self.counter))
        self.saved.append(
            self.saver.save_checkpoint({"epoch": self.counter.current, **meta}, **options)
        )
        self.states.append(snapshot(self.model))
        return self.saved[-1]

    def file(self, number, name="model"):
        return self.saved[number].paramfiles[name]

    def left(self):
        return [number for number, saved in enumerate(self.saved) if saved.path.exists()]

    def copy_to(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        return shutil.copytree(self.folder, folder)


def flip_weight(path, tensor):
    """Flip a bit in the data of a tensor, in a file of any format."""
    path.chmod(0o644)
    flip_bit(path, path.read_bytes().index(tensor.numpy().tobytes()))


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def last_weight(state):
    return [tensor for tensor in state.values() if tensor.dim() == 2][-1]
