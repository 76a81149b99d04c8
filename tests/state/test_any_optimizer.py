"""Optimizers that are not torch's. `make optimizer-sweep` tries all that these sample."""

import pytest
import torch
from torch import optim

from lowmem_ckpt import Checkpointer, DamagedCheckpointError
from tests.state import optimizer_sweep as sweep
from tests.support import (
    assert_same,
    flip_bit,
    load,
    load_plainly,
    mlp,
    record_start,
    save,
    save_own,
    train,
    trained,
)
from tests.torch_versions import trusting

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")

SAMPLE = [
    *(("pytorch_optimizer", name) for name in ("AdaFactor", "Lookahead", "SCION", "SOAP")),
    ("schedulefree", "AdamWScheduleFree"),
    ("prodigyopt", "Prodigy"),
]


def optimizers(library):
    pytest.importorskip(library)
    return sweep.optimizers(library)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("library", "name"), SAMPLE)
def test_training_goes_on_bit_for_bit(tmp_path, library, name, dtype):
    assert sweep.compare(optimizers(library)[name], tmp_path, dtype) == [sweep.EXACT] * 2


def test_strides_survive_a_format_without_them(tmp_path):
    soap = optimizers("pytorch_optimizer")["SOAP"]
    assert sweep.compare(soap, tmp_path, torch.float32, format="safetensors") == [sweep.EXACT] * 2


def test_a_wrapper_without_groups_loads_as_in_speechbrain(tmp_path):
    wrapper = optimizers("pytorch_optimizer")["SafeFP16Optimizer"]
    assert set(sweep.compare(wrapper, tmp_path, torch.float32)) <= {sweep.EXACT, sweep.SAME}


class Mixed(optim.Optimizer):
    """Keeps fp32 copies, transposed in memory, and a mask. torch's loader would cast both."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            master = state.setdefault("master", p.detach().float().t().contiguous().t().clone())
            state["mask"] = p.grad > 0
            p.data.copy_(master.sub_(0.01 * p.grad.float()))


class Forwarding(Mixed):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


class Narrowing(Mixed):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["master"] = state["master"].bfloat16()


def made(kind, dtype, steps):
    model = mlp().to(dtype)
    optimizer = kind(model.parameters())
    train(model, optimizer, steps)
    return optimizer


def strides(optimizer):
    return [state["master"].stride() for state in optimizer.state.values()]


@pytest.mark.parametrize("file_format", ["torch", "safetensors"])
@pytest.mark.parametrize("steps", [0, 1], ids=["fresh", "live"])
@pytest.mark.parametrize("kind", [Mixed, Forwarding])
def test_state_stays_as_the_optimizer_made_it(tmp_path, kind, steps, file_format):
    saved, optimizer = made(kind, torch.bfloat16, 2), made(kind, torch.bfloat16, steps)
    Checkpointer(tmp_path, {"optimizer": saved}, format=file_format).save_checkpoint()
    for state in optimizer.state.values():
        state["master"] = state["master"].contiguous()
    addresses = [state["master"].data_ptr() for state in optimizer.state.values()]
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())
    assert strides(optimizer) == strides(saved)
    assert addresses == [s["master"].data_ptr() for s in optimizer.state.values()][: len(addresses)]


@pytest.mark.parametrize("kind", [Mixed, Forwarding])
def test_state_follows_parameters_that_were_cast_since(tmp_path, kind):
    save_own(tmp_path, optimizer=made(kind, torch.float32, 2))
    optimizer, expected = (made(kind, torch.bfloat16, 0) for _ in range(2))
    load(tmp_path, optimizer=optimizer)
    load_plainly(tmp_path, optimizer=expected)
    assert_same(optimizer.state_dict(), expected.state_dict())


@pytest.mark.parametrize("saver", [save, save_own])
@pytest.mark.parametrize("steps", [0, 1], ids=["fresh", "live"])
def test_a_loader_has_the_last_word_on_dtypes(tmp_path, saver, steps):
    saver(tmp_path, optimizer=made(Narrowing, torch.float32, 2))
    optimizer = made(Narrowing, torch.float32, steps)
    load(tmp_path, optimizer=optimizer)
    assert {state["master"].dtype for state in optimizer.state.values()} == {torch.bfloat16}


def test_live_state_inside_a_wrapper_is_overwritten_in_place(tmp_path):
    def wrapped(parameters):
        return pytest.importorskip("pytorch_optimizer").Lookahead(optim.AdamW(parameters))

    (_, saved), (_, optimizer) = trained(wrapped), trained(wrapped, seed=1)
    save_own(tmp_path, optimizer=saved)
    before = [state["exp_avg"] for state in optimizer.optimizer.state.values()]
    load(tmp_path, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved.state_dict())
    after = [state["exp_avg"] for state in optimizer.optimizer.state.values()]
    assert list(map(id, after)) == list(map(id, before))


@pytest.mark.parametrize("saver", [save, save_own])
def test_betas_from_omegaconf(tmp_path, saver):
    config = pytest.importorskip("omegaconf").OmegaConf.create(
        {"decay": 0.8, "adam": {"betas": ["${decay}", 0.95]}}
    )
    (saved_model, saved), (model, optimizer) = trained(), trained(seed=1)
    saved.param_groups[0]["betas"] = config.adam.betas
    path = saver(tmp_path, model=saved_model, optimizer=saved).paramfiles["optimizer"]
    with sweep.allowing_classes_of(path):
        load(tmp_path, model=model, optimizer=optimizer)
        assert list(optimizer.param_groups[0]["betas"]) == [0.8, 0.95]
        train(saved_model, saved)
        train(model, optimizer)
        assert_same(model.state_dict(), saved_model.state_dict())
        flip_bit(path, record_start(path, "data/1"))
        with pytest.raises(DamagedCheckpointError, match=r"state\.0\.exp_avg"):
            load(tmp_path, optimizer=optimizer)


class Member:
    def __init__(self, family):
        self.family = family


def test_many_objects_that_refer_to_their_list(tmp_path):
    (_, saved), (_, optimizer) = trained(), trained()
    family = saved.param_groups[0]["family"] = []
    family += [Member(family) for _ in range(200)]
    save(tmp_path, optimizer=saved)
    with trusting(Member):
        load(tmp_path, optimizer=optimizer)
    loaded = optimizer.param_groups[0]["family"]
    assert [member.family is loaded for member in loaded] == [True] * 200
