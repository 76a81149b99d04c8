"""Rewrites one Python file: its imports here, and its calls and hooks through their modules."""

import ast
import io
import re
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Callable

import libcst as cst

from lowmem_ckpt.migrate.calls import rewrite_calls
from lowmem_ckpt.migrate.edits import Edits, UnreadableError
from lowmem_ckpt.migrate.hooks import own_methods, rewrite_hooks
from lowmem_ckpt.migrate.names import (
    HOOK_METHODS,
    HOOK_TABLES,
    METHODS,
    PACKAGE,
    REPLACED,
    advice_on_moved,
    keeps_device,
    may_use_moved,
)
from lowmem_ckpt.migrate.syntax import Import, Source, imported, is_super, last_name, module_of

# A YAML tag, or a name alone, as `import_module` and `mock.patch` take it.
_QUOTED = re.compile(
    r"!(?:new|name|apply|applyref):(speechbrain[\w.]+)|\A['\"]?(speechbrain\.[\w.]+)['\"]?\Z"
)
_NAMES = {*REPLACED.values(), *METHODS, *HOOK_TABLES, "add_custom_hooks", "add_recoverable"}
_ANY_WORD = re.compile("|".join([*_NAMES, *HOOK_METHODS, "speechbrain", "device"]))

_LINE_LENGTH = 88
_NARROWER = "this check now fails for instances of SpeechBrain's own {}"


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
    if not keeps_device():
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


def rewrite_imports(source: Source, *, keep_unused: bool) -> None:
    """`keep_unused` is for a package's `__init__.py`, whose imports are there for others."""
    rewritten = _rewrite_dotted_names(source)
    needs_package = _places_for_import(source, list(rewritten))
    starred = _starred_names(source)
    statements: list[Import] = [*source.all(cst.Import), *source.all(cst.ImportFrom)]
    for statement in statements:
        unused = []
        if statement in rewritten and not keep_unused:
            unused = _unused(source, statement)
        _rewrite_statement(
            source, statement, unused, statement in needs_package, starred[statement]
        )
    _report_moved(source, statements)


def _rewrite_dotted_names(source: Source) -> dict[cst.CSTNode, list[cst.Attribute]]:
    """Return the rewritten names by the import that they started from."""
    rewritten = defaultdict(list)
    for node in source.all(cst.Attribute):
        if node.attr.value not in REPLACED.values() or source.enclosing(node, cst.ImportFrom):
            continue
        origins = source.origins(node)
        old = [(name, statement) for name, statement in origins if name in REPLACED]
        if not old or source.is_removed(node):
            continue
        new = f"{PACKAGE}.{node.attr.value}"
        if source.public_name(node) is None:
            source.report(node, "note", f"if this is SpeechBrain's, replace it with {new}")
        elif _is_assigned(source, node):
            source.report(node, "note", f"this patches SpeechBrain, and may not reach {new}")
        elif _is_type_check(source, node) or _is_skipped(source, node):
            # Ours are subclasses, so this holds for both as it stands.
            continue
        elif not all(_imports_package(b) for b in source.bindings(PACKAGE, node)):
            source.report(node, "todo", f"use {new} here; a variable hides the name {PACKAGE}")
        elif not all(_reaches(source, statement, node) for _, statement in old):
            source.report(node, "todo", f"import {PACKAGE} at the top, and use {new} here")
        else:
            source.edits.replace(source.span(node), new)
            for _, statement in old:
                rewritten[statement].append(node)
    return rewritten


def _reaches(source: Source, statement: cst.CSTNode, node: cst.CSTNode) -> bool:
    """A function's import can be seen from outside through `global`, but one beside it cannot."""
    function = source.enclosing(statement, cst.FunctionDef)
    return not function or source.is_inside(node, function)


def _is_assigned(source: Source, node: cst.CSTNode) -> bool:
    while isinstance(source.parent(node), cst.Attribute):
        node = source.parent(node)
    return getattr(source.parent(node), "target", None) is node


def _is_type_check(source: Source, node: cst.CSTNode) -> bool:
    while isinstance(source.parent(node), cst.Element | cst.Tuple | cst.BinaryOperation):
        node = source.parent(node)
    call = source.call_taking(node)
    if not call or last_name(call.func) not in ("isinstance", "issubclass"):
        return False
    return call.args[-1].value is node


def _is_skipped(source: Source, node: cst.CSTNode) -> bool:
    """`super(Brain, self)` skips the class, and with ours would land in SpeechBrain's."""
    call = source.call_taking(node)
    return bool(call and is_super(call) and call.args[0].value is node)


def _imports_package(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Import) and any(
        variable == full_name == PACKAGE for _, variable, full_name in imported(node)
    )


def _places_for_import(source: Source, anchors: list[cst.CSTNode]) -> list[cst.CSTNode]:
    """Ours goes beside SpeechBrain's import, and so runs wherever that one does."""
    existing: list[cst.CSTNode] = [s for s in source.all(cst.Import) if _imports_package(s)]
    places: list[cst.CSTNode] = []
    anchors.sort(key=lambda s: (bool(source.enclosing(s, cst.FunctionDef)), source.line(s)))
    for anchor in anchors:
        if not any(_covers(source, other, anchor) for other in [*existing, *places]):
            places.append(anchor)
    return places


def _covers(source: Source, statement: cst.CSTNode, anchor: cst.CSTNode) -> bool:
    """Whether `statement` has run by the time that the names of `anchor` are used."""
    function = source.enclosing(anchor, cst.FunctionDef)
    block = _block_of(source, statement)
    if function and not source.enclosing(statement, cst.FunctionDef):
        # A local import would hide this one from the function's earlier lines.
        is_global = block is source.module or isinstance(source.parent(block), cst.Try)
        return is_global and not source.enclosing(statement, cst.ClassDef)
    if not source.is_inside(anchor, block) or isinstance(source.parent(block), cst.ClassDef):
        return False
    first, last = source.line(anchor), source.line(statement)
    between = [s for s in getattr(block, "body", ()) if first <= source.line(s) <= last]
    only_imports = all(
        isinstance(s, Import) or (isinstance(s, cst.SimpleStatementLine) and _all_imports(s))
        for s in between
    )
    return last < first or (block is _block_of(source, anchor) and only_imports)


def _all_imports(line: cst.SimpleStatementLine) -> bool:
    return all(isinstance(statement, Import) for statement in line.body)


def _block_of(source: Source, statement: cst.CSTNode) -> cst.CSTNode:
    line = source.parent(statement)
    return source.parent(line) if isinstance(line, cst.SimpleStatementLine) else line


def _starred_names(source: Source) -> defaultdict[cst.CSTNode, set[str]]:
    names = defaultdict(set)
    for node in source.all(cst.Name) if source.stars else ():
        if node.value in REPLACED.values() and source.is_variable(node):
            for name, statement in source.origins(node):
                if name in REPLACED and statement in source.stars:
                    names[statement].add(node.value)
    return names


def _unused(source: Source, statement: Import) -> list[cst.ImportAlias]:
    """The imports whose last use has been rewritten."""
    unused = []
    for alias, variable, full_name in imported(statement):
        if full_name.partition(".")[0] != "speechbrain":
            continue
        uses = source.uses(variable, statement)
        # Doctests, quoted annotations and `__all__` use names too.
        mention = re.compile(rf"(?<![\w./]){variable}\.\w|^{variable}$")
        if (
            uses
            and all(source.is_removed(use) for use in uses)
            and not any(mention.search(s.raw_value) for s in source.all(cst.SimpleString))
        ):
            unused.append(alias)
    return unused


def _rewrite_statement(
    source: Source,
    statement: Import,
    unused: list[cst.ImportAlias],
    needs_package: bool,
    starred: set[str],
) -> None:
    parts = list(imported(statement))
    replaced = [(alias, variable) for alias, variable, name in parts if name in REPLACED]
    for alias, variable in replaced:
        for use in source.uses(variable, statement):
            if _is_type_check(source, use):
                source.report(use, "note", _NARROWER.format(alias.evaluated_name))
            elif _is_skipped(source, use):
                source.report(use, "note", f"this no longer skips SpeechBrain's own {variable}")
    if (
        isinstance(statement, cst.ImportFrom)
        and statement.module
        and 0 < len(replaced) == len(parts)
    ):
        source.edits.replace(source.span(statement.module), PACKAGE)
        return
    names = sorted(starred) + [
        alias.evaluated_name + (f" as {variable}" if alias.asname else "")
        for alias, variable in replaced
    ]
    added = [f"import {PACKAGE}"] if needs_package else []
    if names:
        added.append(f"from {PACKAGE} import {', '.join(names)}")
    removed = [*unused, *(alias for alias, _ in replaced)]
    if parts and len(removed) == len(parts):
        if not added:
            source.remove_statements([statement])
            return
        source.edits.replace(source.span(statement), added.pop(0))
    elif removed:
        source.remove_items([alias for alias, _, _ in parts], removed)
    if added:
        _add_after(source, statement, added)


def _add_after(source: Source, statement: Import, added: list[str]) -> None:
    start, end = source.span(statement)
    line = source.parent(statement)
    if not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1:
        source.edits.insert(end, "".join(f"; {text}" for text in added))
        return
    if len(added[-1]) > _LINE_LENGTH:
        head, _, names = added.pop().partition(" import ")
        indent = source.module.default_indent
        added += [f"{head} import (", *(f"{indent}{name}," for name in names.split(", ")), ")"]
    source.edits.add_lines(after=end - 1, indent_like=start, lines=added)


def _report_moved(source: Source, statements: list[Import]) -> None:
    for statement in statements:
        module = f"{module_of(statement)}." if isinstance(statement, cst.ImportFrom) else ""
        places: list[tuple[cst.CSTNode, str]] = [
            (alias, module + alias.evaluated_name) for alias, _, _ in imported(statement)
        ]
        for place, name in places or [(statement, f"{module}*")]:
            if message := advice_on_moved(name):
                source.report(place, "note", message)
    for node in source.all(cst.Attribute):
        if isinstance(source.parent(node), cst.Attribute | cst.ImportAlias | cst.ImportFrom):
            continue
        root: cst.CSTNode = node
        while isinstance(root, cst.Attribute):
            root = root.value
        message = advice_on_moved(source.full_name(node) or "")
        # Otherwise its import has been reported.
        if message and not advice_on_moved(source.full_name(root) or ""):
            source.report(node, "note", message)
