"""HyperPyYAML tags, and `device` under them."""

import pytest
from hyperpyyaml import load_hyperpyyaml

import lowmem_ckpt
from lowmem_ckpt.migrate.edits import Edits

MODULE = "speechbrain.utils.checkpoints"

CASES = {
    "tags": f"""
        - a: !new:{MODULE}.Checkpointer  # was !new:{MODULE}.Checkpointer
        + a: !new:lowmem_ckpt.Checkpointer  # was !new:{MODULE}.Checkpointer
            recoverables:
                device: !ref <device>
        "b": &b  # {MODULE}.torch_save
        -     !name:{MODULE}.torch_save
        +     !name:lowmem_ckpt.torch_save
        - c: {{é: [!new:speechbrain.core.Brain {{}}, !name:speechbrain.Brain ], 'device': cpu}}
        + c: {{é: [!new:lowmem_ckpt.Brain {{}}, !name:lowmem_ckpt.Brain ], 'device': cpu}}
        d: &b !include:absent.yaml
        ---
        - e: !apply:{MODULE}.Checkpointer.recover_if_possible [!ref <a>]
        + e: !apply:lowmem_ckpt.Checkpointer.recover_if_possible [!ref <a>]
    """,
    "no tags": f"""
        # a: !new:{MODULE}.Checkpointer
        b: "!new:{MODULE}.Checkpointer"
        c: use !new:{MODULE}.Checkpointer
        d: |
            e: !new:{MODULE}.Checkpointer
        f: !new:{MODULE}.CheckpointerPlus
        g: !new:my.{MODULE}.Checkpointer
        h: !name:{MODULE}.ckpt_recency
    """,
    "device": """
        a: !name:lowmem_ckpt.torch_recovery
        -     device: !ref <device>
            end_of_epoch: true
        - b: !name:lowmem_ckpt.torch_recovery {"device": 'cpu', end_of_epoch: true}
        + b: !name:lowmem_ckpt.torch_recovery {end_of_epoch: true}
        c: !name:lowmem_ckpt.torch_parameter_transfer
        -     device: !new:torch.device [cpu]  # why
        +     # why
        - d: !apply:lowmem_ckpt.torch_parameter_transfer [!ref <model>, path, cpu]
        + d: !apply:lowmem_ckpt.torch_parameter_transfer [!ref <model>, path]
        e: !apply:lowmem_ckpt.Pretrainer.load_collected
            - !ref <pretrainer>
        -     - cpu
        f: !name:lowmem_ckpt.average_checkpoints <- note: now on the CPU
        -     device: cuda
        g: !applyref:lowmem_ckpt.torch_parameter_transfer
            _args: [a, b]
        -     _kwargs: {device: cpu}
        +     _kwargs: {}
        h: !name:torch.zeros
            device: cpu
    """,
    "no value": """
        a: !name:lowmem_ckpt.torch_recovery
        -     device:
        b: !name:lowmem_ckpt.torch_recovery
        -     device:  # none
        +     # none
            end_of_epoch:
        c: !name:lowmem_ckpt.torch_recovery
        -     device: !PLACEHOLDER
        - d: !name:lowmem_ckpt.torch_recovery {device: , end_of_epoch: true}
        + d: !name:lowmem_ckpt.torch_recovery {end_of_epoch: true}
    """,
    "YAML 1.2": f"""
        marks: [?a, :b, http://x/?q=1]
        - a: &my.saver !new:{MODULE}.Checkpointer {{"checkpoints_dir":"save"}}
        + a: &my.saver !new:lowmem_ckpt.Checkpointer {{"checkpoints_dir":"save"}}
    """,
    "the only keyword of _kwargs": """
        g: !applyref:lowmem_ckpt.torch_parameter_transfer
            _args: [a, b]
            _kwargs:
                device: cpu <- todo: delete the device
    """,
    "left to the author": """
        a: !name:lowmem_ckpt.torch_recovery
            device: &device cpu <- todo: delete the device
        b: !name:lowmem_ckpt.torch_recovery
            device: !apply:claim_gpu [] <- todo: delete the device
        c: !new:lowmem_ckpt.Pretrainer
            device: *device <- todo: never taken
            custom_hooks:
                model: !name:hooks.transfer <- note: hooks.transfer
                other: !ref <hook> <- note: <hook>
        d: !apply:speechbrain.utils.distributed.run_on_main
            func: !name:lowmem_ckpt.Pretrainer.load_collected <- note: passes a device on
            kwargs: {device: cpu}
    """,
    "moved": """
        a: !new:speechbrain.lobes.augment.SpecAugment <- note: is gone
        b: !name:speechbrain.decoders.S2STransformerBeamSearch <- note: S2STransformerBeamSearcher
        c: !module:speechbrain.pretrained <- note: speechbrain.inference
        d: !name:speechbrain.decoders.S2STransformerBeamSearcher
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_case(check, name):
    check(CASES[name], "hparams.yml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a:\n\tb: 1\n    c: 2\n", "2 is indented with a tab"),
        ("a:\xa01\nb: 2\n", "1 has a no-break"),
    ],
)
def test_an_invisible_cause_is_named(rewrite, text, cause):
    new, (finding,) = rewrite(text.encode(), "hparams.yaml")
    assert new == text.encode() and finding["kind"] == "error" and cause in finding["message"]


def test_a_rewrite_that_would_change_the_meaning_is_refused(rewrite, monkeypatch):
    old = f"a: !name:{MODULE}.torch_recovery\n  device: cpu\nb: 1\n".encode()
    result = Edits.result
    monkeypatch.setattr(Edits, "result", lambda edits: result(edits).replace("b:", "  b:"))
    new, (finding,) = rewrite(old, "hparams.yaml")
    assert (new, finding["kind"], finding["line"]) == (old, "error", 2)


def test_hyperpyyaml_loads_the_result(rewrite):
    old = f"""
        saver: !new:{MODULE}.Checkpointer {{"checkpoints_dir": 'save'}}
        hook: !name:{MODULE}.torch_recovery
            device: cpu
    """
    loaded = load_hyperpyyaml(rewrite(old.encode(), "hparams.yaml")[0].decode())
    assert type(loaded["saver"]) is lowmem_ckpt.Checkpointer
    assert loaded["hook"] is lowmem_ckpt.torch_recovery
