"""Follows docs/week.md: makes its edits, runs its commands, and looks for the output it shows."""

import re
import shlex

from tests.support import ROOT
from tests.week.terminal import Terminal

PAGE = (ROOT / "docs" / "week.md").read_text(encoding="utf-8")
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_STAMP = re.compile(r"CKPT\+\d[\d+-]+")
_LISTED = re.compile(rf"({_STAMP.pattern}) .*epoch=(\d+)")
# Times, sizes and losses differ from one machine to the next. Epochs, steps and rates do not.
_NUMBER = r"\d[\d.e+-]*"
_VARYING = re.compile(
    rf"\d{{4}}-\d\d-\d\d[+ ][\d:+-]+|saved [\w ]+ ago|{_NUMBER} (?:[KM]i)?B\b"
    rf"|(?:loss|error)(?:=|: ){_NUMBER}|(?<=weight)(?: {_NUMBER}){{3}}"
)


def steps():
    """Yield each edit and command, with the text that goes with it."""
    for language, text in _BLOCK.findall(PAGE):
        if language == "console":
            for part in re.split(r"(?m)^\$ ", text)[1:]:
                yield language, *part.split("\n", 1)
        else:
            yield language, *text.split("\n", 1)


def shows(output, excerpt):
    """Lines may be wrapped anew, and "…" stands for what the page leaves out."""
    found, wanted = (_VARYING.sub("#", " ".join(text.split())) for text in (output, excerpt))
    return re.search(".*".join(re.escape(part.strip()) for part in wanted.split("…")), found)


def test_the_page_is_true(tmp_path):
    setup, *others = steps()
    assert setup == ("sh", "cp -r recipes/demo week", "cd week\n")
    terminal = Terminal(ROOT / "recipes" / "demo", tmp_path / "week")
    # For each checkpoint that the page lists, its name in this run.
    names = {}
    for kind, first, rest in others:
        if kind == "yaml":
            values = dict(line.split(": ", 1) for line in rest.splitlines())
            terminal.set(first.removeprefix("# "), **values)
        elif kind == "python":
            output = terminal.run(shlex.join(["python", "-c", f"{first}\n{rest}"]))
            (printed,) = re.findall(r"print\(.*  # (.*)", rest)
            assert printed in output
        else:
            assert kind == "console"
            output = terminal.run(_STAMP.sub(lambda stamp: names[stamp[0]], first))
            by_epoch = {epoch: name for name, epoch in _LISTED.findall(output)}
            names.update({name: by_epoch.get(epoch) for name, epoch in _LISTED.findall(rest)})
            assert shows(output, rest), f"$ {first}\n{output}"
    commands = {first.split()[1] for _, first, _ in others if first.startswith("lowmem-ckpt")}
    assert commands >= {"list", "diff", "rollback", "average", "run", "export", "prune"}
