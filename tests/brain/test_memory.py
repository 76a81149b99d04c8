"""Peak memory: frozen weights in a resume and in `evaluate`, and logits in a step."""

import sys
import warnings

import pytest
import speechbrain as sb
import torch
from speechbrain.nnet.adapters import AdaptedModel, LoRA
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from benchmarks.runner import Settings
from benchmarks.studies import logits
from benchmarks.targets import MET
from tests.sharded.ranks import PATIENCE, SERVER, started
from tests.support import MIB
from tests.test_memory import extra_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

FROZEN_SIZE = 128 * MIB


def send_result(pipe, function, args):
    torch.set_num_threads(1)
    pipe.send(function(*args))


def in_fresh_process(function, *args):
    ours, theirs = SERVER.Pipe()
    with started(send_result, theirs, function, args):
        theirs.close()
        assert ours.poll(PATIENCE)
        return ours.recv()


class Tuning(lowmem_ckpt.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch)

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.TRAIN:
            self.checkpointer.save_and_keep_only()


def resume_and_evaluate(folder):
    warnings.simplefilter("ignore")
    encoder = torch.nn.Embedding.from_pretrained(torch.ones(FROZEN_SIZE // 16, 4))
    model = torch.nn.Sequential(encoder, torch.nn.Linear(4, 4))

    def peak(name, kind=lowmem_ckpt.Checkpointer, **options):
        def start(epochs):
            counter = EpochCounter(epochs)
            checkpointer = kind(folder / name, {"model": model, "counter": counter}, **options)
            run_opts = {"device": "cpu", "noprogressbar": True}
            brain = Tuning({"model": model}, torch.optim.Adam, {}, run_opts, checkpointer)
            brain.fit(counter, torch.arange(2))
            brain.evaluate(torch.arange(2), test_loader_kwargs={})
            assert brain.optimizer_step == 2 * epochs

        start(1)
        return extra_memory(lambda: start(2))

    peaks = {frozen: peak(frozen, frozen=frozen) for frozen in ("copy", "link", "skip")}
    peaks["speechbrain"] = peak("speechbrain", PlainCheckpointer)
    model = AdaptedModel(model, LoRA, all_linear=True, adapter_kwargs={"rank": 2})
    return peaks | {f"lora, {f}": peak(f"lora, {f}", frozen=f) for f in ("copy", "skip")}


def test_frozen_weights_are_never_held_twice(tmp_path_factory):
    peaks = in_fresh_process(resume_and_evaluate, tmp_path_factory.mktemp("frozen"))
    # The measurement can see a second copy.
    assert peaks.pop("speechbrain") > 0.9 * FROZEN_SIZE
    assert max(peaks.values()) < 48 * MIB, peaks


def test_freeing_saves_one_copy_of_the_logits(tmp_path):
    settings = Settings([], rounds=1, scale=0.1, device="cpu", plot=False)
    study = in_fresh_process(logits.run, settings, tmp_path)
    assert [verdict.status for verdict in study.verdicts] == [MET, MET], study.verdicts
