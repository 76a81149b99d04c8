"""Removes `device` from calls of SpeechBrain's functions and methods."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import libcst as cst

from lowmem_ckpt.migrate.callees import Callee, OwnMethods, callee_of
from lowmem_ckpt.migrate.names import AVERAGE_ON_CPU
from lowmem_ckpt.migrate.syntax import (
    Source,
    argument,
    is_name,
    last_name,
    positional,
    string_value,
)

# Calls that only look a device up, and so can go with the argument.
_LOOKUPS = {
    *("buffers", "current_device", "device", "device_count", "format", "get", "get_device"),
    *("get_rank", "getattr", "getenv", "int", "is_available", "iter", "list", "parameters", "str"),
}
_DEVICE = re.compile(r"device|cpu|cuda|gpu|\bdev\b", re.IGNORECASE)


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
