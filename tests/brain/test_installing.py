"""`install()`, and undoing it."""

import sys

import pytest
import speechbrain as sb
import torch
from speechbrain.inference.interfaces import Pretrained
from speechbrain.utils import checkpoints, parameter_transfer
from speechbrain.utils.checkpoints import Checkpointer as ImportedEarlier

import lowmem_ckpt
from tests.support import assert_same, flip_bit, mlp, record_start, save

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

FUNCTIONS = [
    "average_checkpoints",
    "mark_as_loader",
    "mark_as_transfer",
    "torch_parameter_transfer",
    "torch_recovery",
    "torch_save",
]


def everything():
    modules = (sb, sb.core, checkpoints, parameter_transfer, sys.modules[__name__])
    classes = (checkpoints.Checkpointer, parameter_transfer.Pretrainer, sb.Brain)
    return [
        *(dict(vars(owner)) for owner in (*modules, *classes)),
        dict(checkpoints.DEFAULT_LOAD_HOOKS),
        dict(checkpoints.DEFAULT_SAVE_HOOKS),
        dict(checkpoints.DEFAULT_TRANSFER_HOOKS),
        [(f.__code__, f.__kwdefaults__) for f in map(vars(checkpoints).get, FUNCTIONS)],
    ]


def test_names_are_replaced_and_put_back():
    install, before = lowmem_ckpt.install, everything()
    with install():
        for name in ("Checkpointer", *FUNCTIONS):
            assert getattr(sb.utils.checkpoints, name) is getattr(lowmem_ckpt, name)
        assert ImportedEarlier is lowmem_ckpt.Checkpointer
        assert parameter_transfer.Pretrainer is lowmem_ckpt.Pretrainer
        assert sb.Brain is sb.core.Brain is lowmem_ckpt.Brain
        assert checkpoints.DEFAULT_LOAD_HOOKS[torch.nn.Module] is lowmem_ckpt.torch_recovery
    assert everything() == before


def test_installing_twice():
    plain = checkpoints.Checkpointer
    installation = lowmem_ckpt.install()
    try:
        with lowmem_ckpt.install():
            pass
        assert checkpoints.Checkpointer is lowmem_ckpt.Checkpointer
    finally:
        installation.undo()
    installation.undo()
    assert checkpoints.Checkpointer is plain


def test_local_names_subclasses_and_instances_from_before(tmp_path):
    from speechbrain.utils.checkpoints import Checkpointer, average_checkpoints, mark_as_loader

    class Mine(Checkpointer):
        def __init__(self, model):
            super().__init__(tmp_path, {"model": model})

    class Trainer(sb.Brain):
        pass

    saved, models = mlp(), [mlp() for _ in range(5)]
    checkpoint = save(tmp_path, model=saved)
    made = [Checkpointer(tmp_path, {"model": models[0]}), Mine(models[1])]
    with lowmem_ckpt.install():

        class Later(Checkpointer):
            pass

        made += [Mine(models[2]), Checkpointer(tmp_path, {"model": models[3]}, verify="first")]
        for checkpointer in (*made, Later(tmp_path, {"model": models[4]})):
            assert checkpointer.recover_if_possible(device="cuda:3") == checkpoint
        for model in models:
            assert_same(model.state_dict(), saved.state_dict())
        assert_same(average_checkpoints([checkpoint], "model", device="cpu"), saved.state_dict())
        assert mark_as_loader(lambda self, path, end_of_epoch, device: None)
        assert isinstance(Trainer(), lowmem_ckpt.Brain)
    assert Mine.__bases__ == (Checkpointer,) and not issubclass(Trainer, lowmem_ckpt.Brain)
    for checkpointer in (made[0], Checkpointer(tmp_path)):
        with pytest.raises(TypeError, match="device"):
            checkpointer.recover_if_possible(device="cpu")


def test_inference_models_are_streamed(tmp_path):
    (tmp_path / "hyperparams.yaml").write_text(
        "model: !new:torch.nn.Linear [4, 4]\n"
        "modules: {model: !ref <model>}\n"
        "pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer\n"
        "    loadables: {model: !ref <model>}\n"
    )
    saved, path = torch.nn.Linear(4, 4), tmp_path / "model.ckpt"
    torch.save(saved.state_dict(), path)
    with lowmem_ckpt.install():
        assert_same(Pretrained.from_hparams(tmp_path).mods.model.state_dict(), saved.state_dict())
        # Only the streaming path reads checksums.
        flip_bit(path, record_start(path, "data/0"))
        with pytest.raises(lowmem_ckpt.DamagedCheckpointError):
            Pretrained.from_hparams(tmp_path)
    Pretrained.from_hparams(tmp_path)
