"""`frozen="link"`, `frozen="skip"` and SpeechBrain's `AdaptedModel`."""

import copy
import errno
import json
import os
import shutil
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

import lowmem_ckpt
from lowmem_ckpt import Checkpointer, CheckpointMismatchError, DamagedCheckpointError
from tests.storage_calls import failing
from tests.support import (
    assert_same,
    flip_bit,
    load,
    load_plainly,
    mlp,
    record_start,
    save,
    save_state,
    snapshot,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")
formats = pytest.mark.parametrize("format", ["torch", "safetensors"])


def inodes(checkpoints, name):
    return [checkpoint.paramfiles[name].stat().st_ino for checkpoint in checkpoints]


class Linked:
    def __init__(self, folder, **options):
        self.encoder, self.head = mlp(), mlp()
        objects = {"encoder": self.encoder.requires_grad_(False), "head": self.head}
        self.checkpointer = Checkpointer(folder, objects, frozen="link", **options)

    def save(self, **options):
        self.head[0].bias.data += 1
        return self.checkpointer.save_checkpoint(**options)


@formats
def test_an_unchanged_file_is_shared_and_outlives_its_origin(tmp_path, format):
    run = Linked(tmp_path, format=format)
    saved = [run.save() for _ in range(3)]
    assert len(set(inodes(saved, "encoder"))) == 1 and len(set(inodes(saved, "head"))) == 3
    assert saved[0].paramfiles["encoder"].stat().st_mode & 0o222 == 0
    # A restart, which has only the files to go by.
    Checkpointer(tmp_path, {"encoder": run.encoder}, frozen="link", format=format).save_checkpoint()
    assert saved[0].paramfiles["encoder"].stat().st_nlink == 4
    run.checkpointer.delete_checkpoints(importance_keys=[lambda c: c == saved[2]])
    for loader in (load, load_plainly) if format == "torch" else (load,):
        loader(tmp_path, encoder=(encoder := mlp()))
        assert_same(encoder.state_dict(), run.encoder.state_dict())


def test_only_content_decides(tmp_path):
    run = Linked(tmp_path)
    first, before = run.save(), snapshot(run.encoder)
    run.encoder[2].bias.data.view(torch.int32)[-1] ^= 1
    second = run.save()
    # A new checkpoint does not inherit decay.
    flip_bit(path := second.paramfiles["encoder"], record_start(path, "data/0"))
    assert len(set(inodes([first, second, run.save()], "encoder"))) == 3
    assert_same(torch.load(first.paramfiles["encoder"]), before)


def test_named_checkpoints_are_never_linked(tmp_path):
    run = Linked(tmp_path)
    saved = [run.save(name="zero"), run.save(), run.save(name="best"), run.save()]
    assert [c.paramfiles["encoder"].stat().st_nlink for c in saved] == [1, 2, 1, 2]


def test_a_copy_where_links_do_not_work(tmp_path):
    run = Linked(tmp_path)
    with failing(errno.EPERM, "hard_link"):
        first, second = (run.save().paramfiles["encoder"] for _ in range(2))
    assert first.read_bytes() == second.read_bytes() and not first.samefile(second)


def test_large_files_of_hooks_are_linked_too(tmp_path):
    contents = {"large": bytes(5000), "counter": b"3"}
    hooks = dict.fromkeys(contents, lambda data, path: path.write_bytes(data))
    checkpointer = Checkpointer(tmp_path, contents, custom_save_hooks=hooks, frozen="link")
    saved = [checkpointer.save_checkpoint() for _ in range(2)]
    assert [saved[1].paramfiles[name].stat().st_nlink for name in contents] == [2, 1]


@pytest.mark.parametrize("made_writable", [False, True])
def test_a_link_that_was_written_to_is_damage(tmp_path, made_writable):
    run = Linked(tmp_path)
    saved = [run.save(), run.save()]
    path = saved[1].paramfiles["encoder"]
    path.chmod(0o644)
    torch.save(mlp().state_dict(), path)
    path.chmod(0o644 if made_writable else 0o444)
    for checkpoint in saved:
        with pytest.raises(DamagedCheckpointError, match="link"):
            run.checkpointer.load_checkpoint(checkpoint)


def test_a_link_is_edited_by_replacing_it(tmp_path, caplog):
    run = Linked(tmp_path)
    first, second, original, edited = run.save(), run.save(), snapshot(run.encoder), mlp()
    torch.save(edited.state_dict(), tmp_path / "new")
    os.replace(tmp_path / "new", second.paramfiles["encoder"])
    assert run.checkpointer.recover_if_possible() == second and "edited" in caplog.text
    assert_same(run.encoder.state_dict(), edited.state_dict())
    run.checkpointer.load_checkpoint(first)
    assert_same(run.encoder.state_dict(), original)


def test_a_replaced_file_stays_an_edit_when_the_next_save_equals_it(tmp_path):
    run = Linked(tmp_path)
    run.save()
    edited = run.save()
    lowmem_ckpt.torch_save(mlp(), tmp_path / "new")
    os.replace(tmp_path / "new", edited.paramfiles["encoder"])
    run.checkpointer.recover_if_possible()
    later = [run.save(), run.save()]
    run.checkpointer.load_checkpoint(edited)
    assert [c.paramfiles["encoder"].stat().st_nlink for c in (edited, *later)] == [1, 2, 2]


def base(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = {"body": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "head": nn.Linear(8, 3)}
    return nn.Sequential(OrderedDict(layers))


def tuned(seed=0):
    model = base(seed)
    model.body.requires_grad_(False)
    return model


def adapted(seed=0, rank=2):
    adapters = pytest.importorskip("speechbrain.nnet.adapters")
    return adapters.AdaptedModel(
        base(seed), adapters.LoRA, target_layers=["head"], adapter_kwargs={"rank": rank}
    )


def skipping(folder, model, **options):
    checkpointer = Checkpointer(folder, {"model": model}, frozen="skip", **options)
    checkpointer.recover_if_possible()
    return checkpointer


def step(model):
    train(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1))


@formats
@pytest.mark.parametrize("make", [tuned, adapted])
def test_skip_resumes_onto_the_same_base_and_no_other(tmp_path, make, format):
    model = make()
    checkpointer = skipping(tmp_path, model, format=format)
    step(model)
    checkpoint = checkpointer.save_checkpoint()
    frozen_bytes = next(model.parameters()).detach().numpy().tobytes()
    assert not any(frozen_bytes in path.read_bytes() for path in checkpoint.path.iterdir())
    assert json.loads((checkpoint.path / "MANIFEST.json").read_text())["format_version"] == 2
    load(tmp_path, model=(resumed := make()))
    assert_same(resumed.state_dict(), model.state_dict())

    other = make()
    next(other.parameters()).data.view(torch.int32)[0, 0] ^= 1
    before = snapshot(other)
    with pytest.raises(CheckpointMismatchError, match=r"(?s)body\.weight.*Nothing was changed"):
        load(tmp_path, model=other)
    assert_same(other.state_dict(), before)


def test_skip_stores_trainable_parameters_and_buffers(tmp_path):
    path = skipping(tmp_path, model := tuned()).save_checkpoint().paramfiles["model"]
    assert list(torch.load(path)) == [key for key in model.state_dict() if "body" not in key]


def test_a_fingerprint_ignores_layout_wrappers_and_what_is_frozen_now(tmp_path):
    model = nn.Linear(1100, 600).requires_grad_(False)
    other = copy.deepcopy(model).requires_grad_(True)
    other.weight.data = other.weight.data.t().contiguous().t()
    checkpoint = skipping(tmp_path, nn.ModuleDict({"module": model})).save_checkpoint()
    assert load(tmp_path, model=other) == checkpoint
    other.weight.data[-1, -1] += 1
    with pytest.raises(CheckpointMismatchError, match="weight has other values"):
        load(tmp_path, model=other)
    with pytest.raises(CheckpointMismatchError, match="bias was left out"):
        load(tmp_path, model=nn.Linear(1100, 600, bias=False))


@pytest.mark.parametrize("make", [tuned, adapted])
def test_frozen_parameters_that_change_are_not_lost(tmp_path, caplog, make):
    for _ in range(2):
        model = make()
        checkpointer = skipping(tmp_path, model)
        next(model.parameters()).data += 1
        checkpointer.save_checkpoint()
        load(tmp_path, model=(resumed := make()))
        assert_same(resumed.state_dict(), model.state_dict())
    assert "have changed since the run began" in caplog.text


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_layer_that_is_trained_and_then_frozen_is_not_lost(tmp_path, is_lazy):
    def make():
        return nn.Sequential(base(), nn.LazyLinear(3) if is_lazy else nn.Linear(3, 3))

    checkpointer = Checkpointer(tmp_path, {"model": (model := make())}, frozen="skip")
    # Neither call gets to see the values that the layer began with.
    checkpointer.recover_if_possible() if is_lazy else checkpointer.save_checkpoint()
    model(torch.ones(2, 4))
    step(model)
    model[1].requires_grad_(False)
    checkpointer.save_and_keep_only()
    load(tmp_path, model=(resumed := make()))
    assert_same(resumed.state_dict(), model.state_dict())


def test_the_buffers_of_an_adapted_model_are_transferred_and_missed(tmp_path, caplog):
    checkpointer = skipping(tmp_path / "save", model := adapted())
    step(model)
    path = checkpointer.save_checkpoint().paramfiles["model"]
    other = adapted()
    pretrainer = lowmem_ckpt.Pretrainer(tmp_path / "links", {"a": other}, {"a": str(path)})
    pretrainer.collect_files()
    pretrainer.load_collected()
    assert_same(other.state_dict(), model.state_dict())
    assert "WARNING" not in caplog.text
    path.with_suffix(".rest").unlink()
    with pytest.raises(lowmem_ckpt.CheckpointError, match=r"model\.rest is missing"):
        checkpointer.recover_if_possible()


def test_an_average_of_skipped_checkpoints_loads_strictly(tmp_path):
    model = tuned()
    checkpointers = [
        skipping(tmp_path / "a", model),
        Checkpointer(tmp_path / "b", {"model": model}),
    ]
    for _ in range(3):
        step(model)
        for checkpointer in checkpointers:
            checkpointer.save_checkpoint()
    short, whole = (
        lowmem_ckpt.average_checkpoints(c.find_checkpoints(), "model") for c in checkpointers
    )
    assert short["body.weight"].data_ptr() == model.body.weight.data_ptr()
    model.load_state_dict(short, strict=True)
    assert_same(
        model.state_dict(),
        {**whole, "body.weight": base().body.weight, "body.bias": base().body.bias},
    )
    other = skipping(tmp_path / "c", tuned(seed=1)).save_checkpoint()
    with pytest.raises(CheckpointMismatchError):
        lowmem_ckpt.average_checkpoints([*checkpointers[0].find_checkpoints(), other], "model")


@pytest.mark.parametrize("frozen", ["copy", "skip"])
def test_an_adapted_model_goes_both_ways_with_speechbrain(tmp_path, frozen):
    step(model := adapted())
    ours = Checkpointer(tmp_path / "a", {"model": model}, frozen=frozen).save_checkpoint()
    theirs = save(tmp_path / "b", model=model)
    assert_same(*(torch.load(checkpoint.paramfiles["model"]) for checkpoint in (ours, theirs)))
    load_plainly(tmp_path / "a", model=(expected := adapted()))
    load(tmp_path / "b", model=(loaded := adapted()))
    assert_same(loaded.state_dict(), expected.state_dict())
    lowmem_ckpt.Pretrainer(theirs.path, {"model": (transferred := adapted())}).load_collected()
    assert_same(transferred.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "content",
    [
        lambda trainable: {},
        lambda trainable: base().state_dict(),
        lambda trainable: adapted().state_dict(),
        lambda trainable: dict(list(trainable.items())[1:]),
        lambda trainable: {key: torch.ones(1, 1) for key in trainable},
    ],
)
def test_an_adapted_model_takes_only_its_trainable_keys(tmp_path, content):
    model = adapted()
    trainable = {key: p.detach() + 1 for key, p in model.named_parameters() if p.requires_grad}
    save_state(tmp_path, content(trainable))
    before = snapshot(model)
    with pytest.raises(CheckpointMismatchError):
        load(tmp_path, model=model)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("option", [{"frozen": "skip"}, {"format": "safetensors"}])
def test_a_load_hook_of_the_users_gets_an_ordinary_file(tmp_path, option):
    hooks = {"model": lambda model, path, _: model.load_state_dict(torch.load(path))}
    Checkpointer(tmp_path, {"model": tuned()}, hooks, **option).save_checkpoint()
    Checkpointer(tmp_path, {"model": (other := tuned(seed=1))}, hooks).recover_if_possible()
    assert_same(other.state_dict(), tuned().state_dict())


def test_a_transfer_onto_other_base_weights_warns(tmp_path, caplog):
    path = skipping(tmp_path / "save", tuned()).save_checkpoint().paramfiles["model"]
    path = shutil.copy(path, tmp_path / "alone.ckpt")
    lowmem_ckpt.torch_parameter_transfer(tuned(), path)
    assert "WARNING" not in caplog.text
    lowmem_ckpt.torch_parameter_transfer(tuned(seed=1), path)
    assert "other base weights" in caplog.text


@pytest.mark.parametrize("option", [{"frozen": "skip"}, {"format": "safetensors"}])
def test_options_that_speechbrain_cannot_read_warn_unless_installed(tmp_path, option):
    with pytest.warns(UserWarning, match="averaging and inference"):
        Checkpointer(tmp_path, **option)
    with lowmem_ckpt.install(), warnings.catch_warnings():
        warnings.simplefilter("error")
        Checkpointer(tmp_path, **option)


@pytest.mark.parametrize(
    "option", [{"frozen": "Link"}, {"frozen": True}, {"format": "pt"}, {"background": "no"}]
)
def test_bad_options(tmp_path, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        Checkpointer(tmp_path, **option)
