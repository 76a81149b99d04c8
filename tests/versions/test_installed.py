"""What has to hold beside each SpeechBrain. `test_older.py` and `make matrix` vary the version."""

import contextlib
import importlib
import os
import runpy
import sys
import warnings
import weakref

import numpy as np
import pytest
import soundfile
import speechbrain as sb
import torch
import torch.distributed as dist
from speechbrain.lobes.models.transformer.Transformer import TransformerDecoderLayer
from speechbrain.processing.features import InputNormalization
from speechbrain.utils import checkpoints as plain
from speechbrain.utils.distributed import main_process_only, run_on_main
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from lowmem_ckpt.cli.main import main
from lowmem_ckpt.dropin import versions
from tests import stand_in
from tests.brain import runs
from tests.support import assert_same, load, load_plainly, mlp, save, save_own, trained
from tests.versions.support import (
    EXPECTED,
    IS_0_5,
    RELEASE,
    RESUMING,
    legacy_recipe,
    on_two_nodes,
    only_beside_0_5,
)

pytestmark = pytest.mark.filterwarnings("error:.*`device`:FutureWarning")


# These two go first: beside a GPU, no fork can train once its parent has.
def test_only_the_first_node_publishes(tmp_path):
    def write_rank(_, path):
        with open(path, "a") as file:
            file.write(str(dist.get_rank()))

    def fail(*_):
        raise OSError("no room")

    def work(rank):
        root, model = tmp_path / "save", mlp()
        checkpointer = lowmem_ckpt.Checkpointer(root, {"model": model})
        checkpointer.add_recoverable("who", None, lambda *_: None, main_process_only(write_rank))
        assert (checkpointer.save_checkpoint() is None) == bool(rank)
        checkpointer.save_and_keep_only()
        (only,) = checkpointer.list_checkpoints()
        assert only.paramfiles["who"].read_text() == "0"

        for hook in (main_process_only(fail), lambda *_: run_on_main(fail)):
            checkpointer.custom_save_hooks["who"] = hook
            with pytest.raises((OSError, lowmem_ckpt.CheckpointError), match="no room"):
                checkpointer.save_checkpoint()
        del checkpointer.recoverables["who"]
        run_on_main(checkpointer.save_checkpoint)
        checkpointer.save_checkpoint()
        assert len(checkpointer.list_checkpoints()) == 3
        dist.barrier()
        if rank == 0 or not IS_0_5:
            checkpointer.delete_checkpoints()
        dist.barrier()
        assert len(os.listdir(root)) == 1

    on_two_nodes(tmp_path, work)


def test_two_nodes_resume_exactly(tmp_path):
    def work(rank):
        action = runs.terminate if rank else lambda: None
        runs.assert_exact_from_everywhere(runs.Job, tmp_path, action, every=4)

    on_two_nodes(tmp_path, work)


@pytest.mark.parametrize(("write", "read"), [(save, load), (save_own, load_plainly)])
def test_checkpoints_go_both_ways(tmp_path, write, read):
    def objects(seed):
        model, optimizer = trained(seed=seed)
        normalizer, counter = InputNormalization(), EpochCounter(9)
        normalizer(torch.randn(2, 5, 3), torch.ones(2))
        counter.current = seed
        return {"model": model, "optimizer": optimizer, "norm": normalizer, "counter": counter}

    saved, live = objects(1), objects(2)
    write(tmp_path, **saved)
    read(tmp_path, **live)
    for name in ("model", "optimizer"):
        assert_same(live[name].state_dict(), saved[name].state_dict())
    assert torch.equal(live["norm"].glob_mean, saved["norm"].glob_mean)
    assert live["counter"].current == 1


def test_an_optional_recoverable(tmp_path):
    save_own(tmp_path, model=mlp())
    checkpointer = lowmem_ckpt.Checkpointer(tmp_path, {"model": mlp()})
    checkpointer.add_recoverable("new", mlp(), optional_load=True)
    with pytest.warns(UserWarning, match="no new.ckpt"):
        assert checkpointer.recover_if_possible()


@pytest.mark.parametrize("kind", [plain.Checkpointer, lowmem_ckpt.Checkpointer])
def test_hooks_without_a_device_work_with_either_checkpointer(tmp_path, kind):
    @lowmem_ckpt.register_checkpoint_hooks
    class Note:
        text = ""

        @lowmem_ckpt.mark_as_saver
        def save(self, path):
            path.write_text("kept")

        @lowmem_ckpt.mark_as_transfer
        @lowmem_ckpt.mark_as_loader
        def load(self, path, end_of_epoch=False):
            self.text = f"{os.path.getsize(path)} {end_of_epoch}"

    checkpointer = kind(tmp_path, {"note": (note := Note())})
    saved = checkpointer.save_checkpoint()
    checkpointer.recover_if_possible()
    assert note.text == "4 True"
    lowmem_ckpt.Pretrainer(saved.path, {"note": note}).load_collected()
    assert note.text == "4 False"


@only_beside_0_5
@pytest.mark.parametrize("given", [{}, {"device": "cpu"}, {"device": torch.device("cpu")}])
def test_hooks_get_the_device_that_speechbrain_would_give(tmp_path, given):
    def calls(checkpointer_class, pretrainer_class):
        seen = []

        class Overriding(checkpointer_class):
            def load_checkpoint(self, checkpoint, device):
                seen.append(device)
                super().load_checkpoint(checkpoint, device)

        hooks = {"model": lambda obj, path, end_of_epoch, place: seen.append(place)}
        found = Overriding(tmp_path, {"model": mlp()}, hooks).recover_if_possible(**given)
        hooks = {"model": lambda obj, path, *, device: seen.append(device)}
        pretrainer_class(found.path, {"model": mlp()}, None, hooks).load_collected(**given)
        return seen

    save_own(tmp_path, model=mlp())
    theirs = calls(plain.Checkpointer, sb.utils.parameter_transfer.Pretrainer)
    assert calls(lowmem_ckpt.Checkpointer, lowmem_ckpt.Pretrainer) == theirs
    assert theirs == [given.get("device")] * 3


def test_a_pretrainer_collects_where_speechbrains_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = save_own(tmp_path / "save", model=(saved := mlp())).paramfiles["model"]
    pretrainer = lowmem_ckpt.Pretrainer(loadables={"model": mlp()}, paths={"model": str(path)})
    pretrainer.collect_files()
    pretrainer.load_collected()
    assert_same(pretrainer.loadables["model"].state_dict(), saved.state_dict())
    assert pretrainer.collect_in == sb.utils.parameter_transfer.Pretrainer().collect_in


def test_inference_streams_once_installed(tmp_path, caplog):
    (tmp_path / "hyperparams.yaml").write_text(
        "model: !new:torch.nn.Linear [2, 2]\n"
        "modules: {model: !ref <model>}\n"
        "pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer\n"
        "    loadables: {model: !ref <model>}\n"
    )
    torch.save(saved := torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.ckpt")
    home = importlib.import_module(f"speechbrain.{'pretrained' if IS_0_5 else 'inference'}")
    with lowmem_ckpt.install(), caplog.at_level("INFO", "lowmem_ckpt"):
        loaded = home.interfaces.Pretrained.from_hparams(
            str(tmp_path), savedir=tmp_path / "cache", run_opts={"device": "cpu"}
        )
    assert_same(loaded.mods.model.state_dict(), saved)
    assert "2 loaded" in caplog.text


@pytest.mark.parametrize("way", ["installed", "the YAML line", "migrated"])
def test_the_legacy_recipe(tmp_path, monkeypatch, capsys, way):
    if way == "the YAML line" and not IS_0_5:
        pytest.skip("its script passes `device` to SpeechBrain's own functions")
    monkeypatch.chdir(legacy_recipe(tmp_path, with_our_line=way == "the YAML line"))
    monkeypatch.setattr(sys, "argv", RESUMING)
    if way == "migrated":
        assert main(["migrate", "--write", "."]) == main(["migrate", "--check", "."]) == 0
        capsys.readouterr()
    with (
        lowmem_ckpt.install() if way == "installed" else contextlib.nullcontext(),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        brain = runpy.run_path("train.py", run_name="__main__")["brain"]
    assert capsys.readouterr().out == EXPECTED
    assert isinstance(brain.checkpointer, lowmem_ckpt.Checkpointer)
    of_device = [warning for warning in caught if "`device`" in str(warning.message)]
    assert bool(of_device) == (way == "installed" and not IS_0_5)


def test_the_commands_write_keys_that_this_version_loads(tmp_path):
    layer = torch.nn.Sequential(TransformerDecoderLayer(4, 1, 3))
    path = str(save_own(tmp_path / "save", model=layer).path)
    assert main(["export", path, str(tmp_path / "export")]) == 0
    assert main(["average", path, "--output", str(tmp_path / "mean.ckpt")]) == 0
    for file in ("export/model.ckpt", "mean.ckpt"):
        assert_same(torch.load(tmp_path / file), layer.state_dict())


def test_migrate_speaks_of_the_installed_version(tmp_path, capsys):
    script = tmp_path / "train.py"
    script.write_text(
        "import speechbrain.pretrained\n"
        "import speechbrain.utils.bleu\n"
        "checkpointer.recover_if_possible(device=device)\n"
    )
    assert main(["migrate", "--write", str(script)]) == 0
    notes = capsys.readouterr().err
    assert ("device=device" in script.read_text()) == IS_0_5 == ("`device` stays" in notes)
    assert ("speechbrain.inference" in notes) != IS_0_5
    assert ("needs SpeechBrain 1.1" in notes) == (RELEASE[:2] == (1, 0))


class Accumulating(runs.Periodic):
    run_opts = {"ckpt_interval_steps": 1, "grad_accumulation_factor": 2}  # noqa: RUF012

    def data(self):
        return runs.Samples(14, is_noisy=True), {"batch_size": 2, "shuffle": True}


class SkippingABatch(Accumulating):
    """0.5 leaves such a batch out of its accumulation, which shifts all later steps."""

    class steps(runs.Steps):
        def compute_objectives(self, predictions, batch, stage):
            loss = super().compute_objectives(predictions, batch, stage)
            return loss + (torch.inf if self.modules.training and self.step == 2 else 0)


class WithoutValidation(Accumulating):
    def valid_data(self):
        return None, {}

    def end_stage(self, brain, stage, loss, epoch):
        self.checkpointer.save_and_keep_only(importance_keys=[])


@pytest.mark.parametrize(
    ("kind", "action"), [(SkippingABatch, runs.kill), (WithoutValidation, runs.terminate)]
)
def test_an_interrupted_run_ends_as_speechbrains_whole_one(tmp_path, kind, action, caplog):
    runs.assert_exact_from_everywhere(kind, tmp_path, action, every=4)
    assert runs.caveats(caplog) == []


def test_a_preemption_waits_only_for_the_step(tmp_path):
    job = SkippingABatch(tmp_path, at=3).preempted()
    assert len(job.ticks) == (3 if IS_0_5 else 4)


def test_augmenters_go_on_with_their_next_sound(tmp_path):
    rows = ["ID,duration,wav,wav_format,wav_opts"]
    for number in range(5):
        soundfile.write(tmp_path / f"{number}.wav", np.random.rand(40 + number) - 0.5, 16000)
        rows.append(f"{number},0.003,{tmp_path}/{number}.wav,wav,")
    (sounds := tmp_path / "sounds.csv").write_text("\n".join(rows))

    class Augmenting(runs.Job):
        def hparams(self):
            return {
                "noise": versions.AddNoise(str(sounds)),
                "echo": versions.AddReverb(str(sounds)),
            }

        def augment(self, brain, batch):
            lengths = torch.ones(len(batch))
            waves = brain.hparams.noise(batch.repeat(1, 4), lengths)
            return brain.hparams.echo(waves, *[lengths] * IS_0_5)[:, :4]

    try:
        Augmenting(tmp_path / "trial", runs.PlainBrain).fit()
    except ImportError as error:
        pytest.skip(f"this SpeechBrain cannot read sound with this torchaudio: {error}")
    runs.assert_exact_in_a_row(Augmenting, tmp_path)


def test_outputs_are_freed_before_backward(tmp_path):
    class Watching(runs.Job):
        class steps(runs.Steps):
            def compute_objectives(self, predictions, batch, stage):
                loss = predictions.sum()
                if loss.requires_grad:
                    outputs = weakref.ref(predictions)
                    loss.register_hook(lambda _: self.job.log.update({outputs() is None: True}))
                return loss

    assert False not in Watching(tmp_path / "ours").fit().log
    assert False in Watching(tmp_path / "theirs", runs.PlainBrain).fit().log


def test_all_run_options_are_known():
    options = vars(sb.Brain(run_opts={"device": "cpu"}))
    assert {"max_grad_norm", "debug"} <= versions.run_options()
    assert versions.run_options() - {"overridden_args"} <= options.keys()


@only_beside_0_5
@pytest.mark.skipif(not stand_in.is_active(), reason="it needs the stand-in for CUDA")
class TestOnAGpuOf200MiB:
    def test_a_resume_that_speechbrain_has_no_room_for(self, tmp_path):
        model = torch.nn.Linear(4096, 8192, bias=False, device="cuda")  # 128 MiB
        save_own(tmp_path, model=model)
        saved = model.weight.detach().cpu()
        model.weight.data.zero_()
        with pytest.raises(torch.cuda.OutOfMemoryError):
            plain.Checkpointer(tmp_path, {"model": model}).recover_if_possible(device="cuda")
        lowmem_ckpt.Checkpointer(tmp_path, {"model": model}).recover_if_possible(device="cuda")
        assert torch.equal(model.weight.cpu(), saved)

    @pytest.mark.parametrize("kind", [plain.Checkpointer, lowmem_ckpt.Checkpointer])
    @pytest.mark.parametrize("device", [torch.device("cuda:1"), {"cuda:0": "cuda:1"}, None])
    def test_tensors_of_hooks_arrive_on_the_given_device(self, tmp_path, kind, device):
        class Average:
            def __init__(self):
                self.state = {"values": [torch.ones(2, device="cuda:0")]}

            def state_dict(self):
                return self.state

            def load_state_dict(self, state):
                self.state = state

        objects = {"norm": InputNormalization(), "average": Average()}
        objects["norm"].glob_mean = torch.ones(2, device="cuda:0")
        hooks = {"average": plain.torch_recovery}, {"average": plain.torch_save}
        (checkpointer := kind(tmp_path, objects, *hooks)).save_checkpoint()
        checkpointer.recover_if_possible(device=device)
        tensors = objects["norm"].glob_mean, objects["average"].state["values"][0]
        assert [str(tensor.device) for tensor in tensors] == ["cuda:1" if device else "cuda:0"] * 2
