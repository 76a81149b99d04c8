"""Calls that a hook or a signal handler makes while another call is under way."""

import os
import sys
import weakref

import pytest
import torch

import lowmem_ckpt
from lowmem_ckpt import Checkpointer
from tests.interrupts.lines import places_of
from tests.support import assert_same, load, mlp, run_python


def before_line(place, action, handler):
    """Run `handler` as a signal would, just before a line of `action`."""

    def trace(frame, event, _):
        if (frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno) == place[:3]:
            sys.settrace(None)
            frame.f_trace = None
            handler()
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize("call", ["save_checkpoint", "save_and_keep_only", "wait"])
def test_a_handler_that_saves_in_the_background_and_exits_keeps_its_checkpoint(tmp_path, call):
    model, exits = mlp(), 0

    def begin(folder):
        checkpointer = Checkpointer(folder, {"model": model}, background=True)
        checkpointer.save_checkpoint()
        return checkpointer

    def handler():
        checkpointer.save_checkpoint(name="preempted")
        sys.exit(0)

    places = places_of(getattr(begin(tmp_path / "first"), call))
    lines = {p[:3]: p for p in places if p.file.endswith(("checkpointer.py", "background.py"))}
    for number, place in enumerate(lines.values()):
        checkpointer = begin(folder := tmp_path / str(number))
        try:
            before_line(place, getattr(checkpointer, call), handler)
        except SystemExit:
            exits += 1
            checkpointer.wait()
            assert "CKPT+preempted" in os.listdir(folder), place
    checkpointer.wait()
    load(folder, model=(restored := mlp()))
    assert_same(restored.state_dict(), model.state_dict())
    assert exits > len(lines) / 2


def test_a_load_inside_a_loader_keeps_no_model_alive(tmp_path):
    checkpointer = Checkpointer(tmp_path, {"model": mlp()})
    weights, alive = [], []

    def loader(path):
        alive.append(sum(weight() is not None for weight in weights))
        lowmem_ckpt.torch_recovery(model := mlp(), path, end_of_epoch=True)
        weights.append(weakref.ref(model[0].weight))
        return model.state_dict()

    saved = [checkpointer.save_checkpoint() for _ in range(3)]
    lowmem_ckpt.average_checkpoints(saved, "model", parameter_loader=loader)
    assert alive == [0, 0, 0]


FINALIZER = """
import torch, lowmem_ckpt

class Trainer:
    def __init__(self):
        self.model, self.save = torch.nn.Linear(2, 2), lowmem_ckpt.torch_save
        self.save(self.model, "first.ckpt")

    def __del__(self):
        self.save(self.model, "last.ckpt")

trainer = Trainer()
"""


def test_a_save_while_the_interpreter_is_torn_down_does_not_hang(tmp_path):
    run_python("-c", FINALIZER, cwd=tmp_path)
    assert torch.load(tmp_path / "first.ckpt").keys() == {"weight", "bias"}
