"""The memory bound of the safetensors format, and of `export` from every format."""

import contextlib
import importlib
import json
import os
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from lowmem_ckpt import Checkpointer
from lowmem_ckpt.cli.main import main
from lowmem_ckpt.supported import torch_is_at_least
from tests.support import MIB, Buffers, load, run_python
from tests.test_memory import extra_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SIZE = 96 * MIB
# Later releases find out for themselves.
ALONE = {} if torch_is_at_least("2.3") else {"no_dist": True}


def measure_all():
    """Runs in a process of its own, where freed memory goes straight back to the system."""
    for module in ("tools.export", "formats.dcp.plugin"):
        importlib.import_module(f"lowmem_ckpt.{module}")
    weight = torch.ones(4096, SIZE // 4 // 4096)
    model, transposed = Buffers(weight=weight), Buffers(weight=weight.view(-1, 4096).t())
    torch.save(transposed.state_dict(), "transposed.pt")
    save_shards = getattr(dcp, "save", dcp.save_state_dict)
    save_shards(model.state_dict(), storage_writer=dcp.FileSystemWriter("sharded.ckpt"), **ALONE)
    checkpointer = Checkpointer("save", {"model": transposed}, format="safetensors")

    def export(arguments):
        with contextlib.redirect_stdout(sys.stderr):
            assert main(["export", "--force", *arguments.split()]) == 0

    actions = {
        "save": lambda: checkpointer.save_checkpoint(name="a"),
        "load": lambda: load("save", model=model),
        "export": lambda: export("save/CKPT+a out"),
        "export, transposed": lambda: export("transposed.pt a.safetensors --dtype float16"),
        "export, sharded": lambda: export("sharded.ckpt a.safetensors --dtype bfloat16"),
        "library": lambda: load_file("save/CKPT+a/model.ckpt")["weight"].sum(),
    }
    print(json.dumps({name: extra_memory(action) for name, action in actions.items()}))


def test_host_memory_does_not_grow_with_the_tensors(tmp_path):
    output = run_python(
        "-m", "tests.formats.test_safetensors_memory", tmp_path, MALLOC_MMAP_THRESHOLD_="131072"
    )
    figures = json.loads(output.splitlines()[-1])
    # The measurement can see a copy.
    assert figures.pop("library") > 0.9 * SIZE
    assert max(figures.values()) < 64 * MIB, figures


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    measure_all()
