"""A sample of `make interrupt-sweep`, which takes too long for every run."""

import pytest

from tests.interrupts.scenarios import SCENARIOS
from tests.interrupts.trials import assert_safe, sample


@pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")
@pytest.mark.parametrize("name", SCENARIOS)
def test_an_interrupt_at_a_line(tmp_path, name):
    assert_safe(SCENARIOS[name](tmp_path), sample(30))
