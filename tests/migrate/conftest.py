import json
from dataclasses import dataclass
from textwrap import dedent

import pytest

from lowmem_ckpt.cli.main import main


@dataclass
class Run:
    status: int
    out: bytes
    err: str


@pytest.fixture
def migrate(tmp_path, monkeypatch, capsysbinary):
    """Run the command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(["migrate", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsysbinary.readouterr()
        return Run(status, out, err.decode())

    return run


@pytest.fixture
def rewrite(migrate, tmp_path):
    """Return a file's new bytes and its findings, once a second run has changed nothing."""

    def run(data, name="train.py"):
        path = tmp_path / name
        path.write_bytes(data)
        results = json.loads(migrate("--write", "--json", name).out)
        new = path.read_bytes()
        assert migrate(name).out == b""
        return new, [finding for result in results for finding in result["findings"]]

    return run


@pytest.fixture
def check(rewrite):
    """Check a case that is written as a diff.

    Lines start with "- " if only the old file has them, and with "+ " if only the new one does.
    A line that ends in " <- kind: words" must get that finding, and no other line gets any.
    """

    def run(case, name="train.py"):
        old, new, expected = [], [], []
        for marked in dedent(case).strip("\n").split("\n"):
            line, _, finding = marked.partition(" <- ")
            mark, text = (line[0], line[2:]) if line[:2] in ("- ", "+ ") else ("", line)
            if mark != "+":
                old.append(f"{text}\n")
            if mark != "-":
                new.append(f"{text}\n")
            if finding:
                expected.append((len(new), *finding.split(": ", 1)))
        actual, findings = rewrite("".join(old).encode(), name)
        assert actual.decode() == "".join(new)
        assert [(f["line"], f["kind"]) for f in findings] == [e[:2] for e in expected], findings
        for finding, (_, _, words) in zip(findings, expected, strict=True):
            assert words in finding["message"]

    return run
