"""The `device` argument of SpeechBrain 0.5."""

import functools
import inspect
import warnings

import pytest
import torch
from speechbrain.utils import checkpoints as plain
from speechbrain.utils.distributed import run_on_main

import lowmem_ckpt
from lowmem_ckpt import (
    Checkpointer,
    Pretrainer,
    average_checkpoints,
    torch_parameter_transfer,
    torch_recovery,
)
from tests.support import assert_same, mlp, save_own

ABSENT = "cuda:3"


class Case:
    def __init__(self, folder):
        self.saved, self.model = mlp(), mlp()
        self.checkpoint = save_own(folder, model=self.saved)
        self.path = self.checkpoint.paramfiles["model"]
        self.checkpointer = Checkpointer(folder, {"model": self.model})
        self.pretrainer = Pretrainer(self.checkpoint.path, {"model": self.model})

    def average(self, *args, **kwargs):
        self.model.load_state_dict(average_checkpoints([self.checkpoint], "model", *args, **kwargs))


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def recorded(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return caught


OLD_CALLS = [
    lambda c: c.checkpointer.recover_if_possible(device=ABSENT),
    lambda c: c.checkpointer.recover_if_possible(None, None, None, None, ABSENT),
    lambda c: c.checkpointer.recover_if_possible(device=None),
    lambda c: c.checkpointer.load_checkpoint(c.checkpoint, device=torch.device(ABSENT)),
    lambda c: c.checkpointer.load_checkpoint(c.checkpoint, ABSENT),
    lambda c: c.pretrainer.load_collected(device=ABSENT),
    lambda c: c.pretrainer.load_collected(ABSENT),
    lambda c: run_on_main(c.pretrainer.load_collected, kwargs={"device": ABSENT}),
    lambda c: torch_recovery(c.model, c.path, True, device=ABSENT),
    lambda c: torch_recovery(c.model, c.path, True, ABSENT),
    lambda c: torch_parameter_transfer(c.model, c.path, device=ABSENT),
    lambda c: torch_parameter_transfer(c.model, c.path, ABSENT),
]


@pytest.mark.parametrize("call", OLD_CALLS, ids=lambda call: call.__code__.co_firstlineno)
def test_an_old_call_loads_and_warns_once_at_its_own_line(case, call):
    (warning,) = recorded(lambda: call(case))
    assert (warning.filename, warning.lineno) == (__file__, call.__code__.co_firstlineno)
    assert warning.category is FutureWarning and "Delete the `device`" in str(warning.message)
    assert_same(case.model.state_dict(), case.saved.state_dict())
    assert not recorded(lambda: call(case))


def test_averaging_takes_it_too(case):
    (warning,) = recorded(lambda: case.average(torch.load, plain.average_state_dicts, ABSENT))
    assert warning.filename == __file__
    assert_same(case.model.state_dict(), case.saved.state_dict())


def test_current_code_gets_no_warning(case):
    def current():
        case.checkpointer.recover_if_possible()
        case.checkpointer.load_checkpoint(case.checkpoint)
        case.pretrainer.load_collected()
        torch_recovery(case.model, case.path, True)
        torch_parameter_transfer(case.model, case.path)
        case.average()
        lowmem_ckpt.mark_as_loader(lambda self, path, end_of_epoch, device=None: None)
        lowmem_ckpt.mark_as_transfer(lambda self, path, **kwargs: None)

    assert not recorded(current)


def test_as_an_error_it_is_raised_every_time_before_anything_loads(case):
    for _ in range(2):
        with warnings.catch_warnings(), pytest.raises(FutureWarning):
            warnings.simplefilter("error")
            case.checkpointer.recover_if_possible(device="cpu")
    assert not torch.equal(case.model[0].weight, case.saved[0].weight)


def old_class():
    @lowmem_ckpt.register_checkpoint_hooks
    class Counts:
        counts = torch.zeros(2)

        @lowmem_ckpt.mark_as_saver
        def save(self, path):
            torch.save(self.counts, path)

        @lowmem_ckpt.mark_as_loader
        def load(self, path, end_of_epoch, where):
            self.counts = torch.load(path, map_location=where)

        @lowmem_ckpt.mark_as_transfer
        def transfer(self, path, *, device):
            self.load(path, False, device)
            self.counts += 10

    return Counts


def test_old_hooks_can_be_defined_and_called(tmp_path):
    lines, first = inspect.getsourcelines(old_class)
    marks = [first + n for n, line in enumerate(lines) if "_loader" in line or "_transfer" in line]
    assert [(w.filename, w.lineno) for w in recorded(old_class)] == [(__file__, n) for n in marks]
    kind = old_class()
    saved = kind()
    saved.counts = torch.tensor([1.0, 2.0])
    checkpoint = save_own(tmp_path, counts=saved)
    for checkpointer in (Checkpointer, plain.Checkpointer):
        checkpointer(tmp_path, {"counts": (loaded := kind())}).recover_if_possible()
        assert loaded.counts.tolist() == [1, 2]
    with pytest.warns(FutureWarning):
        Pretrainer(checkpoint.path, {"counts": loaded}).load_collected(ABSENT)
    assert loaded.counts.tolist() == [11, 12]


def test_old_custom_hooks(case):
    def load(obj, path, end_of_epoch, device):
        obj.load_state_dict(torch.load(path, map_location=device))

    def transfer(scale, obj, path, device):
        obj[0].bias.data.copy_(scale * torch.load(path, map_location=device)["0.bias"])

    case.checkpointer.custom_load_hooks["model"] = load
    (warning,) = recorded(case.checkpointer.recover_if_possible)
    assert warning.lineno == load.__code__.co_firstlineno
    assert_same(case.model.state_dict(), case.saved.state_dict())
    case.pretrainer.add_custom_hooks({"model": functools.partial(transfer, 2)})
    (warning,) = recorded(case.pretrainer.load_collected)
    assert warning.lineno == transfer.__code__.co_firstlineno
    assert torch.equal(case.model[0].bias, 2 * case.saved[0].bias)


@pytest.mark.parametrize(
    ("mark", "hook"),
    [
        ("mark_as_loader", lambda self, path: None),
        ("mark_as_loader", lambda self, path, end_of_epoch, device, more: None),
        ("mark_as_transfer", lambda self, path, end_of_epoch: None),
    ],
)
def test_other_signatures_are_still_refused(mark, hook):
    with pytest.raises(TypeError, match="signature"):
        getattr(lowmem_ckpt, mark)(hook)
