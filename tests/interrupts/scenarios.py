"""Calls to interrupt. Each can `reset` its world, `act`, and `check` what an interrupt has left."""

import contextlib
import functools
import os
import shutil

import torch
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils.epoch_loop import EpochCounter
from torch import nn, optim

import lowmem_ckpt
from tests.support import assert_same, snapshot

UNCHANGED = "Nothing was changed."


class Keeper(nn.Linear):
    """Its loader reads one handle and keeps another."""

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.kept = state_dict[prefix + "weight"]
        state_dict[prefix + "bias"] = state_dict[prefix + "bias"] * 1
        super()._load_from_state_dict(state_dict, prefix, *args)


class Overriding(optim.AdamW):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


class Wrapper(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.AdamW(parameters)
        self.param_groups, self.step = self.inner.param_groups, self.inner.step

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["inner"])


def with_hooks(parameters):
    optimizer = optim.AdamW(parameters)
    optimizer.register_load_state_dict_pre_hook(lambda *_: None)
    optimizer.register_load_state_dict_post_hook(lambda *_: None)
    return optimizer


class Terminal:
    """Makes the progress bar start its thread."""

    def __init__(self, stream):
        self.write, self.flush, self.isatty = stream.write, stream.flush, lambda: True


def equal(actual, expected):
    with contextlib.suppress(AssertionError):
        assert_same(actual, expected)
        return True
    return False


class Scenario:
    optimizer_kind, has_hooks, is_fresh = optim.AdamW, False, False
    # The name of threads that an earlier call has started, and that may go on.
    spared = None

    def __init__(self, folder, device="cpu", width=8, buffer_size=128, **settings):
        self.folder, self.device, self.width = folder, device, width
        names = {"format", "background", "frozen"} & set(settings)
        self.options = {"buffer_size": buffer_size, **{n: settings.pop(n) for n in names}}
        vars(self).update(settings)
        self.prepare()

    def build(self, seed, steps=1):
        torch.manual_seed(seed)
        model = nn.Sequential((Keeper if self.has_hooks else nn.Linear)(self.width, self.width))
        model.to(self.device)
        objects = {"model": model, "optimizer": self.optimizer_kind(model.parameters())}
        if self.has_hooks:
            model.register_load_state_dict_post_hook(lambda *_: None)
            objects |= {"counter": EpochCounter(9), "scheduler": NewBobScheduler(0.1)}
        for _ in range(steps):
            for parameter in model.parameters():
                parameter.grad = torch.randn(parameter.shape).to(self.device)
            objects["optimizer"].step()
        return objects

    def states(self, objects=None):
        return {name: snapshot((objects or self.objects)[name]) for name in ("model", "optimizer")}

    def hooks(self):
        owners = [*self.objects["model"].modules(), self.objects["optimizer"]]
        return [len(v) for o in owners for k, v in vars(o).items() if k.endswith("_hooks")]

    def finish(self):
        """End what an uninterrupted `act` has left running."""


class Load(Scenario):
    def prepare(self):
        saved = self.build(seed=1)
        self.expected = self.states(saved)
        self.checkpoint = lowmem_ckpt.Checkpointer(self.folder, saved, **self.options)
        self.checkpoint = self.checkpoint.save_checkpoint()

    def reset(self):
        self.objects = self.build(seed=2, steps=0 if self.is_fresh else 2)
        self.before, self.hooks_before = self.states(), self.hooks()
        self.checkpointer = lowmem_ckpt.Checkpointer(self.folder, self.objects, **self.options)
        self.act = self.checkpointer.recover_if_possible

    def check(self, log):
        now = self.states()
        assert self.hooks() == self.hooks_before
        for name in now:
            assert equal(now[name], self.before[name]) or self.says_changed(name, log), name
        if self.is_fresh:
            either = self.before["optimizer"], self.expected["optimizer"]
            assert any(equal(now["optimizer"], state) for state in either)
        if (kept := getattr(self.objects["model"][0], "kept", None)) is not None:
            assert_same(kept.cpu(), self.expected["model"]["0.weight"])
        self.act()
        self.check_result()

    def says_changed(self, name, log):
        return f'"{name}"' in log and UNCHANGED not in log

    def check_result(self):
        assert_same(self.states(), self.expected)


class Transfer(Load):
    def reset(self):
        super().reset()
        paths = {"model": str(self.checkpoint.paramfiles["model"])}
        pretrainer = lowmem_ckpt.Pretrainer(None, {"model": self.objects["model"]}, paths)
        pretrainer.collect_files()
        self.act = pretrainer.load_collected

    def check_result(self):
        assert_same(self.objects["model"].state_dict(), self.expected["model"])


class LoadModel(Transfer):
    def reset(self):
        Load.reset(self)
        model, path = self.objects["model"], self.checkpoint.paramfiles["model"]
        self.act = functools.partial(lowmem_ckpt.load_model, model, path)

    def says_changed(self, name, log):
        return "may have changed" in log


class LoadOntoMeta(LoadModel):
    def reset(self):
        super().reset()
        self.objects["model"].to("meta")
        self.act = functools.partial(self.act, device_map=self.device)

    def check(self, log):
        self.act()
        self.check_result()
        assert all(type(p) is nn.Parameter for p in self.objects["model"].parameters())


class Average(Load):
    def reset(self):
        super().reset()
        self.act = functools.partial(
            lowmem_ckpt.average_checkpoints, [self.checkpoint] * 2, "model"
        )

    def check_result(self):
        assert_same(self.act(), self.expected["model"])


class Save(Scenario):
    name, prunes = None, False

    def prepare(self):
        self.original, self.root = self.folder / "original", self.folder / "root"
        old, self.objects = self.build(seed=1), self.build(seed=2)
        self.expected = [self.states(old), self.states()]
        lowmem_ckpt.Checkpointer(self.original, old).save_checkpoint({"n": 0}, name="old")

    def reset(self):
        shutil.rmtree(self.root, ignore_errors=True)
        shutil.copytree(self.original, self.root)
        self.checkpointer = each = lowmem_ckpt.Checkpointer(self.root, self.objects, **self.options)
        save = each.save_and_keep_only if self.prunes else each.save_checkpoint
        self.act = functools.partial(save, {"n": 1}, name=self.name)

    def finish(self):
        self.checkpointer.wait()

    def on_disk(self):
        """The numbers of the checkpoints. Each is whole, and nothing lies beside them."""
        objects = self.build(seed=3, steps=0)
        reader = lowmem_ckpt.Checkpointer(self.root, objects)
        names = sorted(os.listdir(self.root))
        found = reader.list_checkpoints()
        assert names == sorted(c.path.name for c in found) and "~" not in "".join(names)
        for checkpoint in found:
            reader.load_checkpoint(checkpoint)
            assert_same(self.states(objects), self.expected[checkpoint.meta["n"]])
        return sorted(checkpoint.meta["n"] for checkpoint in found)

    def check(self, log):
        numbers = self.on_disk()
        assert numbers in ([0], [0, 1], [1]) and (0 in numbers or self.prunes or self.name)
        if log:
            assert (numbers == [0]) == (UNCHANGED in log)
            assert (1 in numbers) == ("was saved" in log)
        else:
            assert numbers == [0]
        self.act()
        self.finish()
        assert len(os.listdir(self.root)) == (1 if self.prunes or self.name else len(numbers) + 1)


class Wait(Save):
    spared = "lowmem_ckpt"

    def reset(self):
        super().reset()
        self.act()
        self.act = self.checkpointer.wait

    def check(self, log):
        self.checkpointer.wait()
        assert self.on_disk() == [0, 1]


def _kind(kind, **settings):
    return functools.partial(kind, **settings)


SCENARIOS = {
    "save": _kind(Save, has_hooks=True),
    "save-safetensors": _kind(Save, format="safetensors", frozen="link"),
    "save-reused-name": _kind(Save, name="old"),
    "save-and-prune": _kind(Save, prunes=True),
    "save-background": _kind(Save, background=True),
    "save-background-prune": _kind(Save, background=True, prunes=True, format="safetensors"),
    "wait": _kind(Wait, background=True),
    "load-live": _kind(Load),
    "load-fresh": _kind(Load, is_fresh=True),
    "load-safetensors": _kind(Load, is_fresh=True, format="safetensors"),
    "load-hooks-fresh": _kind(Load, is_fresh=True, has_hooks=True, optimizer_kind=with_hooks),
    "load-override-live": _kind(Load, optimizer_kind=Overriding),
    "load-wrapper-fresh": _kind(Load, is_fresh=True, optimizer_kind=Wrapper),
    "transfer": _kind(Transfer),
    "load_model": _kind(LoadModel, has_hooks=True),
    "load_model-meta": _kind(LoadOntoMeta),
    "average": _kind(Average),
}
