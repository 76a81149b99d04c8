"""Finds the first state in which a run differs from the straight one, and says what to do."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

from lowmem_ckpt.check.messages import Fingerprints, Interruption, Kind, Moment, Observation, Owner

BATCH, POSITION = "the batch", "the position in training"

_KEEP_IT = (
    "Keep such state in an attribute of the Brain or of a module, or in a recoverable. No "
    "checkpoint holds a global, or a closure that only a global leads to."
)
SEED_IT = (
    "Seed every generator with a fixed number, as `speechbrain.utils.seed_everything` does for the "
    "global ones, and let nothing depend on the clock or on the order of a set. On a GPU, call "
    "`torch.use_deterministic_algorithms(True)`."
)


@dataclass
class Value:
    path: str
    straight: str | None
    found: str | None

    def __str__(self) -> str:
        # A checksum tells nobody anything.
        if any("#" in (text or "") for text in (self.straight, self.found)):
            return self.path
        return f"{self.path} ({self.found or 'missing'}, not {self.straight or 'missing'})"


@dataclass
class Difference:
    rank: int
    moment: Moment
    value: Value
    owner: Owner | None = None
    is_changed_by_hook: bool = False
    # What else differs here, and may be the cause.
    suspects: list[Value] = field(default_factory=list)


class Reference:
    """What the straight run has shown."""

    def __init__(self, observations: list[Observation]) -> None:
        self.moments = [seen.moment for seen in observations if seen.rank == 0]
        self._observations = collections.defaultdict(list)
        for seen in observations:
            self._observations[seen.rank, seen.moment].append(seen)

    def at(self, seen: Observation) -> list[Observation]:
        return self._observations.get((seen.rank, seen.moment), [])


class Comparison:
    """Follows one run through all of its restarts."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._batches = [moment for moment in reference.moments if moment.is_training_batch]
        self._trained = 0
        self._may_go_back = self._has_restarted = False
        # What differs with no restart is a timer, say, and no lead.
        self._unsteady: set[str] = set()
        self.passed: set[Moment] = set()
        self.difference: Difference | None = None
        # What differs at the end of `fit`, although training did not.
        self.leftovers: list[Value] = []

    def restart(self, interruption: Interruption) -> None:
        self._has_restarted, self._may_go_back = True, interruption.is_kill

    def add(self, seen: Observation) -> None:
        if self.difference:
            return
        self.passed.add(seen.moment)
        self.difference = self._check_position(seen)
        candidates = self._reference.at(seen)
        if self.difference or not candidates:
            return
        # A recipe may pass the same moment twice.
        differences = [_first_difference(straight, seen) for straight in candidates]
        straight = candidates[differences.index(None) if None in differences else 0]
        others = _differing(straight.others, seen.others)
        suspects = [value for value in others if value.path not in self._unsteady]
        if all(differences) and differences[0]:
            self.difference = differences[0]
            self.difference.suspects = suspects
        elif not self._has_restarted:
            self._unsteady.update(value.path for value in others)
        elif seen.moment.stage is None and seen.rank == 0:
            self.leftovers = suspects

    def _check_position(self, seen: Observation) -> Difference | None:
        moment = seen.moment
        if seen.rank or not (moment.is_training_batch or moment.stage is None):
            return None
        if self._may_go_back and moment in self._batches[: self._trained]:
            self._trained = self._batches.index(moment)
        self._may_go_back = False
        due = [*self._batches, Moment()][self._trained]
        if moment != due:
            return Difference(0, moment, Value(POSITION, str(due), str(moment)))
        self._trained += 1
        return None


def _first_difference(straight: Observation, seen: Observation) -> Difference | None:
    """In the order of cause and effect: the state before a batch, the batch, and its loss."""
    # What no checkpoint holds is the likelier cause.
    owners = sorted({**straight.trained, **seen.trained}, key=lambda owner: owner.is_recoverable)
    before, now = _merged(straight.trained.values()), _merged(seen.trained.values())
    differing = {value.path: value for value in _differing(before, now)}
    for owner in owners:
        for path in {**straight.trained.get(owner, {}), **seen.trained.get(owner, {})}:
            if path in differing:
                is_by_hook = path in seen.changed_by_hook
                return Difference(seen.rank, seen.moment, differing[path], owner, is_by_hook)
    if not (losses := _differing(straight.loss, seen.loss)):
        return None
    is_batch = straight.batch != seen.batch
    return Difference(seen.rank, seen.moment, Value(BATCH, "#", "#") if is_batch else losses[0])


def _merged(parts: Iterable[Fingerprints]) -> Fingerprints:
    return {path: text for part in parts for path, text in part.items()}


def _differing(straight: Fingerprints, found: Fingerprints) -> list[Value]:
    return [
        Value(path, straight.get(path), found.get(path))
        for path in {**straight, **found}
        if straight.get(path) != found.get(path)
    ]


def remedy_for(difference: Difference, interruption: Interruption) -> str:
    """For a recipe that is repeatable."""
    owner, path = difference.owner, difference.value.path
    if owner and not owner.is_recoverable:
        name = owner.path.rpartition(".")[2] if owner.path.replace(".", "").isidentifier() else ""
        return (
            f"No checkpoint holds `{owner.path}`. Add it to the checkpointer's `recoverables`, or "
            f'call `checkpointer.add_recoverable("{name or "name"}", ...)` before the resume.'
        )
    if owner and difference.is_changed_by_hook:
        what = "weights" if owner.kind is Kind.WEIGHTS else "the optimizer"
        return (
            f"`on_stage_start` changes {what}, and a resume within the epoch calls it again. Make "
            "the change in `on_stage_end` of the epoch before, ahead of its save."
        )
    if path == POSITION:
        return (
            "Make the epoch counter a recoverable, and check that the load hooks of the counter "
            "and of the loader restore the position that was saved."
        )
    if interruption.is_kill:
        return (
            "The recipe's own checkpoint lacks what changes after it is saved. Make the save the "
            f"last statement of `on_stage_end`. If it is, the state is never saved. {_KEEP_IT}"
        )
    if path == BATCH:
        return (
            "The loader gives other data after a resume. If it, its dataset or its sampler has a "
            "load hook, make that restore exactly what was saved. Otherwise they depend on state "
            f"that is not saved. {_KEEP_IT}"
        )
    if owner:
        return (
            f"`{owner.path}` is saved, so a load hook restores it wrongly, or the recipe changes "
            f"it after the load, by state that is not saved. {_KEEP_IT}"
        )
    return (
        f"Weights and batch are equal, so the loss depends on state that is not saved. {_KEEP_IT}"
    )
