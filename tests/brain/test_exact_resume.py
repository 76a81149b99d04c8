"""A run that is interrupted anywhere ends as SpeechBrain's uninterrupted one does."""

import random

import numpy as np
import pytest
import soundfile
import speechbrain as sb
import torch
from speechbrain.augment import freq_domain, time_domain
from speechbrain.augment.augmenter import Augmenter
from speechbrain.dataio import sampler as samplers
from speechbrain.nnet.schedulers import NoamScheduler
from speechbrain.processing.features import GlobalNorm, InputNormalization
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounterWithStopper
from torch.utils.data import DataLoader

from tests.brain.runs import (
    HandingOverAnObject,
    Job,
    Periodic,
    Samples,
    Steps,
    assert_exact_from_everywhere,
    assert_exact_in_a_row,
    caveats,
    kill,
    terminate,
)
from tests.support import assert_same


@pytest.mark.parametrize(
    ("kind", "action", "checkpointer"),
    [(Job, terminate, None), (Periodic, kill, None), (Job, terminate, PlainCheckpointer)],
)
def test_at_every_batch(tmp_path, kind, action, checkpointer):
    assert_exact_from_everywhere(kind, tmp_path, action, checkpointer)


class Accumulating(Periodic):
    # Four batches, so the last window of an epoch is never finished.
    run_opts = {"ckpt_interval_steps": 1, "grad_accumulation_factor": 3}  # noqa: RUF012


class AccumulatingByItself(Periodic):
    class steps(Steps):
        def fit_batch(self, batch):
            outputs = self.compute_forward(batch, sb.Stage.TRAIN)
            loss = self.compute_objectives(outputs, batch, sb.Stage.TRAIN)
            loss.backward()
            if self.step % 2 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
            return loss.detach()


class WithoutValidation(Job):
    def valid_data(self):
        return None, {}

    def end_stage(self, brain, stage, loss, epoch):
        self.log[epoch] = loss
        self.checkpointer.save_checkpoint()


class SavingBeforeValidation(Job):
    def end_stage(self, brain, stage, loss, epoch):
        if stage == sb.Stage.TRAIN:
            self.checkpointer.save_checkpoint()
        else:
            self.log[epoch] = float(brain.train_stats["loss"]), loss


class StoppingEarly(Job):
    def make_counter(self):
        return EpochCounterWithStopper(9, limit_to_stop=2, limit_warmup=0, direction="min")

    def data(self):
        return Samples(4), {"batch_size": 2}

    def end_stage(self, brain, stage, loss, epoch):
        if stage == sb.Stage.VALID:
            self.counter.update_metric(np.float32(epoch))
        super().end_stage(brain, stage, loss, epoch)


class StepLimit(Job):
    run_opts = {"optimizer_step_limit": 6}  # noqa: RUF012


@pytest.mark.parametrize(("action", "every"), [(terminate, 3), (kill, 5)])
@pytest.mark.parametrize(
    "kind",
    [
        Accumulating,
        AccumulatingByItself,
        WithoutValidation,
        SavingBeforeValidation,
        StoppingEarly,
        StepLimit,
        HandingOverAnObject,
    ],
)
def test_ways_to_step_save_and_stop(tmp_path, kind, action, every):
    assert_exact_from_everywhere(kind, tmp_path, action, every=every)


def test_a_run_that_has_stopped_early_goes_on_only_with_more_patience(tmp_path):
    assert StoppingEarly(tmp_path).fit().counter.current == 3
    assert StoppingEarly(tmp_path).fit().ticks == []
    patient = StoppingEarly(tmp_path)
    patient.counter.limit_to_stop = 3
    assert list(patient.fit().log) == [4]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.rand(4) for _ in range(6))


def dynamic(**options):
    data, lengths = Samples(9), [1, 2, 3] * 3
    plan = samplers.DynamicBatchSampler(
        data, 6, bucket_boundaries=[3], lengths_list=lengths, **options
    )
    return data, {"batch_sampler": plan}


def concatenated():
    parts = [Samples(3), Samples(6)]
    each = [samplers.ReproducibleRandomSampler(part) for part in parts]
    plan = samplers.ConcatDatasetBatchSampler(each, [1, 2])
    return torch.utils.data.ConcatDataset(parts), {"batch_sampler": plan}


def with_generator(seed=None):
    generator = torch.Generator().manual_seed(seed or torch.initial_seed())
    return DataLoader(Samples(6), 2, shuffle=True, generator=generator)


def weighted():
    sampler = samplers.ReproducibleWeightedRandomSampler([1, 2, 3, 4], 6, replacement=True)
    return Samples(4), {"batch_size": 2, "sampler": sampler}


LOADERS = {
    "torch": lambda: (DataLoader(Samples(6, is_noisy=True), 2, shuffle=True), {}),
    "generator": lambda: (with_generator(), {}),
    "dynamic": dynamic,
    "dynamic, fixed batches": lambda: dynamic(shuffle=False),
    "concatenated": concatenated,
    "weighted": weighted,
    "stream": lambda: (Stream(), {"batch_size": 2}),
    "looped": lambda: (Samples(8), {"batch_size": 2, "shuffle": True, "looped_nominal_epoch": 3}),
    "looped torch": lambda: (sb.dataio.dataloader.LoopedLoader(with_generator(), 2), {}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders_and_samplers(tmp_path, name):
    class Loading(Job):
        epochs = 3
        data = staticmethod(LOADERS[name])

        def valid_data(self):
            return with_generator(seed=5), {}

    assert_exact_from_everywhere(Loading, tmp_path, every=2 if "looped" in name else 5)


@pytest.fixture
def end_workers(monkeypatch):
    """Left to the cycle collector, each iterator would wait five seconds for its workers."""
    iterators, make = [], DataLoader.__iter__

    def noted(loader):
        iterators.append(iterator := make(loader))
        return iterator

    def end():
        while iterators:
            iterators.pop()._shutdown_workers()

    monkeypatch.setattr(DataLoader, "__iter__", noted)
    return end


class OwnNoise(Samples):
    def __init__(self, count):
        super().__init__(count, is_noisy=True)
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        worker = torch.utils.data.get_worker_info().id
        return super().__getitem__(index) + self.generator.random() + np.random.rand() * worker


@pytest.mark.parametrize(
    ("is_persistent", "is_stream"), [(False, False), (True, False), (True, True)]
)
def test_loader_workers_that_draw_numbers(tmp_path, is_persistent, is_stream, end_workers, caplog):
    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": is_persistent}

    class WithWorkers(Job):
        epochs = 3

        def data(self):
            if is_stream:
                return DataLoader(Stream(), **options), {}
            return DataLoader(OwnNoise(10), shuffle=True, **options), {}

        def valid_data(self):
            return OwnNoise(2), {**options, "num_workers": 1}

        def fit(self):
            try:
                return super().fit()
            finally:
                end_workers()

    assert_exact_in_a_row(WithWorkers, tmp_path, turns=(3, 1, 3, 4, 5))
    assert caveats(caplog) == []


def test_augmenters(tmp_path):
    rows = ["ID,duration,wav,wav_format,wav_opts"]
    for number in range(5):
        soundfile.write(tmp_path / f"{number}.wav", np.random.rand(40 + number) - 0.5, 16000)
        rows.append(f"{number},0.003,{tmp_path}/{number}.wav,wav,")
    (tmp_path / "sounds.csv").write_text("\n".join(rows))
    sounds = str(tmp_path / "sounds.csv")

    class Augmenting(Job):
        def hparams(self):
            augmentations = [
                time_domain.AddNoise(sounds, snr_low=5, snr_high=20),
                time_domain.AddReverb(sounds),
                time_domain.FastDropChunk(1, 4, drop_count_high=2, n_masks=40),
            ]
            return {
                "augment": Augmenter(
                    min_augmentations=2,
                    max_augmentations=3,
                    shuffle_augmentations=True,
                    augmentations=augmentations,
                ),
                "drop": freq_domain.SpectrogramDrop(1, 2, 1, 1, replace="random_selection"),
                "own": [random.Random(), np.random.default_rng(), np.random.RandomState()],
            }

        def fit(self):
            seed = torch.initial_seed()
            self.brain.hparams.own[:] = (
                random.Random(seed),
                np.random.default_rng(seed),
                np.random.RandomState(seed),
            )
            return super().fit()

        def augment(self, brain, batch):
            waves, _ = brain.hparams.augment(batch.repeat(1, 4), torch.ones(len(batch)))
            noise = sum(generator.random() for generator in brain.hparams.own)
            return brain.hparams.drop(waves.view(-1, 4, 4) + 0).mean(1) + noise

    assert_exact_from_everywhere(Augmenting, tmp_path, every=3)


def test_normalizers_that_learn_in_validation(tmp_path):
    class Normalizing(Job):
        def hparams(self):
            normalizers = {"input": InputNormalization(), "all": GlobalNorm(update_steps=9)}
            self.checkpointer.add_recoverables(normalizers)
            return normalizers

        def augment(self, brain, batch):
            return brain.hparams.all(brain.hparams.input(batch[None]))[0]

    assert_exact_from_everywhere(Normalizing, tmp_path, every=2)


class KeepingLastLosses(Job):
    """As SpeechBrain's recipes for speech synthesis do."""

    class steps(Steps):
        def on_fit_start(self):
            self.last_losses, self.has_started = {}, False
            super().on_fit_start()

        def compute_objectives(self, predictions, batch, stage):
            loss = super().compute_objectives(predictions, batch, stage)
            self.last_losses[stage] = {"all": loss.item()}
            if stage == sb.Stage.TRAIN and not self.has_started:
                self.has_started, self.scale = True, lambda loss: 2 * loss
            return self.scale(loss) if stage == sb.Stage.TRAIN else loss

    def end_stage(self, brain, stage, loss, epoch):
        super().end_stage(brain, stage, loss, epoch)
        if stage == sb.Stage.VALID:
            self.log[epoch] = brain.last_losses[sb.Stage.TRAIN]


class ValidatingOtherWeights(Job):
    class steps(Steps):
        def on_stage_start(self, stage, epoch=None):
            if stage == sb.Stage.VALID:
                self.job.model[0].weight.data *= 2

    def end_stage(self, brain, stage, loss, epoch):
        if stage == sb.Stage.VALID:
            self.model[0].weight.data /= 2
        super().end_stage(brain, stage, loss, epoch)


class ValidatingBetweenSteps(Job):
    class steps(Steps):
        def on_fit_batch_end(self, *_):
            if self.step == 1:
                self._fit_valid(DataLoader(Samples(2), 2), 1, False)
                self.step = 1
                self.modules.train()

    def end_stage(self, brain, stage, loss, epoch):
        pass


@pytest.mark.parametrize(
    "kind", [KeepingLastLosses, ValidatingOtherWeights, ValidatingBetweenSteps]
)
def test_what_recipes_do_around_validation(tmp_path, kind):
    assert_exact_from_everywhere(kind, tmp_path, every=5)


def test_a_hook_that_misses_training_statistics_is_explained(tmp_path, caplog):
    class Averaging(Job):
        def end_stage(self, brain, stage, loss, epoch):
            self.log[epoch] = 1 / self.ticks.count("TRAIN")

    Averaging(tmp_path, at=6).preempted()
    with pytest.raises(ZeroDivisionError):
        Averaging(tmp_path).fit()
    assert "resumed with validation" in caplog.text


def test_a_new_counter_has_not_stopped_with_the_old(tmp_path):
    StoppingEarly(tmp_path).fit()
    second = StoppingEarly(tmp_path)
    second.checkpointer.custom_load_hooks["counter"] = lambda *_: None
    assert list(second.fit().log) == [1, 2, 3]


def test_debug_mode_ends_where_it_would_have(tmp_path):
    class Debugging(Job):
        epochs = 3
        run_opts = dict(debug=True, debug_persistently=True, debug_batches=2, debug_epochs=1)  # noqa: C408, RUF012

    assert_exact_from_everywhere(Debugging, tmp_path)


def test_a_scaler_and_schedulers_in_every_hook(tmp_path):
    class Scheduled(Job):
        class steps(Steps):
            def init_optimizers(self):
                super().init_optimizers()
                self.scaler = torch.GradScaler("cpu", init_scale=3.0, growth_interval=3)
                self.decay = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
                self.noam = NoamScheduler(0.01, 3)
                self.checkpointer.add_recoverables({"decay": self.decay, "noam": self.noam})

            def on_stage_start(self, stage, epoch=None):
                if stage == sb.Stage.TRAIN:
                    self.shift = random.random()
                    self.decay.step()
                    self.noam(self.optimizer)

        def augment(self, brain, batch):
            return batch + brain.shift

        def end_stage(self, brain, stage, loss, epoch):
            brain.noam(brain.optimizer)
            super().end_stage(brain, stage, loss, epoch)

        def outcome(self):
            return super().outcome(), self.brain.scaler.state_dict(), self.brain.decay.last_epoch

    with pytest.warns(UserWarning, match="lr_scheduler.step"):
        assert_exact_from_everywhere(Scheduled, tmp_path, every=3)


def test_a_recipe_that_loads_by_itself_and_goes_back_to_its_best(tmp_path):
    class Reloading(Job):
        epochs = 3

        class steps(Steps):
            def on_fit_start(self):
                self.init_optimizers()
                self.checkpointer.recover_if_possible()

        def end_stage(self, brain, stage, loss, epoch):
            if stage == sb.Stage.VALID and epoch == 2:
                self.checkpointer.recover_if_possible(min_key="loss")
                self.counter.current = epoch
            super().end_stage(brain, stage, loss, epoch)

    assert_exact_from_everywhere(Reloading, tmp_path, every=3)


def test_preempted_again_and_again(tmp_path):
    expected = Job(tmp_path / "whole").fit().outcome()
    for start in range(20):
        # A validation is begun anew, so it needs a longer turn to get through.
        job = Job(tmp_path / "save", seed=start, at=3 if start % 3 == 2 else 1)
        try:
            job.fit()
            break
        except SystemExit:
            assert sum("epoch" in c.meta for c in job.checkpointer.list_checkpoints()) == 1
    assert 6 < start < 19
    assert_same(job.outcome(), expected)


def test_a_second_fit_and_evaluation_draw_as_in_speechbrain(tmp_path):
    def run(base, folder):
        job = Job(folder, base).fit()
        loss = job.brain.evaluate(Samples(4), min_key="loss", test_loader_kwargs={"batch_size": 2})
        job.counter.limit += 1
        return loss, job.fit().outcome()

    assert_same(run(None, tmp_path / "ours"), run(sb.Brain, tmp_path / "plain"))
