import gc
import inspect
import os
import tempfile
from pathlib import Path

import pytest
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

pytest.register_assert_rewrite("tests.support", "tests.crashes.processes", "tests.crashes.training")

# These save thousands of times, and would spend most of that waiting for the disk's journal.
IN_MEMORY = (
    "tests/crashes/test_errors.py",
    "tests/crashes/test_kills.py",
    "tests/crashes/test_mounts.py",
    "tests/mirror/",
    "tests/formats/test_bad_files.py",
    "tests/brain/",
    "tests/state/test_modules.py",
    "tests/state/test_optimizers.py",
)


def pytest_collection_modifyitems(items):
    """These take long and go first, so that no process is left alone with one at the end."""
    slow = (
        "tests/recipes/",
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
