"""Hooks and overrides lose `device`, or keep working with it."""

import pytest
import torch
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils import checkpoints

import lowmem_ckpt
from tests.support import save_state

IMPORTS = """
        from lowmem_ckpt import Checkpointer, Pretrainer, torch_recovery
        from lowmem_ckpt import mark_as_loader, mark_as_transfer"""

CASES = {
    "unused": """
        class A:
            @mark_as_loader
        -     def load(self, path, end_of_epoch=False, device=(None)):
        +     def load(self, path, end_of_epoch=False):
                self.device = read(path, device=1)
            @mark_as_transfer
            def transfer(
                self,
                path: str,
        -         device: "str | None" = None,
            ): ...
            @mark_as_transfer
        -     def keyword(self, path, *, device): ...
        +     def keyword(self, path): ...
            @mark_as_loader
        -     def renamed(self, path, _, __: str): ...
        +     def renamed(self, path, _): ...
            @mark_as_loader
            def current(self, path, end_of_epoch, strict=True): ...
            def no_hook(self, path, end_of_epoch, device): ...
    """,
    "del": """
        @mark_as_loader
        - def a(self, path, end, device):
        + def a(self, path, end):
        -     del device  # Unused
        +     # Unused
            del end
        @mark_as_loader
        - def b(self, path, end, device):
        + def b(self, path, end):
        -     del end, device
        +     del end
        @mark_as_loader
        - def c(self, path, end, device):
        + def c(self, path, end):
        -     del (device, end,)
        +     del (end,)
        @mark_as_loader
        - def d(self, path, end, device):
        + def d(self, path, end):
        -     del end; del device
        +     del end
        @mark_as_loader
        - def e(self, path, end, device):
        + def e(self, path, end):
        -     del device  # nothing to load
        +     pass  # nothing to load
        @mark_as_loader
        - def f(self, path, end, device): _ = device
        + def f(self, path, end): pass
        @mark_as_loader
        - def g(self, path, end, device):
        + def g(self, path, end):
        -     del device; del end
        +     del end
            return lambda device: device
    """,
    "used": """
        import torch
        @mark_as_loader
        - def a(self, path, end, device):
        + def a(self, path, end, device="cpu"): <- note: now the CPU
            self.x = torch.load(path, map_location=device)
            del device
        @mark_as_transfer
        - def b(self, path, device: str):
        + def b(self, path, device: str = "cpu"): <- note: now the CPU
            return lambda: f"{device}"
        @mark_as_loader
        def c(self, path, end, device=None): <- note: now None
            self.x = torch.load(path, map_location=device)
        @mark_as_loader
        - def d(self, path, end, device=None):
        + def d(self, path, end, device="cpu"): <- note: now the CPU
            self.device = torch.device(device)
        @mark_as_loader
        - def e(self, path, end, device):
        + def e(self, path, end, device=torch.device("cpu")): <- note: now the CPU
            self.on_gpu = device.type == "cuda"
        @mark_as_loader
        - def f(self, path, end, device):
        + def f(self, path, end, device="cpu"):
            read(**locals())
        @mark_as_loader
        def g(self, path, end, device, more): <- todo: a default
            return device
    """,
    "torch is not there when the default is computed": """
        if TYPE_CHECKING:
            import torch
        @mark_as_loader
        - def a(self, path, end, device: "torch.device"):
        + def a(self, path, end, device: "torch.device" = "cpu"): <- note: now the CPU
            read(path, device)
        @mark_as_loader
        def b(self, path, end, device): <- todo: a default
            return device.type
        import torch
    """,
    "packed": """
        @mark_as_transfer
        def a(self, path, **options):
            read(path, options["device"]) <- todo: no longer holds
        @mark_as_loader
        def b(self, path, *args, **options):
            end, device = args <- note: no longer ends
            read(*args, options.get("device"))
    """,
    "marked through the recipe's own module": """
        import common
        @common.mark_as_loader
        - def load(self, path, end, device): ...
        + def load(self, path, end): ...
    """,
    "forwarded to the hooks of its parts": """
        class A:
            @mark_as_loader
        -     def load(self, path, end_of_epoch, device):
        +     def load(self, path, end_of_epoch):
        -         self.scheduler.load(path, end_of_epoch, device)
        +         self.scheduler.load(path, end_of_epoch)
        -         self.norm._load(path, end_of_epoch=False, device=device)
        +         self.norm._load(path, end_of_epoch=False)
    """,
    "forwarded to what only looks like a hook": """
        class Table:
            def load(self, path, end_of_epoch, device): ...
        class A:
            @mark_as_loader
        -     def recover(self, path, end_of_epoch, device):
        +     def recover(self, path, end_of_epoch, device="cpu"): <- note: now the CPU
                self.table.load(path, end_of_epoch, device) <- note: checkpoint hook
    """,
    "registered in other ways": """
        - def a(obj, path, end, device): ...
        + def a(obj, path, end): ...
        - def b(obj, path, end, device, strict=False): ...
        + def b(obj, path, end, device="cpu", strict=False): ...
        hooks = {"b": partial(b, strict=True)}
        hooks["a"] = a
        hooks["c"] = make_hook() <- note: the hook make_hook
        Checkpointer("save", custom_load_hooks=hooks)
    """,
    "forwarded": """
        class A(Scheduler):
            @mark_as_loader
        -     def load(self, path, end, device):
        +     def load(self, path, end):
        -         super().load(path, end, device)
        +         super().load(path, end)
        -         Scheduler.load(self, path, end, device=device)
        +         Scheduler.load(self, path, end)
        -         torch_recovery(self.model, path, end, device)
        +         torch_recovery(self.model, path, end)
    """,
    "forwarded from another kind of hook": """
        class A(InputNormalization):
            @mark_as_loader
            @mark_as_transfer
        -     def _load(self, path, end=False, device=None):
        +     def _load(self, path, end=False):
        -         super()._load(path, end, device)
        +         super()._load(path, end)
            @mark_as_transfer
        -     def transfer(self, path, device):
        +     def transfer(self, path):
        -         super()._load(path, False, device)
        +         super()._load(path, False)
    """,
    "forwarded to a base that uses it": """
        class A:
            @mark_as_loader
        -     def load(self, path, end, device):
        +     def load(self, path, end, device="cpu"): <- note: now the CPU
                self.x = read(path, device)
        class B(A):
            @mark_as_loader
        -     def load(self, path, end, device):
        +     def load(self, path, end, device="cpu"): <- note: now the CPU
                super().load(path, end, device)
    """,
    "called with one": """
        class A:
            @mark_as_loader
        -     def load(self, path, end, device):
        +     def load(self, path, end, device="cpu"):
                del device
        A().load(path, True, "cpu") <- note: checkpoint hook
    """,
    "called under another name": """
        class A:
            @mark_as_loader
        -     def load(self, path, end, device): ...
        +     def load(self, path, end, device="cpu"): ...
            restore = load
        A().restore(path, True, "cpu")
    """,
    "plain functions": """
        from elsewhere import theirs
        - def a(obj, path, end, device): ...
        + def a(obj, path, end): ...
        - def b(obj, path, device): ...
        + def b(obj, path): ...
        - def c(obj, path, end, device): ...
        + def c(obj, path, end): ...
        - def d(obj, path, device): ...
        + def d(obj, path): ...
        def no_hook(obj, path, device): ...
        hooks = {"a": a, "b": torch_recovery}
        Checkpointer("save", {}, hooks)
        Pretrainer(custom_hooks=dict(model=b))
        DEFAULT_LOAD_HOOKS[Thing] = c
        pretrainer.add_custom_hooks({"d": d})
        - saver.custom_load_hooks.update(x=lambda obj, path, end, device: obj.load(path))
        + saver.custom_load_hooks.update(x=lambda obj, path, end: obj.load(path))
        saver.add_recoverable("x", x, custom_load_hook=theirs) <- note: the hook theirs
    """,
    "registered in another file": """
        - def load_table(obj, path, end_of_epoch, device): ...
        + def load_table(obj, path, end_of_epoch, device="cpu"): ...
    """,
    "overrides": """
        class Mine(Checkpointer):
        -     def recover_if_possible(self, min_key=None, device=None):
        +     def recover_if_possible(self, min_key=None):
        -         return super().recover_if_possible(min_key=min_key, device=device)
        +         return super().recover_if_possible(min_key=min_key)
        -     def load_checkpoint(self, checkpoint, device):
        +     def load_checkpoint(self, checkpoint):
        -         Checkpointer.load_checkpoint(self, checkpoint, device)
        +         Checkpointer.load_checkpoint(self, checkpoint)
        class Passing(Pretrainer):
            def load_collected(self, *args, **kwargs):
                super().load_collected(*args, **kwargs)
        - Mine().recover_if_possible(device=device)
        + Mine().recover_if_possible()
    """,
    "an override with its own order": """
        class Mine(Checkpointer):
            def recover_if_possible(self, device=None, min_key=None):
        -         return super().recover_if_possible(min_key=min_key, device=device)
        +         return super().recover_if_possible(min_key=min_key)
        Mine().recover_if_possible("cpu", "WER")
    """,
    "an override that uses it": """
        class Mine(Checkpointer):
        -     def load_checkpoint(self, checkpoint, device):
        +     def load_checkpoint(self, checkpoint, device=None): <- note: now None
        -         super().load_checkpoint(checkpoint, device)
        +         super().load_checkpoint(checkpoint)
                self.model.to(device)
            def _call_load_hooks(self, checkpoint, device=None): ... <- todo: private
        checkpointer.load_checkpoint(found, device) <- note: if this is SpeechBrain's
    """,
    "no override": """
        class Mine:
            def load_collected(self, device): <- note: give it a default
                self.model.to(device)
        Mine().load_collected(device)
        unknown.load_collected(device) <- note: if this is SpeechBrain's
        - Pretrainer().load_collected(device)
        + Pretrainer().load_collected()
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_case(check, name):
    check(IMPORTS + CASES[name])


BODIES = [
    "self.seen = torch.load(path, map_location=device)['weight'].item() == 1",
    "self.seen = torch.zeros(1, device=device).to(device).is_cpu",
    "self.seen = device.type == 'cpu' and device.index is None",
    "self.seen = device.startswith('cpu')",
    "self.seen = 'cuda' not in device",
    "self.seen = device == 'cpu'",
    "self.seen = (lambda where: where.type == 'cpu')(device)",
    "self.device = device; self.seen = self.device.type == 'cpu'",
    # The meta device stands for a GPU, which the model must not leave.
    "self.model.to(device); self.seen = self.model.weight.is_meta",
    "self.scheduler.load(self.saved, end_of_epoch, device); self.seen = True",
    "hook = get_default_hook(self.scheduler, DEFAULT_LOAD_HOOKS); "
    "hook(self.scheduler, self.saved, end_of_epoch, device); self.seen = True",
]


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("body", BODIES)
def test_a_hook_that_uses_its_device_still_works(rewrite, tmp_path, monkeypatch, body):
    old = f"""if True:
        import torch
        from speechbrain.utils.checkpoints import *
        class Thing:
            @mark_as_loader
            def recover(self, path, end_of_epoch, device):
                {body}
    """
    namespace = {}
    exec(rewrite(old.encode())[0], namespace)
    thing = namespace["Thing"]()
    monkeypatch.setitem(checkpoints.DEFAULT_LOAD_HOOKS, type(thing), type(thing).recover)
    thing.model = torch.nn.Linear(1, 1, device="meta")
    thing.scheduler, thing.saved = NewBobScheduler(1.0), tmp_path / "scheduler"
    thing.scheduler.save(thing.saved)
    save_state(tmp_path, {"weight": torch.ones(1)}, "thing")
    lowmem_ckpt.Checkpointer(tmp_path, {"thing": thing}).recover_if_possible()
    assert thing.seen
