"""Rewrites one HyperPyYAML file. It is parsed only: nothing is constructed or included."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from lowmem_ckpt import text_files
from lowmem_ckpt.migrate.edits import Edits, Span, UnreadableError
from lowmem_ckpt.migrate.names import (
    AVERAGE_ON_CPU,
    FUNCTIONS,
    HOOK_TABLES,
    METHODS,
    PACKAGE,
    REPLACED,
    advice_on_moved,
    keeps_device,
    public_name,
)

_TAG = re.compile(r"!(?:new|name|apply|applyref|module):([\w.]+)")
_COLON = re.compile(r"(?:[ \t]*:)?")

# Bytes of other encodings, and what only some parsers take for a line end.
_UNPARSABLE = re.compile("[\x7f-\x9f\u2028\u2029\udc80-\udcff]")


@dataclass
class _Node:
    event: events.NodeEvent
    start: int
    end: int
    depth: int
    children: list["_Node"] = field(default_factory=list)

    @property
    def tag(self) -> str:
        return getattr(self.event, "tag", None) or ""

    @property
    def target(self) -> str:
        """The Python name in its tag."""
        match = _TAG.match(self.tag)
        return match[1] if match else ""

    @property
    def text(self) -> str | None:
        return getattr(self.event, "value", None)

    def pairs(self) -> list[tuple["_Node", "_Node"]]:
        is_mapping = isinstance(self.event, events.MappingStartEvent)
        return list(zip(self.children[::2], self.children[1::2], strict=True)) if is_mapping else []


def decode(data: bytes) -> tuple[str, str]:
    """Bytes that are not UTF-8, such as accents in a Windows code page, pass through unchanged."""
    encoding = text_files.encoding_of(data)
    try:
        return data.decode(encoding, "surrogateescape"), encoding
    except UnicodeDecodeError as error:
        raise UnreadableError(1, f"cannot decode: {error}") from None


def rewrite(text: str) -> Edits:
    edits = Edits(text)
    if "speechbrain" not in text and PACKAGE not in text and _parses_quickly(text):
        return edits
    try:
        nodes = list(_nodes(text))
    except MarkedYAMLError as error:
        line = edits.line_of(error.problem_mark.index if error.problem_mark else 0)
        raise UnreadableError(line, f"cannot parse: {error.problem}{_hint(edits, line)}") from None
    except ReaderError as error:
        raise UnreadableError(
            edits.line_of(error.position), f"cannot parse: {error.reason}"
        ) from None
    device_stays = keeps_device()
    for node in nodes:
        if node.target:
            _rewrite_tagged(edits, node, device_stays)
    _check_result(edits, nodes)
    return edits


def _parsable(text: str) -> str:
    """The offsets stay the same."""
    return _UNPARSABLE.sub("x", text).replace("\t", " ")


def _check_result(edits: Edits, nodes: list[_Node]) -> None:
    """A slip in the indentation would still parse, and mean something else."""
    kept = [node for node in nodes if node.text and not edits.is_deleted(node.start)]
    if len(kept) == sum(bool(node.text) for node in nodes):
        return
    with contextlib.suppress(MarkedYAMLError):
        new = [(node.depth, node.text) for node in _nodes(edits.result()) if node.text]
        if new == [(node.depth, node.text) for node in kept]:
            return
    first = next(node for node in nodes if edits.is_deleted(node.start))
    raise UnreadableError(edits.line_of(first.start), "cannot rewrite this layout safely")


def _hint(edits: Edits, line: int) -> str:
    """Name a cause that cannot be seen. The parser often stumbles a line later."""
    for number in range(line, max(line - 2, 0), -1):
        text = edits.lines[number - 1]
        if text.lstrip(" ").startswith("\t"):
            return f" (line {number} is indented with a tab)"
        if "\xa0" in text:
            return f" (line {number} has a no-break space)"
    return ""


def _parses_quickly(text: str) -> bool:
    """The C parser is quick, but its offsets and its idea of a tag differ from HyperPyYAML's."""
    try:
        for _ in yaml.parse(_parsable(text), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            pass
    except yaml.YAMLError:
        return False
    return True


def _nodes(text: str) -> Iterator[_Node]:
    """HyperPyYAML reads with ruamel, whose YAML 1.2 takes more than PyYAML does."""
    open_nodes: list[_Node] = []
    for event in YAML(typ="safe", pure=True).parse(_parsable(text)):
        if isinstance(event, events.CollectionEndEvent):
            node = open_nodes.pop()
            node.end = event.end_mark.index
            yield node
        elif isinstance(event, events.NodeEvent):
            node = _Node(event, event.start_mark.index, event.end_mark.index, len(open_nodes))
            if open_nodes:
                open_nodes[-1].children.append(node)
            if isinstance(event, events.CollectionStartEvent):
                open_nodes.append(node)
            else:
                yield node


def _rewrite_tagged(edits: Edits, node: _Node, device_stays: bool) -> None:
    owner, _, method = node.target.rpartition(".")
    old = node.target if public_name(node.target) and method not in METHODS else owner
    # An anchor and a comment can come before the tag.
    before_tag = re.compile(r"(?:&\S+(?:\s+#.*)*\s+)?").match(edits.text, node.start)
    start = edits.text.find(node.target, before_tag.end() if before_tag else node.start)
    if start < 0:
        return
    if old in REPLACED:
        edits.replace((start, start + len(old)), f"{PACKAGE}.{REPLACED[old]}")
    if message := advice_on_moved(node.target):
        edits.report(start, "note", message)
    if device_stays:
        return
    name = public_name(old)
    if name in FUNCTIONS:
        _remove_device(edits, node, name, FUNCTIONS[name])
    elif name and old == owner and method in METHODS:
        _remove_device(edits, node, method, METHODS[method] + 1)
    elif name in ("Checkpointer", "Pretrainer"):
        _check_constructor(edits, node, name)
    elif node.target.endswith(".run_on_main"):
        _check_handed_on(edits, node)


def _check_handed_on(edits: Edits, node: _Node) -> None:
    for child in node.children:
        name = child.target.rpartition(".")[2]
        if name in (*FUNCTIONS, *METHODS) and "device" in edits.text[node.start : node.end]:
            edits.report(child.start, "note", f"if this passes a device on to {name}, delete it")


def _check_constructor(edits: Edits, node: _Node, name: str) -> None:
    for key, value in node.pairs():
        if key.text == "device":
            edits.report(key.start, "todo", f"{name} has never taken `device`: delete it")
        for _, hook in value.pairs() if key.text in HOOK_TABLES else ():
            label = hook.text if hook.tag == "!ref" else hook.target
            if label and label.partition(".")[0] not in ("speechbrain", PACKAGE):
                edits.report(hook.start, "note", f"check that the hook {label} needs no `device`")


def _remove_device(edits: Edits, node: _Node, name: str, position: int) -> None:
    pairs = node.pairs()
    if {key.text for key, _ in pairs} == {"_args", "_kwargs"}:
        for _, packed in pairs:
            _remove_device(edits, packed, name, position)
        return
    items = pairs or [(child, child) for child in node.children]
    spans = [(key.start, _end_of(edits, key, value)) for key, value in items]
    for index, (key, value) in enumerate(items):
        if not (key.text == "device" if pairs else index == position):
            continue
        if not _is_simple(value) or not _remove_entry(edits, node, spans, index):
            edits.report(key.start, "todo", f"delete the device from {name}; more may depend on it")
        elif name == "average_checkpoints" and value.text not in ("cpu", "null", "~", ""):
            edits.report(node.start, "note", AVERAGE_ON_CPU)


def _end_of(edits: Edits, key: _Node, value: _Node) -> int:
    """A value that is left out has the place of whatever comes next."""
    colon = _COLON.match(edits.text, key.end) if value.start == value.end else None
    return colon.end() if colon else value.end


def _is_simple(value: _Node) -> bool:
    """Neither an anchor that others refer to, nor a call with effects of its own."""
    if isinstance(value.event, events.AliasEvent):
        return True
    if value.event.anchor or getattr(value.event, "style", None) in ("|", ">"):
        return False
    if value.target == "torch.device":
        is_flow = getattr(value.event, "flow_style", False)
        return bool(is_flow) and all(map(_is_simple, value.children))
    return not value.target and isinstance(value.event, events.ScalarEvent)


def _remove_entry(edits: Edits, node: _Node, spans: list[Span], index: int) -> bool:
    start, end = spans[index]
    if "#" in edits.text[start:end]:
        return False
    if getattr(node.event, "flow_style", False):
        edits.remove_items(spans, [index])
        return True
    before = edits.text[edits.line_starts[edits.line_of(start) - 1] : start]
    # Only a tag makes an empty node stand for no arguments.
    if before.strip() != ("" if node.pairs() else "-") or not (node.tag or len(spans) > 1):
        return False
    edits.remove_items([(start - len(before.lstrip()), end)], [0])
    return True
