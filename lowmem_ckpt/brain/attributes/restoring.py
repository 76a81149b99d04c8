"""Puts values back: from a checkpoint, or as they were before something was repeated."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable

from lowmem_ckpt.brain.attributes import members, values
from lowmem_ckpt.brain.attributes.changes import BUDGET, SMALL, Change, Changes, Fate
from lowmem_ckpt.brain.attributes.members import Access, Role
from lowmem_ckpt.brain.attributes.reach import Kind, Slot
from lowmem_ckpt.brain.attributes.saving import Cause, Findings
from lowmem_ckpt.brain.attributes.scope import ANY_START, Scope
from lowmem_ckpt.dropin import versions


class Restorer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # What restoring has overwritten in the loader, until that has found its place.
        self.overwritten: Changes | None = None

    def restore(self, changes: Changes, loaded: Collection[str], is_own: bool) -> Findings:
        """`loaded` are the recoverables that have had their files, and their usual hooks."""
        found, steers_order = self._scope.search(), self._scope.steers_order()
        wanted, lost, kept, of_process = [], [], [], []
        for change in changes.by_path.values():
            slot, start = found.slots.get(change.path), self._scope.baseline.text_at(change.path)
            # Another rank has had other batches.
            if change.fate is Fate.REBUILT or (slot and steers_order(slot) and not is_own):
                continue
            if change.fate is Fate.GENERATOR:
                wanted.append(change)
            elif change.fate is Fate.OF_PROCESS:
                of_process += [change] if slot is None or slot.value is None else []
            elif change.is_lost or change.owner not in (None, *loaded):
                lost += [] if slot and slot.mark.text == change.mark else [change]
            elif self._starts_alike(change):
                wanted.append(change)
            elif start != change.mark and not change.owner:
                kept.append(change.path)
        # What was set up beside it would keep the recipe from setting it again.
        set_up = {change.holder for change in wanted if _may_be_guard(change)}
        for change in (change for change in of_process if change.holder in set_up):
            (wanted if change.value else lost).append(change)
        withheld = {change.path for change in wanted if lost and _depends_on(change, lost)}
        if self.overwritten is None:
            slots = (found.slots.get(change.path) for change in wanted)
            self.overwritten = _held(slot for slot in slots if slot and steers_order(slot))
            for change in (change for change in wanted if change.path not in found.slots):
                self.overwritten.by_path[change.path] = dataclasses.replace(
                    change, fate=Fate.REMOVED
                )
        failed = changes.apply([c for c in wanted if c.path not in withheld], found)
        rebuilt = tuple(c.path for c in changes.by_path.values() if c.fate is Fate.REBUILT)
        differing = [c.path for c in (*lost, *failed) if not c.path.startswith(rebuilt)]
        settings = self._scope.baseline.settings
        is_edited = any(settings.get(path, text) != text for path, text in changes.settings.items())
        derived = [
            c.path
            for c in wanted
            if is_edited and _is_late(c) and c.fate is Fate.VALUE and not c.path.startswith(rebuilt)
        ]
        return {
            Cause.DIFFERS: [*differing, *sorted(withheld)],
            Cause.KEPT: kept,
            Cause.DERIVED: derived,
        }

    def _starts_alike(self, change: Change) -> bool:
        """If not, the user has changed it on purpose, or a recoverable's hook has loaded it."""
        start = self._scope.baseline.text_at(change.path)
        return (
            change.fate is Fate.GENERATOR
            or start == change.start
            or ANY_START in (start, change.start)
        )

    def rewind(self, order: Changes) -> None:
        """Put what the loader is made of back as it was before the pass."""
        found, steers_order = self._scope.search(self._scope.rebuilt), self._scope.steers_order()

        def is_due(change: Change) -> bool:
            slot = found.slots.get(change.path)
            return not change.is_lost and (slot is None or steers_order(slot))

        overwritten, self.overwritten = self.overwritten or Changes(), None
        untouched = (c for c in overwritten.by_path.values() if c.path not in order.by_path)
        overwritten.apply(filter(is_due, untouched), found)
        order.apply(filter(is_due, filter(self._starts_alike, order.by_path.values())), found)


def hold(scope: Scope, only_recoverables: bool = False) -> Callable[[], None]:
    """Return a function that puts values back as they are now, unless they are large."""

    def is_wanted(slot: Slot) -> bool:
        if only_recoverables and not (slot.holder.owner or slot.role is Role.SAVED):
            return False
        start = scope.baseline.starts.get(slot.path)
        return slot.mark.size <= SMALL or not (start is None or start.mark == slot.mark)

    slots = scope.search(scope.rebuilt, with_saved_buffers=True).slots
    held = _held(filter(is_wanted, slots.values()))
    before = {p: (s.mark, id(s.value), values.inner_identity(s.value)) for p, s in slots.items()}
    del slots

    def put_back() -> None:
        found = scope.search(scope.rebuilt, with_saved_buffers=True)
        changed = [s for path, s in found.slots.items() if before.get(path, (None,))[0] != s.mark]
        # An object that has been made since stays, and so must the flags that tell of it.
        made = [
            Change.of(slot, None)
            for slot in changed
            if slot.kind is not Kind.PLAIN
            and slot.role is Role.STATE
            and slot.path not in scope.rebuilt
        ]
        due = [change for change in held.by_path.values() if change.fate is Fate.GENERATOR]
        for slot in (slot for slot in changed if slot.kind is Kind.PLAIN):
            change = held.by_path.get(slot.path)
            is_volatile = members.is_of_this_process(slot.key, slot.value)
            if (
                change
                and change.fate is Fate.VALUE
                and not (is_volatile or _depends_on(change, made))
            ):
                change.is_replaced = id(slot.value) != before[slot.path][1]
                change.is_deep = values.inner_identity(slot.value) == before[slot.path][2] != 0
                due.append(change)
        held.apply(due, found)

    return put_back


def _held(slots: Iterable[Slot]) -> Changes:
    pairs = [
        (Change.of(s, s.mark.text), s) for s in slots if s.kind in (Kind.PLAIN, Kind.GENERATOR)
    ]
    for change, _ in pairs:
        change.is_replaced = False
    (held := Changes()).store(pairs, BUDGET)
    return held


def _is_member(change: Change) -> bool:
    is_real = change.access in (Access.ATTRIBUTE, Access.ITEM, Access.CELL)
    return is_real and change.key != "training" and change.fate is not Fate.GENERATOR


def _is_late(change: Change) -> bool:
    """Whether the recipe has given it its first value during training."""
    return _is_member(change) and change.start in (None, "None")


def _is_flag(change: Change) -> bool:
    return _is_member(change) and change.mark in ("True", "False")


def _may_be_guard(change: Change) -> bool:
    return _is_late(change) or _is_flag(change)


def _depends_on(change: Change, lost: list[Change]) -> bool:
    """Whether it may tell the recipe that something is there which is not, as `is_set_up` does."""
    for other in lost if _is_member(change) else ():
        is_object = other.fate is Fate.LOST
        if other.holder == "brain" and other.key in versions.run_options():
            continue
        if other.holder == change.holder:
            lengths = re.findall(r"\d+", "".join(re.findall(r"\[[\d, ]*\]", other.mark)))
            # The Brain's attributes have little to do with each other.
            if (
                _may_be_guard(change)
                or change.mark in lengths
                or (is_object and change.holder != "brain")
            ):
                return True
        elif is_object and change.holder == "brain" and _is_flag(change):
            return True
    return False
