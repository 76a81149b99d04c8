"""A parsed Python file: where its nodes are, and what its names stand for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import Assignment, MetadataWrapper, PositionProvider, ScopeProvider

from lowmem_ckpt.migrate.edits import Edits, Kind, Span, UnreadableError, split_lines
from lowmem_ckpt.migrate.names import REPLACED, public_name

Node = TypeVar("Node", bound=cst.CSTNode)
Import = cst.Import | cst.ImportFrom
Function = cst.FunctionDef | cst.Lambda
_Line = cst.SimpleStatementLine | cst.SimpleStatementSuite


class _Index(cst.CSTVisitor):
    def __init__(self) -> None:
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.nodes: defaultdict[type, list[cst.CSTNode]] = defaultdict(list)
        self._path: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if self._path:
            self.parents[node] = self._path[-1]
        self.nodes[type(node)].append(node)
        self._path.append(node)
        return True

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self._path.pop()

    # The inherited two look up a method by name for every field of every node.
    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None: ...

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None: ...


class Source:
    """The tree only locates edits. Printing it again would even out mixed line ends."""

    def __init__(self, edits: Edits) -> None:
        self.edits = edits
        text = re.sub(r"\r\n?", "\n", edits.text)
        try:
            module = cst.parse_module(text)
        except cst.ParserSyntaxError as error:
            raise UnreadableError(error.editor_line, f"cannot parse: {error.message}") from None
        wrapper = MetadataWrapper(module, unsafe_skip_copy=True)
        self._positions = wrapper.resolve(PositionProvider)
        self._scopes = wrapper.resolve(ScopeProvider)
        self._lines = split_lines(text)
        self._printed = split_lines(module.code)
        index = _Index()
        module.visit(index)
        self._parents, self._nodes = index.parents, index.nodes
        self._removed: set[cst.CSTNode] = set()
        self.module = module
        self.stars = [s for s in self.all(cst.ImportFrom) if isinstance(s.names, cst.ImportStar)]
        for comment in self.all(cst.Comment):
            if self._is_located(comment):
                edits.protect_comment(*self.span(comment))

    def all(self, kind: type[Node]) -> list[Node]:
        return cast(list[Node], self._nodes[kind])

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents.get(node, self.module)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, kind: type[Node]) -> Node | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kind)), None)

    def is_inside(self, node: cst.CSTNode, outer: cst.CSTNode) -> bool:
        return node is outer or outer in self.ancestors(node)

    def call_taking(self, node: cst.CSTNode) -> cst.Call | None:
        """The call of which `node` is an argument."""
        call = self.parent(self.parent(node))
        return (
            call if isinstance(self.parent(node), cst.Arg) and isinstance(call, cst.Call) else None
        )

    def line(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def span(self, node: cst.CSTNode) -> Span:
        if not self._is_located(node):
            raise UnreadableError(self.line(node), "libcst cannot keep the layout of this line")
        place, starts = self._positions[node], self.edits.line_starts
        start = starts[place.start.line - 1] + place.start.column
        # The bounds of this one include its comma.
        if isinstance(node, cst.ParamStar):
            return start, start + 1
        end = starts[place.end.line - 1] + place.end.column
        # libcst leaves out a parameter's default, and an expression's parentheses.
        if isinstance(node, cst.Param) and (last := node.default or node.annotation):
            inner = last.annotation if isinstance(last, cst.Annotation) else last
            end = self.span(inner.rpar[-1] if inner.rpar else inner)[1]
        return start, end

    def _is_located(self, node: cst.CSTNode) -> bool:
        """Positions are those in libcst's printed text, which lacks the odd blank or form feed."""
        lines = slice(self.line(node) - 1, self._positions[node].end.line)
        return "".join(self._printed[lines]).rstrip() == "".join(self._lines[lines]).rstrip()

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def report(self, node: cst.CSTNode, kind: Kind, message: str) -> None:
        self.edits.report(self.edits.line_starts[self.line(node) - 1], kind, message)

    def is_removed(self, node: cst.CSTNode) -> bool:
        return self.edits.is_deleted(self.span(node)[0])

    def remove_items(self, items: Sequence[cst.CSTNode], removed: Sequence[cst.CSTNode]) -> None:
        owner = self.parent(items[0])
        self.edits.remove_items(
            [self.span(item) for item in items],
            [index for index, item in enumerate(items) if item in removed],
            is_tuple=isinstance(owner, cst.Tuple),
        )

    def remove_statements(self, statements: Sequence[cst.BaseSmallStatement]) -> None:
        """A block that would be left empty gets a `pass`."""
        for statement in statements:
            line = cast(cst.SimpleStatementLine, self.parent(statement))
            block = self.parent(line)
            lines = block.body if isinstance(block, cst.IndentedBlock | cst.Module) else [line]
            gone = {*self._removed, statement}
            if all(isinstance(other, _Line) and gone >= set(other.body) for other in lines):
                self.edits.replace(self.span(statement), "pass")
            else:
                self._removed.add(statement)
                self.remove_items(line.body, [s for s in line.body if s in self._removed])

    def bindings(self, name: str, seen_from: cst.CSTNode) -> list[cst.CSTNode]:
        """The nodes that give `name` a value, except for the `= None` after a failed import."""
        scope = self._scopes.get(seen_from)
        found = {a.node for a in scope[name] if isinstance(a, Assignment)} if scope else set()
        return sorted((n for n in found if not is_name(self.assigned(n), "None")), key=self.line)

    def uses(self, name: str, binding: cst.CSTNode) -> list[cst.Name]:
        return [
            node
            for node in self.all(cst.Name)
            if node.value == name
            and node is not binding
            and self.is_variable(node)
            and binding in self.bindings(name, node)
        ]

    def is_variable(self, node: cst.Name) -> bool:
        """Not an attribute's name, a keyword, a parameter or a part of an import."""
        parent = self.parent(node)
        if any(getattr(parent, field, None) is node for field in ("attr", "keyword", "name")):
            return False
        return not any(isinstance(outer, Import) for outer in self.ancestors(node))

    def assigned(self, target: cst.CSTNode) -> cst.BaseExpression | None:
        parent = self.parent(target)
        if getattr(parent, "target", None) is not target:
            return None
        statement = self.parent(parent) if isinstance(parent, cst.AssignTarget) else parent
        return statement.value if isinstance(statement, cst.Assign | cst.AnnAssign) else None

    def definition(self, node: cst.CSTNode) -> cst.CSTNode:
        """Follow variables that are set once to their value, function, class or parameter."""
        seen = set()
        while isinstance(node, cst.Name) and node not in seen:
            seen.add(node)
            bindings = self.bindings(node.value, node)
            if len(bindings) == 1 and not isinstance(bindings[0], Import):
                node = self.assigned(bindings[0]) or bindings[0]
        return node

    def values(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """All that this file assigns to a variable or an attribute, except for `None`."""
        node = self.definition(node)
        if isinstance(node, cst.Name):
            return [self.assigned(found) or found for found in self.bindings(node.value, node)]
        if not isinstance(node, cst.Attribute):
            return [node]
        assigned = (self.assigned(other) for other in self.namesakes(node))
        return [v for v in assigned if v and not is_name(v, "None")]

    def namesakes(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """The expressions that are spelled like `node`, in its class if it starts at `self`."""
        root = node
        while isinstance(root, cst.Attribute | cst.Subscript):
            root = root.value
        if not isinstance(root, cst.Name):
            return []
        kind = cst.ClassDef if root.value == "self" else cst.FunctionDef
        bindings = self.bindings(root.value, root)
        outer = self.enclosing(bindings[0], kind) if bindings else None
        return [
            other
            for other in self.all(type(node))
            if last_name(other) == last_name(node)
            and self.code(other) == self.code(node)
            and self.is_inside(other, outer or self.module)
        ]

    def origins(
        self, node: cst.CSTNode, seen: tuple[cst.CSTNode, ...] = ()
    ) -> list[tuple[str | None, cst.CSTNode]]:
        """Each full name that a dotted name may stand for, and the statement that says so."""
        if isinstance(node, cst.Attribute):
            outer = self.origins(node.value, seen)
            return [(name and f"{name}.{node.attr.value}", origin) for name, origin in outer]
        if not isinstance(node, cst.Name) or node in seen:
            return [(None, node)]
        found: list[tuple[str | None, cst.CSTNode]] = []
        for binding in self.bindings(node.value, node):
            if isinstance(binding, Import):
                found += [
                    (_unaliased(full), binding)
                    for _, name, full in imported(binding)
                    if name == node.value
                ]
            elif value := self.assigned(binding):
                found += self.origins(value, (*seen, node))
            else:
                found.append((None, binding))
        if not found:
            names = [(_unaliased(f"{module_of(star)}.{node.value}"), star) for star in self.stars]
            found += [(name, star) for name, star in names if _is_in_star(name)]
        return found or [(None, node)]

    def full_name(self, node: cst.CSTNode) -> str | None:
        names = {name for name, _ in self.origins(node)}
        return names.pop() if len(names) == 1 else None

    def public_name(self, node: cst.CSTNode) -> str | None:
        names = {public_name(name) for name, _ in self.origins(node)}
        return names.pop() if len(names) == 1 else None

    def lineage(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """A class and its bases: those of this file as definitions, the others as expressions."""
        found = [self.definition(node)]
        for known in found:
            if isinstance(known, cst.ClassDef):
                bases = [self.definition(base.value) for base in known.bases]
                found += [b for b in bases if b not in found and not is_name(b, "object")]
        return found

    def class_of(self, function: Function) -> cst.ClassDef | None:
        outer = self.enclosing(function, cst.ClassDef)
        is_method = outer and self.enclosing(function, cst.FunctionDef) is self.enclosing(
            outer, cst.FunctionDef
        )
        return outer if is_method else None


def _unaliased(full_name: str) -> str:
    """A recipe's own module may hand on its `import speechbrain as sb`."""
    return "speechbrain" if full_name.endswith(".sb") else full_name


def _is_in_star(full_name: str) -> bool:
    if full_name == "speechbrain":
        return True
    modules = (name.rpartition(".")[0] for name in REPLACED)
    is_ours = public_name(full_name) in REPLACED.values()
    return is_ours or (full_name.startswith("speechbrain.utils.") and full_name in modules)


def module_of(statement: cst.ImportFrom) -> str:
    name = get_full_name_for_node(statement.module) if statement.module else ""
    return "." * len(statement.relative) + str(name)


def imported(statement: Import) -> Iterator[tuple[cst.ImportAlias, str, str]]:
    """Each part of an import, with the variable that it sets and that variable's full name."""
    if isinstance(statement.names, cst.ImportStar):
        return
    for alias in statement.names:
        name, variable = alias.evaluated_name, alias.evaluated_alias
        if isinstance(statement, cst.ImportFrom):
            yield alias, variable or name, f"{module_of(statement)}.{name}"
        else:
            package = name.partition(".")[0]
            yield alias, variable or package, name if variable else package


def is_name(node: cst.CSTNode | None, name: str) -> bool:
    return isinstance(node, cst.Name) and node.value == name


def last_name(node: cst.CSTNode) -> str:
    """`c` for `c`, `a.b.c` and `a["c"]`."""
    if isinstance(node, cst.Subscript) and isinstance(index := node.slice[0].slice, cst.Index):
        return string_value(index.value) or ""
    if isinstance(node, cst.Attribute):
        return node.attr.value
    return node.value if isinstance(node, cst.Name) else ""


def string_value(node: cst.CSTNode) -> str | None:
    return node.raw_value if isinstance(node, cst.SimpleString) else None


def positional(call: cst.Call) -> list[cst.Arg]:
    return [arg for arg in call.args if not arg.keyword and arg.star != "**"]


def argument(call: cst.Call, keyword: str, position: int | None = None) -> cst.Arg | None:
    for arg in call.args:
        if is_name(arg.keyword, keyword):
            return arg
    leading = [] if position is None else positional(call)[: position + 1]
    is_there = position == len(leading) - 1 and not any(arg.star for arg in leading)
    return leading[-1] if is_there else None


def is_super(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and is_name(node.func, "super")
