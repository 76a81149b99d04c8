"""Runs a recipe straight through and with interruptions, and comes to a verdict."""

import enum
import itertools
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lowmem_ckpt import storage
from lowmem_ckpt.check import comparing
from lowmem_ckpt.check.comparing import Comparison, Difference, Reference, Value
from lowmem_ckpt.check.launching import Launcher
from lowmem_ckpt.check.messages import (
    PREEMPTED,
    TRAINING,
    VALIDATION,
    Caveat,
    Ended,
    Failure,
    Interruption,
    Killed,
    Moment,
    Observation,
    Recipe,
    Refusal,
    Trial,
)
from lowmem_ckpt.errors import UsageError


class Verdict(enum.Enum):
    EXACT = "exact"
    RESUMES_WRONGLY = "resumes wrongly"
    NOT_REPEATABLE = "not repeatable"


@dataclass
class Report:
    verdict: Verdict = Verdict.EXACT
    # Of the straight run.
    epochs: int = 0
    batches: int = 0
    survived: list[Interruption] = field(default_factory=list)
    failed: Interruption | None = None
    difference: Difference | None = None
    # In the place of a difference, if the recipe did not stop or resume at all.
    error: str | None = None
    remedy: str | None = None
    leftovers: list[Value] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class _Outcome:
    is_finished: bool = False
    is_interrupted: bool = False
    status: int = 0
    error: str = ""


class Check:
    """`announce` is told of each start of the recipe, and `advance` of each moment in it."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        launchers: tuple[Launcher, Launcher],
        announce: Callable[[str], object],
        advance: Callable[[str], object],
    ) -> None:
        self._recipe, self._folder, self._launchers = recipe, folder, launchers
        self._announce, self._advance = announce, advance
        # All runs have one path, since recipes keep it in their state.
        self._scratch = folder / "run"
        self._numbers = itertools.count()
        self._report = Report()

    def run(self) -> Report:
        report, observations = self._report, list[Observation]()
        self._run_straight("Running straight through", self._launchers[0], observations.append)
        reference = Reference(observations)
        batches = [moment for moment in reference.moments if moment.is_training_batch]
        report.epochs, report.batches = len({moment.epoch for moment in batches}), len(batches)
        if not (interruptions := choose_interruptions(reference.moments)):
            raise UsageError("`fit` trains too little to be interrupted. It needs two batches.")
        self._run_interrupted(reference, interruptions)
        if report.difference and report.failed:
            # Only now is a third run needed: equal results prove that a recipe is repeatable.
            again = Comparison(reference)
            self._run_straight("Running straight through again", self._launchers[1], again.add)
            if again.difference:
                report.difference, report.failed = again.difference, None
        if report.failed:
            report.verdict = Verdict.RESUMES_WRONGLY
            if report.difference:
                report.remedy = comparing.remedy_for(report.difference, report.failed)
        elif report.difference:
            report.verdict, report.remedy = Verdict.NOT_REPEATABLE, comparing.SEED_IT
        return report

    def _run_straight(
        self, title: str, launcher: Launcher, observe: Callable[[Observation], None]
    ) -> None:
        self._clear_scratch()
        self._announce(title)
        outcome = self._start(launcher, observe)
        if outcome.status:
            raise UsageError(f"the recipe fails with no interruption: {outcome.error}")
        if not outcome.is_finished:
            raise UsageError("the recipe never calls `fit` on a Brain that has a checkpointer.")

    def _run_interrupted(self, reference: Reference, interruptions: list[Interruption]) -> None:
        """One run takes them all, so each resume but the first follows another."""
        report, comparison = self._report, Comparison(reference)
        self._clear_scratch()
        last = None
        for due in [*interruptions, None]:
            # A Brain may put off its exit, as until validation is over.
            if due and due.after in comparison.passed:
                continue
            self._announce(f"{'Resuming' if last else 'Starting anew'}, until {due or 'the end'}")
            if last:
                comparison.restart(last)
            outcome = self._start(self._launchers[1], comparison.add, due, is_resume=bool(last))
            if comparison.difference:
                report.difference, report.failed = comparison.difference, last
                return
            if not (outcome.is_interrupted if due else outcome.is_finished):
                self._explain(outcome, last, due)
                return
            report.survived += [last] if last else []
            last = due
        report.leftovers = comparison.leftovers

    def _explain(
        self, outcome: _Outcome, last: Interruption | None, due: Interruption | None
    ) -> None:
        report = self._report
        if due and (outcome.is_finished or outcome.status == -signal.SIGTERM):
            report.failed, report.error = due, "The recipe does not save and exit with status 75."
            report.remedy = "Call `super().fit` and `super()._fit_train`, and handle no SIGTERM."
        elif last:
            report.failed, report.error = last, f"The resumed run fails: {outcome.error}"
            report.remedy = (
                "The recipe needs something that only the earlier process had. Make that a "
                "recoverable, or make it anew at each start. --verbose shows the traceback."
            )
        else:
            raise UsageError(f"the recipe fails at its second start: {outcome.error}")

    def _start(
        self,
        launcher: Launcher,
        observe: Callable[[Observation], None],
        interruption: Interruption | None = None,
        is_resume: bool = False,
    ) -> _Outcome:
        mailbox = self._folder / f"messages-{next(self._numbers)}"
        trial = Trial(self._recipe, self._scratch, mailbox, os.getcwd(), interruption, is_resume)
        outcome, refusal = _Outcome(), None
        for message in launcher.run(trial):
            match message:
                case Observation(moment=moment):
                    observe(message)
                    self._advance(str(moment))
                    outcome.is_finished |= moment.stage is None
                case Caveat(text) if text not in self._report.warnings:
                    self._report.warnings.append(text)
                case Refusal(text):
                    refusal = refusal or text
                case Failure(text):
                    outcome.error = outcome.error or text
                case Killed():
                    outcome.is_interrupted = True
                case Ended(status):
                    outcome.status = status
                    outcome.is_interrupted |= status == PREEMPTED
        if refusal:
            raise UsageError(refusal)
        outcome.error = outcome.error or f"status {outcome.status}, after: {launcher.last_output()}"
        return outcome

    def _clear_scratch(self) -> None:
        storage.discard(self._scratch)
        storage.make_folders(self._scratch)


def choose_interruptions(moments: list[Moment]) -> list[Interruption]:
    """Spread them out, so that training follows each and shows which one was at fault.

    >>> stages = list(itertools.product([TRAINING, VALIDATION], [1, 2, None]))
    >>> for chosen in choose_interruptions([Moment(e, *s) for e in (1, 2, 3, 4) for s in stages]):
    ...     print(chosen)
    SIGTERM at the end of validation in epoch 1
    SIGTERM at training batch 1 of epoch 2
    SIGTERM at validation batch 1 of epoch 2
    a kill at the end of validation in epoch 3
    """
    staged = (moment for moment in moments if moment.stage)
    epochs = [list(group) for _, group in itertools.groupby(staged, lambda moment: moment.epoch)]
    chosen = []
    if len(epochs) > 2:
        chosen.append(Interruption(epochs[0][-1]))
    if len(epochs) > 1:
        chosen.append(Interruption(epochs[-2][-1], is_kill=True))
    # By the second epoch, more state has changed.
    for epoch in epochs[:2][-1:]:
        for stage, fewest in (TRAINING, 2), (VALIDATION, 1):
            batches = [m for m in epoch if m.stage == stage and m.batch is not None]
            if len(batches) >= fewest:
                chosen.append(Interruption(batches[(len(batches) - 1) // 2]))
    return sorted(chosen, key=lambda interruption: moments.index(interruption.after))
