"""Plans what to remove from a folder of checkpoints, as plain data, and then removes it."""

import contextlib
import errno
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowmem_ckpt.errors import CheckpointError
from lowmem_ckpt.store import checkpoint, manifest, meta, publishing
from lowmem_ckpt.store.durable import sync_file, sync_folder, write_file
from lowmem_ckpt.store.retention import Order
from lowmem_ckpt.store.survey import REST_SUFFIX, Found, files_below, record_torn, size_of
from lowmem_ckpt.threads import uninterrupted
from lowmem_ckpt.tools import verify
from lowmem_ckpt.tools.choosing import LATEST, best_first
from lowmem_ckpt.tools.verify import Status

KEEP, STRIP, DELETE = "keep", "strip", "delete"

_DRAFT = f".{manifest.FILE_NAME}.new"


@dataclass(frozen=True)
class Rules:
    latest: int | None
    best: int | None
    order: Order | None
    removes_damaged: bool
    strip: list[str]


@dataclass
class Step:
    found: Found
    action: str = KEEP
    reasons: list[str] = field(default_factory=list)
    # What is stripped.
    parts: list[Path] = field(default_factory=list)
    # Whether others go because this one stays.
    is_relied_on: bool = False


class Plan:
    """Making it changes nothing. Without `on_read`, which counts bytes, no data is read."""

    def __init__(
        self, checkpoints: list[Found], rules: Rules, on_read: Callable[[int], object] | None
    ) -> None:
        self._checkpoints, self._rules = checkpoints, rules
        self._sizes = {found: size_of(found.path) for found in checkpoints}
        self._verdicts: dict[Found, dict[str, verify.Verdict]] = {}
        self.steps = self._decide()
        verifier = verify.Verifier(on_read) if on_read else None
        while verifier and (unread := [f for f in self._to_read() if f not in self._verdicts]):
            for found in unread:
                self._verdicts[found] = verifier.checkpoint(found)
                found.damage = verify.damage_in(self._verdicts[found])
            self.steps = self._decide()

    def bytes_freed(self) -> int:
        """A file with several names counts only if all of them go."""
        doomed = [step.found.path for step in self.steps if step.action == DELETE]
        doomed += [part for step in self.steps for part in step.parts]
        names: Counter[tuple[int, int]] = Counter()
        freed = 0
        for file in (f for path in doomed if not path.is_symlink() for f in files_below(path)):
            with contextlib.suppress(FileNotFoundError):
                status = file.lstat()
                names[status.st_dev, status.st_ino] += 1
                if names[status.st_dev, status.st_ino] == status.st_nlink:
                    freed += status.st_size
        return freed

    def apply(self) -> None:
        for step in self.steps:
            found = step.found
            # A save of plain SpeechBrain that is still going on looks damaged.
            is_same = found.is_still_there() and size_of(found.path) == self._sizes[found]
            if not is_same and (step.is_relied_on or step.action != KEEP):
                raise CheckpointError(
                    f"{found.path} has changed meanwhile, so nothing was removed."
                )
        staying = [step.found for step in self.steps if step.action != DELETE]
        record_torn(staying)
        for found in filter(self._verdicts.__contains__, staying):
            verify.record(found.path, self._verdicts[found])
        publishing.clear_leftovers(self._checkpoints[0].path.parent)
        # The damaged first: one that is torn would pass for whole without the older ones.
        for step in sorted(self.steps, key=lambda step: not step.found.damage):
            if step.action == DELETE:
                publishing.delete(step.found.path)
        for step in self.steps:
            if step.action == STRIP:
                strip(step.found.path, step.parts)
            if step.action != DELETE and not step.found.path.is_symlink():
                publishing.clear_leftovers(step.found.path)

    def _to_read(self) -> list[Found]:
        if self._rules.removes_damaged:
            return self._checkpoints
        removes_any = any(step.action != KEEP for step in self.steps)
        return [step.found for step in self.steps if step.is_relied_on and removes_any]

    def _decide(self) -> list[Step]:
        rules = self._rules
        steps = {
            found: Step(found, reasons=list(self._excuses(found))) for found in self._checkpoints
        }
        ranked = [found for found, step in steps.items() if not step.reasons]
        doomed = list(filter(_is_lost, steps)) if rules.removes_damaged else []
        if rules.latest or rules.best:
            kept = self._kept(ranked)
            for found in ranked:
                if found in kept:
                    steps[found].reasons, steps[found].is_relied_on = kept[found], True
                elif rules.order and not rules.latest and not rules.order.applies_to(found):
                    steps[found].reasons = [f'it has no "{rules.order.by}"']
                else:
                    doomed.append(found)
        free = publishing.spare_link_targets([found.path for found in doomed])
        for found in doomed:
            if found.path in free:
                steps[found].action = DELETE
            else:
                steps[found].reasons.append("a link points to it")
        self._add_stripping([s for s in steps.values() if s.action == KEEP], ranked)
        return list(steps.values())

    def _excuses(self, found: Found) -> Iterator[str]:
        """Why a checkpoint is not ranked, so that it neither goes nor displaces another."""
        if found.may_be_whole:
            lacking = ", ".join(sorted(found.damage))
            yield f"it lacks {lacking}, perhaps on purpose: if not, delete it yourself"
        else:
            for name, cause in sorted(found.damage.items()):
                yield f"{name} is damaged: {cause}"
        if _may_have_typo(found):
            yield "correct that, or delete the checkpoint yourself"
        for name, verdict in self._verdicts.get(found, {}).items():
            if verdict.status in (Status.MISSING, Status.UNREADABLE):
                yield f"{name} is {verdict.status.value}"
        if found.is_average:
            yield "an average"
        if found.path.is_symlink():
            yield "a link"

    def _kept(self, ranked: list[Found]) -> dict[Found, list[str]]:
        rules, kept = self._rules, defaultdict(list)
        if rules.order:
            best = [
                found for found in best_first(self._checkpoints, rules.order) if found in ranked
            ]
            for place, found in enumerate(best[: rules.best], 1):
                kept[found].append(f"best {place}")
            for found in list(filter(self._is_complete, best))[: rules.best]:
                kept.setdefault(found, ["a better one may be torn"])
        latest = best_first(ranked, LATEST) if rules.latest else []
        for place, found in enumerate(latest[: rules.latest], 1):
            kept[found].append(f"latest {place}")
        # Under --test_only, recipes save one without an optimizer. Training cannot go on from it.
        if fuller := next((f for f in latest if latest[0].essentials < f.essentials), None):
            lacking = ", ".join(sorted(fuller.essentials - latest[0].essentials))
            kept[fuller].append(f"the latest with {lacking}")
        return kept

    def _is_complete(self, found: Found) -> bool:
        """No older one shows that plain SpeechBrain's first save is torn, but the next one does."""
        following = self._checkpoints[self._checkpoints.index(found) + 1 :][:1]
        has_fewer = any(found.essentials < other.essentials for other in following)
        return not has_fewer or (found.path / manifest.FILE_NAME).exists()

    def _add_stripping(self, staying: list[Step], ranked: list[Found]) -> None:
        for name in dict.fromkeys(self._rules.strip):
            holders = [s for s in staying if s.found in ranked and name in s.found.files]
            if not holders:
                continue
            spared = holders[-1]
            spared.reasons.append(f"the latest with {name}")
            spared.is_relied_on = True
            # A newer one that could not be read may yet be the one that a resume takes.
            for step in staying[: staying.index(spared)]:
                if not (step.found.damage or step.found.path.is_symlink()):
                    step.parts += parts_of(step.found.path, [name])
                    step.action = STRIP if step.parts else KEEP


def _is_lost(found: Found) -> bool:
    return bool(found.damage) and not (found.may_be_whole or _may_have_typo(found))


def _may_have_typo(found: Found) -> bool:
    """Users edit `CKPT.yaml`. A crash leaves it empty or zeroed, or leaves no other file."""
    if found.files and found.damage.keys() == {meta.FILE_NAME}:
        with contextlib.suppress(FileNotFoundError):
            return any((found.path / meta.FILE_NAME).read_bytes())
    return False


def parts_of(folder: Path, names: Collection[str]) -> list[Path]:
    """The files of these recoverables, be they in the folder or only in its manifest."""
    known = {name.partition("/")[0] for name in manifest.read(folder) or ()}
    # A load looks for the rest only beside its `.ckpt`, which therefore goes first.
    paths = [folder / (name + end) for name in names for end in (checkpoint.SUFFIX, REST_SUFFIX)]
    return [path for path in paths if path.name in known or os.path.lexists(path)]


def strip(folder: Path, parts: Collection[Path]) -> None:
    """The manifest forgets them first, so that a kill leaves no file that seems to be lost.

    A checkpoint of plain SpeechBrain gets an empty manifest, which says that it is not torn.
    """
    content = _manifest_without(folder, {part.name for part in parts})
    try:
        _replace_manifest(folder, content)
        has_room = True
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        has_room = False  # Which may be the very reason for stripping.
    for part in parts:
        publishing.delete(part)
    if not has_room:
        _replace_manifest(folder, content)


def _manifest_without(folder: Path, names: Collection[str]) -> bytes:
    content: dict[str, Any] = {"format_version": 1, "files": {}}
    if manifest.read(folder) is not None:
        # As it is, so that the version and every field survive.
        content = json.loads((folder / manifest.FILE_NAME).read_bytes())
    entries = content["files"]
    files = {name: entry for name, entry in entries.items() if name.partition("/")[0] not in names}
    return manifest.encode({**content, "files": files})


@uninterrupted
def _replace_manifest(folder: Path, content: bytes) -> None:
    draft = folder / _DRAFT
    try:
        write_file(draft, content)
        sync_file(draft)
        os.replace(draft, folder / manifest.FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(folder)
