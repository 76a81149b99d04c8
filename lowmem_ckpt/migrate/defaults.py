"""Chooses a default for a hook's `device`, with which the hook's body goes on working."""

from collections.abc import Sequence

import libcst as cst

from lowmem_ckpt.migrate.names import LOAD_HOOK
from lowmem_ckpt.migrate.syntax import Function, Source, is_name, last_name

_OBJECT_ATTRIBUTES = {"index", "type"}


def choose(
    source: Source, function: Function, parameter: cst.Param, uses: Sequence[cst.Name]
) -> str | None:
    """The default as code, or None if there is none that works."""
    if not fails_on_none(source, uses) and any(_moves_object(source, function, u) for u in uses):
        # The CPU would take a live model off its GPU, and `to(None)` moves nothing.
        return "None"
    needs_object = any(_attribute(source, use) in _OBJECT_ATTRIBUTES for use in uses)
    if not _has_torch(source, function):
        return None if needs_object else '"cpu"'
    if not needs_object and any(_needs_text(source, use) for use in uses):
        return '"cpu"'
    if parameter.annotation:
        needs_object |= last_name(parameter.annotation.annotation) == "device"
    elif parameter in function.params.params[LOAD_HOOK:]:
        # Brain gave load hooks an object, and code that is not seen here may count on that.
        needs_object |= not all(_takes_either(source, use) for use in uses)
    return 'torch.device("cpu")' if needs_object else '"cpu"'


def fails_on_none(source: Source, uses: Sequence[cst.Name]) -> bool:
    return any(
        _attribute(source, use) or _is_searched(source, use) or _taker(source, use) == "device"
        for use in uses
    )


def _attribute(source: Source, use: cst.Name) -> str:
    outer = source.parent(use)
    return outer.attr.value if isinstance(outer, cst.Attribute) else ""


def _taker(source: Source, use: cst.Name) -> str:
    call = source.call_taking(use)
    return last_name(call.func) if call else ""


def _is_searched(source: Source, use: cst.Name) -> bool:
    """As in `"cuda" in device` and `device[:4]`."""
    outer = source.parent(use)
    if isinstance(outer, cst.ComparisonTarget):
        return isinstance(outer.operator, cst.In | cst.NotIn)
    return isinstance(outer, cst.Subscript)


def _needs_text(source: Source, use: cst.Name) -> bool:
    outer = source.parent(use)
    if isinstance(outer, cst.Comparison):
        return isinstance(outer.comparisons[0].comparator, cst.SimpleString)
    is_joined = isinstance(outer, cst.BinaryOperation) and isinstance(outer.operator, cst.Add)
    return is_joined or bool(_attribute(source, use)) or _is_searched(source, use)


def _takes_either(source: Source, use: cst.Name) -> bool:
    if call := source.call_taking(use):
        is_torch = (source.full_name(call.func) or "").startswith("torch.")
        return is_torch or last_name(call.func) in ("print", "str", "to")
    outer = source.parent(use)
    return isinstance(outer, cst.AssignTarget | cst.Comparison | cst.FormattedStringExpression)


def _moves_object(source: Source, function: Function, use: cst.Name) -> bool:
    """As in `self.to(device)` and `self.model.to(device)`."""
    call = source.call_taking(use)
    if not call or last_name(call.func) != "to":
        return False
    root = call.func
    while isinstance(root, cst.Attribute | cst.Subscript):
        root = root.value
    first = [*function.params.posonly_params, *function.params.params][:1]
    return any(is_name(root, parameter.name.value) for parameter in first)


def _has_torch(source: Source, function: Function) -> bool:
    """A default is computed with the `def`, so the import must have run by then."""
    return any(
        isinstance(statement, cst.Import)
        and source.line(statement) < source.line(function)
        and source.is_inside(function, source.parent(source.parent(statement)))
        for statement in source.bindings("torch", function)
    )
