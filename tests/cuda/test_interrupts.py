import pytest

from tests.cuda.support import GPU
from tests.interrupts.scenarios import SCENARIOS
from tests.interrupts.trials import assert_safe, sample


@pytest.mark.parametrize("name", ["save", "save-background", "load-live", "load-hooks-fresh"])
def test_an_interrupt_at_a_line(tmp_path, name):
    assert_safe(SCENARIOS[name](tmp_path, GPU), sample(16))
