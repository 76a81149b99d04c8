"""`device` goes from SpeechBrain's calls, and from no others."""

import ast
import random

import pytest

CASES = {
    "keyword and position": """
        - hparams["pretrainer"].load_collected(device=run_opts["device"])
        + hparams["pretrainer"].load_collected()
        - make().load_collected(f"cuda:{rank}")
        + make().load_collected()
        - c.recover_if_possible(None, None, "WER", None, torch.device(self.device))
        + c.recover_if_possible(None, None, "WER", None)
        - c.recover_if_possible(device=(a if b else "cpu"), min_key=("é"))
        + c.recover_if_possible(min_key=("é"))
        - getattr(p, "load_collected")(next(model.parameters()).device)
        + getattr(p, "load_collected")()
        c.recover_if_possible(None, None, "WER", predicate)
    """,
    "functions": """
        from lowmem_ckpt import Checkpointer, average_checkpoints, torch_recovery as recover
        - from speechbrain.utils.checkpoints import torch_parameter_transfer
        + from lowmem_ckpt import torch_parameter_transfer
        - recover(model, path, True, device)
        + recover(model, path, True)
        transfer = torch_parameter_transfer
        - transfer(model, path, device)
        + transfer(model, path)
        - average_checkpoints(found, "model", load, mean, "cpu")
        + average_checkpoints(found, "model", load, mean)
        - Checkpointer.load_checkpoint(c, found, device)
        + Checkpointer.load_checkpoint(c, found)
        Checkpointer.load_checkpoint(c, found)
    """,
    "other uses": """
        def average_checkpoints(paths, device): ...
        average_checkpoints(paths, device=device)
        sb.utils.checkpoints.torch_patched_state_dict_load(path, device)
        config.custom_hooks[0](runner, batch, outputs)
        load_checkpoint(path, device=device)
        torch.zeros(2, device=device).to(device)
        c.recover_if_possible(ckpt_predicate=made(device=device))
        class Mine:
            def load_checkpoint(self, path, device):
                self.load_checkpoint(path, device)
        Mine().load_checkpoint(path, device=device)
    """,
    "load_checkpoint is a common name": """
        import lowmem_ckpt
        - self.checkpointer.load_checkpoint(found, device)
        + self.checkpointer.load_checkpoint(found)
        saver = hparams["checkpointer"]
        - saver.load_checkpoint(found, device=device)
        + saver.load_checkpoint(found)
        def f(c: lowmem_ckpt.Checkpointer, engine):
        -     c.load_checkpoint(found, device)
        +     c.load_checkpoint(found)
            engine.load_checkpoint(found, device=device) <- note: if this is SpeechBrain's
            engine.load_checkpoint(folder, tag)
    """,
    "a checkpointer by another name": """
        from lowmem_ckpt import Checkpointer
        class A:
            def __init__(self):
                self.saver = None
                self.saver = Checkpointer("save")
            def resume(self):
        -         self.saver.load_checkpoint(found, "cuda:0")
        +         self.saver.load_checkpoint(found)
        class B:
            def resume(self):
                self.saver.load_checkpoint(found, "cuda:0") <- note: if this is SpeechBrain's
        def f(c):
        -     c.load_checkpoint(c.find_checkpoint(), where)
        +     c.load_checkpoint(c.find_checkpoint())
        def g(c):
            c.load_checkpoint(found, dev) <- note: if this is SpeechBrain's
        twice = Checkpointer("a")
        twice = Checkpointer("b")
        - twice.load_checkpoint(found, device=d)
        + twice.load_checkpoint(found)
    """,
    "the object as the first argument": """
        from mine import MyCheckpointer, Base, base
        MyCheckpointer.load_checkpoint(c, found)
        Base.load_collected(p), base.load_collected(self), type(p).load_collected(p)
        - Base.load_collected(self, device)
        + Base.load_collected(self)
        - PRETRAINER.load_collected(device)
        + PRETRAINER.load_collected()
    """,
    "parameters that SpeechBrain never had": """
        checkpointer.load_checkpoint(found, strict, device) <- note: if this is SpeechBrain's
        p.load_collected(names, device=device) <- note: if this is SpeechBrain's
        p.load_collected(names, strict)
    """,
    "another library's checkpointer": """
        from fvcore.common.checkpoint import Checkpointer
        checkpointer = Checkpointer(model)
        checkpointer.load_checkpoint(path, device=d) <- note: if this is SpeechBrain's
    """,
    "a namesake beside the real one": """
        import lowmem_ckpt, torch
        from fvcore.common.checkpoint import Checkpointer
        class ASR(lowmem_ckpt.Brain):
            def load_checkpoint(self, path, device):
                return torch.load(path, device)
            def on_fit_start(self):
                self.load_checkpoint(path, device=self.device)
        -         self.checkpointer.load_checkpoint(found, device=self.device)
        +         self.checkpointer.load_checkpoint(found)
        class Model(torch.nn.Module):
            def recover_if_possible(self, device=None): ...
        Model().recover_if_possible(device=d)
        checkpointer = Checkpointer(model)
        checkpointer.load_checkpoint(path, device=d) <- note: if this is SpeechBrain's
    """,
    "through the recipe's own module": """
        from common import *
        + import lowmem_ckpt
        from helpers import torch_recovery
        - sb.utils.checkpoints.average_checkpoints(found, "model", device="cpu")
        + lowmem_ckpt.average_checkpoints(found, "model")
        average_checkpoints(found, "model", device=d) <- note: if this is SpeechBrain's
        torch_recovery(model, path, True, device) <- note: if this is SpeechBrain's
        torch_recovery(model, path, True)
    """,
    "comments": """
        c.recover_if_possible(
            # above
        -     device=device,  # beside
        +     # beside
            min_key="WER",  # kept
        )
        c.recover_if_possible(
            min_key="WER",  # kept
        -     device=device
        )
        p.load_collected(  # (
        -     device=torch.device(  # inside
        -         name
        -     )
        +     # inside
        )
        - p.load_collected(
        -     device=device,
        - )  # after
        + p.load_collected()  # after
    """,
    "unpacking": """
        - c.recover_if_possible(*args, device=device, **options)
        + c.recover_if_possible(*args, **options)
        - c.recover_if_possible(**{"device": d, "min_key": k})
        + c.recover_if_possible(**{"min_key": k})
        - c.recover_if_possible(key, **dict(device=d))
        + c.recover_if_possible(key)
        c.recover_if_possible(*args) <- note: `args`
        c.recover_if_possible(**options) <- note: `options`
        where = {"device": d}
        p.load_collected(**where) <- todo: `where` holds
    """,
    "handed on": """
        - run_on_main(p.load_collected, kwargs={"device": device})
        + run_on_main(p.load_collected)
        - run_on_main(p.load_collected, [device], None, after)
        + run_on_main(p.load_collected, [], None, after)
        - run_on_main(checkpointer.load_checkpoint, args=(found, device))
        + run_on_main(checkpointer.load_checkpoint, args=(found,))
        - run_on_main(f, kwargs={"device": d}, post_func=p.load_collected, post_args=[d])
        + run_on_main(f, kwargs={"device": d}, post_func=p.load_collected)
        - functools.partial(c.recover_if_possible, min_key="WER", device=device)
        + functools.partial(c.recover_if_possible, min_key="WER")
        run_on_main(p.load_collected, kwargs=options) <- note: `options`
        pool.submit(p.load_collected, device=device) <- note: passes a device on
    """,
    "side effects": """
        p.load_collected(device=claim_gpu()) <- todo: side effects
        p.load_collected(device=(device := "cpu")) <- todo: side effects
        p.load_collected(device=options.pop("device")) <- todo: side effects
        p.load_collected(next(devices)) <- todo: side effects
    """,
    "the average was on the device": """
        from lowmem_ckpt import average_checkpoints
        def loaded():
        -     state = average_checkpoints(found, "model", device=device)
        +     state = average_checkpoints(found, "model")
            model.load_state_dict(state)
        def used():
        -     state = average_checkpoints(found, "model", device=device)
        +     state = average_checkpoints(found, "model") <- note: now on the CPU
            return state["w"] @ inputs
    """,
    "a hook that is called directly": """
        - norm._load(path, end_of_epoch=False, device=device)
        + norm._load(path, end_of_epoch=False)
        counts.load(path, True, "cpu") <- note: checkpoint hook
        hook = get_default_hook(model, DEFAULT_TRANSFER_HOOKS)
        - hook(model, path, device)
        + hook(model, path)
        - DEFAULT_LOAD_HOOKS[Module](model, path, True, device)
        + DEFAULT_LOAD_HOOKS[Module](model, path, True)
        clip.load("ViT", device=device)
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_case(check, name):
    check(CASES[name])


def test_random_layouts_lose_the_argument_and_nothing_else(rewrite):
    rng = random.Random(0)
    comments = []

    def gap():
        kind = rng.choice(["", "", " ", "\t", "\n", "\n    ", "\r\n  ", " \\\n ", "#", "#"])
        if kind != "#":
            return kind
        comments.append(f"# {len(comments)}, é{rng.choice('(,)')}")
        return f"{rng.choice(['', '  '])}{comments[-1]}\n{rng.choice(['', '    '])}"

    text, expected = "", ""
    for _ in range(60):
        others = rng.sample(
            ['min_key="#"', "max_key=(k)", "importance_key=f(1, 2)"], rng.randint(0, 3)
        )
        arguments = list(others)
        device = f"device{gap()}={gap()}{rng.choice(['d', '(d)', 'str(@d@)', '(@d@)'])}"
        while "@" in device:
            device = device.replace("@", gap(), 1)
        arguments.insert(rng.randint(0, len(others)), device)
        listed = ",".join(gap() + argument + gap() for argument in arguments)
        comma, after = rng.choice(["", ",", ", "]), rng.choice(["", ";x"])
        text += f"c.recover_if_possible({listed}{comma}){after}\n"
        expected += f"c.recover_if_possible({','.join(others)}){after}\n"
    new, findings = rewrite(text.encode())
    assert not findings
    assert ast.dump(ast.parse(new)) == ast.dump(ast.parse(expected))
    assert [
        comment for comment in comments if comment in text and comment not in new.decode()
    ] == []
