"""State that no state dict holds is restored, kept as the user has set it, or named."""

import collections
import enum
import functools
import random
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.nnet.schedulers import NoamScheduler
from speechbrain.utils.metric_stats import MetricStats
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.brain.runs import (
    Job,
    Killed,
    Periodic,
    PlainBrain,
    Samples,
    Steps,
    assert_exact_from_everywhere,
    assert_exact_in_a_row,
    caveats,
    kill,
)
from tests.support import MIB, assert_same
from tests.torch_versions import HAS_TORCHSCRIPT

Mood = enum.Enum("Mood", "CALM WILD", module=__name__)


class Drifting(torch.nn.Module):
    """A user's class, with a value of each kind."""

    def __init__(self, count=0):
        super().__init__()
        self.count, self.seen, self.pair = count, set(), (0, "a")
        self.recent = collections.deque(maxlen=2)
        self.tally = collections.defaultdict(int)
        self.array, self.mean, self.mood = np.zeros(2, np.float32), torch.zeros(4), Mood.CALM
        self.alias = self.recent
        self.register_buffer("unsaved", torch.zeros(1, dtype=torch.bfloat16), persistent=False)
        self.parts = [torch.nn.Tanh(), torch.nn.Sigmoid()]
        self.part, self.doomed = self.parts[0], 1

    def forward(self, batch):
        self.count += 1
        self.seen.add(self.count % 5)
        self.recent.append({sb.Stage.TRAIN: np.float64(self.count), 2: b"x" * self.count})
        self.tally[self.count % 2] += 1
        self.array += self.count
        self.mean = 0.5 * self.mean + batch.detach().mean(0)
        self.unsaved += 1
        self.pair, self.mood = (self.count, "b"), Mood(self.count % 2 + 1)
        self.part = self.parts[self.count % 3 > 0]
        self.late = getattr(self, "late", 0.0) + len(self.alias) + vars(self).pop("doomed", 0)
        return self.part(batch + self.mean) + self.late / 100

    def state(self):
        plain = self.count, self.seen, list(self.alias), dict(self.tally), self.pair, self.mood
        return plain, self.array.tolist(), self.mean, self.unsaved, self.late


class WithDrifting(Job):
    start = 0

    def hparams(self):
        return {"inner": {"list": [Drifting(self.start)]}}

    @property
    def drifting(self):
        return self.brain.hparams.inner["list"][0]

    def augment(self, brain, batch):
        return self.drifting(batch)

    def outcome(self):
        return super().outcome(), self.drifting.state()


def scheduled(make, lr):
    class Scheduled(Job):
        epochs = 3

        class steps(Steps):
            def init_optimizers(self):
                self.opt_class = functools.partial(torch.optim.Adam, lr=lr())
                super().init_optimizers()
                self.scheduler = make(self.optimizer)
                self.checkpointer.add_recoverable("scheduler", self.scheduler)

            def on_stage_start(self, stage, epoch=None):
                if stage == sb.Stage.TRAIN:
                    self.scheduler.step()

    return Scheduled


def sequential(optimizer):
    parts = [lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.5, 0.9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


class LoggingTheRate(Job):
    def hparams(self):
        self.checkpointer.add_recoverable("noam", noam := NoamScheduler(0.01, 3))
        return {"noam": noam}

    class steps(Steps):
        def on_fit_batch_end(self, *_):
            self.hparams.noam(self.optimizer)

    def end_stage(self, brain, stage, loss, epoch):
        super().end_stage(brain, stage, loss, epoch)
        self.log[epoch, stage] = brain.hparams.noam.current_lr


class Shuffling(Sampler):
    def __init__(self):
        self.order = list(range(8))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        yield from self.order


class Counting(IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return (torch.rand(4) * self.passes for _ in range(6))


class Jitter:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = np.random.default_rng(torch.initial_seed())

    def __call__(self, rows):
        return torch.stack(rows) + self.generator.random()


def jitter_closure():
    generator, calls = random.Random(torch.initial_seed()), 0

    def collate(rows):
        nonlocal calls
        calls += 1
        return torch.stack(rows) + generator.random() / calls

    return collate


def loading(make):
    return type("Loading", (Job,), {"epochs": 3, "data": staticmethod(make)})


class Placed(IterableDataset):
    """It saves its own place."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 6:
            self.place += 1
            yield torch.full((4,), self.place / 6)
        self.place = 0


class SavedData(Job):
    def make(self):
        return Placed(), {}

    def data(self):
        data, options = self.make()
        self.checkpointer.add_recoverable(
            "data",
            data,
            custom_save_hook=lambda d, path: path.write_text(str(getattr(d, "place", 0))),
            custom_load_hook=lambda d, path, _: setattr(d, "place", int(path.read_text())),
        )
        return DataLoader(data, 2, **options), {}


class SavedRows(SavedData):
    def make(self):
        return Samples(8), {"shuffle": True}


class WithStatefulLoader(Job):
    epochs = 3

    def data(self):
        loader = StatefulDataLoader(Samples(8, is_noisy=True), 2, shuffle=True)
        self.checkpointer.add_recoverable(
            "data",
            loader,
            custom_save_hook=lambda loader, path: torch.save(loader.state_dict(), path),
            custom_load_hook=lambda loader, path, _: loader.load_state_dict(torch.load(path)),
        )
        return loader, {}


class Unfreezing(Job):
    epochs = 3

    class steps(Steps):
        def on_fit_start(self):
            self.job.model[0].requires_grad_(False)
            super().on_fit_start()

        def on_fit_batch_end(self, *_):
            if self.optimizer_step == 5:
                self.job.model[0].requires_grad_(True)
                self.job.model[1].eval()


class KeepingZeros(Job):
    class steps(Steps):
        def fit_batch(self, batch):
            outputs = self.compute_forward(batch, sb.Stage.TRAIN)
            self.compute_objectives(outputs, batch, sb.Stage.TRAIN).backward(
                inputs=list(self.job.model[2 if self.step > 1 else slice(3)].parameters())
            )
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)
            return torch.zeros(())


class ShrinkingAtTheStart(Job):
    class steps(Steps):
        def on_stage_start(self, stage, epoch=None):
            self.turn = not getattr(self, "turn", False)
            if stage == sb.Stage.TRAIN:
                self.job.model[0].weight.data *= 0.9 if self.turn else 0.5


class CollectingStatistics(Job):
    class steps(Steps):
        def on_stage_start(self, stage, epoch=None):
            self.metric = MetricStats(lambda batch: batch.mean(1))
            if stage == sb.Stage.TRAIN:
                self.train_metric = self.metric

    def augment(self, brain, batch):
        brain.metric.append(list(range(len(batch))), batch)
        return batch

    def end_stage(self, brain, stage, loss, epoch):
        if stage == sb.Stage.VALID:
            self.log[-epoch] = brain.train_metric.summarize("average")
        super().end_stage(brain, stage, loss, epoch)


def nesting(hook):
    class Nesting(Job):
        class steps(Steps):
            is_inner = False

            def on_fit_start(self):
                if not self.is_inner:
                    super().on_fit_start()

            @torch.enable_grad()
            def fit_again(self):
                self.is_inner = True
                self.fit(range(1), Samples(4), None, None, {"batch_size": 2, "shuffle": True})
                self.is_inner = False

            def on_stage_start(self, stage, epoch=None):
                if hook == "start" and stage == sb.Stage.TRAIN and not self.is_inner:
                    self.fit_again()

            def on_stage_end(self, stage, stage_loss, epoch=None):
                if not self.is_inner:
                    if hook == stage:
                        self.fit_again()
                    super().on_stage_end(stage, stage_loss, epoch)

    return Nesting


class SettingUpLazily(Job):
    def augment(self, brain, batch):
        if not hasattr(brain, "seen"):
            brain.seen, brain.started, brain.place = 0, time.time(), batch.device
        brain.seen += 1
        assert brain.started > self.born
        return batch.to(brain.place) + brain.seen

    def hparams(self):
        self.born = time.time()
        return {}


class WithOddObjects(Job):
    def hparams(self):
        settings = {"noise": {"level": 0.0}}
        layer = torch.nn.Linear(4, 4).requires_grad_(False)
        return {
            "traced": torch.jit.trace(layer, torch.ones(4)) if HAS_TORCHSCRIPT else layer,
            "gone": weakref.proxy(torch.nn.Tanh()),
            "lazy": torch.nn.LazyLinear(2),
            "settings": settings,
            "noise": settings["noise"],
        }

    def augment(self, brain, batch):
        brain.hparams.settings["noise"]["level"] += 0.1
        return batch + brain.hparams.noise["level"]


class WithPipeline(Job):
    def data(self):
        data = DynamicItemDataset({str(n): {"n": n} for n in range(8)})
        data.add_dynamic_item(lambda n: torch.rand(4) + n, "n", "row")
        data.set_output_keys(["row"])
        return data, {"batch_size": 2, "collate_fn": lambda rs: torch.stack([r["row"] for r in rs])}


KINDS = {
    "a lazy set-up with a clock": SettingUpLazily,
    "odd objects": WithOddObjects,
    "a pipeline": WithPipeline,
    "values of each kind": WithDrifting,
    "a tensor as the rate": scheduled(
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5), lambda: torch.tensor(0.01)
    ),
    "SequentialLR": scheduled(sequential, lambda: 0.01),
    "Noam's current_lr": LoggingTheRate,
    "a sampler": loading(lambda: (Samples(8), {"batch_size": 2, "sampler": Shuffling()})),
    "a stream": loading(lambda: (Counting(), {"batch_size": 2})),
    "a collate object": loading(lambda: (DataLoader(Samples(6), 2, collate_fn=Jitter()), {})),
    "a closure": loading(lambda: (DataLoader(Samples(6), 2, collate_fn=jitter_closure()), {})),
    "a stream that is a recoverable": SavedData,
    "rows that are a recoverable": SavedRows,
    "StatefulDataLoader": WithStatefulLoader,
    "unfreezing": Unfreezing,
    "gradients of zeros": KeepingZeros,
    "a hook that changes weights": ShrinkingAtTheStart,
    "statistics of training": CollectingStatistics,
    "a fit at the end of training": nesting(sb.Stage.TRAIN),
    "a fit at the end of validation": nesting(sb.Stage.VALID),
    "a fit at the start": nesting("start"),
}


@pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|set_vital|jit.trace)")
@pytest.mark.parametrize("name", KINDS)
def test_exact_after_resumes_in_a_row_with_no_warning(tmp_path, name, caplog):
    assert_exact_in_a_row(KINDS[name], tmp_path)
    assert caveats(caplog) == []


def test_exact_from_everywhere(tmp_path):
    assert_exact_from_everywhere(WithDrifting, tmp_path, every=5)


def test_a_signal_in_a_nested_fit_is_answered_when_its_hook_ends(tmp_path):
    ticks = KINDS["a fit at the end of training"](tmp_path, at=5).preempted().ticks
    assert ticks == ["TRAIN"] * 6 + ["end of TRAIN"]


def test_a_starting_value_that_the_user_has_changed_is_kept(tmp_path, caplog):
    WithDrifting(tmp_path, at=2).preempted()
    job = type("Changed", (WithDrifting,), {"start": 100})(tmp_path, at=1).preempted()
    assert (job.drifting.count, job.drifting.unsaved.item()) == (101, 3)
    (message,) = caveats(caplog)
    assert "`hparams.inner['list'][0].count`: this run starts with another value" in message


def test_what_belongs_to_one_process_is_never_restored(tmp_path, caplog):
    def own(brain):
        return [getattr(brain, name) for name in (*starts, "max_grad_norm")]

    starts = {"on_device": "cpu", "my_rank": 7, "wav_dir": "", "place": "", "started": 0, "tic": 0}

    class Setting(Job):
        def fit(self):
            vars(self.brain).update(starts)
            return super().fit()

        def augment(self, brain, batch):
            if self.at == 2:
                brain.on_device, brain.my_rank, brain.wav_dir = torch.device("meta"), 0, "data"
                brain.place, brain.started, brain.tic = Path("a"), time.time(), time.perf_counter()
                brain.max_grad_norm, brain.kept = 1.0, 1024.0
            return batch

    Setting(tmp_path, at=2).preempted()
    brain = Setting(tmp_path, at=1).preempted().brain
    assert (own(brain), brain.kept) == ([*starts.values(), 5.0], 1024.0)
    assert caveats(caplog) and all("`brain.max_grad_norm`" in text for text in caveats(caplog))


@pytest.mark.parametrize("how", ["not a recoverable", "its file removed"])
def test_a_scheduler_that_the_user_resets_stays_reset(tmp_path, how):
    path = LoggingTheRate(tmp_path, at=3).preempted().checkpointer.find_checkpoint().path
    job = LoggingTheRate(tmp_path, at=1)
    if how == "not a recoverable":
        del job.checkpointer.recoverables["noam"]
    else:
        (path / "noam.ckpt").unlink()
        job.checkpointer.allow_partial_load = True
    assert job.preempted().brain.hparams.noam.n_steps == 1


class Hoarding(Job):
    def hparams(self):
        (cache := torch.nn.Identity()).calls = 0
        return {"cache": cache, "head": torch.nn.Linear(1, 1), "ids": iter(range(99))}

    def augment(self, brain, batch):
        cache = brain.hparams.cache
        if not getattr(cache, "is_filled", False):
            cache.table, cache.rows, cache.is_filled = torch.zeros(5 * MIB), 5 * MIB, True
        cache.calls += 1
        brain.hparams.head.bias.data += 1
        return batch + cache.table[0] + 0 * next(brain.hparams.ids)


def test_the_rest_is_named_once_and_no_flag_outlives_its_cache(tmp_path, caplog):
    class Saving(Hoarding, Periodic):
        pass

    with pytest.raises(Killed):
        Saving(tmp_path, at=4, action=kill).fit()
    for path in ("hparams.cache.table", "hparams.head.bias", "hparams.ids"):
        assert "".join(caveats(caplog)).count(f"`{path}`") == 1
    assert next(tmp_path.glob("CKPT*/RESUME.pt")).stat().st_size < MIB
    caplog.clear()
    job = Saving(tmp_path, at=1).preempted()
    assert job.brain.hparams.cache.calls == 4
    assert "`hparams.cache.is_filled`" in caveats(caplog)[0]


def switch_optimizer(brain):
    brain.optimizer = torch.optim.SGD(brain.modules.parameters(), 0.1)


def hook_gradient(brain):
    brain.modules.model[0].weight.register_hook(lambda gradient: -gradient)


@pytest.mark.parametrize("set_up", [switch_optimizer, hook_gradient])
def test_a_flag_is_not_restored_without_what_it_stands_for(tmp_path, set_up):
    class SettingUp(Job):
        def augment(self, brain, batch):
            if not getattr(brain, "is_set_up", False):
                set_up(brain)
                brain.is_set_up = True
            return batch

    SettingUp(tmp_path / "save", at=2).preempted()
    resumed = SettingUp(tmp_path / "save").fit().model.state_dict()
    assert_same(resumed, SettingUp(tmp_path / "whole", PlainBrain).fit().model.state_dict())


def test_what_was_made_of_an_edited_hyperparameter_is_named(tmp_path, caplog):
    def weighted(weight):
        class Weighted(Job):
            def hparams(self):
                return {"weight": weight}

            def augment(self, brain, batch):
                return batch * vars(brain).setdefault("scale", torch.tensor(brain.hparams.weight))

        return Weighted(tmp_path, at=2)

    weighted(1.0).preempted()
    weighted(5.0).preempted()
    (message,) = caveats(caplog)
    assert "hyperparameters have changed" in message and "`brain.scale`" in message


def test_workers_that_fit_has_not_started_cost_no_checkpoint(tmp_path, caplog):
    class Wrapping(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    loading(lambda: (Wrapping(Samples(6), 2, num_workers=1), {}))(tmp_path, at=2).preempted()
    assert "not started by `fit`" in caveats(caplog)[0]


def test_many_values_share_one_budget(tmp_path, caplog):
    class Retaining(Job):
        def augment(self, brain, batch):
            vars(brain).update({f"output{n}": torch.rand(MIB) for n in range(6)})
            return batch

    Retaining(tmp_path, at=1).preempted()
    assert 12 * MIB < next(tmp_path.glob("CKPT*/RESUME.pt")).stat().st_size < 16.1 * MIB
    assert caveats(caplog)[0].count("`brain.output") == 3


def test_a_change_after_the_save_is_named(tmp_path, caplog):
    class Late(Job):
        def end_stage(self, brain, stage, loss, epoch):
            super().end_stage(brain, stage, loss, epoch)
            if stage == sb.Stage.VALID:
                brain.best = loss

    Late(tmp_path).fit()
    (message,) = caveats(caplog)
    assert "changes `brain.best` after it saves" in message


def test_a_second_stage_resumes_with_what_the_first_has_changed(tmp_path):
    def run(folder, base=None, **options):
        job = WithDrifting(folder, base, **options).fit()
        job.counter.limit += 1
        job.drifting.tally[7] = 1
        return job.fit().outcome()

    with pytest.raises(SystemExit):
        run(tmp_path / "save", at=18)
    assert_same(run(tmp_path / "save", seed=1), run(tmp_path / "whole", PlainBrain))


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((4,), float(index))


def with_batches_of(size):
    class Sized(Job):
        epochs = 1

        class steps(Steps):
            def fit_batch(self, batch):
                self.job.seen += batch[:, 0].tolist()
                return super().fit_batch(batch)

        def data(self):
            self.seen = []
            return Numbered(), {"batch_size": size, "shuffle": True}

    return Sized


@pytest.mark.parametrize("size", [2, 6])
def test_another_batch_size_goes_on_with_the_next_example(tmp_path, size):
    first = with_batches_of(4)(tmp_path, at=3).preempted()
    second = with_batches_of(size)(tmp_path, at=1).preempted()
    third = with_batches_of(size)(tmp_path).fit()
    assert sorted(first.seen + second.seen + third.seen) == list(range(24))


def test_a_batch_size_that_has_no_such_example_restarts_the_epoch(tmp_path):
    with_batches_of(4)(tmp_path, at=3).preempted()
    with pytest.warns(UserWarning, match="Epoch 1 restarts"):
        assert sorted(with_batches_of(5)(tmp_path).fit().seen) == list(range(24))
