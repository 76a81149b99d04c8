import pytest

from tests.streaming.test_devices import needs_gpu
from tests.support import run_python


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=needs_gpu)])
def test_device_path(device):
    assert "4 checks passed" in run_python("-m", "tests.recipe.on_device", device)
