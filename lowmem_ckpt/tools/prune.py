"""Plans what to remove from a folder of checkpoints, as plain data, and then removes it."""

import contextlib
import errno
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.storage.urls import is_url
from lowmem_ckpt.store import health, manifest, meta, publishing, retention, shelves
from lowmem_ckpt.store.checkpoint import REST_SUFFIX, SUFFIX, StoredCheckpoint
from lowmem_ckpt.store.retention import Order
from lowmem_ckpt.tools import experiments, space, verify
from lowmem_ckpt.tools.choosing import best_first
from lowmem_ckpt.tools.verify import Condition

KEEP, STRIP, DELETE = "keep", "strip", "delete"


@dataclass(frozen=True)
class Request:
    latest: int | None
    best: int | None
    order: Order | None
    removes_damaged: bool
    strip: list[str]
    removes_set_aside: bool = False
    # Whoever prunes many folders at once cannot be expected to know which are still training.
    is_one_of_many: bool = False
    # Checkpoints that other folders have links to.
    linked: Collection[Path] = ()


@dataclass
class Step:
    stored: StoredCheckpoint
    action: str = KEEP
    reasons: list[str] = field(default_factory=list)
    # What is stripped.
    parts: list[Path] = field(default_factory=list)
    # Whether others go because this one stays.
    is_relied_on: bool = False


class Plan:
    """Making it changes nothing. Without `on_read`, which counts bytes, no data is read."""

    def __init__(
        self,
        checkpoints: list[StoredCheckpoint],
        request: Request,
        on_read: Callable[[int], object] | None,
    ) -> None:
        self._checkpoints, self._request = checkpoints, request
        self.folder = checkpoints[0].path.parent
        self.may_be_training = bool(experiments.saves_under_way(self.folder)) or (
            request.is_one_of_many and experiments.has_saved_recently(checkpoints)
        )
        self._set_aside = shelves.set_aside(self.folder)
        self._sizes = {c: storage.size_of(c.path) for c in (*checkpoints, *self._set_aside)}
        self._verdicts: dict[StoredCheckpoint, dict[str, verify.Verdict]] = {}
        self.steps = self._decide()
        verifier = verify.Verifier(on_read) if on_read else None
        while verifier and (unread := [f for f in self._to_read() if f not in self._verdicts]):
            for stored in unread:
                self._verdicts[stored] = verifier.checkpoint(stored)
                stored.damage = verify.damage_in(self._verdicts[stored])
            self.steps = self._decide()
        if request.removes_set_aside:
            self.steps += [Step(stored, DELETE, ["set aside"]) for stored in self._set_aside]

    def size(self) -> int:
        return space.taken_by(stored.path for stored in self._sizes)

    def doomed(self) -> list[Path]:
        folders = [step.stored.path for step in self.steps if step.action == DELETE]
        return folders + [part for step in self.steps for part in step.parts]

    def warnings(self) -> Iterator[str]:
        taken = best_first(self._checkpoints, retention.LATEST)
        if all(step.action == DELETE for step in self.steps):
            yield "No checkpoint is left after this, so the recipe would start from scratch."
        elif taken and taken[0] in [step.stored for step in self.steps if step.action == DELETE]:
            yield f"{taken[0].path.name} is the one that a resume takes. --latest 1 keeps it."

    def apply(self) -> None:
        root = self.folder
        storage.at(root).refresh(root)
        for step in self.steps:
            stored = step.stored
            # A save of plain SpeechBrain that is still going on looks damaged.
            is_same = stored.is_same_save() and storage.size_of(stored.path) == self._sizes[stored]
            if not is_same and (step.is_relied_on or step.action != KEEP):
                raise CheckpointError(
                    f"{stored.path} has changed meanwhile, so nothing was removed."
                )
        staying = [step.stored for step in self.steps if step.action != DELETE]
        health.record_torn(staying)
        for stored in filter(self._verdicts.__contains__, staying):
            verify.record(stored, self._verdicts[stored])
        publishing.clear_leftovers(root)
        # The damaged first: one that is torn would pass for whole without the older ones.
        for step in sorted(self.steps, key=lambda step: not step.stored.damage):
            if step.action == DELETE:
                publishing.delete(step.stored.path)
        for step in self.steps:
            if step.action == STRIP:
                _strip(step.stored, step.parts)
            if step.action != DELETE and not storage.is_link(step.stored.path):
                publishing.clear_leftovers(step.stored.path)
        if self._request.removes_set_aside and not is_url(root):
            shelves.remove_empty(root)
        storage.at(root).reclaim(root)

    def _to_read(self) -> list[StoredCheckpoint]:
        if self._request.removes_damaged:
            return self._checkpoints
        removes_any = any(step.action != KEEP for step in self.steps)
        return [step.stored for step in self.steps if step.is_relied_on and removes_any]

    def _decide(self) -> list[Step]:
        request = self._request
        steps = {
            stored: Step(stored, reasons=list(self._excuses(stored)))
            for stored in self._checkpoints
        }
        ranked = [stored for stored, step in steps.items() if not step.reasons]
        doomed = list(filter(_is_lost, steps)) if request.removes_damaged else []
        if request.latest or request.best:
            decision = self._retain(ranked)
            for stored in ranked:
                if stored.path in decision.reasons:
                    steps[stored].reasons = decision.reasons[stored.path]
                    steps[stored].is_relied_on = True
                elif stored in decision.doomed:
                    doomed.append(stored)
                elif request.order:
                    steps[stored].reasons = [f'it has no "{request.order.by}"']
        for stored in filter(doomed.__contains__, self._in_use()):
            doomed.remove(stored)
            steps[stored].reasons.append("the run may still be training")
        unlinked = [c for c in doomed if storage.resolve(c.path) not in request.linked]
        free = retention.spare_link_targets(unlinked)
        for stored in doomed:
            if stored in free:
                steps[stored].action = DELETE
            else:
                steps[stored].reasons.append("a link points to it")
        self._add_stripping([s for s in steps.values() if s.action == KEEP], ranked)
        return list(steps.values())

    def _in_use(self) -> list[StoredCheckpoint]:
        """The one that a requeued job would take, and any that a save may be writing."""
        if not self.may_be_training:
            return []
        taken = best_first(self._checkpoints, retention.LATEST)[:1]
        since = taken[0].meta["unixtime"] if taken else -math.inf
        unfinished = (c for c in self._checkpoints if c.damage)
        return taken + [c for c in unfinished if c.meta.get("unixtime", math.inf) > since]

    def _excuses(self, stored: StoredCheckpoint) -> Iterator[str]:
        """Why a checkpoint is not ranked, so that it neither goes nor displaces another."""
        if health.may_be_whole(stored):
            lacking = ", ".join(sorted(stored.damage))
            yield f"it lacks {lacking}, perhaps on purpose: if not, delete it yourself"
        else:
            for name, cause in sorted(stored.damage.items()):
                yield f"{name} is damaged: {cause}"
        if stored.may_recover:
            yield "if that stays so, delete the checkpoint yourself"
        elif _may_have_typo(stored):
            yield "correct that, or delete the checkpoint yourself"
        for name, verdict in self._verdicts.get(stored, {}).items():
            if verdict.status in (Condition.MISSING, Condition.UNREADABLE):
                yield f"{name} is {verdict.status.value}"
        if retention.is_average(stored):
            yield "an average"
        if storage.is_link(stored.path):
            yield "a link"

    def _retain(self, ranked: list[StoredCheckpoint]) -> retention.Decision[StoredCheckpoint]:
        request, rules = self._request, []
        if request.order and request.best:
            best = [f for f in best_first(self._checkpoints, request.order) if f in ranked]
            rules.append(retention.Rule("best", best, request.best, self._is_complete))
        latest = best_first(ranked, retention.LATEST) if request.latest else []
        rules.append(retention.Rule("latest", latest, request.latest or 0, is_by_time=True))
        decision = retention.decide(rules, lambda stored: stored.flaws, ranked)
        # Under --test_only, recipes save one without an optimizer. Training cannot go on from it.
        if fuller := next(
            (f for f in latest if health.essentials(latest[0]) < health.essentials(f)), None
        ):
            lacking = ", ".join(sorted(health.essentials(fuller) - health.essentials(latest[0])))
            decision.reasons.setdefault(fuller.path, []).append(f"the latest with {lacking}")
        return decision

    def _is_complete(self, stored: StoredCheckpoint) -> bool:
        """No older one shows that plain SpeechBrain's first save is torn, but the next one does."""
        following = self._checkpoints[self._checkpoints.index(stored) + 1 :][:1]
        has_fewer = any(health.essentials(stored) < health.essentials(other) for other in following)
        return not has_fewer or manifest.FILE_NAME in stored.names

    def _add_stripping(self, staying: list[Step], ranked: list[StoredCheckpoint]) -> None:
        for name in dict.fromkeys(self._request.strip):
            holders = [s for s in staying if s.stored in ranked and name in s.stored.files]
            if not holders:
                continue
            spared = ([step for step in holders if not step.stored.flaws] or holders)[-1]
            spared.reasons.append(f"the latest with {name}")
            spared.is_relied_on = True
            # A newer one that could not be read may yet be the one that a resume takes.
            for step in staying[: staying.index(spared)]:
                if not (step.stored.damage or storage.is_link(step.stored.path)):
                    step.stored.require_known_format()
                    step.parts += _parts_of(step.stored, name)
                    step.action = STRIP if step.parts else KEEP


def _is_lost(stored: StoredCheckpoint) -> bool:
    if stored.may_recover or not stored.damage:
        return False
    return not (health.may_be_whole(stored) or _may_have_typo(stored))


def _may_have_typo(stored: StoredCheckpoint) -> bool:
    """Users edit `CKPT.yaml`. A crash leaves it empty or zeroed, or leaves no other file."""
    if stored.files and stored.damage.keys() == {meta.FILE_NAME}:
        with contextlib.suppress(FileNotFoundError):
            return any(storage.read(stored.path / meta.FILE_NAME))
    return False


def _parts_of(stored: StoredCheckpoint, name: str) -> list[Path]:
    """The files of a recoverable, be they in the folder or only in its manifest."""
    known = {*stored.names, *(path.partition("/")[0] for path in stored.described)}
    # A load looks for the rest only beside its `.ckpt`, which therefore goes first.
    return [stored.path / (name + end) for end in (SUFFIX, REST_SUFFIX) if name + end in known]


def _strip(stored: StoredCheckpoint, parts: Collection[Path]) -> None:
    """The manifest forgets them first, so that a kill leaves no file that seems to be lost.

    A checkpoint of plain SpeechBrain gets an empty manifest, which says that it is not torn.
    """
    names, before = {part.name for part in parts}, stored.manifest or manifest.Manifest(1, {})
    files = {
        path: info for path, info in before.files.items() if path.partition("/")[0] not in names
    }
    path, content = stored.path / manifest.FILE_NAME, before._replace(files=files).encode()
    try:
        storage.replace(path, content, sync=True)
        has_room = True
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        has_room = False  # Which may be the very reason for stripping.
    for part in parts:
        publishing.delete(part)
    if not has_room:
        storage.replace(path, content, sync=True)
