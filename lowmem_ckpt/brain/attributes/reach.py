"""Finds every value that a recipe can reach, and knows it by a path like `modules.rnn[0].count`."""

import collections
import contextlib
import enum
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lowmem_ckpt.brain import private, snapshots
from lowmem_ckpt.brain.attributes import members, values
from lowmem_ckpt.brain.attributes.members import Access, Role
from lowmem_ckpt.brain.attributes.values import Mark
from lowmem_ckpt.brain.snapshots import NotPlainError
from lowmem_ckpt.cleanup import collector_paused

MAX_OBJECTS = 20_000

_REPEATED = (bool, int, type(None))
_mark_repeated = functools.lru_cache(maxsize=1024, typed=True)(values.mark_of)
_ever_new = itertools.count(1)


@dataclass(slots=True, eq=False)
class Holder:
    """An object or a container, whose members are looked at one by one."""

    obj: Any
    path: str
    # The recoverable whose own hooks may save what is in it.
    owner: str | None
    # The slot that has led to it.
    parent: "Slot | None"


class Kind(enum.Enum):
    PLAIN = enum.auto()
    GENERATOR = enum.auto()
    HOLDER = enum.auto()
    OPAQUE = enum.auto()


@dataclass(slots=True, eq=False)
class Slot:
    holder: Holder
    path: str
    access: Access
    key: Any
    role: Role
    value: Any
    kind: Kind = Kind.PLAIN
    mark: Mark = Mark("")  # noqa: RUF009

    @property
    def inner(self) -> Any:
        return private.unwrapped(self.value)


@dataclass
class Found:
    rules: members.Rules
    slots: dict[str, Slot] = field(default_factory=dict)
    holders: dict[str, Holder] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    is_whole: bool = True


class Paths:
    """Keeps an object's path when training adds a shorter way to it. It keeps no object alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Any]] = {}
        self._living: dict[str, Any] = {}

    def note(self, holders: Iterable[Holder]) -> None:
        for holder in (holder for holder in holders if not self.of(holder.obj)):
            try:
                self._living[holder.path] = weakref.ref(holder.obj)
                self._known[id(holder.obj)] = holder.path, self._living[holder.path]
            except TypeError:
                self._known[id(holder.obj)] = holder.path, type(holder.obj)

    def is_taken(self, path: str) -> bool:
        return path in self._living and self._living[path]() is not None

    def of(self, obj: object) -> str | None:
        path, proof = self._known.get(id(obj), (None, None))
        is_same = proof is type(obj) or (isinstance(proof, weakref.ref) and proof() is obj)
        return path if is_same else None


class Search:
    def __init__(self, rules: members.Rules, paths: Paths, skipped: Iterable[str] = ()) -> None:
        """What the slots of `skipped` refer to is not looked into."""
        self._rules, self._paths, self._skipped = rules, paths, set(skipped)
        self._found = Found(rules)
        self._by_id: dict[int, Holder] = {}
        self._marks: dict[int, Mark | None] = {}
        # Modules go first, so that they get the paths which users know.
        self._modules: collections.deque[Holder] = collections.deque()
        self._others: collections.deque[Holder] = collections.deque()

    @collector_paused()
    def run(self, *groups: Mapping[str, Any]) -> Found:
        """Each group of roots is searched to its end before the next."""
        for roots in groups:
            for path, root in roots.items():
                if members.can_enter(root := private.unwrapped(root)):
                    self._enter(root, path, None, isinstance(root, torch.nn.Module))
            while queue := self._modules or self._others:
                holder = queue.popleft()
                try:
                    self._visit(holder, is_module=queue is self._modules)
                except Exception:  # No object may stop training by being looked at.
                    self._found.unreadable.append(holder.path)
        return self._found

    def _enter(self, obj: Any, path: str, parent: Slot | None, is_child: bool) -> Holder | None:
        if id(obj) not in self._by_id:
            holders = self._found.holders
            if len(holders) >= MAX_OBJECTS:
                self._found.is_whole = False
                return None
            path = (own := self._paths.of(obj)) or path
            # It may have taken the place of one that lives on.
            while path in holders or (path != own and self._paths.is_taken(path)):
                path += "'"
            owner = self._rules.owners.get(id(obj), parent.holder.owner if parent else None)
            self._by_id[id(obj)] = holders[path] = Holder(obj, path, owner, parent)
            (self._modules if is_child else self._others).append(holders[path])
        return self._by_id[id(obj)]

    def _visit(self, holder: Holder, is_module: bool) -> None:
        slots, prefix = self._found.slots, holder.path
        for label, access, key, role, value in members.of(holder.obj, self._rules):
            slots[prefix + label] = slot = Slot(holder, prefix + label, access, key, role, value)
            if role is Role.PARAMETER:
                slot.kind, slot.mark = Kind.OPAQUE, _mark_parameter(value)
            elif type(value) in _REPEATED:  # Nearly all.
                slot.mark = _mark_repeated(value)
            elif access is not Access.CHILD and (mark := self._plain_mark(value)):
                slot.mark = mark
            elif snapshots.is_generator(value):
                slot.kind = Kind.GENERATOR
            elif child := self._follow(slot, is_module and access is Access.CHILD):
                slot.kind, slot.mark = Kind.HOLDER, Mark(f"{_name_of(child.obj)} {child.path}")
            else:
                slot.kind, slot.mark = Kind.OPAQUE, _mark_opaque(value)

    def _follow(self, slot: Slot, is_child: bool) -> Holder | None:
        if slot.path in self._skipped or not members.can_enter(inner := slot.inner):
            return None
        return self._enter(inner, slot.path, slot, is_child)

    def _plain_mark(self, value: Any) -> Mark | None:
        if type(value) in values.SCALARS:
            return values.mark_of(value)
        if not values.is_plain_type(type(value)):
            return None
        # A large dataset is often reached in several ways. The slot keeps the id taken.
        if id(value) not in self._marks:
            self._marks[id(value)] = None
            with contextlib.suppress(NotPlainError):
                self._marks[id(value)] = values.mark_of(value)
        return self._marks[id(value)]


def ancestors(slot: Slot) -> Iterator[Slot]:
    while parent := slot.holder.parent:
        yield (slot := parent)


def _mark_parameter(parameter: torch.Tensor) -> Mark:
    with contextlib.suppress(NotPlainError):
        return values.mark_tensor(parameter, limit=256)
    return Mark("Parameter", private.version_of(parameter))


def _name_of(value: Any) -> str:
    if isinstance(value, types.FunctionType | types.MethodType | types.BuiltinFunctionType | type):
        return value.__qualname__
    if isinstance(value, functools.partial):
        return f"partial({_name_of(value.func)})"
    return type(value).__name__


def _mark_opaque(value: Any) -> Mark:
    """It cannot be saved, so all that matters is whether it has moved on."""
    name, signs = _name_of(value), list[object]()
    if type(value) in values.CONTAINERS:
        signs.append(len(value))
    elif isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
        signs.append(private.version_of(value))
    elif hasattr(type(value), "__next__") and not hasattr(type(value), "write"):
        frame = getattr(value, "gi_frame", None)
        parts = frame.f_locals if frame else getattr(value, "__dict__", {})
        signs += [
            frame and frame.f_lasti,
            *(v for v in parts.values() if type(v) in values.SCALARS),
        ]
        signs.append(operator.length_hint(value) if not parts else 0)
        if isinstance(value, itertools.count):
            signs.append(repr(value))
        elif type(value).__module__ in ("itertools", "builtins") and not any(signs):
            return Mark(f"{name} at some place", next(_ever_new))  # It may have moved.
    return Mark(" ".join([name, *map(ascii, signs)]))
