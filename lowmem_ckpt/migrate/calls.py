"""Removes `device` from calls of SpeechBrain's functions and methods."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import libcst as cst

from lowmem_ckpt.migrate.names import (
    AVERAGE_ON_CPU,
    FUNCTIONS,
    HOOK_TABLES,
    METHODS,
    PACKAGE,
    public_name,
)
from lowmem_ckpt.migrate.syntax import (
    Source,
    argument,
    is_name,
    is_super,
    last_name,
    positional,
    string_value,
)

# The names of SpeechBrain's methods under which a file uses a device itself, and in which classes.
OwnMethods = Mapping[str, Sequence[cst.ClassDef]]

_CLASSES = ("Checkpointer", "Pretrainer")
_KNOWN_PACKAGES = ("abc", "speechbrain", "torch", PACKAGE)
# What gives a Checkpointer away.
_CHECKPOINTER_METHODS = {
    *("add_recoverable", "add_recoverables", "find_checkpoint", "find_checkpoints"),
    *("recover_if_possible", "save_and_keep_only"),
}

# Calls that only look a device up, and so can go with the argument.
_LOOKUPS = {
    *("buffers", "current_device", "device", "device_count", "format", "get", "get_device"),
    *("get_rank", "getattr", "getenv", "int", "is_available", "iter", "list", "parameters", "str"),
}
_DEVICE = re.compile(r"device|cpu|cuda|gpu|\bdev\b", re.IGNORECASE)


@dataclass(frozen=True)
class Callee:
    name: str
    position: int
    is_certain: bool = True


def callee_of(source: Source, expression: cst.CSTNode, own_methods: OwnMethods) -> Callee | None:
    """Tell whether what is called is SpeechBrain's, and took a device."""
    node = source.definition(expression)
    return _function(source, node) or _registered_hook(node) or _method(source, node, own_methods)


def _function(source: Source, node: cst.CSTNode) -> Callee | None:
    names = {public_name(name) for name, _ in source.origins(node)}
    for name, position in FUNCTIONS.items():
        if name in names:
            return Callee(name, position, is_certain=len(names) == 1)
    # A recipe's own module may hand SpeechBrain's on.
    name = last_name(node)
    is_defined_here = any(f.name.value == name for f in source.all(cst.FunctionDef))
    if name in FUNCTIONS and not is_defined_here:
        return Callee(name, FUNCTIONS[name], is_certain=False)
    return None


def _registered_hook(node: cst.CSTNode) -> Callee | None:
    """`DEFAULT_LOAD_HOOKS[kind]`, or what `get_default_hook` finds there."""
    if isinstance(node, cst.Subscript) and (name := last_name(node.value)) in HOOK_TABLES:
        # Other libraries have `custom_hooks` too.
        return Callee("checkpoint hook", HOOK_TABLES[name], is_certain=name != "custom_hooks")
    if isinstance(node, cst.Call) and last_name(node.func) == "get_default_hook":
        table = argument(node, "default_hooks", 1)
        if table and last_name(table.value) in HOOK_TABLES:
            return Callee("checkpoint hook", HOOK_TABLES[last_name(table.value)])
    return None


def _method(source: Source, node: cst.CSTNode, own_methods: OwnMethods) -> Callee | None:
    if isinstance(node, cst.Attribute):
        receiver, name = node.value, node.attr.value
    elif isinstance(node, cst.Call) and is_name(node.func, "getattr") and len(node.args) > 1:
        receiver, name = node.args[0].value, string_value(node.args[1].value) or ""
    else:
        return None
    if name not in METHODS:
        return None
    is_class = _is_class(source, receiver)
    kinds = [receiver] if is_class else _types_of(source, receiver)
    verdicts = {derives_from_ours(source, kind) if kind else None for kind in kinds}
    if verdicts == {False}:
        return None
    is_foreign = any(kind and _is_foreign(source, kind) for kind in kinds)
    is_used_as_ours = not is_foreign and _is_used_as_ours(source, receiver)
    if name in own_methods and not is_super(receiver):
        is_certain = bool(kinds) and all(kind and source.public_name(kind) for kind in kinds)
        if is_used_as_ours and not any(_may_stand_in(source, c) for c in own_methods[name]):
            is_certain = True
    elif name == "load_checkpoint" and verdicts != {True}:
        # Many libraries have one. The other two names are SpeechBrain's alone.
        is_certain = is_used_as_ours
    else:
        is_certain = True
    return Callee(name, METHODS[name] + is_class, is_certain)


def _is_class(source: Source, receiver: cst.CSTNode) -> bool:
    """Then the object is the first argument, and the device comes one later."""
    if source.public_name(receiver):
        return True
    node = source.definition(receiver)
    if isinstance(node, cst.Call):
        return is_name(node.func, "type")
    name = last_name(node) if isinstance(node, cst.Name | cst.Attribute) else ""
    is_named_so = name == "__class__" or (name[:1].isupper() and not name.isupper())
    return is_named_so or is_name(receiver, "cls") or isinstance(node, cst.ClassDef)


def derives_from_ours(source: Source, kind: cst.CSTNode) -> bool | None:
    """Whether a class is a Checkpointer or a Pretrainer, or None if this file does not tell."""
    lineage = source.lineage(kind)
    if any(source.public_name(base) in _CLASSES for base in lineage):
        return True
    is_known = all(
        isinstance(base, cst.ClassDef) or _package_of_class(source, base) in _KNOWN_PACKAGES
        for base in lineage
    )
    return False if is_known else None


def _package_of_class(source: Source, node: cst.CSTNode) -> str | None:
    parts = (source.full_name(node) or "").split(".")
    return parts[0] if parts[-1][:1].isupper() else None


def _is_foreign(source: Source, kind: cst.CSTNode) -> bool:
    package = _package_of_class(source, kind)
    return package not in (None, "typing", *_KNOWN_PACKAGES)


def _may_stand_in(source: Source, owner: cst.ClassDef) -> bool:
    return derives_from_ours(source, owner) is not False or _is_named_like_ours(owner.name.value)


def _types_of(source: Source, receiver: cst.CSTNode) -> list[cst.CSTNode | None]:
    """One for each value that it is given, or None for a value whose type cannot be seen."""
    if is_super(receiver) or is_name(receiver, "self"):
        return [source.enclosing(receiver, cst.ClassDef)]
    kinds: list[cst.CSTNode | None] = []
    for value in map(source.definition, source.values(receiver)):
        if isinstance(value, cst.Param) and value.annotation:
            kinds.append(value.annotation.annotation)
        else:
            kinds.append(value.func if isinstance(value, cst.Call) else None)
    return kinds


def _is_used_as_ours(source: Source, receiver: cst.CSTNode) -> bool:
    if any(_is_named_like_ours(last_name(node)) for node in (receiver, *source.values(receiver))):
        return True
    takers = map(source.parent, source.namesakes(receiver))
    return any(last_name(taker) in _CHECKPOINTER_METHODS for taker in takers)


def _is_named_like_ours(name: str) -> bool:
    return any(ours.lower() in name.lower() for ours in _CLASSES)


@dataclass(frozen=True)
class Passed:
    """Where a device is passed: one of `siblings`, which are arguments or a literal's elements."""

    item: cst.Arg | cst.Element | cst.DictElement
    siblings: Sequence[cst.CSTNode]


def rewrite_calls(source: Source, own_methods: OwnMethods) -> None:
    for call in source.all(cst.Call):
        if callee := callee_of(source, call.func, own_methods):
            _rewrite(source, call, callee, call.args)
            continue
        for arg in call.args:
            if callee := callee_of(source, arg.value, own_methods):
                _rewrite_indirect(source, call, arg, callee)


def _rewrite_indirect(source: Source, call: cst.Call, function: cst.Arg, callee: Callee) -> None:
    """A function that is handed on with its arguments."""
    caller = (source.full_name(call.func) or last_name(call.func)).rpartition(".")[2]
    if caller == "partial" and function is call.args[0]:
        _rewrite(source, call, callee, call.args[1:])
    elif caller == "run_on_main" and function is argument(call, "func", 0):
        _rewrite_packed(
            source, call, callee, argument(call, "args", 1), argument(call, "kwargs", 2)
        )
    elif caller == "run_on_main" and function is argument(call, "post_func", 3):
        packed = argument(call, "post_args", 4), argument(call, "post_kwargs", 5)
        _rewrite_packed(source, call, callee, *packed)
    elif any("device" in source.code(arg) for arg in call.args if arg is not function):
        source.report(call, "note", f"if this passes a device on to {callee.name}, delete it")


def _rewrite(source: Source, call: cst.Call, callee: Callee, args: Sequence[cst.Arg]) -> None:
    found = [Passed(arg, call.args) for arg in args if is_name(arg.keyword, "device")]
    leading = [arg for arg in positional(call) if arg in args]
    unpacked = [arg for arg in args if arg.star]
    if len(leading) > callee.position and not any(arg.star for arg in leading):
        # The device came last, and once. Anything else is a function with parameters of its own.
        last = leading[-1]
        if found or len(leading) > callee.position + 1 or is_name(last.value, "self"):
            callee = replace(callee, is_certain=False)
        if callee.is_certain or may_be_device(source, last):
            found.append(Passed(last, call.args))
    for arg in list(unpacked):
        if arg.star == "**" and (entries := _entries(arg.value)) is not None:
            unpacked.remove(arg)
            found += _device_entries(entries)
    for passed in found:
        if _is_removable(source, call, callee, passed):
            literal = source.parent(source.parent(passed.item))
            if len(passed.siblings) == 1 and literal in call.args:
                source.remove_items(call.args, [literal])
            else:
                source.remove_items(passed.siblings, [passed.item])
    if not found and callee.is_certain:
        for arg in unpacked:
            _report_unpacked(source, callee, arg)


def _rewrite_packed(
    source: Source, call: cst.Call, callee: Callee, args: cst.Arg | None, kwargs: cst.Arg | None
) -> None:
    found: list[tuple[cst.Arg, Passed]] = []
    if args and not is_name(args.value, "None"):
        elements = args.value.elements if isinstance(args.value, cst.List | cst.Tuple) else None
        if elements is None or any(isinstance(e, cst.StarredElement) for e in elements):
            _report_unpacked(source, callee, args)
        elif len(elements) == callee.position + 1 and isinstance(last := elements[-1], cst.Element):
            found.append((args, Passed(last, elements)))
    if kwargs and not is_name(kwargs.value, "None"):
        entries = _entries(kwargs.value)
        if entries is None:
            _report_unpacked(source, callee, kwargs)
        else:
            found += [(kwargs, passed) for passed in _device_entries(entries)]
    for arg, passed in found:
        if not _is_removable(source, call, callee, passed):
            continue
        if len(passed.siblings) == 1 and (arg.keyword or arg is call.args[-1]):
            source.remove_items(call.args, [arg])
        else:
            source.remove_items(passed.siblings, [passed.item])


def _entries(node: cst.CSTNode) -> Sequence[cst.CSTNode] | None:
    """The entries of `{...}` or `dict(...)`, if all their keys can be seen."""
    if isinstance(node, cst.Dict):
        keys = (getattr(element, "key", None) for element in node.elements)
        return node.elements if all(isinstance(key, cst.SimpleString) for key in keys) else None
    if isinstance(node, cst.Call) and is_name(node.func, "dict"):
        return node.args if all(arg.keyword for arg in node.args) else None
    return None


def _device_entries(entries: Sequence[cst.CSTNode]) -> Iterator[Passed]:
    for entry in entries:
        if (isinstance(entry, cst.Arg) and is_name(entry.keyword, "device")) or (
            isinstance(entry, cst.DictElement) and string_value(entry.key) == "device"
        ):
            yield Passed(entry, entries)


def _report_unpacked(source: Source, callee: Callee, arg: cst.Arg) -> None:
    value = source.definition(arg.value)
    function = source.enclosing(arg, cst.FunctionDef)
    if isinstance(value, cst.Param) and function and function.name.value == callee.name:
        # An override that passes on what it gets. Its callers are rewritten.
        return
    name = source.code(arg.value)
    if callee.is_certain and any(_device_entries(_entries(value) or ())):
        source.report(arg, "todo", f"`{name}` holds `device`: keep it from {callee.name}")
    else:
        source.report(arg, "note", f"if `{name}` holds a device, keep it from {callee.name}")


def _is_removable(source: Source, call: cst.Call, callee: Callee, passed: Passed) -> bool:
    """Reports why not, and what removing it changes."""
    value = passed.item.value
    if not callee.is_certain:
        source.report(value, "note", f"if this is SpeechBrain's {callee.name}, delete the device")
        return False
    if has_effects(value):
        message = f"delete the device from {callee.name}; computing it may have side effects"
        source.report(value, "todo", message)
        return False
    if callee.name == "average_checkpoints" and not (
        _is_cpu(value) or _is_only_loaded(source, call)
    ):
        source.report(call, "note", AVERAGE_ON_CPU)
    return True


def may_be_device(source: Source, arg: cst.Arg) -> bool:
    return bool(_DEVICE.search(source.code(arg.with_changes(comma=cst.MaybeSentinel.DEFAULT))))


def has_effects(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.NamedExpr | cst.Await | cst.Yield):
        return True
    if isinstance(node, cst.Call) and last_name(node.func) not in _LOOKUPS:
        # `next(model.parameters())` advances an iterator that nobody else has.
        first = node.args[0].value if node.args else None
        if not (is_name(node.func, "next") and isinstance(first, cst.Call)):
            return True
    return any(map(has_effects, node.children))


def _is_cpu(value: cst.CSTNode) -> bool:
    if isinstance(value, cst.Call) and last_name(value.func) == "device" and value.args:
        value = value.args[0].value
    return is_name(value, "None") or string_value(value) == "cpu"


def _is_only_loaded(source: Source, call: cst.Call) -> bool:
    """`load_state_dict` copies from any device."""
    uses: Sequence[cst.CSTNode] = [call]
    statement = source.parent(call)
    if isinstance(statement, cst.Assign) and len(statement.targets) == 1:
        target = statement.targets[0].target
        uses = source.uses(target.value, target) if isinstance(target, cst.Name) else uses
    takers = [source.call_taking(use) for use in uses]
    return bool(takers) and all(t and last_name(t.func) == "load_state_dict" for t in takers)
