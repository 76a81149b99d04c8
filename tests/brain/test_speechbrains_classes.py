"""Runs with SpeechBrain's stateful classes are killed three times, and end as if they weren't."""

import logging
import os
import signal

import pytest
import speechbrain as sb
import torch
from speechbrain.augment import freq_domain, time_domain
from speechbrain.augment.augmenter import Augmenter
from speechbrain.dataio import sampler as samplers
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.lobes import features as lobes
from speechbrain.nnet import RNN, dropout, normalization, quantisers, schedulers
from speechbrain.processing import features

from tests.brain.runs import Periodic, PlainBrain, Samples, Steps, caveats
from tests.crashes.processes import die, exit_code, running
from tests.support import assert_same

SHAPE = (2, 4, 4)
LENGTHS = torch.ones(2)


def on_frames(make, *arguments):
    return make, lambda module, batch: module(
        batch[:, None] * torch.arange(1, 5)[:, None], *arguments
    )


def on_waves(make, *arguments):
    return make, lambda module, batch: module(batch.repeat(1, 200), *arguments)


def recurrent(kind):
    return on_frames(lambda: kind(4, input_shape=SHAPE, dropout=0.5, num_layers=2))


MODULES = {
    **{k.__name__: recurrent(k) for k in (RNN.LiGRU, RNN.SLiGRU, RNN.LSTM, RNN.GRU, RNN.RNN)},
    "QuasiRNN": on_frames(lambda: RNN.QuasiRNN(4, input_shape=SHAPE, dropout=0.5, num_layers=2)),
    "Dropout2d": on_frames(lambda: dropout.Dropout2d(0.5)),
    "BatchNorm1d": on_frames(lambda: normalization.BatchNorm1d(SHAPE)),
    "InputNormalization": on_frames(features.InputNormalization, LENGTHS),
    "GlobalNorm": on_frames(lambda: features.GlobalNorm(update_steps=5)),
    "Fbank": on_waves(lambda: lobes.Fbank(n_mels=4, requires_grad=True)),
    "Gumbel": on_frames(lambda: quantisers.GumbelVectorQuantizer(4, 3, (2, 0.5, 0.9), 2, 4)),
    "RandomProjection": on_frames(lambda: quantisers.RandomProjectionQuantizer(4, 4, 5)),
    "SpeedPerturb": on_waves(lambda: time_domain.SpeedPerturb(16000)),
    "DropFreq": on_waves(time_domain.DropFreq),
    "DropChunk": on_waves(lambda: time_domain.DropChunk(5, 20), LENGTHS),
    "FastDropChunk": on_waves(lambda: time_domain.FastDropChunk(5, 20, n_masks=9)),
    "AddNoise": on_waves(time_domain.AddNoise, LENGTHS),
    "DoClip": on_waves(time_domain.DoClip),
    "RandAmp": on_waves(time_domain.RandAmp),
    "DropBitResolution": on_waves(time_domain.DropBitResolution),
    "SpectrogramDrop": on_frames(
        lambda: freq_domain.SpectrogramDrop(1, 2, 1, 1, replace="random_selection")
    ),
    "RandomShift": on_frames(lambda: freq_domain.RandomShift(0, 2), LENGTHS),
    "Augmenter": on_waves(
        lambda: Augmenter(
            concat_original=True,
            min_augmentations=1,
            max_augmentations=2,
            shuffle_augmentations=True,
            augmentations=[time_domain.DropFreq(), time_domain.DoClip(), time_domain.RandAmp()],
        ),
        LENGTHS,
    ),
}


def step(scheduler, optimizer, loss):
    return scheduler(optimizer)


SCHEDULERS = {
    "NewBob": (lambda: schedulers.NewBobScheduler(0.01, patient=1), lambda s, o, loss: s(loss)),
    "LinearWarmup": (lambda: schedulers.LinearWarmupScheduler(0.01, 3, 20), step),
    "Noam": (lambda: schedulers.NoamScheduler(0.01, 3), step),
    "NoamInterval": (lambda: schedulers.NoamIntervalScheduler(0.01, 3, [5], [0.5]), step),
    "LinearNoam": (lambda: schedulers.LinearNoamScheduler(0.01, 2, 2), step),
    "CyclicCosine": (lambda: schedulers.CyclicCosineScheduler(2, 0.01, 9), step),
    "Plateau": (
        lambda: schedulers.ReduceLROnPlateau(patience=1, dont_halve_until_epoch=0),
        lambda s, o, loss: s([o], 1, loss),
    ),
    "CyclicLR": (
        lambda: schedulers.CyclicLRScheduler(step_size=3),
        lambda s, o, _: s.on_batch_end(o),
    ),
    "Interval": (lambda: schedulers.IntervalScheduler([{"steps": 3, "lr": 0.02}]), step),
    "InverseSquareRoot": (lambda: schedulers.InverseSquareRootScheduler(300), step),
    "WarmCoolDecay": (
        lambda: schedulers.WarmCoolDecayLRSchedule(0.01, 2, 2, 12),
        lambda s, o, _: s(o, 3),
    ),
    "WarmAndExpDecay": (lambda: schedulers.WarmAndExpDecayLRSchedule(0.01, 2, 12), step),
}


def balancing(data):
    labelled = DynamicItemDataset({str(n): {"label": n % 3 > 0} for n in range(len(data))})
    return {"batch_size": 2, "sampler": samplers.BalancingDataSampler(labelled, "label")}


SAMPLERS = {
    "ReproducibleRandom": lambda data: {
        "batch_size": 2,
        "sampler": samplers.ReproducibleRandomSampler(data),
    },
    "Balancing": balancing,
    "DynamicBatch": lambda data: {
        "batch_sampler": samplers.DynamicBatchSampler(
            data, 2, bucket_boundaries=[1], lengths_list=[1] * 8
        )
    },
}


def with_module(make, call, is_recoverable):
    class WithModule(Periodic):
        def hparams(self):
            if is_recoverable:
                self.checkpointer.add_recoverable("extra", extra := make())
                return {"extra": extra}
            return {"extra": make()}

        def augment(self, brain, batch):
            result = call(brain.hparams.extra, batch)
            while isinstance(result, tuple | dict):
                result = result["x" if isinstance(result, dict) else 0]
            weights = torch.linspace(0, 1, result.numel())
            return batch + (result.detach().flatten() * weights).mean()

    return WithModule


def with_scheduler(make, call):
    class WithScheduler(Periodic):
        def hparams(self):
            scheduler = make()
            hooks = sb.utils.checkpoints.DEFAULT_LOAD_HOOKS
            if sb.utils.checkpoints.get_default_hook(scheduler, hooks):
                self.checkpointer.add_recoverable("scheduler", scheduler)
            return {"scheduler": scheduler}

        class steps(Steps):
            def on_fit_batch_end(self, batch, outputs, loss, should_step):
                # Some set the rate, and the others return the old one and the new.
                if rates := call(self.hparams.scheduler, self.optimizer, loss.item()):
                    self.optimizer.param_groups[0]["lr"] = float(rates[-1])

    return WithScheduler


def with_sampler(make):
    return type("WithSampler", (Periodic,), {"data": lambda _: (data := Samples(8), make(data))})


KINDS = {
    **{name: with_module(*parts, is_recoverable=True) for name, parts in MODULES.items()},
    **{
        f"{n}, no recoverable": with_module(*MODULES[n], False)
        for n in ("BatchNorm1d", "GlobalNorm")
    },
    **{name: with_scheduler(*parts) for name, parts in SCHEDULERS.items()},
    **{name: with_sampler(make) for name, make in SAMPLERS.items()},
}


# `make resume-sweep` takes them all.
SAMPLE = ("LiGRU", "SLiGRU", "BatchNorm1d, no recoverable", "Plateau")


@pytest.mark.parametrize("name", KINDS if os.environ.get("WHOLE_SWEEP") else SAMPLE)
def test_exact_and_without_a_warning(tmp_path, name, caplog):
    kind = KINDS[name]

    def killed(at):
        logging.disable()
        kind(tmp_path / "save", at=at, action=die).fit()

    # In the first epoch, in its validation, and in the second epoch.
    for at in (3, 4, 6):
        with running(lambda at=at: killed(at)) as process:
            assert exit_code(process) == -signal.SIGKILL
    resumed = kind(tmp_path / "save").fit()
    assert resumed.ticks.count("TRAIN") == 3 and caveats(caplog) == []
    assert_same(resumed.outcome(), kind(tmp_path / "whole", PlainBrain).fit().outcome())
