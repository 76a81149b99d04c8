"""Shortens a recipe's `fit`, reports its state at each batch, and interrupts it."""

import functools
import inspect
import logging
import os
import signal
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from speechbrain import Stage
from speechbrain.dataio.dataloader import LoopedLoader

from lowmem_ckpt.brain.brain import Brain
from lowmem_ckpt.check import fingerprints, messages
from lowmem_ckpt.check.messages import (
    TRAINING,
    VALIDATION,
    Caveat,
    Killed,
    Moment,
    Observation,
    Trial,
)

_STAGES = {Stage.TRAIN: TRAINING, Stage.VALID: VALIDATION}
_KILLED_STATUS = 137

# A hook's call as the recipe has it, and the values of its arguments in their order.
Call = Callable[[], Any]
Arguments = list[Any]


class _Caveats(logging.Handler):
    def __init__(self, trial: Trial) -> None:
        super().__init__(logging.WARNING)
        self._mailbox = trial.mailbox

    def emit(self, record: logging.LogRecord) -> None:
        messages.send(self._mailbox, Caveat(record.getMessage()))


class Observer:
    """It follows the first `fit` that has a checkpointer, and ends the process after it.

    It wraps classes, and sets no attribute of its own on an object: a resume would restore that.
    """

    def __init__(
        self, trial: Trial, require_known: Callable[[object], None], leave: Callable[..., NoReturn]
    ) -> None:
        self._trial, self._require_known, self._leave = trial, require_known, leave
        self._rank = int(os.environ.get("RANK", 0))
        self._brain: Any = None
        self._wrapped: set[type] = set()
        self._datasets: list[tuple[str, object]] = []
        self._epoch: int | None = None
        # A hook may call `super()`, validate, or run another `fit`. None of that is a moment.
        self._is_in_hook = False
        self._is_resuming = trial.is_resume
        self._changed_by_hook: set[str] = set()

    def watch_brains(self) -> None:
        init = Brain.__init__

        @functools.wraps(init)
        def init_and_watch(brain: Any, *args: Any, **kwargs: Any) -> None:
            init(brain, *args, **kwargs)
            if brain.checkpointer is not None:
                self._require_known(brain.checkpointer)
            # Only now, since `__init__` would give a debugged Brain a new folder at each start.
            recipe = self._trial.recipe
            brain.debug, brain.debug_epochs = True, recipe.epochs
            brain.debug_batches = recipe.steps * brain.grad_accumulation_factor
            if type(brain) not in self._wrapped:
                self._wrapped.add(type(brain))
                self._wrap_fit(type(brain))

        Brain.__init__ = init_and_watch  # type: ignore[assignment]

    def _wrap_fit(self, cls: Any) -> None:
        fit = cls.fit

        @functools.wraps(fit)
        def watched_fit(brain: Any, *args: Any, **kwargs: Any) -> Any:
            if self._brain is not None or brain.checkpointer is None or brain.test_only:
                return fit(brain, *args, **kwargs)
            self._begin(brain, inspect.signature(fit).bind(brain, *args, **kwargs).arguments)
            fit(brain, *args, **kwargs)
            self._report(self._observe(Moment()))
            if dist.is_available() and dist.is_initialized():
                dist.barrier()
            self._leave(0)

        cls.fit = watched_fit

    def _begin(self, brain: Any, arguments: dict[str, Any]) -> None:
        self._require_known(brain.checkpointer)
        self._brain = brain
        self._datasets = [(name, arguments.get(name)) for name in ("train_set", "valid_set")]
        for _, loader in self._datasets:
            self._shorten(loader)
        logging.getLogger("lowmem_ckpt.brain.resuming").addHandler(_Caveats(self._trial))
        self._wrap("make_dataloader", lambda call, _: self._shorten(call()))
        self._wrap("on_stage_start", self._on_stage_start)
        self._wrap("fit_batch", functools.partial(self._on_batch, TRAINING))
        self._wrap("evaluate_batch", functools.partial(self._on_batch, VALIDATION))
        self._wrap("on_stage_end", self._on_stage_end)

    def _shorten(self, loader: Any) -> Any:
        """A looped loader that is left early would go on with the same epoch."""
        if isinstance(loader, LoopedLoader):
            batches = self._trial.recipe.steps * self._brain.grad_accumulation_factor
            loader.epoch_length = min(loader.epoch_length, batches)
            self._brain.debug_batches = batches + 1
        return loader

    def _wrap(self, name: str, around: Callable[[Call, Arguments], Any]) -> None:
        method = getattr(type(self._brain), name)

        @functools.wraps(method)
        def wrapper(brain: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(method, brain, *args, **kwargs)
            if brain is not self._brain or self._is_in_hook:
                return call()
            self._is_in_hook = True
            try:
                return around(call, [*args, *kwargs.values()])
            finally:
                self._is_in_hook = False

        setattr(type(self._brain), name, wrapper)

    def _on_stage_start(self, call: Call, arguments: Arguments) -> Any:
        if arguments[0] in _STAGES and len(arguments) > 1:
            self._epoch = arguments[1]
        if not self._is_resuming:
            return call()
        before = self._observe(Moment()).trained
        result = call()
        for owner, values in self._observe(Moment()).trained.items():
            changed = values.items() - before.get(owner, {}).items()
            self._changed_by_hook.update(path for path, _ in changed)
        return result

    def _on_batch(self, stage: str, call: Call, arguments: Arguments) -> Any:
        moment = Moment(self._epoch, stage, self._brain.step)
        observation = self._observe(moment, with_trained=stage == TRAINING or moment.batch == 1)
        observation.batch = fingerprints.of_value("batch", arguments[0])
        observation.changed_by_hook, self._changed_by_hook = self._changed_by_hook, set()
        self._is_resuming = False
        loss = call()
        observation.loss = fingerprints.of_value("loss", loss)
        self._report(observation)
        return loss

    def _on_stage_end(self, call: Call, arguments: Arguments) -> Any:
        result = call()
        if stage := _STAGES.get(arguments[0]):
            observation = self._observe(Moment(self._epoch, stage))
            observation.loss = fingerprints.of_value("stage_loss", arguments[1])
            self._report(observation)
        return result

    def _observe(self, moment: Moment, with_trained: bool = True) -> Observation:
        brain = self._brain
        recoverables = brain.checkpointer.recoverables
        survey = fingerprints.Survey(
            [
                *((f"modules.{name}", module) for name, module in brain.modules.items()),
                ("self", brain),
                ("hparams", getattr(brain, "hparams", None)),
                *self._datasets,
                *fingerprints.recipe_globals(),
                ("recoverables", recoverables),
            ]
        )
        others = {**survey.values, **fingerprints.of_generators(torch.device(brain.device))}
        observation = Observation(self._rank, moment, others=others)
        if with_trained:
            observation.trained = fingerprints.of_trained(
                survey.trainable, [*recoverables.values()]
            )
        return observation

    def _report(self, observation: Observation) -> None:
        messages.send(self._trial.mailbox, observation)
        interruption = self._trial.interruption
        if interruption and interruption.after == observation.moment:
            if interruption.is_kill:
                self._leave(_KILLED_STATUS, Killed())
            signal.raise_signal(signal.SIGTERM)
