"""A recipe that resumes exactly, unless `--fault` names a fault to plant in it."""

import os
import sys
import time

import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.utils import checkpoints

STEPS = 0


class Sound(sb.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.head(self.modules.model(batch[0]))

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch[1]).square().mean()

    def on_stage_start(self, stage, epoch=None):
        self.started = time.time()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.VALID:
            with open(self.hparams.train_log, "a") as log:
                print(epoch, stage_loss, file=log)
            self.checkpointer.save_and_keep_only(meta={"loss": stage_loss})

    def training_set(self):
        return examples(40)


def examples(count):
    return torch.utils.data.TensorDataset(torch.randn(count, 4), torch.randn(count, 1))


class Looped(Sound):
    def training_set(self):
        return self.make_dataloader(
            examples(14), sb.Stage.TRAIN, **self.hparams.loader, looped_nominal_epoch=50
        )


class ValidatesOtherWeights(Sound):
    """It cannot abandon validation."""

    def on_stage_start(self, stage, epoch=None):
        if stage == sb.Stage.VALID:
            self.modules.head.weight.data *= 2

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.VALID:
            self.modules.head.weight.data /= 2
        super().on_stage_end(stage, stage_loss, epoch)


class UnsavedModule(Sound):
    def on_fit_start(self):
        del self.checkpointer.recoverables["head"]
        super().on_fit_start()


class UnsavedOptimizer(Sound):
    def init_optimizers(self):
        self.optimizer = self.opt_class(self.modules.parameters())
        self.optimizers_dict = {"opt_class": self.optimizer}


class ForgetfulCounter(Sound):
    def training_set(self):
        self.checkpointer.custom_load_hooks["counter"] = lambda *_: None
        return super().training_set()


class GlobalWarmup(Sound):
    def compute_objectives(self, predictions, batch, stage):
        global STEPS
        STEPS += stage == sb.Stage.TRAIN
        return super().compute_objectives(predictions, batch, stage) * STEPS / 100


class LateGlobal(Sound):
    def compute_objectives(self, predictions, batch, stage):
        global STEPS
        STEPS += stage == sb.Stage.TRAIN
        return super().compute_objectives(predictions, batch, stage) * (2 if STEPS > 1000 else 1)


def make_ramp():
    calls = 0

    def ramp():
        nonlocal calls
        calls += 1
        return calls / 100

    return ramp


ramp = make_ramp()


class ClosureWarmup(Sound):
    def compute_objectives(self, predictions, batch, stage):
        return super().compute_objectives(predictions, batch, stage) * ramp()


class EarlySave(Sound):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        super().on_stage_end(stage, stage_loss, epoch)
        if stage == sb.Stage.VALID:
            self.optimizer.param_groups[0]["lr"] /= 2


@checkpoints.register_checkpoint_hooks
class OffByOneLoader(torch.utils.data.DataLoader):
    position = 0

    def __iter__(self):
        while True:
            self.position += 2
            yield self.dataset[self.position : self.position + 2]

    @checkpoints.mark_as_saver
    def save(self, path):
        torch.save(self.position, path)

    @checkpoints.mark_as_loader
    def load(self, path, end_of_epoch):
        self.position = torch.load(path) - 1


class WrongLoaderHook(Sound):
    def training_set(self):
        loader = OffByOneLoader(examples(100))
        self.checkpointer.add_recoverable("loader", loader)
        return loader


class ClockSeed(Sound):
    def training_set(self):
        self.noise = torch.Generator().manual_seed(time.time_ns())
        return super().training_set()

    def compute_forward(self, batch, stage):
        return super().compute_forward(batch, stage) + torch.rand(1, generator=self.noise)


class SetOrder(Sound):
    def training_set(self):
        labels = [float(label) for label in {str(number) for number in range(40)}]
        return torch.utils.data.TensorDataset(torch.randn(40, 4), torch.tensor(labels)[:, None])


class BrokenResume(Sound):
    def on_stage_start(self, stage, epoch=None):
        global FIRST_EPOCH
        if epoch == 1:
            FIRST_EPOCH = epoch
        self.age = epoch - FIRST_EPOCH


class OwnLoop(Sound):
    def fit(self, *args, **kwargs):
        sb.Brain.__mro__[1].fit(self, *args, **kwargs)


class Broken(Sound):
    def compute_forward(self, batch, stage):
        raise ValueError("no such feature")


class MovedCheckpointer(Sound):
    def training_set(self):
        self.checkpointer.checkpoints_dir = "elsewhere"
        return super().training_set()


class ForeignCheckpointer(Sound):
    def training_set(self):
        self.checkpointer = object()
        return super().training_set()


class NoCheckpointer(Sound):
    def training_set(self):
        self.checkpointer = None
        return super().training_set()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        pass


class SavesByName(Sound):
    def training_set(self):
        torch.save(self.modules.state_dict(), "results/first.pt")


class DeletesByName(Sound):
    def training_set(self):
        os.remove("results/log.txt")


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory(hparams["output_folder"], save_env_desc=False)
    modules = {name: hparams[name] for name in ("model", "head")}
    brain = globals()[hparams["fault"] or "Sound"](
        modules, torch.optim.Adam, hparams, run_opts, hparams["checkpointer"]
    )
    loader, valid_set = hparams["loader"], examples(4) if hparams["validates"] else None
    brain.fit(hparams["counter"], brain.training_set(), valid_set, False, loader, {"batch_size": 2})
