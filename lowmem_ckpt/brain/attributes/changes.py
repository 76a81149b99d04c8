"""Changed values as a checkpoint holds them: two tensors of bytes, however many there are."""

import enum
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from lowmem_ckpt.brain import snapshots
from lowmem_ckpt.brain.attributes import members, values
from lowmem_ckpt.brain.attributes.members import Access
from lowmem_ckpt.brain.attributes.reach import Found, Kind, Slot
from lowmem_ckpt.dropin.versions import renamed

# For each rank.
BUDGET = 16 * 1024 * 1024
# No larger value is copied on the mere chance that it will be needed.
SMALL = 256 * 1024


class Fate(str, enum.Enum):
    VALUE = "value"
    GENERATOR = "generator"
    # It refers to another of the objects that were there from the start.
    REFERENCE = "reference"
    REMOVED = "removed"
    # It is an object that `on_stage_start` makes anew.
    REBUILT = "rebuilt"
    # A clock's reading, a device or the like, in an attribute that the run has not started with.
    OF_PROCESS = "of process"
    TOO_LARGE = "too large"
    LOST = "lost"


@dataclass(slots=True)
class Change:
    path: str
    holder: str
    access: Access
    key: Any
    owner: str | None
    # Fingerprints: at the start of `fit`, if the slot was there, and at the save.
    start: str | None
    mark: str
    fate: Fate = Fate.LOST
    value: Any = None
    # If not, the value that it started with was changed in place.
    is_replaced: bool = True
    # Whether the objects inside it were changed in place too.
    is_deep: bool = False
    # Slots with the same number have referred to one object.
    number: int = 0

    def __post_init__(self) -> None:
        self.access, self.fate = Access(self.access), Fate(self.fate)

    @property
    def is_lost(self) -> bool:
        return self.fate in (Fate.TOO_LARGE, Fate.LOST)

    @classmethod
    def of(cls, slot: Slot, start: str | None) -> "Change":
        key = slot.key if type(slot.key) in values.SCALARS else None
        holder = slot.holder
        return cls(slot.path, holder.path, slot.access, key, holder.owner, start, slot.mark.text)


@dataclass
class Changes:
    by_path: dict[str, Change] = field(default_factory=dict)
    data: bytearray = field(default_factory=bytearray)
    # The fingerprints of the run's hyperparameters, by path.
    settings: dict[str, str] = field(default_factory=dict)

    def store(self, pairs: Iterable[tuple[Change, Slot]], budget: int) -> None:
        """Give each change its slot's value, the smallest first, for as long as there is room."""
        stored: dict[int, tuple[int, Any]] = {}
        for change, slot in sorted(pairs, key=lambda pair: pair[1].mark.size):
            self.by_path[change.path], length = change, len(self.data)
            if slot.kind is Kind.GENERATOR:
                state = snapshots.generator_state(slot.value)
                change.fate, change.value = Fate.GENERATOR, values.encode(state, self.data)
                continue
            if id(slot.value) not in stored:
                change.fate = Fate.TOO_LARGE
                if slot.mark.size > budget:
                    continue
                try:
                    encoded = values.encode(slot.value, self.data)
                except snapshots.NotPlainError:
                    change.fate = Fate.LOST
                    del self.data[length:]
                    continue
                text = json.dumps(encoded, separators=(",", ":"))
                if (size := len(text) + len(self.data) - length) > budget:
                    del self.data[length:]
                    continue
                budget -= size
                stored[id(slot.value)] = len(stored), text
                change.value = text
            change.fate, change.number = Fate.VALUE, stored[id(slot.value)][0]

    def pack(self) -> dict[str, torch.Tensor]:
        rows = [[getattr(c, name) for name in Change.__slots__] for c in self.by_path.values()]
        text = json.dumps(
            {"fields": Change.__slots__, "rows": rows, "settings": self.settings},
            separators=(",", ":"),
        )
        parts = {"text": bytearray(text.encode()), "data": self.data + b"\0"}
        return {name: torch.frombuffer(part, dtype=torch.uint8) for name, part in parts.items()}

    @classmethod
    def unpack(cls, packed: dict[str, torch.Tensor]) -> "Changes":
        table = json.loads(packed["text"].numpy().tobytes())
        rows = [Change(**dict(zip(table["fields"], row, strict=True))) for row in table["rows"]]
        for change in rows:  # The run may have begun beside an older SpeechBrain.
            change.path, change.holder = renamed(change.path), renamed(change.holder)
        return cls(
            {change.path: change for change in rows},
            bytearray(packed["data"].numpy()),
            table["settings"],
        )

    def apply(self, changes: Iterable[Change], found: Found) -> list[Change]:
        """Return those that have no place in what was `found`."""
        texts = {
            c.number: c.value for c in self.by_path.values() if c.fate is Fate.VALUE and c.value
        }
        made: dict[int, Any] = {}
        home, failed = torch.device(found.rules.brain.device), []

        def value_of(change: Change, slot: Slot | None) -> Any:
            if change.fate is Fate.OF_PROCESS:
                return members.own_values(found.rules.brain)[change.value]
            if change.fate is Fate.REFERENCE:
                return found.holders[change.value].obj
            encoded, live = json.loads(texts[change.number]), slot and slot.value
            if slot and not change.is_replaced and type(live) not in values.SCALARS:
                # A tensor goes from the host into its place, with no copy on the device.
                where = None if isinstance(live, torch.Tensor) else home
                if values.overwrite(
                    live, values.decode(encoded, memoryview(self.data), where), change.is_deep
                ):
                    made.setdefault(change.number, live)
                    return live
            if change.number not in made:
                made[change.number] = value = values.decode(encoded, memoryview(self.data), home)
                if getattr(value, "default_factory", True) is None:
                    value.default_factory = live.default_factory  # type: ignore[union-attr]
            return made[change.number]

        # Those in place first, since a slot that is new may refer to one of them.
        for change in sorted(changes, key=lambda change: change.is_replaced):
            slot, holder = found.slots.get(change.path), found.holders.get(change.holder)
            try:
                if holder is None:
                    raise LookupError
                access, key = (slot.access, slot.key) if slot else (change.access, change.key)
                if change.fate is Fate.REMOVED:
                    members.remove(holder.obj, access, key)
                elif change.fate is Fate.GENERATOR:
                    state = values.decode(change.value, memoryview(self.data), None)
                    snapshots.set_generator_state(found.slots[change.path].value, state)
                elif not (slot or key is not None):
                    raise LookupError
                elif (value := value_of(change, slot)) is not (slot.value if slot else self):
                    if access is Access.NONE:
                        raise LookupError
                    members.put(holder.obj, access, key, value, found.rules)
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
                failed.append(change)  # The recipe has been edited since.
        return failed
