"""How the check treats its parts. docs/gpu-check.md says how to rehearse the real ones."""

import json
import sys
import time

import pytest

from benchmarks.gpu_check import run_parts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the check needs Linux")


def check(tmp_path, seconds=60, **scripts):
    commands = {part: ["sh", "-c", script] for part, script in scripts.items()}
    output = tmp_path / "output"
    status = run_parts(commands, {"GPU": "some"}, tmp_path, output, time.monotonic() + seconds)
    assert {path.name for path in output.iterdir()} == {"log.txt", "report.md", "results.json"}
    results = json.loads((output / "results.json").read_text())
    return status, results, (output / "report.md").read_text()


def test_the_tables_of_all_parts_are_gathered(tmp_path):
    (tmp_path / "loads").mkdir()
    writes = f"cd '{tmp_path}/loads'; echo '| a table |' > report.md; echo '[1]' > results.json"
    status, results, report = check(tmp_path, demo="echo resumed", loads=writes)
    assert status == 0
    assert "```\nresumed\n```" in report and "| a table |" in report
    assert results["loads"]["benchmark"] == [1]


def test_it_goes_on_after_a_failure_and_then_fails(tmp_path):
    status, _, report = check(tmp_path, tests="echo why >&2; exit 3", demo="echo resumed")
    assert status == 1
    assert "| tests | FAILED with status 3 | why |" in report
    assert "| demo | passed | resumed |" in report


def test_it_stops_when_the_time_is_up_and_fails(tmp_path):
    status, results, _ = check(tmp_path, seconds=0.2, tests="sleep 60", demo="true")
    assert status == 1
    assert [result["status"] for result in results.values()] == ["OUT OF TIME", "NOT RUN"]
