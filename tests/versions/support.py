"""Runs Python beside another SpeechBrain, and functions on forked ranks."""

import os
import shutil
import sys
import traceback

import pytest
import speechbrain
import torch
import torch.distributed as dist
from packaging.version import Version

from tests.crashes.processes import exit_code, running
from tests.support import ROOT

RELEASE = Version(speechbrain.__version__).release
IS_0_5 = RELEASE < (1,)
only_beside_0_5 = pytest.mark.skipif(not IS_0_5, reason="it needs SpeechBrain 0.5")

EXPECTED = (ROOT / "tests/legacy_recipe/expected.txt").read_text()
RESUMING = ["train.py", "hparams.yaml", "--device=cpu", "--number_of_epochs=4"]


def legacy_recipe(folder, with_our_line=False):
    recipe = shutil.copytree(ROOT / "tests/legacy_recipe", folder / "recipe")
    if with_our_line:
        text = (recipe / "hparams.yaml").read_text()
        theirs = "speechbrain.utils.checkpoints.Checkpointer"
        (recipe / "hparams.yaml").write_text(text.replace(theirs, "lowmem_ckpt.Checkpointer"))
    return recipe


def on_two_nodes(folder, function):
    """Each has one rank, whose local rank is therefore 0."""

    def serve(rank):
        # This rebuilds the pool that the fork has lost. Beside GPUs, autograd's threads race to.
        torch.set_num_threads(1)
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", GLOO_SOCKET_IFNAME=loopback)
        dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
        try:
            function(rank)
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            raise

    with running(lambda: serve(0)) as first, running(lambda: serve(1)) as second:
        assert (exit_code(first), exit_code(second)) == (0, 0)
