"""The command: which files it takes, how it writes them, and what it prints."""

import codecs
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import libcst
import pytest

from tests.support import run_python

OLD_PYTHON = """\
# Café
from speechbrain import Brain, Stage
if x:
    p.load_collected(
        "é",
    )
    c.recover_if_possible(
        device=d,
        min_key="é",
    )
from speechbrain.core import Stage, Brain
"""
NEW_PYTHON = """\
# Café
from speechbrain import Stage
from lowmem_ckpt import Brain
if x:
    p.load_collected()
    c.recover_if_possible(
        min_key="é",
    )
from speechbrain.core import Stage
from lowmem_ckpt import Brain
"""
OLD_YAML = """\
é: !name:speechbrain.utils.checkpoints.torch_recovery    # Café
  device: cpu
"""
NEW_YAML = "é: !name:lowmem_ckpt.torch_recovery    # Café\n"
OLD, NEW = b"p.load_collected(device=d)\n", b"p.load_collected()\n"

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("Café\n", "Café\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "notepad": lambda text: text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
    "blanks at the end": lambda text: f"{text}\n  \n".encode(),
    "cookie": lambda text: f"# -*- coding: cp1252 -*-\n# €\n{text}".encode("cp1252"),
    "odd breaks": lambda text: text.replace("Café", "Café \u2028 🎤").encode(),
}


@pytest.mark.parametrize("style", SAVED_AS)
def test_files_as_editors_save_them(rewrite, style):
    save = SAVED_AS[style]
    assert rewrite(save(OLD_PYTHON)) == (save(NEW_PYTHON), [])
    if style != "mixed":
        assert rewrite(save(OLD_YAML), "hparams.yaml") == (save(NEW_YAML), [])


def test_yaml_in_utf_16(rewrite):
    old, new = (codecs.BOM_UTF16_BE + text.encode("utf-16-be") for text in (OLD_YAML, NEW_YAML))
    assert rewrite(old, "hparams.yaml") == (new, [])


@pytest.mark.parametrize("odd", [b"\x0c\n", b"\x0cx = 1\n", b"try: x\nexcept E : pass\n"])
def test_layout_that_libcst_does_not_print_back(rewrite, odd):
    assert rewrite(odd + OLD + odd) == (odd + NEW + odd, [])


def put(name, data=OLD):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "--binary", "-p1"]])
def test_the_diff_applies(migrate, tmp_path, tool):
    if not shutil.which(tool[0]):
        pytest.skip(f"needs {tool[0]}")
    expected = {}
    for style, save in SAVED_AS.items():
        expected[put(f"récipe/{style}.py", save(OLD_PYTHON))] = save(NEW_PYTHON)
    expected[put('a "quoted"\tname.py')] = NEW
    run = migrate(tmp_path)
    assert run.status == 0 and "--write" in run.err
    assert all(path.read_bytes() != new for path, new in expected.items())
    alone = {**os.environ, "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}
    subprocess.run(tool, input=run.out, check=True, env=alone)
    assert {path: path.read_bytes() for path in expected} == expected


def test_check(migrate):
    path = put("train.py", OLD + b"import speechbrain.pretrained\n")
    run = migrate("--check", ".")
    assert (run.status, run.out) == (1, b"would rewrite train.py\n")
    assert path.read_bytes().startswith(OLD)
    assert migrate("--write", ".").status == 0
    run = migrate("--check", ".")
    assert run.status == 0 and "train.py:2: note: " in run.err
    put("train.py", b"p.load_collected(claim_gpu())\n")
    assert [migrate(*mode, ".").status for mode in ([], ["--write"], ["--check"])] == [0, 0, 1]


def test_bad_files_are_listed_and_the_rest_is_done(migrate):
    bad = {
        "a.py:2": OLD + b"print 'two'\n",
        "b.py:3": b"\n\n# caf\xe9\n",
        "c.py:1": b"# coding: unknown\n",
        "d.py:1": b"x = 1\0",
        "e.py:1": b"x = " + b"1 + " * 20_000 + OLD,
        "f.yaml:2": b"a: 1\n b: 2\n",
        "g.yaml:2": b"a: 1\nb: \0\n",
    }
    for place, data in bad.items():
        put(place.partition(":")[0], data)
    put("empty.py", b""), put("empty.yaml", b"")
    good = put("z.py")
    run = migrate("--write", ".")
    assert run.status == 1 and good.read_bytes() == NEW
    assert [line.partition(": error: ")[0] for line in run.err.splitlines()[:-1]] == list(bad)
    assert all(Path(place.partition(":")[0]).read_bytes() == data for place, data in bad.items())


def test_a_fault_of_the_parser_stops_only_its_file(migrate, monkeypatch):
    bad, good = put("a.py"), put("b.yaml", OLD_YAML.encode())
    monkeypatch.setattr(libcst, "parse_module", lambda _: [][0])
    run = migrate("--write", ".")
    assert run.status == 1 and "a.py:1: error: cannot rewrite: IndexError" in run.err
    assert (bad.read_bytes(), good.read_bytes()) == (OLD, NEW_YAML.encode())


def test_the_syntax_of_later_pythons(rewrite):
    later = b"type Pair[T] = tuple[T, T]\n"
    assert rewrite(later + OLD) == (later + NEW, [])


@pytest.mark.parametrize(
    "arguments", [[], ["absent.py"], [""], ["notes.txt"], ["--write", "--check"]], ids=str
)
def test_misuse_changes_nothing(migrate, arguments):
    path = put("train.py")
    put("notes.txt")
    run = migrate("--write", "train.py", *arguments) if arguments else migrate()
    assert (run.status, run.out, run.err.count("\n")) == (2, b"", 1)
    assert path.read_bytes() == OLD


def test_what_a_folder_includes(migrate):
    taken = [put("a/train.py"), put("a/b/TRAIN.PY"), put("a/env/mine.py")]
    left = [
        put(f"a/{name}")
        for name in (
            *(".git/x.py", "venv/x.py", "conda/x.py", "lib/site-packages/x.py", "notes.txt"),
            *("speechbrain/core.py", "results/1/train.py", "b/old_train.py"),
        )
    ]
    put("a/venv/pyvenv.cfg"), put("a/conda/conda-meta/history")
    run = migrate("--write", "a", "a/train.py", "--exclude=results/", "--exclude=b/old_*")
    assert run.out.count(b"rewrote") == 3 and "SpeechBrain itself" in run.err
    assert {path.read_bytes() for path in taken} == {NEW}
    assert {path.read_bytes() for path in left} == {OLD}
    script = put("train", b"#!/usr/bin/env python3\n" + OLD)
    assert migrate("--write", "a/.git", "a/venv", script).out.count(b"rewrote") == 3


def test_links(migrate):
    inside, cached = put("recipe/train.py"), put("cache/custom.py")
    links = {
        "again.py": "train.py",
        "custom.py": "../cache/custom.py",
        "loop": ".",
        "no.py": "no.py",
    }
    for name, target in links.items():
        Path("recipe", name).symlink_to(target)
    run = migrate("--write", "recipe")
    assert (run.status, run.out) == (0, b"rewrote recipe/train.py\n")
    assert "recipe/custom.py: note: skipped" in run.err
    assert (inside.read_bytes(), cached.read_bytes()) == (NEW, OLD)
    migrate("--write", "recipe/custom.py")
    assert cached.read_bytes() == NEW and all(Path("recipe", name).is_symlink() for name in links)


def test_modes_are_kept_and_other_files_untouched(migrate):
    changed, same = put("a.py"), put("b.py", NEW)
    changed.chmod(0o751)
    for path in (changed, same):
        os.utime(path, (0, 0))
    migrate("--write", ".")
    assert changed.stat().st_mode & 0o7777 == 0o751
    # A stale time would let Python use the old bytecode.
    assert changed.stat().st_mtime > 0 and same.stat().st_mtime == 0


def test_a_read_only_file_stays(migrate, monkeypatch):
    locked, other = put("a.py"), put("b.py")
    locked.chmod(0o444)
    if os.access(locked, os.W_OK):
        # As for any user but root.
        monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200))
    run = migrate("--write", ".")
    assert run.status == 1 and "a.py: error: cannot write: the file is read-only" in run.err
    assert (locked.read_bytes(), other.read_bytes()) == (OLD, NEW)


def test_a_full_disk_loses_nothing(migrate, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = put("a.py")
    monkeypatch.setattr(os, "fsync", full)
    run = migrate("--write", ".")
    assert run.status == 1 and "No space left" in run.err
    assert path.read_bytes() == OLD and os.listdir() == ["a.py"]


def test_an_edit_made_meanwhile_is_not_lost(migrate, monkeypatch):
    path = put("a.py")
    monkeypatch.setattr(os, "fsync", lambda _: path.write_bytes(b"edited\n"))
    assert migrate("--write", ".").status == 1
    assert path.read_bytes() == b"edited\n"


def test_json_has_the_lines_of_the_file_on_disk(migrate):
    put("a.py", b"p.load_collected(\n    d\n)\nimport speechbrain.pretrained\n"), put("b.py", NEW)
    for mode, line in [([], 4), (["--write"], 2)]:
        run = migrate("--json", *mode, ".")
        (result,) = json.loads(run.out)
        assert (result["path"], result["written"], run.err) == ("a.py", bool(mode), "")
        assert "+p.load_collected()\n" in result["diff"]
        assert [(found["line"], found["kind"]) for found in result["findings"]] == [(line, "note")]


def test_a_large_tree_without_torch(migrate, tmp_path):
    paths = [put(f"{a}/{b}.py") for a, b in itertools.product(range(8), repeat=2)]
    script = """if True:
        import sys
        sys.modules.update(torch=None, speechbrain=None)
        from lowmem_ckpt.cli.main import main
        sys.exit(main(["migrate", "--write", sys.argv[1]]))
    """
    printed = run_python("-c", script, tmp_path)
    assert printed.splitlines() == [f"rewrote {tmp_path / path}" for path in paths]
    assert {path.read_bytes() for path in paths} == {NEW}
