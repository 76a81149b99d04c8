"""The drop-in `Brain`."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from speechbrain import core
from speechbrain.utils.epoch_loop import EpochCounterWithStopper

from lowmem_ckpt.brain import record as records
from lowmem_ckpt.brain.kept_rates import KeepingBaseline
from lowmem_ckpt.brain.outputs import WithoutOutputs, frees_outputs
from lowmem_ckpt.brain.record import Record
from lowmem_ckpt.brain.run import Run
from lowmem_ckpt.dropin import evaluation, explaining, ranks, settings
from lowmem_ckpt.state.sharded import is_sharded

_SPEECHBRAIN_FIT_BATCH = core.Brain.fit_batch

_running: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)


class Brain(core.Brain):
    """SpeechBrain's `Brain`, whose interrupted runs end as if they had never been interrupted.

    It takes the same arguments. On SIGTERM or SIGUSR1, `fit` finishes the step, saves, writes a
    marker file and exits with status 75.

    Attributes
    ----------
    free_outputs : bool or None
        Whether `fit_batch` lets go of the outputs before backward, and gives `on_fit_batch_end`
        None for them. By default it does where that hook provably ignores them. A key of this
        name in `hparams` comes first.

    Example
    -------
    >>> class Regression(Brain):
    ...     def compute_forward(self, batch, stage):
    ...         return self.modules.model(batch[0])
    ...
    ...     def compute_objectives(self, predictions, batch, stage):
    ...         return (predictions - batch[1]).square().mean()
    >>> brain = Regression(
    ...     {"model": torch.nn.Linear(2, 1)}, torch.optim.Adam, run_opts={"device": "cpu"}
    ... )
    >>> brain.fit(range(2), [(torch.ones(2), torch.ones(1))], progressbar=False)
    >>> brain.optimizer_step
    2
    """

    test_only: bool
    free_outputs: bool | None = None
    # No `__init__` sets these, since `install()` also converts Brains that exist already.
    _lowmem_run: Run | None = None
    _lowmem_last_record: Record | None = None
    _lowmem_baseline: KeepingBaseline | None = None

    def fit(
        self,
        epoch_counter: Any,
        train_set: Any,
        valid_set: Any = None,
        progressbar: bool | None = None,
        train_loader_kwargs: dict[str, Any] = {},  # noqa: B006
        valid_loader_kwargs: dict[str, Any] = {},  # noqa: B006
    ) -> None:
        """Train as SpeechBrain does, from exactly where the last run was interrupted."""
        rest = train_set, valid_set, progressbar, train_loader_kwargs, valid_loader_kwargs
        if evaluation.is_all_to_do():
            self.test_only = True
        if self.checkpointer is None or self.test_only:
            super().fit(epoch_counter, *rest)
            return
        if outer := _running.get():
            # It is a part of a hook, which a restart can only repeat as a whole.
            with outer.nesting():
                super().fit(epoch_counter, *rest)
            return
        self._lowmem_baseline = self._lowmem_baseline or KeepingBaseline()
        self._lowmem_baseline.kept = settings.kept_rates_of(self.checkpointer)
        last, self._lowmem_last_record = self._lowmem_last_record, None
        run = Run(
            self,
            epoch_counter,
            valid_set is not None,
            last.fits + 1 if last else 0,
            self._lowmem_baseline,
        )
        records.save_with(self, _record_of)
        self._lowmem_run, token = run, _running.set(run)
        try:
            with run.fitting():
                super().fit(_explained(run.epochs(train_set, valid_set), epoch_counter), *rest)
            self._lowmem_last_record = run.record()
        finally:
            self._lowmem_run = None
            _running.reset(token)

    def on_fit_start(self) -> None:
        """Prepare as SpeechBrain does. All ranks resume from one checkpoint."""
        # Outside `fit`, a recipe may call this on one rank.
        with (ranks.all_load if self._lowmem_run else ranks.if_all_come)(self):
            super().on_fit_start()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate as SpeechBrain does. If all ranks call this, they load one checkpoint."""
        with ranks.if_all_come(self), evaluation.expecting_load(self.checkpointer):
            return super().evaluate(*args, **kwargs)

    def fit_batch(self, batch: Any) -> torch.Tensor:
        """Fit one batch as SpeechBrain does, but free the outputs first: see `free_outputs`."""
        inherited = super().fit_batch
        # A class between ours and SpeechBrain's may have a step of its own.
        is_speechbrains = getattr(inherited, "__func__", None) is _SPEECHBRAIN_FIT_BATCH
        if is_speechbrains and frees_outputs(self):
            return _SPEECHBRAIN_FIT_BATCH(WithoutOutputs(self), batch)
        return inherited(batch)

    def _wrap_distributed(self) -> None:
        with hidden_from_ddp(self):
            super()._wrap_distributed()

    def _fit_train(self, train_set: Any, epoch: int, enable: bool) -> None:
        fit_train = super()._fit_train
        if self._lowmem_run and not self._lowmem_run.is_nested:
            self._lowmem_run.train(train_set, lambda batches: fit_train(batches, epoch, enable))
        else:
            fit_train(train_set, epoch, enable)

    def _fit_valid(self, valid_set: Any, epoch: int, enable: bool) -> None:
        fit_valid = super()._fit_valid
        if self._lowmem_run and not self._lowmem_run.is_nested:
            self._lowmem_run.validate(valid_set, lambda batches: fit_valid(batches, epoch, enable))
        else:
            fit_valid(valid_set, epoch, enable)

    def _should_save_intra_epoch_ckpt(self, last_ckpt_time: float, steps_since_ckpt: int) -> bool:
        is_due = super()._should_save_intra_epoch_ckpt(last_ckpt_time, steps_since_ckpt)
        if self._lowmem_run:
            return self._lowmem_run.after_batch(is_due)
        outer = _running.get()
        return is_due and not (outer and outer.saves_with(self.checkpointer))


def _explained(epochs: Iterator[int], counter: Any) -> Iterator[int]:
    """The checkpointer cannot say this, since early stopping is restored after its load."""
    is_empty = True
    for epoch in epochs:
        is_empty = False
        yield epoch
    if is_empty and isinstance(counter, EpochCounterWithStopper) and counter.should_stop:
        explaining.report_finished(f"early stopping ended this run after epoch {counter.current}.")


def _record_of(brain: Any) -> Record | None:
    if run := getattr(brain, "_lowmem_run", None):
        return run.record()
    # A save after `fit`, as of an average, is the latest. It too must say that training has ended.
    last = getattr(brain, "_lowmem_last_record", None)
    return last and dataclasses.replace(last, step=brain.step, optimizer_step=brain.optimizer_step)


@contextlib.contextmanager
def hidden_from_ddp(brain: Any) -> Iterator[None]:
    """Inside, `brain.modules` lacks the sharded ones. DDP would average unrelated shards."""
    modules = brain.modules
    brain.modules = torch.nn.ModuleDict({n: m for n, m in modules.items() if not is_sharded(m)})
    try:
        yield
        modules.update(brain.modules)
    finally:
        brain.modules = modules
