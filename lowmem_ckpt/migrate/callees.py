"""Tells whether what is called is SpeechBrain's, and took a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import libcst as cst

from lowmem_ckpt.migrate.names import FUNCTIONS, HOOK_TABLES, METHODS, PACKAGE, public_name
from lowmem_ckpt.migrate.syntax import (
    Source,
    argument,
    is_name,
    is_super,
    last_name,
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


@dataclass(frozen=True)
class Callee:
    name: str
    position: int
    is_certain: bool = True


def callee_of(source: Source, expression: cst.CSTNode, own_methods: OwnMethods) -> Callee | None:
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
