"""Finds what has changed since training began, and stores or names it."""

import enum
from collections.abc import Iterable, Iterator

from lowmem_ckpt.brain.attributes import members, reach, values
from lowmem_ckpt.brain.attributes.changes import BUDGET, SMALL, Change, Changes, Fate
from lowmem_ckpt.brain.attributes.members import Access, Role
from lowmem_ckpt.brain.attributes.reach import Found, Kind, Slot
from lowmem_ckpt.brain.attributes.scope import Scope
from lowmem_ckpt.cleanup import collector_paused

_REMOVABLE = (Access.ATTRIBUTE, Access.ITEM)


class Cause(enum.Enum):
    """Why something is not restored."""

    TOO_LARGE = enum.auto()
    NO_DATA = enum.auto()
    NO_RECOVERABLE = enum.auto()
    TOO_MANY = enum.auto()
    UNREADABLE = enum.auto()
    DERIVED = enum.auto()
    AFTER_THE_SAVE = enum.auto()
    DIFFERS = enum.auto()
    KEPT = enum.auto()


# The paths for each.
Findings = dict[Cause, list[str]]


@collector_paused()
def take(scope: Scope, is_epoch_over: bool, budget: int) -> tuple[Changes, Findings]:
    unneeded = {
        path for path, of_training in scope.rebuilt.items() if is_epoch_over or not of_training
    }
    found = scope.search(unneeded)
    scope.baseline.latest = {path: slot.mark for path, slot in found.slots.items()}
    slots = (slot for path, slot in found.slots.items() if path not in unneeded)
    changes = _changes(scope, slots, found, budget)
    changes.settings = scope.baseline.settings
    findings = {**_unsaved(scope, changes, found), Cause.UNREADABLE: found.unreadable}
    changes.by_path.update(
        (change.path, change) for change in list(_removals(scope, found, changes))
    )
    return changes, findings if found.is_whole else {**findings, Cause.TOO_MANY: []}


def take_order(scope: Scope) -> Changes:
    """Call this before the training set's loader makes an iterator."""
    found = scope.search(scope.rebuilt)
    return _changes(scope, filter(scope.steers_order(), found.slots.values()), found, BUDGET // 2)


def changed_since_take(scope: Scope) -> list[str]:
    return [
        path
        for path, slot in scope.search(scope.rebuilt).slots.items()
        if scope.baseline.latest.get(path) != slot.mark
        and slot.kind is Kind.PLAIN
        and slot.access is not Access.HAS_GRADIENT
        and not members.is_of_this_process(slot.key, slot.value)
    ]


def _changes(scope: Scope, slots: Iterable[Slot], found: Found, budget: int) -> Changes:
    changes, storable, starts = Changes(), [], scope.baseline.starts
    for slot in slots:
        start = starts.get(slot.path)
        # A generator's state is saved in any case, since it may not have been seeded.
        if start and start.mark == slot.mark and slot.kind is not Kind.GENERATOR:
            continue
        is_of_process = members.is_of_this_process(slot.key, slot.value)
        if slot.role is Role.SAVED or (is_of_process and start and start.text != "None"):
            continue
        above = [ancestor.path for ancestor in reach.ancestors(slot)]
        if any(
            path in changes.by_path and changes.by_path[path].fate is Fate.LOST for path in above
        ):
            continue  # It goes with the object that it is in.
        is_in_rebuilt = any(path in scope.rebuilt for path in (slot.path, *above))
        change = changes.by_path[slot.path] = Change.of(slot, start and start.text)
        change.is_replaced = not (is_in_rebuilt or (start and start.identity == id(slot.value)))
        is_fixed = slot.access is Access.NONE and change.is_replaced
        change.is_deep = bool(
            start and start.inner_identity == values.inner_identity(slot.value) != 0
        )
        if is_of_process:
            change.fate = Fate.REBUILT if is_in_rebuilt else Fate.OF_PROCESS
            change.mark, change.value = "", members.kind_in_process(slot.key, slot.value)
        elif slot.kind is Kind.GENERATOR:
            storable += [(change, slot)] if start or is_in_rebuilt else []
        elif is_in_rebuilt and (slot.kind is not Kind.PLAIN or slot.access is Access.NONE):
            change.fate = Fate.REBUILT
        elif slot.kind is Kind.HOLDER and not is_fixed:
            if target := scope.baseline.paths.of(slot.inner):
                change.fate, change.value = Fate.REFERENCE, target
        elif slot.kind is Kind.PLAIN and not is_fixed:
            change.fate = Fate.TOO_LARGE
            # Its recoverable's hooks will have it.
            storable += [] if slot.holder.owner and slot.mark.size > SMALL else [(change, slot)]
    changes.store(storable, budget)
    return changes


def _removals(scope: Scope, found: Found, changes: Changes) -> Iterator[Change]:
    for path, start in scope.baseline.starts.items():
        if path in found.slots or type(start.key) is not str:
            continue
        if start.access in _REMOVABLE and (holder := found.holders.get(start.holder)):
            # Otherwise it is another object, which has merely taken the path.
            leading = [holder.parent, *reach.ancestors(holder.parent)] if holder.parent else []
            if holder.path in found.unreadable or any(s.path in changes.by_path for s in leading):
                continue
            place = holder.path, start.access, start.key, holder.owner
            yield Change(path, *place, start.text, "", Fate.REMOVED)


def _unsaved(scope: Scope, changes: Changes, found: Found) -> Findings:
    findings: Findings = {}
    recoverables = set(map(id, scope.brain.checkpointer.recoverables.values()))
    for path, change in changes.by_path.items():
        slot = found.slots[path]
        # A recoverable's hooks may well save it. The resume will show that.
        if change.is_lost and not (change.owner or id(slot.value) in recoverables):
            cause = Cause.NO_RECOVERABLE if slot.role is Role.PARAMETER else Cause.NO_DATA
            cause = Cause.TOO_LARGE if change.fate is Fate.TOO_LARGE else cause
            findings.setdefault(cause, []).append(path)
    return findings
