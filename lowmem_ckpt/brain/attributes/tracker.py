"""Compares all that a recipe can reach with how `fit` found it."""

import dataclasses
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from speechbrain.utils import checkpoints

from lowmem_ckpt import torch_private
from lowmem_ckpt.brain import private
from lowmem_ckpt.brain.attributes import changes as fates
from lowmem_ckpt.brain.attributes import members, reach, values
from lowmem_ckpt.brain.attributes.changes import Change, Changes
from lowmem_ckpt.brain.attributes.members import Access, Role
from lowmem_ckpt.brain.attributes.reach import Found, Kind, Slot
from lowmem_ckpt.brain.attributes.values import Mark
from lowmem_ckpt.dropin.load import is_torch_recovery

BUDGET = 16 * 1024 * 1024
# A larger value in a recoverable is left to its hooks. And none that is larger is held as it was.
_SMALL = 256 * 1024

# Why something is not restored.
TOO_LARGE, NO_DATA, NO_RECOVERABLE, DIFFERS = "too large", "no data", "no recoverable", "differs"
TOO_MANY, KEPT = "too many", "kept"
# By cause, the paths.
Findings = dict[str, list[str]]


class _Start(NamedTuple):
    mark: Mark
    identity: int
    holder: str
    access: Access
    key: Any


@dataclasses.dataclass
class Baseline:
    """It holds fingerprints only, and lasts from one `fit` to the next."""

    starts: dict[str, _Start] = dataclasses.field(default_factory=dict)
    paths: reach.Paths = dataclasses.field(default_factory=reach.Paths)
    holders: set[str] = dataclasses.field(default_factory=set)
    # As the last `fit` has left them.
    ends: dict[str, Mark] = dataclasses.field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Baseline, ()  # A copy of a Brain has other objects.


class Tracker:
    def __init__(self, brain: Any, counter: object, baseline: Baseline) -> None:
        self._brain, self._counter, self._baseline = brain, counter, baseline
        self._loaders: dict[str, Any] = {}
        self._sampler = None
        # What restoring has overwritten, until the loader has found its place.
        self._fresh: Changes | None = None
        self._last_marks: dict[str, Mark] = {}
        # The paths of objects that `on_stage_start` makes anew, with whether that is for training.
        self.rebuilt: dict[str, bool] = {}

    def begin(self, loaders: dict[str, Any]) -> None:
        """Call this after the checkpointer's load, so that what it loads counts as no change."""
        self._loaders, self._sampler, baseline = loaders, self._brain.train_sampler, self._baseline
        found, _ = self._search()
        for path, slot in found.slots.items():
            # What the script has set between two calls of `fit`, it will set again.
            if baseline.ends.get(path) != slot.mark:
                start = _Start(slot.mark, id(slot.value), slot.holder.path, slot.access, slot.key)
                baseline.starts[path] = start
                baseline.holders.add(slot.holder.path)
        baseline.paths.note(found.holders.values())
        baseline.ends = {}

    def end(self) -> None:
        self._baseline.ends, self._loaders = self._last_marks, {}

    def _search(
        self, skipped: Collection[str] = (), loader: str = "", with_saved_buffers: bool = False
    ) -> tuple[Found, members.Rules]:
        brain = self._brain
        recoverables = dict(
            sorted(brain.checkpointer.recoverables.items(), key=lambda r: str(r[0]))
        )
        rules = members.Rules(
            brain, self._counter, self._sampler, {}, set(), set(), not loader, with_saved_buffers
        )
        rules.switched.update(map(id, torch_private.all_modules(brain.modules)))
        for name, obj in recoverables.items():
            _add_recoverable(rules, name, obj)
        search = reach.Search(rules, self._baseline.paths, skipped)
        if loader:
            return search.run({loader: self._loaders.get(loader)}), rules
        roots = {
            "modules": brain.modules,
            "hparams": getattr(brain, "hparams", None),
            "brain": brain,
        }
        others = {f"recoverables[{name!a}]": obj for name, obj in recoverables.items()}
        others = {path: obj for path, obj in others.items() if "dataloader" not in path}
        return search.run(
            {**roots, **self._loaders}, {"epoch_counter": self._counter, **others}
        ), rules

    def _of_the_loader(self) -> Callable[[Slot], bool]:
        """Return a test for the slots that the order of batches may depend on."""
        parts = {id(holder.obj) for holder in self._search(loader="train_set")[0].holders.values()}
        return lambda slot: slot.kind is Kind.GENERATOR or id(slot.holder.obj) in parts

    def generators_of(self, loader: str) -> list[Any]:
        """Those that its workers get copies of."""
        slots = self._search(loader=loader)[0].slots.values()
        found = {id(slot.value): slot.value for slot in slots if slot.kind is Kind.GENERATOR}
        return [
            g
            for g in found.values()
            if not isinstance(g, torch.Generator) or g.device.type == "cpu"
        ]

    # Saving

    def take(self, is_epoch_over: bool, budget: int) -> tuple[Changes, Findings]:
        unneeded = [
            path for path, of_training in self.rebuilt.items() if is_epoch_over or not of_training
        ]
        found, _ = self._search(unneeded)
        self._last_marks = {path: slot.mark for path, slot in found.slots.items()}
        slots = [slot for path, slot in found.slots.items() if path not in unneeded]
        changes, findings = self._changes(slots, found, budget)
        for path, start in self._baseline.starts.items():
            is_removable = (
                start.access in (Access.ATTRIBUTE, Access.ITEM) and type(start.key) is str
            )
            if path not in found.slots and is_removable and start.holder in found.holders:
                owner = found.holders[start.holder].owner
                marks = start.mark.text, ""
                changes.by_path[path] = Change(
                    path, start.holder, start.access, start.key, owner, *marks, fates.REMOVED
                )
        return changes, findings if found.is_whole else {**findings, TOO_MANY: []}

    def take_order(self) -> Changes:
        """Call this before the loader makes an iterator."""
        self._fresh, (found, _) = None, self._search(self.rebuilt)
        slots = list(filter(self._of_the_loader(), found.slots.values()))
        return self._changes(slots, found, BUDGET // 2)[0]

    def _changes(self, slots: list[Slot], found: Found, budget: int) -> tuple[Changes, Findings]:
        changes, storable, starts = Changes(), [], self._baseline.starts
        causes: dict[str, str] = {}
        for slot in slots:
            start = starts.get(slot.path)
            if start and start.mark == slot.mark and slot.kind is not Kind.GENERATOR:
                continue
            if slot.role is Role.SAVED or members.is_of_this_process(slot.key, slot.value):
                continue
            above = [ancestor.path for ancestor in reach.ancestors(slot)]
            if any(path in causes for path in above):
                continue  # It goes with the object that it is in.
            is_in_rebuilt = any(path in self.rebuilt for path in above)
            change = changes.by_path[slot.path] = Change.of(slot, start and start.mark.text)
            change.is_replaced = not (is_in_rebuilt or (start and start.identity == id(slot.value)))
            is_fixed = slot.access is Access.NONE and change.is_replaced
            target = slot.mark.text.partition(" ")[2]
            if slot.path in self.rebuilt or (
                is_in_rebuilt and slot.kind in (Kind.HOLDER, Kind.OPAQUE)
            ):
                change.fate = fates.REBUILT
            elif is_in_rebuilt and slot.access is Access.NONE:
                change.fate = fates.REBUILT
            elif (
                slot.kind is Kind.HOLDER
                and target in self._baseline.holders
                and not is_fixed
                and self._baseline.paths.of(found.holders[target].obj)
            ):
                change.fate, change.value = fates.REFERENCE, target
            elif slot.kind is Kind.GENERATOR and (start or is_in_rebuilt):
                storable.append((change, slot))
            elif slot.kind is not Kind.PLAIN or is_fixed:
                causes[slot.path] = NO_RECOVERABLE if slot.role is Role.PARAMETER else NO_DATA
            elif slot.holder.owner and slot.mark.size > _SMALL:
                change.fate = fates.TOO_LARGE
            else:
                storable.append((change, slot))
        changes.store(storable, budget)
        findings: Findings = {}
        recoverables = set(map(id, self._brain.checkpointer.recoverables.values()))
        for path, change in changes.by_path.items():
            # A recoverable's hooks may well save it. The resume will show that.
            is_ours = not (change.owner or id(found.slots[path].value) in recoverables)
            if is_ours and change.fate in (fates.LOST, fates.TOO_LARGE):
                cause = TOO_LARGE if change.fate == fates.TOO_LARGE else causes.get(path, NO_DATA)
                findings.setdefault(cause, []).append(path)
        return changes, findings

    def changed_since_take(self) -> list[str]:
        found, _ = self._search(self.rebuilt)
        return [
            path
            for path, slot in found.slots.items()
            if slot.kind is Kind.PLAIN
            and slot.access is not Access.HAS_GRADIENT
            and self._last_marks.get(path) != slot.mark
            and not members.is_of_this_process(slot.key, slot.value)
        ]

    # Restoring

    def restore(self, changes: Changes, loaded: Collection[str], is_own: bool) -> Findings:
        """`loaded` are the recoverables that have had their files. Another rank's data is not ours."""
        found, rules = self._search()
        is_of_loader = self._of_the_loader()
        wanted, lost, kept = [], [], []
        for change in changes.by_path.values():
            slot, start = found.slots.get(change.path), self._baseline.starts.get(change.path)
            if change.fate == fates.REBUILT or (slot and is_of_loader(slot) and not is_own):
                continue
            if change.fate == fates.GENERATOR:
                wanted.append(change)
            elif change.fate in (fates.LOST, fates.TOO_LARGE) or change.owner not in (
                None,
                *loaded,
            ):
                lost += [] if slot and slot.mark.text == change.mark else [change]
            elif (start and start.mark.text) == change.start:
                wanted.append(change)
            elif start and start.mark.text != change.mark and not change.owner:
                kept.append(change.path)
        withheld = [change for change in wanted if _depends_on(change, lost)]
        if self._fresh is None:
            self._fresh = self._hold(
                [s for s in found.slots.values() if s.path in changes.by_path and is_of_loader(s)],
                BUDGET,
            )
            self._fresh.by_path.update(
                {
                    c.path: dataclasses.replace(c, fate=fates.REMOVED)
                    for c in wanted
                    if c.path not in found.slots
                }
            )
        failed = changes.apply([c for c in wanted if c not in withheld], found, rules)
        rebuilt = tuple(c.path for c in changes.by_path.values() if c.fate == fates.REBUILT)
        failed = [change for change in failed if not change.path.startswith(rebuilt)]
        return {DIFFERS: [change.path for change in (*lost, *withheld, *failed)], KEPT: kept}

    def rewind(self, packed: dict[str, torch.Tensor]) -> None:
        """Put what the loader is made of back as it was before the pass."""
        order = Changes.unpack(packed)
        found, rules = self._search(self.rebuilt)
        is_of_loader, starts = self._of_the_loader(), self._baseline.starts

        def is_due(change: Change) -> bool:
            slot = found.slots.get(change.path)
            return change.fate not in (fates.LOST, fates.TOO_LARGE) and (
                not slot or is_of_loader(slot)
            )

        if fresh := self._fresh:
            untouched = (c for c in fresh.by_path.values() if c.path not in order.by_path)
            fresh.apply(filter(is_due, untouched), found, rules)
        order.apply(
            (
                change
                for change in filter(is_due, order.by_path.values())
                if change.fate == fates.GENERATOR
                or ((s := starts.get(change.path)) and s.mark.text) == change.start
            ),
            found,
            rules,
        )
        self._fresh = None

    def hold(self, only_recoverables: bool = False) -> Callable[[], None]:
        """Return a function that puts values back as they are now, unless they are large."""
        found, _ = self._search(self.rebuilt, with_saved_buffers=True)
        starts, slots = self._baseline.starts, []
        for slot in found.slots.values():
            is_as_found = slot.path not in starts or starts[slot.path].mark == slot.mark
            is_wanted = not only_recoverables or slot.holder.owner or slot.role is Role.SAVED
            if is_wanted and (slot.mark.size <= _SMALL or not is_as_found):
                slots.append(slot)
        held = self._hold(slots, BUDGET)
        marks = {slot.path: (slot.mark, id(slot.value)) for slot in slots}
        objects = {path: s.mark for path, s in found.slots.items() if s.kind is not Kind.PLAIN}

        def put_back() -> None:
            now, rules = self._search(self.rebuilt, with_saved_buffers=True)
            # An object that has been made since stays, and so must the flags that tell of it.
            made = [
                Change.of(slot, None)
                for path, slot in now.slots.items()
                if slot.kind in (Kind.HOLDER, Kind.OPAQUE) and slot.role is not Role.PARAMETER
                and objects.get(path) != slot.mark and path not in self.rebuilt
            ]  # fmt: skip
            due = []
            for path, change in held.by_path.items():
                slot = now.slots.get(path)
                if change.fate == fates.GENERATOR:
                    due.append(change)
                elif slot and slot.kind is Kind.PLAIN and slot.mark != marks[path][0]:
                    change.is_replaced = id(slot.value) != marks[path][1]
                    is_volatile = members.is_of_this_process(slot.key, slot.value)
                    if change.fate == fates.VALUE and not (
                        is_volatile or _depends_on(change, made)
                    ):
                        due.append(change)
            held.apply(due, now, rules)

        return put_back

    def _hold(self, slots: list[Slot], budget: int) -> Changes:
        pairs = [(Change.of(s, None), s) for s in slots if s.kind in (Kind.PLAIN, Kind.GENERATOR)]
        for change, _ in pairs:
            change.is_replaced = False
        (held := Changes()).store(pairs, budget)
        return held

    def watch_hook(self, is_of_training: bool) -> Callable[[], None]:
        """Call this before `on_stage_start`, and the result after it."""
        attributes = vars(self._brain)
        # They are held, or their ids could be given out again.
        before = dict(attributes)

        def note() -> None:
            changed = {n: v for n, v in attributes.items() if before.get(n, before) is not v}
            # A flag may say that an object is made once, and not for each stage.
            has_flag = any(value is True for value in changed.values())
            for name, value in changed.items():
                is_again = before.get(name) is not None and type(before[name]) is type(value)
                if not values.is_plain(value) and (is_again or not has_flag):
                    self.rebuilt[f"brain.{name}"] = is_of_training
            before.clear()

        return note


def _add_recoverable(rules: members.Rules, name: str, obj: Any) -> None:
    hook = rules.brain.checkpointer.custom_load_hooks.get(name) or checkpoints.get_default_hook(
        obj, checkpoints.DEFAULT_LOAD_HOOKS
    )
    if isinstance(obj, torch.nn.Module):
        modules = torch_private.all_modules(obj)
        rules.saved.update(map(id, modules))
        rules.saved.update(id(p) for m in modules for p in private.parts_of(m)[0].values())
    elif isinstance(obj, torch.optim.Optimizer):
        rules.saved.update(map(id, (obj, *obj.param_groups)))
    if obj is not rules.brain and not (
        isinstance(obj, torch.nn.Module) and is_torch_recovery(hook)
    ):
        rules.owners[id(obj)] = name


def _depends_on(change: Change, lost: list[Change]) -> bool:
    """Whether it may tell the recipe that something is there which is not, as `is_set_up` does."""
    if (
        change.access not in (Access.ATTRIBUTE, Access.ITEM, Access.CELL)
        or change.key == "training"
    ):
        return False
    is_flag = change.mark in ("True", "False")
    for other in lost:
        if other.holder == change.holder:
            lengths = re.findall(r"\d+", "".join(re.findall(r"\[[\d, ]*\]", other.mark)))
            if is_flag or change.mark in lengths:
                return True
        elif is_flag and change.holder == "brain" and other.fate == fates.LOST:
            return True
    return False
