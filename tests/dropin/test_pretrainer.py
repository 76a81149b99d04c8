"""`Pretrainer` and `torch_parameter_transfer`, beside SpeechBrain's."""

import copy
import inspect
import logging
from collections import OrderedDict

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.dataio.encoder import CategoricalEncoder
from speechbrain.processing.features import InputNormalization
from speechbrain.utils import checkpoints, parameter_transfer
from speechbrain.utils.epoch_loop import EpochCounter
from torch import nn

from lowmem_ckpt import (
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
    Pretrainer,
    torch_parameter_transfer,
)
from tests.support import assert_same, flip_bit, record_start, save, snapshot, trained


def net(classes=3, **more):
    layers = {"body": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "head": nn.Linear(8, classes)}
    return nn.Sequential(OrderedDict(layers, **more))


class Hooked(nn.Sequential):
    def _load_from_state_dict(self, state_dict, prefix, *args):
        for key in [key for key in state_dict if key.startswith("old_")]:
            state_dict[key.removeprefix("old_")] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


class Overriding(nn.Sequential):
    def load_state_dict(self, state_dict, strict=True):
        super().load_state_dict(state_dict, strict=strict)


def as_kind(kind, module):
    return kind(OrderedDict(module.named_children()))


@pytest.fixture
def saved():
    return net()


@pytest.fixture
def path(tmp_path, saved):
    torch.save(saved.state_dict(), tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


def test_speechbrains_interface_is_kept():
    assert issubclass(Pretrainer, parameter_transfer.Pretrainer)
    for name in ("__init__", "collect_files", "load_collected"):
        ours, theirs = (
            list(inspect.signature(getattr(kind, name)).parameters.values())
            for kind in (Pretrainer, parameter_transfer.Pretrainer)
        )
        assert [(p.name, p.default) for p in ours[: len(theirs)]] == [
            (p.name, p.default) for p in theirs
        ]


def test_every_kind_of_loadable_ends_as_with_speechbrain(tmp_path):
    model, optimizer = trained()
    normalizer, counter, labels = InputNormalization(), EpochCounter(9), CategoricalEncoder()
    normalizer(torch.randn(2, 5, 3), torch.ones(2))
    next(counter)
    labels.update_from_iterable("abc")
    old = {"model": model, "optimizer": optimizer, "norm": normalizer}
    old |= {"counter": counter, "labels": labels}
    folder = save(tmp_path / "save", **old).path
    results = []
    for number, kind in enumerate((Pretrainer, parameter_transfer.Pretrainer)):
        model, optimizer = trained(seed=1)
        seen = []
        new = {"model": model, "optimizer": optimizer, "norm": InputNormalization(), "off": net()}
        new |= {"counter": EpochCounter(9), "labels": CategoricalEncoder(), "custom": seen}
        pretrainer = kind(
            tmp_path / str(number),
            new,
            paths={"custom": str(folder / "counter.ckpt")},
            custom_hooks={"custom": lambda obj, path: obj.append(type(path))},
            conditions={"off": lambda: False},
        )
        pretrainer.collect_files(str(folder))
        assert pretrainer.load_collected() is None
        state = [model.state_dict(), optimizer.state_dict(), new["norm"].glob_mean]
        results.append([*state, new["counter"].current, new["labels"].lab2ind, seen])
    assert_same(*results)
    assert_same(results[0][0], old["model"].state_dict())


@pytest.mark.parametrize("kind", [nn.Sequential, Hooked])
def test_a_partial_match_is_loaded_in_place_and_reported(tmp_path, caplog, kind):
    torch.save(net(spare=nn.Linear(1, 1, bias=False)).state_dict(), path := tmp_path / "a.pt")
    model = as_kind(kind, net(new=nn.Linear(3, 3)))
    expected, weight = copy.deepcopy(model), model.body.weight
    checkpoints.torch_parameter_transfer(expected, path)
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "lowmem_ckpt"):
        torch_parameter_transfer(model, path)
    assert_same(model.state_dict(), expected.state_dict())
    assert model.body.weight is weight
    assert "9 loaded, 0 skipped, 2 left untouched, 1 unused" in caplog.text
    assert "loaded: body.weight, body.bias" in caplog.text
    warned = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert [message.rpartition(": ")[2] for message in warned] == [
        "new.weight, new.bias",
        "spare.weight",
    ]


@pytest.mark.parametrize("kind", [nn.Sequential, Hooked, Overriding])
def test_another_shape_is_an_error_that_changes_nothing(path, kind):
    model = as_kind(kind, net(classes=5))
    before = snapshot(model)
    with pytest.raises(CheckpointMismatchError, match=r"(?s)head\.weight.*skip="):
        torch_parameter_transfer(model, path)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("kind", [nn.Sequential, Hooked, Overriding])
@pytest.mark.parametrize("skip", ["head", "head.", "head.*", ["head.weight", "h*.bias"]])
def test_skip_leaves_a_new_layer_alone(path, saved, caplog, kind, skip):
    model = as_kind(kind, net(classes=5))
    head = snapshot(model.head)
    with caplog.at_level(logging.INFO):
        torch_parameter_transfer(model, path, skip=skip)
    assert_same(model.body.state_dict(), saved.body.state_dict())
    assert_same(model.head.state_dict(), head)
    assert "skipped as asked: head.weight, head.bias" in caplog.text
    assert "WARNING" not in caplog.text


def test_skip_in_yaml_and_in_the_call(path, saved):
    hparams = load_hyperpyyaml(f"""
        pretrainer: !new:lowmem_ckpt.Pretrainer
            paths: {{a: {path}, b: {path}}}
            skip:
                a: [head]
    """)
    a, b = net(classes=5), net()
    hparams["pretrainer"].add_loadables({"a": a, "b": b})
    hparams["pretrainer"].collect_files()
    hparams["pretrainer"].load_collected(skip="body.bias")
    assert torch.equal(b.head.weight, saved.head.weight)
    for model in (a, b):
        assert torch.equal(model.body.weight, saved.body.weight)
        assert not torch.equal(model.body.bias, saved.body.bias)


def test_bad_uses_of_skip(path):
    with pytest.warns(UserWarning, match="haed"):
        torch_parameter_transfer(net(), path, skip=["head", "haed"])
    with pytest.raises(TypeError, match="quote"):
        Pretrainer(skip=[2])
    with pytest.raises(ValueError, match="modle"):
        Pretrainer(path.parent, {"model": net()}, skip={"modle": "head"}).load_collected()
    hooked = Pretrainer(path.parent, {"model": net()}, custom_hooks={"model": print})
    with pytest.raises(ValueError, match="hook of its own"):
        hooked.load_collected(skip={"model": "head"})


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize("kind", [nn.Sequential, Hooked])
@pytest.mark.parametrize(
    ("in_file", "in_model", "advice"),
    [
        ("asr.encoder.", "", 'without the prefix "asr.encoder."'),
        ("", "enc", 'with the prefix "enc."'),
        ("model.", "enc", 'with the prefix "enc." in place of "model."'),
    ],
)
def test_no_match_suggests_the_prefix(path, saved, kind, in_file, in_model, advice):
    torch.save(prefixed(in_file, saved.state_dict()), path)
    inner = as_kind(kind, net())
    model = nn.ModuleDict({in_model: inner}) if in_model else inner
    with pytest.raises(CheckpointMismatchError, match="no key matches") as raised:
        torch_parameter_transfer(model, path)
    assert advice in str(raised.value)
    target = str(raised.value).partition("Load into ")[2].splitlines()[0].removesuffix(".")
    code = target.replace("the model", "model").replace(f"the submodule `{in_model}`", "inner")
    torch_parameter_transfer(eval(code), path)
    assert_same(inner.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda state: {"epoch": 3, "state_dict": state}, 'under "state_dict"'),
        (lambda state: {"other": torch.ones(1)}, "No prefix"),
        (lambda state: {}, "no key matches"),
        (lambda state: torch.ones(1), "no state dict"),
    ],
)
def test_files_of_something_else(path, saved, content, message):
    torch.save(content(saved.state_dict()), path)
    with pytest.raises(CheckpointMismatchError, match=message):
        torch_parameter_transfer(net(), path)


@pytest.mark.parametrize(("prefix", "kind"), [("module.", nn.Sequential), ("old_", Hooked)])
def test_wrappers_and_hooks_rename_keys(path, saved, prefix, kind):
    torch.save(prefixed(prefix, saved.state_dict()), path)
    torch_parameter_transfer(model := as_kind(kind, net()), path)
    assert_same(model.state_dict(), saved.state_dict())


def test_an_override_that_returns_nothing_cannot_hide_that_nothing_matches(path, saved):
    class Renaming(nn.Sequential):
        def load_state_dict(self, state_dict, strict=True):
            super().load_state_dict({k[2:]: v for k, v in state_dict.items()}, strict=strict)

    torch.save({f"x.{key}": value for key, value in saved.state_dict().items()}, path)
    with pytest.raises(CheckpointMismatchError, match="no key matches"):
        torch_parameter_transfer(as_kind(Overriding, net()), path)
    torch_parameter_transfer(model := as_kind(Renaming, net()), path)
    assert_same(model.state_dict(), saved.state_dict())


def test_keys_that_are_both_nested_and_prefixed(path, saved):
    torch.save({"state_dict": nn.ModuleDict({"model": saved}).state_dict()}, path)
    with pytest.raises(CheckpointMismatchError, match=r'under "state_dict".*prefix "model\."'):
        torch_parameter_transfer(net(), path)


def test_a_subclass_can_choose_other_files(path, saved):
    class Redirecting(Pretrainer):
        def _call_load_hooks(self, paramfiles):
            super()._call_load_hooks({**paramfiles, "other": path})

    Redirecting(path.parent, {"other": (model := net(classes=5))}).load_collected(skip="head")
    assert_same(model.body.state_dict(), saved.body.state_dict())


def test_all_files_are_checked_before_any_is_loaded(path):
    first = net()
    before = snapshot(first)
    paths = {"first": str(path), "second": str(path)}
    pretrainer = Pretrainer(None, {"first": first, "second": net(classes=5)}, paths)
    pretrainer.collect_files()
    with pytest.raises(CheckpointMismatchError, match=r'(?s)"second".*Nothing was changed'):
        pretrainer.load_collected()
    assert_same(first.state_dict(), before)


def test_damage_is_found(path):
    flip_bit(path, record_start(path, "data/0"))
    model = net()
    before = snapshot(model)
    with pytest.raises(DamagedCheckpointError, match=r"body\.weight"):
        Pretrainer(path.parent, {"model": model}, verify="first").load_collected()
    assert_same(model.state_dict(), before)


def test_what_cannot_be_loaded(path):
    with pytest.raises(ValueError, match="collect_files"):
        Pretrainer(loadables={"model": net()}).load_collected()
    with pytest.raises(CheckpointError, match='how to load "model"'):
        Pretrainer(path.parent, {"model": object()}).load_collected()
    with pytest.raises(FileNotFoundError, match=r"other\.ckpt"):
        Pretrainer(path.parent, {"other": net()}).load_collected()


def test_a_module_whose_own_loader_takes_a_list(tmp_path):
    class Listed(torch.nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state[0], strict)

    saved, model = Listed(2, 2), Listed(2, 2)
    torch.save([saved.state_dict(), {"step": 1}], tmp_path / "model.ckpt")
    torch_parameter_transfer(model, tmp_path / "model.ckpt")
    assert_same(model.state_dict(), saved.state_dict())
