"""The layers, the imports and the wheel."""

import ast
import re
import shutil
import zipfile

import pytest

import lowmem_ckpt
from tests.support import ROOT, run_python

# Each may import itself and those after it.
LAYERS = [
    "__init__",
    "__main__",
    "cli",
    "migrate",
    "brain",
    "dropin",
    "models",
    "tools",
    "store",
    "state",
    "formats",
    "streaming",
    "storage",
    "interrupts",
    "torch_private",
    "background",
    "threads",
    "cleanup",
    "syncing",
    "errors",
]
SOURCES = sorted((ROOT / "lowmem_ckpt").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_the_layers():
    assert SOURCES
    for path in SOURCES:
        layer = path.relative_to(ROOT).with_suffix("").parts[1]
        for package, *inner in imports(path):
            if package == "lowmem_ckpt":
                assert inner[0] in LAYERS[LAYERS.index(layer) :], (path, inner)
            assert package != "speechbrain" or layer in ("brain", "dropin"), path


def test_importing_is_light_and_patches_nothing():
    run_python(
        "-c",
        """if True:
        import sys, lowmem_ckpt
        from lowmem_ckpt.store import checkpoint, publishing, retention
        assert not {"torch", "speechbrain"} & set(sys.modules)
        import speechbrain.utils.checkpoints as plain
        # These register hooks of their own.
        import speechbrain.nnet.adapters, speechbrain.processing.features
        import speechbrain.utils.epoch_loop
        def state():
            return dict(vars(plain)), dict(plain.DEFAULT_LOAD_HOOKS), dict(vars(plain.Checkpointer))
        before = state()
        from lowmem_ckpt import *
        assert state() == before
        """,
    )


def test_an_unknown_name():
    with pytest.raises(AttributeError, match="Checkpointr"):
        lowmem_ckpt.Checkpointr  # noqa: B018


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "lowmem_ckpt", source / "lowmem_ckpt")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    run_python("-c", "import setuptools.build_meta as b; b.build_wheel('..')", cwd=source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        expected = {path.relative_to(ROOT).as_posix() for path in SOURCES}
        assert expected | {"lowmem_ckpt/py.typed"} <= set(archive.namelist())
        archive.extractall(tmp_path / "site")
    example = (ROOT / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0]
    output = run_python(
        "-c", f"{example}\nprint(lowmem_ckpt.__file__)", cwd=tmp_path, PYTHONPATH=tmp_path / "site"
    )
    assert str(tmp_path / "site") in output and list(tmp_path.glob("save/CKPT*/model.ckpt"))


def test_links_in_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page, name, anchor)
