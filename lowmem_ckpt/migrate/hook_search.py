"""Finds the functions that SpeechBrain calls as load or transfer hooks."""

from collections.abc import Iterator

import libcst as cst

from lowmem_ckpt.migrate.names import HOOK_TABLES, LOAD_HOOK, PACKAGE, TRANSFER_HOOK
from lowmem_ckpt.migrate.syntax import Function, Source, argument, is_name, last_name, positional

_MARKS = {"mark_as_loader": LOAD_HOOK, "mark_as_transfer": TRANSFER_HOOK}
# The keyword and the position of the argument that holds hooks.
_CONSTRUCTORS = {"Checkpointer": ("custom_load_hooks", 2), "Pretrainer": ("custom_hooks", 3)}


def registered_hooks(source: Source) -> dict[Function, int]:
    """Each hook that this file registers, and how many parameters come before its device."""
    hooks: dict[Function, int] = {}
    for function in source.all(cst.FunctionDef):
        for decorator in function.decorators:
            if position := _MARKS.get(_our_name(source, decorator.decorator)):
                hooks[function] = position
    for expression, position in _registered(source):
        hook = source.definition(expression)
        if isinstance(hook, cst.Call) and last_name(hook.func) == "partial":
            bound = positional(hook)
            if len(bound) == 1 and not argument(hook, "device"):
                hook = source.definition(bound[0].value)
        package = (source.full_name(hook) or "").partition(".")[0]
        if isinstance(hook, Function):
            hooks[hook] = position
        elif (
            isinstance(hook, cst.Name | cst.Attribute | cst.Call)
            and package not in ("speechbrain", PACKAGE)
            and not is_name(hook, "None")
        ):
            name = source.code(hook.func if isinstance(hook, cst.Call) else expression)
            source.report(expression, "note", f"check that the hook {name} needs no `device`")
    return hooks


def _our_name(source: Source, node: cst.CSTNode) -> str:
    """No other library has these marks, though a recipe's own module may hand them on."""
    return source.public_name(node) or last_name(source.definition(node))


def exported_hooks(source: Source) -> list[cst.FunctionDef]:
    """Functions with a load hook's parameters, for a YAML file or another module to register."""
    return [
        function
        for function in source.all(cst.FunctionDef)
        if source.parent(function) is source.module
        and [p.name.value for p in function.params.params[2:]] == ["end_of_epoch", "device"]
        and not source.uses(function.name.value, function)
    ]


def _registered(source: Source) -> Iterator[tuple[cst.BaseExpression, int]]:
    for call in source.all(cst.Call):
        ours, name = _our_name(source, call.func), last_name(call.func)
        if ours in _MARKS and call.args:
            yield call.args[0].value, _MARKS[ours]
        elif name == "add_recoverable" and (arg := argument(call, "custom_load_hook", 2)):
            yield arg.value, LOAD_HOOK
        elif name == "add_custom_hooks" and call.args:
            yield from _values(source, call.args[0].value, TRANSFER_HOOK)
        elif name == "update" and isinstance(call.func, cst.Attribute):
            if position := HOOK_TABLES.get(last_name(call.func.value)):
                yield from _values(source, call, position)
        elif arg := argument(call, "custom_load_hooks"):
            yield from _values(source, arg.value, LOAD_HOOK)
        else:
            for base in source.lineage(call.func):
                place = _CONSTRUCTORS.get(source.public_name(base) or "")
                if place and (arg := argument(call, *place)):
                    yield from _values(source, arg.value, HOOK_TABLES[place[0]])
    for assignment in source.all(cst.Assign):
        target = assignment.targets[0].target
        if isinstance(target, cst.Subscript) and last_name(target.value) in HOOK_TABLES:
            yield assignment.value, HOOK_TABLES[last_name(target.value)]
        elif isinstance(target, cst.Attribute) and last_name(target) in HOOK_TABLES:
            yield from _values(source, assignment.value, HOOK_TABLES[last_name(target)])


def _values(
    source: Source, table: cst.CSTNode, position: int
) -> Iterator[tuple[cst.BaseExpression, int]]:
    for use in source.namesakes(table) if isinstance(table, cst.Name) else ():
        entry = source.parent(use)
        if isinstance(entry, cst.Subscript) and (value := source.assigned(entry)):
            yield value, position
    table = source.definition(table)
    if isinstance(table, cst.Dict):
        yield from ((e.value, position) for e in table.elements if isinstance(e, cst.DictElement))
    elif isinstance(table, cst.DictComp):
        yield table.value, position
    elif isinstance(table, cst.Call) and last_name(table.func) in ("dict", "update"):
        for arg in table.args:
            if arg.keyword:
                yield arg.value, position
            elif not isinstance(source.definition(arg.value), cst.Call):
                yield from _values(source, arg.value, position)
