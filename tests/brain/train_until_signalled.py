"""A recipe that knows nothing of lowmem_ckpt: train_until_signalled.py FOLDER.

In its second epoch, it writes the id of its launcher to `ready`, and waits for a signal.
"""

import os
import signal
import sys
from pathlib import Path

import speechbrain as sb
import torch
import torch.distributed as dist


class Regression(sb.Brain):
    def compute_forward(self, batch, stage):
        if self.optimizer_step == 4:
            self.hparams.pause()
        return self.modules.model(batch)

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch).square().mean()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.checkpointer.save_and_keep_only({"loss": stage_loss}, min_keys=["loss"])


def train(folder, pause=lambda: None, seed=0, workers=0):
    torch.manual_seed(seed + dist.get_rank())
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 4))
    counter = sb.utils.epoch_loop.EpochCounter(3)
    brain = Regression(
        {"model": model},
        torch.optim.Adam,
        {"pause": pause},
        {"device": "cpu", "distributed_backend": "gloo", "noprogressbar": True},
        sb.utils.checkpoints.Checkpointer(folder, {"model": model, "counter": counter}),
    )
    loader = {"batch_size": 2, "shuffle": True, "num_workers": workers}
    brain.fit(counter, torch.arange(48.0).view(12, 4).sin(), train_loader_kwargs=loader)
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def wait_for_signal():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    dist.barrier()
    if dist.get_rank() == 0:
        Path("ready.new").write_text(str(os.getppid()))
        Path("ready.new").rename("ready")
    while os.read(reader, 1)[0] == signal.SIGCHLD:
        pass


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1], wait_for_signal, workers=1)
