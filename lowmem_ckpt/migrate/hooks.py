"""Finds hooks and overrides, and removes their `device` parameter or makes it optional."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import libcst as cst

from lowmem_ckpt.migrate.calls import (
    OwnMethods,
    callee_of,
    derives_from_ours,
    has_effects,
    may_be_device,
)
from lowmem_ckpt.migrate.names import (
    HOOK_METHODS,
    HOOK_TABLES,
    LOAD_HOOK,
    METHODS,
    PACKAGE,
    TRANSFER_HOOK,
)
from lowmem_ckpt.migrate.syntax import (
    Function,
    Source,
    argument,
    is_name,
    is_super,
    last_name,
    positional,
)

_MARKS = {"mark_as_loader": LOAD_HOOK, "mark_as_transfer": TRANSFER_HOOK}
# The keyword and the position of the argument that holds hooks.
_CONSTRUCTORS = {"Checkpointer": ("custom_load_hooks", 2), "Pretrainer": ("custom_hooks", 3)}

_OBJECT_ATTRIBUTES = {"index", "type"}


@dataclass(frozen=True)
class Taker:
    """A function that takes a device."""

    function: Function
    parameter: cst.Param

    @property
    def name(self) -> str:
        return self.function.name.value if isinstance(self.function, cst.FunctionDef) else "lambda"

    @property
    def position(self) -> int | None:
        ordered = _ordered(self.function)
        return ordered.index(self.parameter) if self.parameter in ordered else None

    @property
    def later(self) -> list[cst.Param]:
        """The positional parameters after the device."""
        return [] if self.position is None else _ordered(self.function)[self.position + 1 :]


def _ordered(function: Function) -> list[cst.Param]:
    return [*function.params.posonly_params, *function.params.params]


def own_methods(source: Source) -> OwnMethods:
    owners = defaultdict(list)
    for taker, is_override in _named_like_methods(source):
        if not is_override or any(_is_needed(source, use) for use in _uses(source, taker)):
            owners[taker.name].append(cast(cst.ClassDef, source.class_of(taker.function)))
    return dict(owners)


def rewrite_hooks(source: Source) -> None:
    """This follows the calls: what is left of `device` in a body shows whether it is needed."""
    registered = registered_hooks(source)
    for function in registered:
        _report_packed(source, function)
    takers = _takers(registered)
    _rewrite_direct_calls(source, takers)
    # In order of definition, so that a base class is settled before its subclasses.
    kept: list[Taker] = []
    for taker in sorted(takers, key=lambda taker: source.line(taker.function)):
        _remove_forwarding(source, taker, kept)
        if _is_used(source, taker):
            kept.append(taker)
    for taker in takers:
        _rewrite_parameter(source, taker)
    for taker, is_override in _named_like_methods(source):
        if is_override:
            _rewrite_parameter(source, taker)
        elif taker.name != "load_checkpoint" and not taker.parameter.default:
            message = f"other files' calls of {taker.name} lose their device: give it a default"
            source.report(taker.parameter, "note", message)
    for taker in _takers({f: LOAD_HOOK for f in exported_hooks(source) if f not in registered}):
        _make_optional(source, taker)
    _report_direct_calls(source, {taker.name for taker in takers})


def _takers(functions: dict[Function, int]) -> list[Taker]:
    takers = []
    for function, position in functions.items():
        ordered = _ordered(function)
        later = [*ordered[position:], *function.params.kwonly_params]
        named = [parameter for parameter in later if parameter.name.value == "device"]
        # A load hook got it by position, and so under any name.
        if not named and position == LOAD_HOOK == len(ordered) - 1 and not ordered[-1].default:
            named = [ordered[-1]]
        takers += [Taker(function, parameter) for parameter in named]
    return takers


def _named_like_methods(source: Source) -> list[tuple[Taker, bool]]:
    """Each with whether it overrides SpeechBrain's."""
    found = []
    for function in source.all(cst.FunctionDef):
        name, owner = function.name.value, source.class_of(function)
        if name in METHODS and owner:
            derives = derives_from_ours(source, owner)
            is_override = name != "load_checkpoint" if derives is None else derives
            found += [(taker, is_override) for taker in _takers({function: 1})]
    return found


def _uses(source: Source, taker: Taker) -> list[cst.Name]:
    return source.uses(taker.parameter.name.value, taker.parameter)


def _deletion(source: Source, use: cst.Name) -> cst.BaseSmallStatement | None:
    """The `del device` or `_ = device` that a use belongs to."""
    parent = source.parent(use)
    if isinstance(parent, cst.Assign) and all(is_name(t.target, "_") for t in parent.targets):
        return parent
    if isinstance(parent, cst.Element):
        parent = source.parent(source.parent(parent))
    return parent if isinstance(parent, cst.Del) else None


def _is_needed(source: Source, use: cst.Name) -> bool:
    """Whether a use will be left once the calls are rewritten."""
    for outer in source.ancestors(use):
        call = source.parent(outer)
        if isinstance(outer, cst.Arg) and isinstance(call, cst.Call):
            callee = callee_of(source, call.func, {})
            if callee and callee.is_certain and outer is argument(call, "device", callee.position):
                return has_effects(outer.value)
    return not _deletion(source, use)


def _live_uses(source: Source, taker: Taker) -> list[cst.Name]:
    return [
        use
        for use in _uses(source, taker)
        if not _deletion(source, use) and not source.is_removed(use)
    ]


def _is_used(source: Source, taker: Taker) -> bool:
    return bool(_live_uses(source, taker)) or any(
        last_name(call.func) in ("locals", "vars")
        and not call.args
        and source.is_inside(call, taker.function)
        for call in source.all(cst.Call)
    )


def _device_argument(source: Source, call: cst.Call, taker: Taker) -> cst.Arg | None:
    """What a call of a function of the same name passes for the device."""
    if last_name(call.func) != taker.name:
        return None
    is_bound = isinstance(call.func, cst.Attribute) and bool(source.class_of(taker.function))
    if is_bound and positional(call) and is_name(positional(call)[0].value, "self"):
        is_bound = False
    position = None if taker.position is None else taker.position - is_bound
    return argument(call, taker.parameter.name.value, position)


def _may_be_passed(source: Source, taker: Taker) -> bool:
    """Whether a call in this file may still pass a device, or rely on its place."""
    for call in source.all(cst.Call):
        arg = _device_argument(source, call, taker)
        if arg and not source.is_removed(arg):
            return True
        is_handed_on = any(last_name(arg.value) == taker.name for arg in call.args)
        is_rewritten = taker.name in METHODS
        if is_handed_on and not is_rewritten and last_name(call.func) in ("partial", "run_on_main"):
            return True
    return bool(taker.later) or any(
        last_name(assignment.value) == taker.name
        and isinstance(assignment.targets[0].target, cst.Name)
        for assignment in source.all(cst.Assign)
    )


def _remove_forwarding(source: Source, taker: Taker, kept: list[Taker]) -> None:
    """A base class's hook has lost its device too, unless it is known to use it."""
    owner = source.class_of(taker.function)
    if not owner:
        return
    bases = source.lineage(owner)[1:]
    if any(k.name == taker.name and source.class_of(k.function) in bases for k in kept):
        return
    for call in source.all(cst.Call):
        if not isinstance(call.func, cst.Attribute) or not source.is_inside(call, taker.function):
            continue
        is_base = any(call.func.value.deep_equals(base.value) for base in owner.bases)
        if not is_base and not is_super(call.func.value):
            continue
        arg = _device_argument(source, call, taker)
        if not arg and last_name(call.func) in HOOK_METHODS:
            name = taker.parameter.name.value
            arg = next((arg for arg in call.args if is_name(arg.value, name)), None)
        if (
            arg
            and not source.is_removed(arg)
            and _is_last(call, arg)
            and not has_effects(arg.value)
        ):
            source.remove_items(call.args, [arg])


def _rewrite_parameter(source: Source, taker: Taker) -> None:
    if _may_be_passed(source, taker) or _is_used(source, taker):
        _make_optional(source, taker)
        return
    parameters = taker.function.params
    items = [
        item
        for item in (
            *parameters.posonly_params,
            parameters.posonly_ind,
            *parameters.params,
            parameters.star_arg,
            *parameters.kwonly_params,
            parameters.star_kwarg,
        )
        if isinstance(item, cst.CSTNode)
    ]
    removed: list[cst.CSTNode] = [taker.parameter]
    if isinstance(parameters.star_arg, cst.ParamStar) and [*parameters.kwonly_params] == removed:
        removed.append(parameters.star_arg)
    source.remove_items(items, removed)
    for use in _uses(source, taker):
        if statement := _deletion(source, use):
            element = source.parent(use)
            targets = getattr(source.parent(element), "elements", ())
            if isinstance(element, cst.Element) and len(targets) > 1:
                spans = [source.span(target) for target in targets]
                source.edits.remove_items(spans, [targets.index(element)])
            else:
                source.remove_statements([statement])


def _make_optional(source: Source, taker: Taker) -> None:
    parameter, name = taker.parameter, taker.parameter.name.value
    uses = _live_uses(source, taker)
    if parameter.default and not (
        is_name(parameter.default, "None") and fails_on_none(source, uses)
    ):
        if uses and is_name(parameter.default, "None"):
            source.report(parameter, "note", f"{taker.name} uses `{name}`, which is now None")
        return
    default = _choose_default(source, taker.function, parameter, uses)
    if default is None or any(not other.default for other in taker.later):
        source.report(parameter, "todo", f"give `{name}` a default: {taker.name} is not passed one")
        return
    if parameter.default:
        source.edits.replace(source.span(parameter.default), default)
    else:
        equals = " = " if parameter.annotation else "="
        source.edits.insert(source.span(parameter)[1], equals + default)
    if uses:
        now = "None" if default == "None" else "the CPU: move what must be elsewhere"
        source.report(parameter, "note", f"{taker.name} uses `{name}`, which is now {now}")


def _rewrite_direct_calls(source: Source, takers: list[Taker]) -> None:
    """Such as `normalizer._load(path, end_of_epoch=False, device=device)`."""
    hooks = [taker.function for taker in takers]
    for call, arg in _direct_calls(source):
        name, end = last_name(call.func), argument(call, "end_of_epoch", 1)
        if not (end and "end_of_epoch" in (last_name(end.value), last_name(end.keyword or end))):
            continue
        namesakes = [f for f in source.all(cst.FunctionDef) if f.name.value == name]
        own = [taker.function for taker in _takers(dict.fromkeys(namesakes, LOAD_HOOK))]
        # A hook of this file may want a real device, but another hook has none left to give.
        is_handed_on = any(arg.value in _uses(source, taker) for taker in takers)
        if own and not (is_handed_on and all(function in hooks for function in own)):
            continue
        if _is_last(call, arg) and not has_effects(arg.value):
            source.remove_items(call.args, [arg])


def _is_last(call: cst.Call, arg: cst.Arg) -> bool:
    """No other argument would move into its place."""
    return bool(arg.keyword) or arg is positional(call)[-1]


def _direct_calls(source: Source) -> Iterator[tuple[cst.Call, cst.Arg]]:
    """The calls of what may be a load hook that still pass a device, and that argument."""
    for call in source.all(cst.Call):
        name = last_name(call.func)
        if name not in HOOK_METHODS or not isinstance(call.func, cst.Attribute):
            continue
        arg = argument(call, "device", 2)
        is_hook = name != "load" or argument(call, "end_of_epoch", 1)
        if arg and is_hook and may_be_device(source, arg) and not source.is_removed(arg):
            yield call, arg


def _report_direct_calls(source: Source, own_hooks: set[str]) -> None:
    for call, arg in _direct_calls(source):
        name, receiver = last_name(call.func), cast(cst.Attribute, call.func).value
        is_own = is_name(receiver, "self") or (name in own_hooks and is_super(receiver))
        if not is_own and not (source.full_name(receiver) or "").startswith("torch"):
            source.report(arg, "note", f"if {name} is a checkpoint hook, delete the device")


def _report_packed(source: Source, function: Function) -> None:
    """A hook that takes its device out of `*args` or `**kwargs`."""
    for parameter in (function.params.star_arg, function.params.star_kwarg):
        if not isinstance(parameter, cst.Param):
            continue
        name = parameter.name.value
        for use in source.uses(name, parameter):
            outer = source.parent(use)
            if parameter is function.params.star_kwarg:
                if isinstance(outer, cst.Subscript) and last_name(outer) == "device":
                    source.report(use, "todo", f"`{name}` no longer holds `device`")
            elif isinstance(outer, cst.Subscript | cst.Assign):
                source.report(use, "note", f"`{name}` no longer ends with a device")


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


def _choose_default(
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
