import pytest
import torch

from tests.support import run_python

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=needs_gpu)])
def test_device_path(device):
    # The simulated device takes over a slot of the process for good.
    assert "checks passed" in run_python("-m", "tests.streaming.on_device", device)
