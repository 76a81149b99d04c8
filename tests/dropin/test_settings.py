"""A changed setting is named or kept. One that training has moved is neither."""

import functools
import logging

import pytest
import torch
from speechbrain.nnet import schedulers
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from lowmem_ckpt import Checkpointer, CheckpointMismatchError
from tests.dropin.recipe import Recipe, adam, either_brain, either_saver, said
from tests.support import (
    assert_same,
    flip_bit,
    load,
    load_plainly,
    mlp,
    record_start,
    save_own,
    train,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")


def of_torch(make):
    class Hooks:
        def init_optimizers(self):
            super().init_optimizers()
            self.scheduler = make(self.optimizer)
            self.checkpointer.add_recoverable("scheduler", self.scheduler)

        def end_epoch(self, epoch):
            self.scheduler.step()

    return lambda lr: {"hooks": Hooks}


def of_speechbrain(make):
    class Hooks:
        def end_epoch(self, epoch):
            if isinstance(scheduler := self.hparams.annealing, schedulers.NewBobScheduler):
                schedulers.update_learning_rate(self.optimizer, scheduler(1.0)[1])
            else:
                scheduler(self.optimizer)

    return lambda lr: {"hooks": Hooks, "others": {"annealing": make(lr)}}


class Halving:
    def end_epoch(self, epoch):
        self.optimizer.param_groups[0]["lr"] /= 2


def warm_up_and_decay(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 1),
        lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


SCHEDULES = {
    "none": lambda lr: {},
    "step": of_torch(lambda o: lr_scheduler.StepLR(o, 1, 0.5)),
    "lambda": of_torch(lambda o: lr_scheduler.LambdaLR(o, lambda epoch: epoch / 8)),
    "sequence": of_torch(warm_up_and_decay),
    "one cycle": of_torch(lambda o: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total_steps=20)),
    "new bob": of_speechbrain(schedulers.NewBobScheduler),
    "noam": of_speechbrain(lambda lr: schedulers.NoamScheduler(lr, 10)),
    "warm-up": of_speechbrain(lambda lr: schedulers.LinearWarmupScheduler(lr, 10, 20)),
    "own code": lambda lr: {"hooks": Halving},
}
if not callable(schedulers.LinearWarmupScheduler(1, 1, 2)):  # Before SpeechBrain 1.1.
    del SCHEDULES["warm-up"]


def run(root, schedule, epochs, lr=0.01, **options):
    return Recipe(root, epochs, optimizer=adam(lr), **SCHEDULES[schedule](lr), **options).fit()


@either_brain
@either_saver
def test_changed_settings_warn_once_with_both_values(tmp_path, caplog, brain, plain):
    Recipe(tmp_path, 2, plain=plain).fit()
    changed = adam(weight_decay=0.1, betas=(0.8, 0.9))
    for epochs in (3, 4):  # The change is still dropped when the job is requeued.
        recipe = Recipe(tmp_path, epochs, brain, optimizer=changed).fit()
        recipe.evaluate(min_key="error")
        (warning,) = said(caplog)
        assert "weight_decay is 0.1 here and 0 in the checkpoint" in warning
        assert "betas is (0.8, 0.9) here and (0.9, 0.999) in the checkpoint" in warning
        assert 'keep_settings=["betas", "weight_decay"]' in warning
        assert (recipe.group["weight_decay"], recipe.group["betas"]) == (0, (0.9, 0.999))
    Recipe(tmp_path, 5, brain, optimizer=adam(betas=[0.9, 0.999])).fit()
    assert not said(caplog)


@either_saver
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_moved_rate_is_no_change(tmp_path, caplog, schedule, plain):
    run(tmp_path, schedule, 2, plain=plain)
    run(tmp_path, schedule, 3).evaluate(min_key="error")
    run(tmp_path, schedule, 4)
    assert not said(caplog)


@either_saver
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_changed_rate_is_named(tmp_path, caplog, schedule, plain):
    run(tmp_path, schedule, 2, plain=plain)
    caplog.set_level(logging.INFO)
    run(tmp_path, schedule, 3, lr=0.003)
    cannot_tell = plain and schedule in ("new bob", "noam", "warm-up", "own code")
    lines = said(caplog, logging.INFO if cannot_tell else logging.WARNING)
    (line,) = [line for line in lines if "lr is 0.003 here" in line]
    assert ("does not tell" in line) == cannot_tell
    assert cannot_tell or "and 0.01 in the checkpoint" in line
    # This one does not save its base rate, so the change takes effect after all.
    is_in_effect = schedule == "noam" and not plain
    assert ("NoamScheduler has the new rate" if is_in_effect else 'keep_settings=["lr"]') in line
    run(tmp_path, schedule, 4, lr=0.003)
    is_over = cannot_tell or schedule == "noam" or (plain and schedule == "none")
    assert len(said(caplog)) == (not is_over)


@either_brain
@either_saver
def test_kept_settings_are_used_with_the_saved_state(tmp_path, caplog, brain, plain):
    Recipe(tmp_path, 2, plain=plain).fit()
    changed = adam(0.002, weight_decay=0.1)
    recipe = Recipe(tmp_path, 3, brain, optimizer=changed, keep_settings=["weight_decay", "lr"])
    recipe.fit().evaluate(min_key="error")
    assert (recipe.group["lr"], recipe.group["weight_decay"]) == (0.002, 0.1)
    expected = Recipe(tmp_path, 3, plain=True)
    expected.brain.init_optimizers()
    expected.checkpointer.recover_if_possible(min_key="error")
    expected.group.update(lr=0.002, weight_decay=0.1)
    expected.brain.on_fit_start = expected.brain.end_epoch = lambda *_: None
    weights = torch.load(tmp_path / "CKPT+3/model.ckpt")
    Recipe(tmp_path, 4, brain, optimizer=changed).fit()  # They are the run's own now.
    assert not said(caplog)
    assert_same(expected.fit().model.state_dict(), weights)


@either_brain
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_kept_rate_holds_and_a_requeue_does_not_reset_it(tmp_path, caplog, brain, schedule):
    options = {"lr": 0.002, "brain": brain, "keep_settings": "lr"}
    for name in ("straight", "requeued"):
        run(tmp_path / name, schedule, 3, brain=brain)
    rates = run(tmp_path / "straight", schedule, 7, **options).rates
    parts = [run(tmp_path / "requeued", schedule, n, **options).rates for n in (4, 5, 7)]
    assert [rate for part in parts for rate in part] == rates
    assert not said(caplog)
    from_start = run(tmp_path / "new", schedule, 7, lr=0.002).rates[6:]
    if schedule in ("new bob", "own code"):  # These know only the current rate.
        assert rates[::2] == [0.002, 0.001, 0.0005, 0.00025]
    elif schedule in ("noam", "warm-up"):
        assert rates == [0.002, 0.002, *from_start[2:]]
    else:
        assert rates == pytest.approx(from_start)


@either_brain
@pytest.mark.parametrize("steps", [0, 1], ids=["between epochs", "inside one"])
def test_keeping_an_unchanged_rate_takes_the_annealing_back(tmp_path, brain, steps):
    first = run(tmp_path, "new bob", 4, brain=brain, run_options={"ckpt_interval_steps": steps})
    if steps:
        (tmp_path / "CKPT+4").rename(tmp_path / "lost")
    assert first.rates[-1] == 0.0025
    rates = run(tmp_path, "new bob", 6, brain=brain, keep_settings=["lr"]).rates
    # If the fourth epoch was cut off, its end anneals too.
    assert rates[-4::2] == ([0.005, 0.0025] if steps else [0.01, 0.005])


@either_saver
@pytest.mark.parametrize("second", [functools.partial(SGD, lr=0.1), adam(0.1)], ids=["SGD", "Adam"])
@pytest.mark.parametrize("keep", [(), ["lr"]])
def test_two_stages(tmp_path, caplog, second, keep, plain):
    class TwoStages:
        def switch(self):
            self.optimizer = second(self.modules.parameters())
            self.optimizers_dict = {"opt_class": self.optimizer}
            self.checkpointer.add_recoverable("optimizer", self.optimizer)

        def end_epoch(self, epoch):
            if epoch == 1:
                self.switch()

        def on_fit_start(self):
            super().on_fit_start()
            if self.recipe.counter.current:
                self.switch()
                self.checkpointer.recover_if_possible()

    Recipe(tmp_path, 2, hooks=TwoStages, plain=plain).fit()
    for epochs in (3, 4):
        assert (
            Recipe(tmp_path, epochs, hooks=TwoStages, keep_settings=keep).fit().rates == [0.1] * 2
        )
        # Plain SpeechBrain's file of one Adam looks like that of any other.
        is_in_doubt = plain and second.func is Adam and epochs == 3 and not keep
        assert len(said(caplog)) == is_in_doubt


def test_a_second_fit_is_no_stage(tmp_path, caplog):
    Recipe(tmp_path, 1).fit().fit()
    Recipe(tmp_path, 2, optimizer=adam(0.5), keep_settings=["lr"]).fit()
    assert Recipe(tmp_path, 3, keep_settings=["lr"]).fit().rates == [0.01, 0.01]


def test_a_value_that_is_set_by_hand_is_kept_too(tmp_path):
    for rate in (0.1, 0.2):
        optimizer = Adam(mlp().parameters())
        checkpointer = Checkpointer(tmp_path, {"optimizer": optimizer}, keep_settings=["lr"])
        for _ in range(2):
            if checkpointer.list_checkpoints():
                optimizer.param_groups[0]["lr"] = rate = rate / 2
                checkpointer.recover_if_possible()
                assert optimizer.param_groups[0]["lr"] == rate
            checkpointer.save_checkpoint()


def test_kept_values_outlast_a_damaged_checkpoint(tmp_path):
    Recipe(tmp_path, 2).fit()
    path = tmp_path / "CKPT+2/head.ckpt"
    for name in ("CKPT+1", "CKPT+2"):
        torch.save((head := mlp()).state_dict(), tmp_path / name / path.name)
    flip_bit(path, record_start(path, "data/0"))
    optimizer = Adam(mlp().parameters(), 0.5)
    with pytest.warns(UserWarning, match="is damaged"):
        loaded = load(tmp_path, {"keep_settings": ["lr"]}, optimizer=optimizer, head=head)
    assert (loaded.path.name, optimizer.param_groups[0]["lr"]) == ("CKPT+1", 0.5)


def groups(model, first, second):
    parameters = [
        {"params": model[0].parameters(), **first},
        {"params": model[2].parameters(), **second},
    ]
    return Adam(parameters)


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_each_group_has_its_own(tmp_path, caplog, format):
    optimizer = groups(model := mlp(), {"lr": 0.1}, {"lr": 0.2})
    checkpointer = Checkpointer(tmp_path, {"model": model, "opt": optimizer}, format=format)
    train(model, optimizer)
    optimizer.param_groups[1]["lr"] = 0.05
    checkpointer.save_checkpoint()
    swapped = groups(model, {"lr": 0.1}, {"lr": 0.2})
    swapped.param_groups.reverse()
    load(tmp_path, model=model, opt=swapped)
    assert not said(caplog)
    load(tmp_path, model=model, opt=groups(model, {"lr": 0.1}, {"lr": 0.3}))
    (warning,) = said(caplog)
    assert "lr is 0.3 here and 0.2 in the checkpoint (which training has moved to 0.05)" in warning
    assert "in group 1." in warning


def test_others_pass_over_the_note(tmp_path):
    model, optimizer = trained()
    path = (
        Checkpointer(tmp_path, {"optimizer": optimizer}).save_checkpoint().paramfiles["optimizer"]
    )
    assert type(optimizer.state_dict()) is dict
    assert_same(torch.load(path, weights_only=True), optimizer.state_dict())
    load_plainly(tmp_path, optimizer=(fresh := torch.optim.AdamW(model.parameters())))
    assert_same(fresh.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    ("note", "warns"),
    [
        ('{"moment": "loading", "groups": [{"lr": 0.5}], "kept": [], "stages": []}', False),
        ('{"moment": "added", "groups": [{"lr": 0.5}], "kept": [], "stages": [], "new": 1}', False),
        ('{"moment": "added", "groups": [7], "kept": [], "stages": []}', True),
        ("[", True),
        (None, True),
    ],
)
def test_the_note_as_it_is_stored(tmp_path, caplog, note, warns):
    model, optimizer = trained()
    path = (
        Checkpointer(tmp_path, {"optimizer": optimizer}).save_checkpoint().paramfiles["optimizer"]
    )
    state = torch.load(path)
    state.lowmem_ckpt_start = note
    torch.save(state, path)
    load(tmp_path, optimizer=torch.optim.AdamW(model.parameters(), lr=0.5))
    assert len(said(caplog)) == warns


def test_a_load_hook_of_the_users(tmp_path, caplog):
    model, optimizer = trained()
    PlainCheckpointer(tmp_path, {"optimizer": optimizer}).save_checkpoint()
    hooks = {"optimizer": lambda obj, path, *_: obj.load_state_dict(torch.load(path))}
    fresh = torch.optim.AdamW(model.parameters(), weight_decay=0.5, eps=0.1)
    load(tmp_path, {"custom_load_hooks": hooks, "keep_settings": ["eps"]}, optimizer=fresh)
    assert (fresh.param_groups[0]["eps"], fresh.param_groups[0]["weight_decay"]) == (0.1, 0.01)
    assert 'keep_settings=["eps", "weight_decay"]' in said(caplog)[0]


def test_a_kept_setting_must_fit_the_state(tmp_path):
    model, optimizer = trained()
    Checkpointer(tmp_path, {"optimizer": optimizer}).save_checkpoint()
    fresh = torch.optim.AdamW(model.parameters(), amsgrad=True)
    with pytest.raises(CheckpointMismatchError, match="max_exp_avg_sq is needed"):
        load(tmp_path, {"keep_settings": ["amsgrad"]}, optimizer=fresh)


def test_wrong_names(tmp_path, caplog):
    Recipe(tmp_path, 1, keep_settings=["weight-decay", "lr"]).fit().fit().evaluate()
    (warning,) = [line for line in said(caplog) if "keep_settings" in line]
    assert '"weight-decay", which no optimizer has' in warning
    assert 'Did you mean "weight_decay"?' in warning
    for wrong in (True, {"lr": 0.1}, [0.1], ["params"]):
        with pytest.raises(ValueError, match="keep_settings must name"):
            Checkpointer(tmp_path, keep_settings=wrong)


def test_the_advice_leaves_another_optimizers_schedule_alone(tmp_path, caplog):
    def resume(rate, **options):
        model = mlp()
        pair = {"first": Adam(model[0].parameters(), rate), "second": Adam(model[2].parameters())}
        (checkpointer := Checkpointer(tmp_path, pair, **options)).recover_if_possible()
        rates = [optimizer.param_groups[0]["lr"] for optimizer in pair.values()]
        for optimizer in pair.values():
            optimizer.param_groups[0]["lr"] /= 2
        checkpointer.save_and_keep_only()
        return rates, said(caplog)

    resume(0.1)
    _, (warning,) = resume(0.3)
    assert 'keep_settings=["first.lr"]' in warning
    assert resume(0.3, keep_settings=["first.lr"]) == ([0.3, 0.00025], [])
    rates, (warning,) = resume(0.3, keep_settings=["lr"])
    assert rates == [0.15, 0.001] and '"second" goes back to a setting that you have not' in warning
    assert 'Did you mean "first.lr"?' in resume(0.3, keep_settings=["frist.lr"])[1][0]


def test_a_scheduler_that_is_not_in_use_does_not_end_the_warning(tmp_path, caplog):
    for epochs, rate in enumerate([0.01, 0.002, 0.002], 1):
        others = {"unused": schedulers.NoamScheduler(rate, 10)}
        assert Recipe(tmp_path, epochs, optimizer=adam(rate), others=others).fit().rates[0] == 0.01
        assert ['keep_settings=["lr"]' in line for line in said(caplog)] == [True] * (epochs > 1)


def test_what_is_in_effect_anyway_causes_no_warning(tmp_path, caplog):
    Recipe(tmp_path, 1, optimizer=adam(fused=False)).fit()
    for epochs in (2, 3):
        Recipe(tmp_path, epochs, optimizer=functools.partial(AdamW, lr=0.01, weight_decay=0)).fit()
        assert not said(caplog)


def test_another_kind_of_optimizer_is_named(tmp_path, caplog):
    save_own(tmp_path, optimizer=SGD(mlp().parameters(), lr=0.1))
    load(tmp_path, optimizer=AdamW(mlp().parameters()))
    (warning,) = said(caplog)
    assert "is AdamW here, and has got the settings of another kind" in warning
