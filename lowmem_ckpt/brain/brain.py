"""The drop-in `Brain`."""

import ast
import contextlib
import contextvars
import dataclasses
import dis
import functools
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import torch
from speechbrain import Stage, core

from lowmem_ckpt.brain import record as records
from lowmem_ckpt.brain.attributes.scope import Baseline
from lowmem_ckpt.brain.record import Record
from lowmem_ckpt.brain.run import Run
from lowmem_ckpt.dropin import ranks
from lowmem_ckpt.state.sharded import is_sharded

_SPEECHBRAIN_FIT_BATCH = core.Brain.fit_batch

_running: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)

_NAME = "on_fit_batch_end"
# With these, code can get at a variable without naming it.
_REFLECTION = {
    *("locals", "vars", "eval", "exec", "breakpoint", "set_trace"),
    *("_getframe", "currentframe", "f_locals", "getargvalues"),
}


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

    free_outputs: bool | None = None
    # No `__init__` sets these, since `install()` also converts Brains that exist already.
    _lowmem_run: Run | None = None
    _lowmem_last_record: Record | None = None
    _lowmem_baseline: Baseline | None = None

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
        if self.checkpointer is None or self.test_only:
            super().fit(epoch_counter, *rest)
            return
        if outer := _running.get():
            # It is a part of a hook, which a restart can only repeat as a whole.
            with outer.nesting():
                super().fit(epoch_counter, *rest)
            return
        self._lowmem_baseline = self._lowmem_baseline or Baseline()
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
                super().fit(run.epochs(train_set, valid_set), *rest)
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
        with ranks.if_all_come(self):
            return super().evaluate(*args, **kwargs)

    def fit_batch(self, batch: Any) -> torch.Tensor:
        """Fit one batch as SpeechBrain does, but free the outputs first: see `free_outputs`."""
        inherited = super().fit_batch
        # A class between ours and SpeechBrain's may have a step of its own.
        is_speechbrains = getattr(inherited, "__func__", None) is _SPEECHBRAIN_FIT_BATCH
        if not (is_speechbrains and _frees_outputs(self)):
            return inherited(batch)
        factor = self.grad_accumulation_factor
        should_step = self.step % factor == 0
        self.on_fit_batch_start(batch, should_step)
        with self.no_sync(not should_step):
            with self.training_ctx:
                loss = self.compute_objectives(
                    self.compute_forward(batch, Stage.TRAIN), batch, Stage.TRAIN
                )
            scaled_loss = self.scaler.scale(loss / factor)
            self.check_loss_isfinite(scaled_loss)
            scaled_loss.backward()
        if should_step:
            self.optimizers_step()
        self.on_fit_batch_end(batch, None, loss, should_step)
        return loss.detach().cpu()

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


def _frees_outputs(brain: Brain) -> bool:
    choice = getattr(getattr(brain, "hparams", None), "free_outputs", None)
    choice = brain.free_outputs if choice is None else choice
    if choice is None:
        return _are_outputs_unused(brain)
    if not isinstance(choice, bool):
        raise ValueError(f"free_outputs must be True, False or None, not {choice!r}")
    return choice


def _record_of(brain: Any) -> Record | None:
    if run := getattr(brain, "_lowmem_run", None):
        return run.record()
    # A save after `fit`, as of an average, is the latest. It too must say that training has ended.
    last = getattr(brain, "_lowmem_last_record", None)
    return last and dataclasses.replace(last, step=brain.step, optimizer_step=brain.optimizer_step)


def _are_outputs_unused(brain: Any) -> bool:
    """Prove, where that is possible, that `on_fit_batch_end` never looks at `outputs`."""
    hook = getattr(brain, _NAME)
    if not isinstance(hook, types.MethodType):
        return False
    methods = [vars(cls)[_NAME] for cls in type(brain).__mro__ if _NAME in vars(cls)]
    if hook.__func__ is not methods[0]:
        methods.insert(0, hook.__func__)
    for method in methods:
        if not isinstance(method, types.FunctionType):
            return False
        uses, handed_on = _uses(method.__code__)
        if uses != handed_on:
            return False
        if not uses:
            return True
    return False


@functools.lru_cache(maxsize=64)
def _uses(code: types.CodeType) -> tuple[int | None, int]:
    """Count the reads of `outputs`, or give None; and those that only hand it to `super()`."""
    if code.co_argcount < 3 or _REFLECTION.intersection(code.co_names):
        return None, 0
    name = code.co_varnames[2]
    if name in code.co_cellvars:
        return None, 0
    reads = 0
    for instruction in dis.get_instructions(code):
        # From Python 3.13 on, one instruction can load two variables.
        if "LOAD_FAST" in instruction.opname:
            names = instruction.argval
            reads += (names if isinstance(names, tuple) else (names,)).count(name)
    return reads, _handed_to_super(code, name) if reads else 0


def _handed_to_super(code: types.CodeType, name: str) -> int:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return 0
    count = 0
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == f"super().{_NAME}":
            if any(isinstance(argument, ast.Starred) for argument in call.args):
                return 0
            given = [*call.args[1:2], *(k.value for k in call.keywords if k.arg == "outputs")]
            count += sum(isinstance(value, ast.Name) and value.id == name for value in given)
    return count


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
