"""Lets one test run on every supported torch and SpeechBrain."""

import contextlib
from unittest import mock

import pytest
import torch
from speechbrain.utils import checkpoints

import lowmem_ckpt
from lowmem_ckpt import torch_private
from lowmem_ckpt.formats import trust
from lowmem_ckpt.supported import torch_is_at_least


def needs_torch(version, what):
    return pytest.mark.skipif(
        not torch_is_at_least(version), reason=f"{what} came in torch {version}"
    )


needs_shards = needs_torch("2.6", "FSDP2")
# torch 2.16 can no longer make such modules or files.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_renaming = pytest.mark.skipif(
    not hasattr(checkpoints, "KEYS_MAPPING"), reason="this SpeechBrain renames no keys"
)
add_load_pre_hook = torch_private.add_module_pre_hook


@contextlib.contextmanager
def trusting(*entries):
    """`lowmem_ckpt.add_safe_globals`, which is for good, for the time of a block."""
    before = list(getattr(torch.serialization, "get_safe_globals", list)())
    with mock.patch.dict(trust._added):
        try:
            lowmem_ckpt.add_safe_globals(entries)
            yield
        finally:
            if hasattr(torch.serialization, "clear_safe_globals"):
                torch.serialization.clear_safe_globals()
                torch.serialization.add_safe_globals(before)
