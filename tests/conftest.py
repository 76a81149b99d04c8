import contextlib
import gc
import inspect
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

from tests.warm import warm_python

pytest.register_assert_rewrite("tests.support", "tests.crashes.processes", "tests.crashes.training")
pytest.register_assert_rewrite("tests.versions.handover", "tests.versions.support")

# These save thousands of times, and would spend most of that waiting for the disk's journal.
IN_MEMORY = (
    "tests/crashes/test_errors.py",
    "tests/crashes/test_kills.py",
    "tests/crashes/test_mounts.py",
    "tests/mirror/",
    "tests/formats/test_bad_files.py",
    "tests/dropin/test_evaluation.py",
    "tests/dropin/test_explaining.py",
    "tests/dropin/test_settings.py",
    "tests/brain/",
    "tests/state/test_modules.py",
    "tests/state/test_optimizers.py",
    "tests/versions/",
    "tests/week/",
)

# In these, `sys.executable` has imported torch already. See tests/warm for what else differs.
WARM = (
    "tests/benchmarks/test_command.py",
    "tests/benchmarks/test_soak.py",
    "tests/benchmarks/test_studies.py",
    "tests/brain/test_launchers.py",
    "tests/cli/test_run.py::test_under_torchrun",
    "tests/dropin/test_background.py::test_a_handler_can_save_and_load_at_exit",
    "tests/dropin/test_background.py::test_the_interpreter_waits",
    "tests/dropin/test_ranks.py",
    "tests/interrupts/test_nested_calls.py",
    "tests/interrupts/test_signals.py",
    "tests/migrate/test_guide.py",
    "tests/recipes/test_demo.py",
    "tests/recipes/test_wav2vec2_ctc.py",
    "tests/versions/test_older.py",
    "tests/week/",
)
_WARM_PYTHON = pytest.StashKey[str]()


def pytest_configure(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    # A GPU's driver does not survive a fork.
    has_gpu = torch.cuda.device_count() > 0
    config.stash[_WARM_PYTHON] = sys.executable if has_gpu else stack.enter_context(warm_python())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unlike a fixture, this also covers the fixtures that several tests share."""
    with pytest.MonkeyPatch.context() as patch:
        # A recipe that has run in this process leaves its seed there, and samplers would take it.
        os.environ.pop("SB_GLOBAL_SEED", None)
        if item.nodeid.startswith(WARM):
            patch.setattr(sys, "executable", item.config.stash[_WARM_PYTHON])
        return (yield)


def pytest_collection():
    gc.disable()  # The imports make no garbage.


def pytest_collection_modifyitems(items):
    """These take long and go first, so that no process is left alone with one at the end."""
    slow = (
        "tests/recipes/",
        "tests/versions/",
        "tests/week/",
        "tests/benchmarks/",
        "tests/brain/",
        "tests/sharded/",
        "tests/crashes/",
        "tests/mirror/",
    )
    items.sort(key=lambda item: not item.nodeid.startswith(slow))


def pytest_collection_finish():
    # Tests run side by side, and OpenMP's idle threads would spin on the other's core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # Or each full collection would walk through all that has been imported.
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plain_speechbrain_starts_anew():
    """It appends to this default at each save, and lists the folder once for each entry."""
    parameters = inspect.signature(PlainCheckpointer.save_and_keep_only).parameters
    parameters["importance_keys"].default.clear()


@pytest.fixture
def tmp_path(tmp_path, request):
    if request.node.nodeid.startswith(IN_MEMORY) and os.access("/dev/shm", os.W_OK):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield Path(folder)
    else:
        yield tmp_path
