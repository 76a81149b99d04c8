"""A run that moves from version to version: `python -m tests.versions.handover FOLDER [finish]`.

Each start resumes, trains a few batches and is preempted.
"""

import functools
import sys
import tempfile

import torch
from speechbrain.lobes.models.transformer.Transformer import TransformerDecoderLayer
from speechbrain.nnet.schedulers import NoamScheduler

from tests.brain import runs


class Moving(runs.Job):
    epochs = 3
    # 0.5 clips gradients at another point of the step.
    run_opts = {"max_grad_norm": 1e9}  # noqa: RUF012

    class steps(runs.Steps):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.hparams.scheduler(self.optimizer)

    def hparams(self):
        self.model[1] = Dropout()
        # SpeechBrain 1.0.1 has renamed a part of this layer.
        self.model.add_module("decoder", Decoder())
        for name, parameter in self.model.named_parameters():
            # The gradient of the keys' bias is rounding noise, which Adam would blow up.
            parameter.requires_grad_(not name.endswith("in_proj_bias"))
        self.checkpointer.add_recoverable("scheduler", scheduler := NoamScheduler(0.01, 3))
        return {"scheduler": scheduler}


class Dropout(torch.nn.Module):
    """From one state of the generator, torch's own draws other masks in 2.14 than in 2.6."""

    def forward(self, batch):
        return batch * (torch.rand_like(batch) > 0.3) if self.training else batch


class Decoder(TransformerDecoderLayer):
    __init__ = functools.partialmethod(TransformerDecoderLayer.__init__, 4, 1, 3)

    def forward(self, batch):
        return super().forward(batch[None], batch[None])[0][0]


def leg(folder):
    Moving(folder, at=3).preempted()


def finish(folder, tolerance=0.0):
    """Train to the end, and compare with a run of plain SpeechBrain that was never interrupted."""
    with tempfile.TemporaryDirectory() as elsewhere:
        whole = Moving(elsewhere, runs.PlainBrain).fit()
    job = Moving(folder, seed=1).fit()
    assert 0 < job.ticks.count("TRAIN") < whole.ticks.count("TRAIN") - 3
    torch.testing.assert_close(
        job.model.state_dict(), whole.model.state_dict(), rtol=0, atol=tolerance
    )


if __name__ == "__main__":
    # Versions of torch round differently.
    finish(sys.argv[1], tolerance=1e-3) if sys.argv[2:] else leg(sys.argv[1])
