"""NaN weights are found on the host."""

import math

import pytest
import torch

from tests.cuda.support import GPU, LAYOUTS, device_memory, laid_out
from tests.dropin.test_flaws import flaws_of


@pytest.mark.parametrize("background", [False, True], ids=["now", "background"])
def test_nan_is_found_without_device_memory(tmp_path, format, background):
    for layout in LAYOUTS:
        model = torch.nn.ParameterList([laid_out(layout, GPU, torch.bfloat16).values])
        for value, count in ((-math.inf, 0), (math.nan, 1)):
            model[0].data[(-1,) * model[0].dim()] = value
            with device_memory() as used:
                found = flaws_of(tmp_path, model, format=format, background=background)
            assert (len(found), used.peak) == (count, 0), layout
