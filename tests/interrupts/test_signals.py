import json
import os
import sys

import pytest

from tests.support import run_python


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_real_signals_during_calls_and_at_the_exit(tmp_path):
    counts = json.loads(run_python("-m", "tests.interrupts.signals", tmp_path, 10))
    assert counts["interrupted"]
    old, new = sorted(os.listdir(tmp_path / "exit" / "root"), reverse=True)
    assert old == "CKPT+old" and new.startswith("CKPT+2")
