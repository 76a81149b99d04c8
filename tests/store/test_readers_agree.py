"""Every reader comes to the same answer about what a checkpoint holds, and whether it is sound."""

import contextlib
import copy
import errno
import json
import os
import shutil
import warnings

import numpy as np
import pytest
import torch
from speechbrain.utils import checkpoints

import lowmem_ckpt
from lowmem_ckpt import Checkpointer, CheckpointError
from tests.cli.commands import Run, call, contents, flip_weight, last_weight
from tests.storage_calls import failing
from tests.support import PlainCheckpointer, assert_same, mlp, snapshot
from tests.torch_versions import needs_renaming

READERS = {}


def reader(function):
    """Each fills a model from the "model" of a checkpoint, or raises a `CheckpointError`."""
    READERS[function.__name__] = function
    return function


def command(*arguments):
    try:
        return call(*arguments)
    except AssertionError as failure:
        raise CheckpointError(str(failure)) from None


def fill_from(path, model):
    model.load_state_dict(torch.load(path), strict=False)


@reader
def resume(saved, model):
    Checkpointer(saved.path.parent, {"model": model}).load_checkpoint(saved)


@reader
def transfer(saved, model):
    lowmem_ckpt.torch_parameter_transfer(model, saved.paramfiles["model"])


@reader
def pretrainer(saved, model):
    paths = {"model": str(saved.paramfiles["model"])}
    pretrainer = lowmem_ckpt.Pretrainer(saved.path.parent / "collected", {"model": model}, paths)
    pretrainer.collect_files()
    pretrainer.load_collected()


@reader
def averaging(saved, model):
    model.load_state_dict(lowmem_ckpt.average_checkpoints([saved, saved], "model"), strict=False)


@reader
def load_model_from_file(saved, model):
    lowmem_ckpt.load_model(model, saved.paramfiles["model"])


@reader
def load_model_from_folder(saved, model):
    lowmem_ckpt.load_model(model, saved.path)


@reader
def average_command(saved, model):
    output = saved.path.parent / "averaged"
    command("average", saved.path, "--only", "model", "-o", output)
    lowmem_ckpt.load_model(model, output / "CKPT+average")


@reader
def export(saved, model):
    command("export", saved.path, saved.path.parent / "exported")
    fill_from(saved.path.parent / "exported/model.ckpt", model)


@reader
def verify(saved, model):
    command("verify", saved.path)
    lowmem_ckpt.torch_parameter_transfer(model, saved.paramfiles["model"])


each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def scrambled(model):
    """A copy with other values in all but its frozen parameters."""
    other = copy.deepcopy(model)
    for tensor in (*other.buffers(), *(p for p in other.parameters() if p.requires_grad)):
        tensor.data.add_(1)
    return other


def starred(folder, *options, status=0):
    rows = call("list", folder, "--json", *options, status=status).json
    return [row["path"] for row in rows if row["resume"]]


@each_reader
@pytest.mark.parametrize("kind", ["plain", "torch", "safetensors", "adapted"])
def test_a_sound_checkpoint(tmp_path, read, kind):
    run = Run(tmp_path, kind, [0.1])
    read(run.saved[0], model := scrambled(run.model))
    assert_same(snapshot(model), run.states[0])


@each_reader
def test_buffers_that_have_gone_are_never_dropped_silently(tmp_path, read, caplog):
    run = Run(tmp_path, "adapted", [0.1])
    (run.saved[0].path / "model.rest").unlink()
    if read in (transfer, pretrainer):  # The documented way to load the adapters alone.
        read(run.saved[0], scrambled(run.model))
        assert "model.rest is missing" in caplog.text
    else:
        with pytest.raises(CheckpointError, match=r"model\.rest is missing"):
            read(run.saved[0], scrambled(run.model))


@each_reader
def test_a_link_that_was_written_to(tmp_path, read):
    model = mlp()
    checkpointer = Checkpointer(tmp_path, {"model": model}, frozen="link")
    saved = [checkpointer.save_checkpoint() for _ in range(2)][-1]
    saved.paramfiles["model"].chmod(0o644)
    torch.save(scrambled(model).state_dict(), saved.paramfiles["model"])
    with pytest.raises(CheckpointError, match="a link that checkpoints share"):
        read(saved, model)


@each_reader
def test_a_newer_format(tmp_path, read):
    run = Run(tmp_path, losses=[0.1])
    manifest = run.saved[0].path / "MANIFEST.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(CheckpointError, match="format version 99"):
        read(run.saved[0], run.model)


@each_reader
def test_a_file_that_was_edited(tmp_path, read, caplog):
    run = Run(tmp_path, losses=[0.1])
    edited = scrambled(run.model).state_dict()
    torch.save(edited, run.file(0))
    read(run.saved[0], run.model)
    assert_same(snapshot(run.model), edited)
    assert caplog.text.count("model.ckpt was edited or replaced") in (1, 2)


@each_reader
def test_a_hooks_zip_beside_the_model_is_no_damage(tmp_path, read):
    def save_statistics(_, path):
        with open(path, "wb") as file:
            np.savez(file, mean=np.ones(3))

    model = mlp()
    saved = Checkpointer(
        tmp_path, {"model": model, "stats": None}, custom_save_hooks={"stats": save_statistics}
    ).save_checkpoint()
    read(saved, other := scrambled(model))
    assert_same(snapshot(other), snapshot(model))
    lowmem_ckpt.load_model(wrapped := torch.nn.ModuleDict({"model": scrambled(model)}), saved.path)
    assert_same(snapshot(wrapped["model"]), snapshot(model))
    assert starred(tmp_path) == [str(saved.path)]


@each_reader
@pytest.mark.parametrize("kind", ["plain", "torch", "safetensors"])
def test_damage_that_one_reader_finds_is_known_to_all(tmp_path, read, kind):
    run = Run(tmp_path, kind, [0.1, 0.2])
    flip_weight(run.file(1), last_weight(run.states[1]))
    assert starred(tmp_path) == [str(run.saved[1].path)]
    with pytest.raises(CheckpointError, match=r"model\.ckpt is damaged"):
        read(run.saved[1], run.model)
    assert starred(tmp_path, status=1) == [str(run.saved[0].path)]
    assert run.checkpointer.list_checkpoints() == run.saved[:1]


def test_a_reader_that_is_given_the_wrong_file_condemns_nothing(tmp_path):
    run = Run(tmp_path, losses=[0.1])
    mine = shutil.copy(run.file(0), run.saved[0].path / "mine.ckpt")
    flip_weight(mine, last_weight(run.states[0]))
    for path in (run.file(0, "counter"), mine):
        for read in (lowmem_ckpt.load_model, lowmem_ckpt.torch_parameter_transfer):
            with pytest.raises(CheckpointError):
                read(run.model, path)
    assert starred(tmp_path) == [str(run.saved[0].path)]


HOOK_FILES = {
    "an old pickle": lambda path: torch.save({"a": torch.ones(1)}, path, pickle_protocol=1),
    "zeros": lambda path: np.zeros(100).tofile(path),
}


@pytest.mark.parametrize("write", HOOK_FILES.values(), ids=HOOK_FILES)
@pytest.mark.parametrize("kind", [Checkpointer, PlainCheckpointer])
def test_a_hooks_file_that_we_cannot_parse_is_not_condemned(tmp_path, write, kind):
    recoverables, hooks = {"encoder": mlp(), "extra": None}, {"extra": lambda _, path: write(path)}
    saved = kind(tmp_path / "save", recoverables, custom_save_hooks=hooks).save_checkpoint()
    before = contents(saved.path)
    for arguments in (["show", saved.path], ["export", saved.path, tmp_path / "exported"]):
        with contextlib.suppress(CheckpointError):
            command(*arguments)
    assert contents(saved.path) == before
    if write is HOOK_FILES["zeros"]:
        lowmem_ckpt.load_model(model := mlp(), saved.path)
        assert_same(snapshot(model), snapshot(recoverables["encoder"]))


def test_a_transfer_hook_notes_a_bad_checksum_and_needs_no_rest(tmp_path):
    run, calls = Run(tmp_path / "save", "adapted", [0.1]), []
    (run.saved[0].path / "model.rest").unlink()
    hooks, paths = {"model": lambda *args: calls.append(args)}, {"model": str(run.file(0))}
    pretrainer = lowmem_ckpt.Pretrainer(tmp_path / "collected", {"model": run.model}, paths, hooks)
    pretrainer.collect_files()
    pretrainer.load_collected()
    flip_weight(run.file(0), last_weight(run.states[0]))
    with pytest.raises(CheckpointError, match="is damaged"):
        pretrainer.load_collected()
    assert len(calls) == 1 and starred(run.folder, status=1) == []


@pytest.mark.parametrize("read", [transfer, pretrainer, averaging, load_model_from_folder, export])
def test_weights_need_neither_the_meta_nor_another_programs_manifest(tmp_path, read):
    run = Run(tmp_path, "adapted", [0.1])
    (tmp_path / "collected").mkdir()
    (tmp_path / "collected/MANIFEST.json").write_text('{"format_version": 7}')
    with failing(errno.EACCES, "open", when=lambda call: call.path.name == "CKPT.yaml"):
        read(run.saved[0], model := scrambled(run.model))
    assert_same(snapshot(model), run.states[0])


def two_in_a_row_are_torn(run):
    for number in (2, 3):
        run.file(number, "optimizer").unlink()
    return "optimizer"


def an_unusual_file_is_empty(run):
    for checkpoint in run.saved:
        checkpoint.paramfiles["counter"].rename(checkpoint.path / "epochs.ckpt")
    run.checkpointer.recoverables["epochs"] = run.checkpointer.recoverables.pop("counter")
    (run.saved[3].path / "epochs.ckpt").write_bytes(b"")
    return "epochs"


@pytest.mark.parametrize("fault", [two_in_a_row_are_torn, an_unusual_file_is_empty])
def test_list_names_what_a_resume_takes_where_only_the_recipe_can_tell(tmp_path, fault):
    run = Run(tmp_path, "plain")
    needed = fault(run)
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="is damaged"):
        taken = run.checkpointer.recover_if_possible()
    assert call("list", tmp_path).out.splitlines()[-2:] == [
        f"* A resume would take {run.checkpointer.recover_if_possible(only='model').path.name}.",
        f"A load that needs {needed} would take {taken.path.name}.",
    ]
    # For another recipe, nothing is wrong with them.
    assert contents(tmp_path) == before


def test_list_says_what_a_load_of_fewer_recoverables_takes(tmp_path):
    run = Run(tmp_path)
    os.truncate(run.file(3, "optimizer"), 900)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = [run.checkpointer.recover_if_possible(only=o).path.name for o in (None, "model")]
    assert call("list", tmp_path, status=1).out.splitlines()[-2:] == [
        f"* A resume would take {names[0]}.",
        f"A load without optimizer would take {names[1]}.",
    ]


def test_list_tells_the_best_from_the_one_that_training_resumes_from(tmp_path):
    run = Run(tmp_path)
    best, latest = (run.checkpointer.recover_if_possible(min_key=k) for k in ("loss", None))
    assert call("list", tmp_path, "--min-key", "loss").out.splitlines()[-2:] == [
        f"* {best.path.name} is the best by loss.",
        f"A resume would take {latest.path.name}.",
    ]


@each_reader
@needs_renaming
def test_keys_as_speechbrain_once_spelt_them(tmp_path, read):
    def build(names):
        return torch.nn.Sequential(torch.nn.ModuleDict({name[1:]: mlp() for name in names}))

    old, new = build(checkpoints.KEYS_MAPPING), build(checkpoints.KEYS_MAPPING.values())
    read(Checkpointer(tmp_path, {"model": old}).save_checkpoint(), new)
    assert_same(list(new.parameters()), list(old.parameters()))


@pytest.mark.parametrize("wrapped", [(True, False), (False, True)], ids=str)
@pytest.mark.parametrize("how", ["function", "own loader", "command"])
def test_keys_under_a_wrapper_average_with_bare_ones(tmp_path, wrapped, how):
    models = [mlp(), mlp()]
    saved = [
        Checkpointer(
            tmp_path, {"model": torch.nn.ModuleDict({"module": model}) if is_wrapped else model}
        ).save_checkpoint()
        for model, is_wrapped in zip(models, wrapped, strict=True)
    ]
    if how == "command":
        call("average", *(c.path for c in saved), "-o", tmp_path / "mean.pt")
        mean = torch.load(tmp_path / "mean.pt")
    else:
        loader = torch.load if how == "function" else lambda path: torch.load(path)
        mean = lowmem_ckpt.average_checkpoints(saved, "model", loader)
    first, second = (model.state_dict() for model in models)
    prefix = "module." if wrapped[0] else ""
    torch.testing.assert_close(mean, {prefix + k: (first[k] + second[k]) / 2 for k in first})


@pytest.mark.parametrize("remover", ["prune", "save_and_keep_only"])
def test_an_average_stays_and_displaces_none(tmp_path, remover):
    run = Run(tmp_path)
    call("average", tmp_path, "--latest", 2, "-o", tmp_path)
    if remover == "prune":
        run.save({})
        call("prune", tmp_path, "--latest", 3, "--apply")
    else:
        run.checkpointer.save_and_keep_only(num_to_keep=3)
    assert (tmp_path / "CKPT+average").exists() and run.left()[:2] == [2, 3]
    assert len(run.checkpointer.list_checkpoints()) == 4
    run.checkpointer.delete_checkpoints(num_to_keep=0)
    assert not os.listdir(tmp_path)
