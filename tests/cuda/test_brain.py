"""Exact resume on a GPU, compared with an uninterrupted run of SpeechBrain's `Brain`."""

import warnings

import pytest
import speechbrain as sb
import torch
from speechbrain.augment.time_domain import FastDropChunk

from tests.brain.runs import Background, Job, Killed, Periodic, Steps, kill, terminate
from tests.brain.runs import assert_exact_from_everywhere as assert_exact
from tests.cuda.support import GPU, SECOND_GPU, counted
from tests.support import assert_same

IN_VALIDATION = 6  # The first batch of the first epoch's.


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_device(GPU)  # A Brain makes its own the current one.


class OnDevice(Steps):
    def fit_batch(self, batch):
        return super().fit_batch(batch.to(self.device))

    def evaluate_batch(self, batch, stage):
        return super().evaluate_batch(batch.to(self.device), stage)


def on(device, kind=Job, **options):
    options = {**kind.run_opts, "device": str(device), **options}
    return type(kind.__name__, (kind,), {"run_opts": options, "steps": OnDevice})


class WithItsOwnGenerator(Periodic):
    def hparams(self):
        return {"noise": torch.Generator(GPU).manual_seed(torch.initial_seed())}

    def augment(self, brain, batch):
        return batch + torch.rand(batch.shape, generator=brain.hparams.noise, device=GPU)


def test_dropout_is_exact_after_a_preemption(tmp_path):
    assert_exact(on(GPU), tmp_path, terminate, every=5)


def test_a_generator_on_the_gpu_is_exact_after_a_background_save_and_a_kill(tmp_path):
    def wait_and_kill():
        Background(tmp_path).wait()
        kill()

    kind = on(GPU, WithItsOwnGenerator)
    expected = kind(tmp_path / "whole", sb.Brain).fit().outcome()
    with pytest.raises(Killed):
        kind(tmp_path / "save", None, Background, at=11, action=wait_and_kill).fit()
    assert_same(kind(tmp_path / "save", None, Background, seed=1).fit().outcome(), expected)


def test_the_scaler_of_fp16_is_exact(tmp_path):
    kind = on(GPU, precision="fp16")
    whole = kind(tmp_path / "whole", sb.Brain).fit()
    expected = whole.outcome()
    kind(tmp_path / "save", at=10).preempted()
    resumed = kind(tmp_path / "save", seed=1).fit()
    assert_same(resumed.outcome(), expected)
    assert resumed.brain.scaler.state_dict() == whole.brain.scaler.state_dict() != {}


@pytest.mark.two_gpus
def test_a_rank_that_gets_another_gpu_is_exact(tmp_path):
    expected = on(GPU)(tmp_path / "whole", sb.Brain).fit().outcome()
    on(GPU)(tmp_path / "save", at=10).preempted()
    assert_same(on(SECOND_GPU)(tmp_path / "save", seed=1).fit().outcome(), expected)


class HandingOverTensors(Job):
    """Training leaves tensors on the Brain, which the end of validation uses."""

    epochs = 1

    def augment(self, brain, batch):
        if brain.modules.training:
            brain.last_sum = batch.sum()
        return batch

    def end_stage(self, brain, stage, loss, epoch):
        if stage == sb.Stage.TRAIN:
            weight = self.model[0].weight.detach()
            brain.norms = {stage: [weight.abs().sum(1), weight.cpu().sum(1)]}
        elif stage == sb.Stage.VALID:
            self.seen = [*brain.norms[sb.Stage.TRAIN], brain.last_sum]
        super().end_stage(brain, stage, loss, epoch)


@pytest.mark.parametrize(
    "device", [GPU, pytest.param(SECOND_GPU, marks=pytest.mark.two_gpus), "cpu"], ids=str
)
def test_tensors_for_validation_come_back_on_the_brains_device(tmp_path, device):
    expected = on(GPU, HandingOverTensors)(tmp_path / "whole", sb.Brain).fit().seen
    on(GPU, HandingOverTensors)(tmp_path / "save", at=IN_VALIDATION).preempted()
    resumed = on(device, HandingOverTensors)(tmp_path / "save", seed=1).fit()
    assert "TRAIN" not in resumed.ticks and "end of TRAIN" not in resumed.ticks
    assert [str(tensor.device) for tensor in resumed.seen] == [str(device), "cpu", str(device)]
    assert_same(resumed.seen, expected)


@pytest.mark.two_gpus
def test_a_tensor_for_validation_comes_back_on_a_gpu_beside_the_brains(tmp_path):
    class Spread(HandingOverTensors):
        def augment(self, brain, batch):
            super().augment(brain, batch.to(SECOND_GPU))
            return batch

    on(GPU, Spread)(tmp_path, at=IN_VALIDATION).preempted()
    seen = on(GPU, Spread)(tmp_path).fit().seen
    assert [tensor.device for tensor in seen] == [GPU, torch.device("cpu"), SECOND_GPU]


@pytest.mark.stand_in
def test_a_run_on_the_second_gpu_leaves_the_first_alone(tmp_path):
    kind = on(SECOND_GPU, HandingOverTensors)
    kind(tmp_path, None, Background, at=IN_VALIDATION).preempted()
    job = kind(tmp_path, None, Background).fit()
    job.brain.evaluate(job.valid_data()[0], test_loader_kwargs={"batch_size": 2})
    assert counted("contexts") == 0b10


class Dropping(Job):
    def hparams(self):
        return {"drop": FastDropChunk(1, 2, 1, 1, n_masks=4)}

    def augment(self, brain, batch):
        return brain.hparams.drop(batch)


@pytest.mark.parametrize("first, second", [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)], ids=str)
def test_an_augmenters_masks_are_where_the_batches_are(tmp_path, first, second):
    on(first, Dropping)(tmp_path / "save", at=2).preempted()
    resumed = on(second, Dropping)(tmp_path / "save", seed=1).fit()
    assert resumed.brain.hparams.drop.dropped_masks.device == torch.device(second)
    if first == second:
        outcome = resumed.outcome()
        assert_same(outcome, on(first, Dropping)(tmp_path / "whole", sb.Brain).fit().outcome())


@pytest.mark.parametrize("has_cudnn", [True, False])
def test_a_warning_names_each_rnn_whose_dropout_is_cudnns(tmp_path, caplog, monkeypatch, has_cudnn):
    job = on(GPU)(tmp_path)
    job.brain.modules["encoder"] = torch.nn.ModuleDict(
        {"lstm": torch.nn.LSTM(2, 2, 2, dropout=0.1), "without": torch.nn.GRU(2, 2, 2)}
    ).to(GPU)
    job.brain.hparams.decoder = torch.nn.GRU(2, 2, 3, dropout=0.1).to(GPU)
    job.brain.hparams.on_cpu = torch.nn.GRU(2, 2, 3, dropout=0.1)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", has_cudnn)
    job.fit()
    named = [text.partition(" in ")[2].split()[0] for text in caplog.messages if "cuDNN" in text]
    assert named == ["`hparams.decoder`", "`modules.encoder.lstm`"] * has_cudnn


@pytest.mark.real_gpu
def test_an_lstm_of_cudnns_without_dropout_is_exact_and_stays_flat(tmp_path):
    class Recurrent(Job):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.brain.modules["lstm"] = torch.nn.LSTM(4, 4, 2).to(GPU)
            self.checkpointer.add_recoverable("lstm", self.brain.modules["lstm"])

        def augment(self, brain, batch):
            return brain.modules.lstm(batch)[0]

    assert torch.backends.cudnn.is_acceptable(torch.ones(1, device=GPU))
    expected = on(GPU, Recurrent)(tmp_path / "whole", sb.Brain).fit().outcome()
    on(GPU, Recurrent)(tmp_path / "save", at=10).preempted()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*single contiguous chunk")
        assert_same(on(GPU, Recurrent)(tmp_path / "save", seed=1).fit().outcome(), expected)
