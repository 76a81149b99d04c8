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
    "check",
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
    "torch_versions",
    "torch_private",
    "background",
    "threads",
    "cleanup",
    "text_files",
    "supported",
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
            assert package != "speechbrain" or layer in ("check", "brain", "dropin"), path


# Functions by their full names, and methods that only a path has.
FILE_FUNCTIONS = re.compile(
    r"(io\.|codecs\.)?open|io\.FileIO|(shutil|tempfile|fcntl|filecmp|glob)\.\w+|zipfile\.ZipFile"
    r"|torch\.(load|from_file)|np\.(load|save\w*|fromfile|memmap)"
    r"|os\.(open|[lf]?stat|listdir|scandir|walk|access|m(k|ake)dirs?|rmdir|unlink|remove|renames?"
    r"|replace|(sym|read)?link|utime|ch(mod|own)|f?(data)?sync|f?truncate|p(read|write)v?|posix_\w+)"
    r"|os\.path\.(l?exists|is(file|dir|link)|getsize|get.time|realpath|samefile)"
)
PATH_METHODS = re.compile(
    r"exists|is_(file|dir|symlink)|l?stat|iterdir|r?glob|resolve|mkdir|rmdir|unlink|touch|chmod"
    r"|(read|write)_(text|bytes)|readlink|(sym|hard)link_to|samefile"
)


def file_system_calls(source):
    tree = ast.parse(source)
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        # A function may also be handed on, as to `map`.
        for node in (call.func, *(a for a in call.args if isinstance(a, ast.Attribute))):
            name = ast.unparse(node)
            owner, _, method = name.rpartition(".")
            is_path = owner not in ("", "storage", "os", "os.path")
            # Our own `open` methods take options, and a path's takes nothing or a mode.
            opens = method == "open" and all(isinstance(a, ast.Constant) for a in call.args)
            if FILE_FUNCTIONS.fullmatch(imported.get(name, name)) or (
                is_path and (opens or PATH_METHODS.fullmatch(method))
            ):
                yield name


def test_only_the_storage_layer_calls_the_file_system():
    found = {
        path.relative_to(ROOT).as_posix(): calls
        for path in SOURCES
        # `migrate` edits source files, and no checkpoints.
        if path.relative_to(ROOT).parts[1] not in ("storage", "migrate")
        and (calls := list(file_system_calls(path.read_text(encoding="utf-8"))))
    }
    assert found == {}


@pytest.mark.parametrize(
    "line",
    [
        "open(path)",
        "path.open('rb')",
        "os.listdir(path)",
        "(folder / name).exists()",
        "filter(Path.is_file, paths)",
        "from os.path import isdir; isdir(path)",
        "shutil.rmtree(path)",
    ],
)
def test_a_file_system_call_would_be_caught(line):
    assert list(file_system_calls(line))


def test_importing_is_light_and_patches_nothing():
    run_python(
        "-c",
        """if True:
        import contextlib, sys, lowmem_ckpt
        from lowmem_ckpt.store import checkpoint, health, publishing, retention
        assert not {"torch", "speechbrain"} & set(sys.modules)
        import speechbrain.utils.checkpoints as plain
        # These register hooks of their own.
        with contextlib.suppress(ImportError):
            import speechbrain.nnet.adapters
        import speechbrain.processing.features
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
