"""One call of `Brain.fit`: where it is, and how to get there again."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from speechbrain import Stage
from speechbrain.dataio.dataloader import LoopedLoader
from torch.optim.optimizer import register_optimizer_step_post_hook

from lowmem_ckpt import background, cleanup
from lowmem_ckpt.brain import passes, preemption, private, resuming, snapshots, stage_hooks
from lowmem_ckpt.brain import record as records
from lowmem_ckpt.brain.attributes import restoring, saving
from lowmem_ckpt.brain.attributes.changes import BUDGET
from lowmem_ckpt.brain.attributes.scope import Baseline, Scope
from lowmem_ckpt.brain.batches import Batches
from lowmem_ckpt.brain.preemption import Preemption
from lowmem_ckpt.brain.record import DONE, TRAINING, VALIDATING, Loaded, Record
from lowmem_ckpt.brain.restart import Restart
from lowmem_ckpt.brain.resuming import Caveats, Start
from lowmem_ckpt.brain.snapshots import Snapshot, Snapshots, forget_early_stopping
from lowmem_ckpt.brain.workers import Workers
from lowmem_ckpt.dropin import ranks, versions
from lowmem_ckpt.formats.dcp.dtensors import local_tensor

logger = logging.getLogger(__name__)


class Run:
    """SpeechBrain's loops stay in charge. They iterate over our stand-ins for their inputs."""

    def __init__(
        self, brain: Any, epoch_counter: Any, has_valid_set: bool, fits: int, baseline: Baseline
    ) -> None:
        self._brain, self._counter, self._fits = brain, epoch_counter, fits
        (self._validates,) = ranks.on_any(has_valid_set)
        self._caveats = Caveats()
        self._snapshots = Snapshots(brain, epoch_counter)
        self._scope = Scope(brain, epoch_counter, baseline)
        self._position = passes.Position(self._snapshots, self._scope)
        self._valid_workers = Workers()
        self._batching: dict[str, int | None] = {}
        self._train_loader: Any = None
        # Whether a hook is inside a `fit` of its own.
        self.is_nested = False
        self._handover = stage_hooks.Handover(brain)
        self._from_batches = stage_hooks.Handover(brain)
        self._listener = preemption.Listener()
        self._preemption = Preemption(brain.checkpointer)
        self._starting = contextlib.ExitStack()
        self._made: list[tuple[Any, Any]] = []
        self._loaded: Loaded | None = None
        # What the first epoch has yet to restore.
        self._resume: tuple[Start, Record] | None = None
        # Set along with that.
        self._restart: Restart
        self._epoch, self._phase = 0, DONE
        self._epoch_start: Snapshot | None = None
        self._batch_count: int | None = None
        self._has_trained = False
        # The ids of the optimizers that have stepped in this batch.
        self._stepped: set[int] = set()
        # `step` and `avg_train_loss` after the epoch's last batch.
        self._totals = (0, 0.0)
        self._validation_start: Record | None = None
        self._undo_validation: Callable[[], None] = lambda: None
        self._can_abandon = True
        # Set while validation goes on from a checkpoint.
        self._take_back: Callable[[], None] | None = None
        self._may_lack_attributes = False
        # Of the last save inside `on_stage_end`.
        self._saved: Snapshot | None = None

    @property
    def _recoverables(self) -> list[Any]:
        return list(self._brain.checkpointer.recoverables.values())

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        brain = self._brain
        with self._listener, register_optimizer_step_post_hook(self._note_step):
            with self._preemption.superseding(), self._starting:
                self._starting.enter_context(records.reading(brain, self._note_load))
                # A recipe's own `on_fit_start` may load by itself.
                self._starting.enter_context(ranks.if_all_come(brain))
                self._starting.enter_context(passes.noting_loaders(brain, self._made))
                yield
                background.wait()
                if self._is_before_checkpoint():
                    self._preemption.leave_for_later()
                else:
                    self._stop_if_asked()
            background.wait()
            # A signal that came later would end the process at once.
            background.outlast_uploads()

    @contextlib.contextmanager
    def nesting(self) -> Iterator[None]:
        with cleanup.setting(self, "is_nested", True):
            yield

    def saves_with(self, checkpointer: object) -> bool:
        return checkpointer is self._brain.checkpointer

    def _is_before_checkpoint(self) -> bool:
        """Whether nothing was trained, as the checkpoint is of a later epoch or a later `fit`."""
        if self._resume is None or self._has_trained:
            return False
        start, record = self._resume
        return start is not Start.NEXT_EPOCH or record.fits > self._fits

    def _note_load(self, loaded: Loaded) -> None:
        self._loaded = loaded

    def _note_step(self, optimizer: object, *_: object) -> None:
        self._stepped.add(id(optimizer))

    def epochs(self, train_set: Any, valid_set: Any) -> Iterator[int]:
        """Its body starts once `on_fit_start` has loaded a checkpoint."""
        self._starting.close()
        loaders = {"train_set": train_set, "valid_set": valid_set}
        for name, given in loaders.items():
            if self._made and self._made[0][0] is given:
                loaders[name] = self._made.pop(0)[1]
        self._made.clear()
        self._batching = passes.batching_of(loaders["train_set"])
        self._train_loader = loaders["train_set"]
        self._scope.begin(loaders)
        if not self._prepare_resume():
            return
        for epoch in self._counter:
            self._epoch, self._phase, self._saved = epoch, TRAINING, None
            self._has_trained = True
            yield epoch
            if self._epoch_start is None:
                self._caveats.log("the recipe replaces `_fit_train`, where states are restored.")
            self._phase = DONE
            self._stop_if_asked()

    def _prepare_resume(self) -> bool:
        """Return whether there is anything left to train."""
        brain, loaded, self._loaded = self._brain, self._loaded, None
        record = resuming.usable(loaded, brain, self._fits, self._caveats)
        (lacks_attributes,) = ranks.on_any(record is None or record.attributes is None)
        if not (loaded and record):
            return True
        counted = getattr(self._counter, "current", None)
        can_count = counted == (record.epoch if loaded.end_of_epoch else record.epoch - 1)
        can_validate = self._validates and not lacks_attributes and can_count
        start = resuming.choose_start(record, loaded.end_of_epoch, can_validate)
        taken = resuming.batches_done(record, self._batching)
        (has_no_place,) = ranks.on_any(taken is None)
        if start is Start.NEXT_BATCH and (has_no_place or taken != record.taken):
            is_looped = isinstance(self._train_loader, LoopedLoader)
            start, record = resuming.with_other_batches(
                record, None if has_no_place else taken, is_looped
            )
        if can_count:
            self._counter.current = record.epoch if start is Start.NEXT_EPOCH else record.epoch - 1
        elif counted == 0:  # A new counter, as for a second stage, has not stopped with the old.
            forget_early_stopping(record.now)
        if start is not Start.NEXT_BATCH:
            private.use_up_loaded_pass(self._train_loader)
        self._resume, self._epoch = (start, record), record.epoch
        self._may_lack_attributes = start is Start.VALIDATION and loaded.end_of_epoch
        self._snapshots.is_own = loaded.is_own
        self._restart = Restart(
            brain.checkpointer, loaded, self._snapshots, self._position.restorer, self._caveats
        )
        if record.world_size == ranks.rank_and_count()[1] and not has_no_place:
            self._position.move_to(record.pass_start, taken or 0)
            if taken == record.taken:
                states = record.now.get("worker_states", {})
                self._position.workers.restored = states.get("train_set")
                self._valid_workers.restored = states.get("valid_set")
        if not snapshots.fits_devices(record.now["generators"], self._snapshots.devices):
            self._caveats.log("the checkpoint was saved on another kind of device.")
        if start is not Start.NEXT_EPOCH:
            return True
        # A save inside `on_stage_end` comes before SpeechBrain resets these.
        brain.step, brain.avg_train_loss = 0, 0.0
        self._restart.restore(record)
        is_debugged = brain.debug and record.epoch == brain.debug_epochs
        return not (is_debugged or brain._optimizer_step_limit_exceeded)

    def train(self, loader: Any, fit_train: Callable[[Any], None]) -> None:
        brain = self._brain
        self._snapshots.add_loader("train_set", passes.inner(loader))
        self._caveats.check_setup(brain, self._counter, loader)
        self._caveats.check_objects(self._snapshots.objects())
        start, record = self._take_resume(loader)
        if start in (Start.NEXT_BATCH, Start.VALIDATION):
            assert record is not None
            arrive = self._repeat_epoch_start(record, start)
        else:
            self._epoch_start = self._snapshots.take(order_only=True)
            arrive = self._scope.watch_hook(is_of_training=True)
        if start is Start.VALIDATION:
            brain.on_stage_start(Stage.TRAIN, self._epoch)
            arrive()
            self._end_training()
            brain.step, brain.avg_train_loss = 0, 0.0
        else:
            fit_train(Batches(loader, lambda: self._train_batches(loader, arrive)))
        self._handover.stop_watching()
        self._check_last_save()

    def _take_resume(self, loader: Any) -> tuple[Start | None, Record | None]:
        """Put the loader in its place, in the first epoch after a restart."""
        if self._resume is None:
            return None, None
        (start, record), self._resume = self._resume, None
        is_looped = isinstance(loader, LoopedLoader)
        if start is not Start.NEXT_EPOCH and record.epoch != self._epoch:
            self._caveats.log(f"the checkpoint is of epoch {record.epoch}, not {self._epoch}.")
            self._position.move_to(None, 0)
            return None, None
        if start is not Start.NEXT_BATCH:
            passes.forget_position(loader)
            if not is_looped:
                self._position.move_to(None, 0)
        elif is_looped:
            loader.step = record.step
        if start is Start.SAME_EPOCH_ANEW:
            self._brain.step, self._brain.avg_train_loss = 0, 0.0
            self._restart.restore(record)
        return start, record

    def _repeat_epoch_start(self, record: Record, start: Start) -> Callable[[], None]:
        """Let `on_stage_start` draw what it drew before. Return what to call after it."""
        brain = self._brain
        self._epoch_start = record.epoch_start
        self._restart.restore(record, is_final=False)
        self._snapshots.restore(record.epoch_start or record.now)
        put_back, weights = restoring.hold(self._scope), stage_hooks.sample_weights(brain.modules)
        note_objects = self._scope.watch_hook(is_of_training=True)

        def arrive() -> None:
            note_objects()
            if ranks.on_any(stage_hooks.sample_weights(brain.modules) != weights)[0]:
                self._restart.load_weights_again()
            put_back()
            self._restart.restore(record)
            brain.step, brain.optimizer_step = record.step, record.optimizer_step
            brain.avg_train_loss = record.avg_train_loss
            brain.nonfinite_count = record.nonfinite_count
            for name in versions.BATCH_COUNTERS if start is Start.NEXT_BATCH else ():
                setattr(brain, name, record.now.get(name, 0))
            if start is Start.VALIDATION:
                attributes = record.attributes or {}
                self._take_back = self._from_batches.lend(
                    {k: v for k, v in record.summaries.items() if k not in attributes}
                )
                self._handover.restore(attributes)

        return arrive

    def _train_batches(self, loader: Any, arrive: Callable[[], None]) -> Iterator[Any]:
        arrive()
        self._from_batches.watch()
        self._batch_count = passes.length_of(loader)
        try:
            with self._position.iterating(loader, self._recoverables) as batches:
                for batch in batches:
                    self._stepped.clear()
                    yield batch
        finally:  # Also where the loop is left at a limit.
            self._end_training()

    def _end_training(self) -> None:
        self._phase, self._saved = VALIDATING if self._validates else DONE, None
        self._totals = self._brain.step, self._brain.avg_train_loss
        self._from_batches.stop_watching()
        self._handover.watch()

    def after_batch(self, is_save_due: bool) -> bool:
        """Stop if any rank was asked to. Return whether to make the save that is due."""
        brain = self._brain
        if self.is_nested or versions.is_inside_accumulation(brain):
            return False
        is_asked, holds_gradients, is_last = ranks.on_any(
            bool(self._listener.received), self._holds_gradients(), brain.step == self._batch_count
        )
        # After the last batch, `on_stage_end` goes first: a restart would lack its statistics.
        if is_asked and not holds_gradients and not is_last:
            self._stop()
        return is_save_due and not holds_gradients

    def _holds_gradients(self) -> bool:
        """They are not saved. A recipe's own `fit_batch` may accumulate by a rule of its own."""
        return not self._stepped and self._has_unapplied_gradients()

    def _has_unapplied_gradients(self) -> bool:
        return any(
            parameter.grad is not None and bool(local_tensor(parameter.grad).any())
            for optimizer in self._recoverables
            if isinstance(optimizer, torch.optim.Optimizer) and id(optimizer) not in self._stepped
            for group in optimizer.param_groups
            for parameter in group["params"]
        )

    def validate(self, loader: Any, fit_valid: Callable[[Any], None]) -> None:
        if self._phase == TRAINING and self._epoch_start is not None:
            fit_valid(loader)  # The recipe validates between two steps, and the epoch goes on.
            return
        if not self._validates:
            fit_valid(loader)
            self._phase = DONE
            return
        self._phase = VALIDATING
        self._snapshots.add_loader("valid_set", passes.inner(loader))
        self._caveats.check_validation(loader)
        self._validation_start = self._new_record()
        self._undo_validation = restoring.hold(self._scope, only_recoverables=True)
        self._stop_if_asked()
        weights = stage_hooks.sample_weights(self._brain.modules)
        note_objects = self._scope.watch_hook(is_of_training=False)
        with self._explaining_lost_statistics():
            if loader is None:
                self._wait_for_validation()
                fit_valid(None)
            else:
                fit_valid(
                    Batches(loader, lambda: self._valid_batches(loader, weights, note_objects))
                )
        self._phase, self._validation_start, self._can_abandon = DONE, None, True
        self._check_last_save()

    @contextlib.contextmanager
    def _explaining_lost_statistics(self) -> Iterator[None]:
        """A validation that goes on from a checkpoint has seen no training batch."""
        take_back, self._take_back = self._take_back, None
        may_lack_attributes, self._may_lack_attributes = self._may_lack_attributes, False
        try:
            yield
        except Exception as error:
            is_ours = isinstance(error, AttributeError) and error.obj is self._brain
            if not (may_lack_attributes and is_ours):
                if take_back and self._phase == DONE:
                    logger.error(
                        "This run resumed with validation, so `on_stage_end` lacks any object that "
                        "training batches fill. If that is the cause, summarize it in "
                        "`on_stage_end` of training, and delete the latest checkpoint."
                    )
                raise
            # SpeechBrain would not have run this validation at all.
            name = getattr(error, "name", None)
            self._caveats.log(f"`on_stage_end` sets self.{name} after it saves.")
            self._brain.step = 0
        if take_back:
            take_back()

    def _valid_batches(
        self, loader: Any, weights: list[str], note_objects: Callable[[], None]
    ) -> Iterator[Any]:
        brain = self._brain
        note_objects()
        # A checkpoint would hold the averaged weights, say, in place of those in training.
        self._can_abandon = stage_hooks.sample_weights(brain.modules) == weights
        for batch in passes.open_loader(
            "valid_set", loader, self._snapshots, self._scope, self._valid_workers
        ):
            if brain.debug and brain.step + 1 == brain.debug_batches:
                self._wait_for_validation()  # The loop will be left after this batch.
            yield batch
            self._stop_if_asked(is_validating=True)
        self._wait_for_validation()

    def _wait_for_validation(self) -> None:
        # Ranks need not have equally many batches.
        while self._stop_if_asked():
            pass
        self._phase, self._saved = DONE, None

    def _stop_if_asked(self, is_validating: bool = False) -> bool:
        """Otherwise, return whether any rank has more to validate."""
        is_asked, is_validating, must_finish = ranks.on_any(
            bool(self._listener.received), is_validating, not self._can_abandon
        )
        if is_asked and not must_finish:
            self._stop()
        return is_validating

    def _stop(self) -> None:
        if self._phase == VALIDATING:
            # As after the last batch, so that plain SpeechBrain too goes on with validation.
            self._brain.step, self._brain.avg_train_loss = self._totals
            self._undo_validation()
        self._listener.ignore_at_exit()
        self._preemption.save_and_exit(self._epoch, end_of_epoch=self._phase == DONE)

    def record(self) -> Record:
        """Return what a save at this moment has to hold."""
        brain = self._brain
        if self._phase == VALIDATING and self._validation_start:
            record = self._validation_start
        else:
            record = self._new_record()
            self._saved = record.now
        if self._phase == TRAINING and self._holds_gradients():
            self._caveats.log("the recipe saves while gradients accumulate, and those are lost.")
        elif self._has_unapplied_gradients():
            self._caveats.log("an optimizer that is frozen holds gradients, and those are lost.")
        if record.world_size > 1 and not ranks.can_talk():
            self._caveats.log("one rank saves alone, so the others' random states are lost.")
        return dataclasses.replace(record, step=brain.step, optimizer_step=brain.optimizer_step)

    def _new_record(self) -> Record:
        brain, attributes, pass_start = self._brain, None, self._position.start
        used = sum(part.numel() for part in (pass_start or {}).get("attributes", {}).values())
        changes, findings = saving.take(self._scope, self._phase == DONE, BUDGET - used)

        def is_saved(name: str) -> bool:
            change = changes.by_path.get(f"brain.{name}")
            return change is not None and not change.is_lost

        try:
            attributes = self._handover.values(is_saved) if self._phase == VALIDATING else {}
        except snapshots.NotPlainError as error:
            self._caveats.pass_over(f"brain.{error}")
            self._caveats.log(
                f"`on_stage_end` sets self.{error}, which cannot be saved as plain data. So after "
                "a preemption in validation, the hook runs a second time."
            )
        self._caveats.name(findings)
        goes_on = self._phase == TRAINING or isinstance(self._train_loader, LoopedLoader)
        workers = {
            "train_set": self._position.worker_states(goes_on),
            "valid_set": self._valid_workers.states(),
        }
        if self._position.workers.is_blind or self._valid_workers.is_blind:
            self._caveats.log(
                "a loader's workers were not started by `fit`, or not at once, so any random "
                "numbers that they draw are not restored."
            )
        # Among the snapshot's keys, so that earlier releases still read the record.
        added = {"attributes": changes.pack(), "batching": self._batching, "worker_states": workers}
        added |= {name: getattr(brain, name) for name in versions.BATCH_COUNTERS}
        return Record(
            world_size=ranks.rank_and_count()[1],
            fits=self._fits,
            epoch=int(self._epoch),
            phase=self._phase,
            step=brain.step,
            optimizer_step=brain.optimizer_step,
            avg_train_loss=float(
                self._totals[1] if self._phase == VALIDATING else brain.avg_train_loss
            ),
            nonfinite_count=getattr(brain, "nonfinite_count", 0),
            now={**self._snapshots.take(), **added},
            epoch_start=None if self._phase == DONE else self._epoch_start,
            pass_start=pass_start,
            taken=self._position.taken,
            attributes=attributes,
            summaries=self._from_batches.summaries() if self._phase == VALIDATING else {},
        )

    def _check_last_save(self) -> None:
        saved, self._saved = self._saved, None
        if not saved:
            return
        now = self._snapshots.take()
        if not snapshots.are_equal({key: saved[key] for key in now}, now):
            self._caveats.log(
                "`on_stage_end` draws random numbers or updates early stopping after it saves. "
                "Make the save its last statement."
            )
        elif self._phase != TRAINING:
            self._caveats.name(
                {saving.Cause.AFTER_THE_SAVE: saving.changed_since_take(self._scope)}
            )
