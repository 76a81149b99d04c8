import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.recipe.training.runs")


@pytest.fixture
def tmp_path(tmp_path):
    """In memory if possible: these tests save thousands of times, and each save syncs."""
    if not os.access("/dev/shm", os.W_OK):
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)
