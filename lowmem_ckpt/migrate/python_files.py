"""Rewrites one Python file."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Callable

import libcst as cst

from lowmem_ckpt.migrate.calls import rewrite_calls
from lowmem_ckpt.migrate.edits import Edits, UnreadableError
from lowmem_ckpt.migrate.hooks import own_methods, rewrite_hooks
from lowmem_ckpt.migrate.imports import rewrite_imports
from lowmem_ckpt.migrate.names import (
    HOOK_METHODS,
    HOOK_TABLES,
    METHODS,
    PACKAGE,
    REPLACED,
    advice_on_moved,
    may_use_moved,
)
from lowmem_ckpt.migrate.syntax import Source

# A YAML tag, or a name alone, as `import_module` and `mock.patch` take it.
_QUOTED = re.compile(
    r"!(?:new|name|apply|applyref):(speechbrain[\w.]+)|\A['\"]?(speechbrain\.[\w.]+)['\"]?\Z"
)
_NAMES = {*REPLACED.values(), *METHODS, *HOOK_TABLES, "add_custom_hooks", "add_recoverable"}
_ANY_WORD = re.compile("|".join([*_NAMES, *HOOK_METHODS, "speechbrain", "device"]))


def decode(data: bytes) -> tuple[str, str]:
    """Return the text and its encoding, by Python's own rules."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return data.decode(encoding), encoding
    except (SyntaxError, LookupError) as error:
        raise UnreadableError(1, f"cannot decode: {error}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"cannot decode as {error.encoding}: add a `# coding:` line, or save as UTF-8"
        raise UnreadableError(line, message) from None


def rewrite(text: str, *, is_package: bool) -> Edits:
    edits = Edits(text)
    try:
        tree = _parse(text)
    except (SyntaxError, ValueError) as error:
        # libcst also reads the syntax of later Pythons.
        try:
            source = Source(edits)
        except (UnreadableError, cst.CSTValidationError):
            message = f"cannot parse: {getattr(error, 'msg', error)}"
            raise UnreadableError(getattr(error, "lineno", None) or 1, message) from None
        _rewrite(source, is_package)
        _check_result(edits, cst.parse_module)
        return edits
    # libcst is a hundred times slower than `ast`, and most files have nothing for it.
    if _ANY_WORD.search(text) and _is_concerned(tree):
        _rewrite(Source(edits), is_package)
        _check_result(edits, _parse)
    return edits


def _check_result(edits: Edits, parse: Callable[[str], object]) -> None:
    try:
        parse(edits.result())
    except (SyntaxError, cst.ParserSyntaxError) as error:
        line = error.lineno if isinstance(error, SyntaxError) else error.editor_line
        raise UnreadableError(line or 1, "cannot rewrite this layout without breaking it") from None


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        # Such as of invalid escapes, which are none of our business.
        warnings.simplefilter("ignore")
        return ast.parse(text)


def _is_concerned(tree: ast.Module) -> bool:
    words: set[str] = set()
    docstrings: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr):
            docstrings.add(node.value)
        elif isinstance(node, ast.Constant):
            text = node.value if isinstance(node.value, str) and node not in docstrings else ""
            if text in METHODS or _QUOTED.search(text):
                return True
        elif isinstance(node, ast.Call):
            may_pass = len(node.args) > 2 or any(k.arg == "device" for k in node.keywords)
            if may_pass and getattr(node.func, "attr", None) in HOOK_METHODS:
                return True
        else:
            for field in ("id", "attr", "arg", "name", "module"):
                if isinstance(name := getattr(node, field, None), str):
                    words.update(name.split("."))
    return (
        may_use_moved(words) or not words.isdisjoint(_NAMES) or {"end_of_epoch", "device"} <= words
    )


def _rewrite(source: Source, is_package: bool) -> None:
    rewrite_calls(source, own_methods(source))
    rewrite_hooks(source)
    rewrite_imports(source, keep_unused=is_package)
    _report_names_in_strings(source)
    for function in source.all(cst.FunctionDef):
        names = [parameter.name.value for parameter in function.params.params]
        if function.name.value == "_call_load_hooks" and "device" in names:
            source.report(function, "todo", "this overrides a private method of SpeechBrain 0.5")


def _report_names_in_strings(source: Source) -> None:
    strings: list[cst.SimpleString | cst.FormattedStringText] = [
        *source.all(cst.SimpleString),
        *source.all(cst.FormattedStringText),
    ]
    for string in strings:
        if isinstance(source.parent(string), cst.Expr):
            continue
        for match in _QUOTED.finditer(string.value):
            name = match[1] or match[2]
            message = advice_on_moved(name)
            if name in REPLACED:
                message = f"this string names {name}: it may need {PACKAGE}.{REPLACED[name]}"
            if message:
                line = source.line(string) + string.value.count("\n", 0, match.start())
                source.edits.report(source.edits.line_starts[line - 1], "note", message)
