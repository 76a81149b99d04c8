"""Damage, and edits that are none."""

import errno
import json
import os
import pickle
import shutil
import warnings

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import (
    Checkpointer,
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
)
from tests.storage_calls import failing, intercepted, is_of_tensors
from tests.support import assert_same, flip_bit, mlp, record_start, snapshot, trained

both_writers = pytest.mark.parametrize("writer", [Checkpointer, PlainCheckpointer])


def run_state(epoch):
    model, optimizer = trained(seed=epoch)
    objects = {
        "loader": SaveableDataLoader(range(9)),
        "model": model,
        "scheduler": NewBobScheduler(0.1 * epoch),
        "counter": EpochCounter(99),
        "brain": sb.Brain(run_opts={"device": "cpu"}),
        "optimizer": optimizer,
    }
    objects["counter"].current = objects["brain"].step = epoch
    return objects


def summary(objects):
    return [
        snapshot(objects["model"]),
        snapshot(objects["optimizer"]),
        objects["scheduler"].hyperparam_value,
        objects["counter"].current,
        objects["brain"].step,
        list(objects["loader"]),
    ]


class TwoSaves:
    """An old checkpoint from the end of an epoch, and a new one from the middle of the next."""

    def __init__(self, folder, writer=Checkpointer):
        self.folder, old, new = folder, run_state(11), run_state(12)
        self.old = writer(folder, old).save_checkpoint({"loss": 2})
        self.old_state = summary(old)
        next(iter(new["loader"]))
        self.new = writer(folder, new).save_checkpoint({"loss": 1}, end_of_epoch=False)
        self.live = run_state(0)

    def checkpointer(self, **options):
        return Checkpointer(self.folder, self.live, **options)


def flip(folder, name):
    flip_bit(folder / name, record_start(folder / name, "data/1"))


FAULTS = {
    "flipped_model": ("model.ckpt", "CRC32", flip),
    "flipped_optimizer": ("optimizer.ckpt", "CRC32", flip),
    "cut": ("optimizer.ckpt", "cut short", lambda folder, name: os.truncate(folder / name, 900)),
    "cut_scheduler": ("scheduler.ckpt", "cut", lambda folder, name: os.truncate(folder / name, 99)),
    "cut_text": ("brain.ckpt", "cannot read", lambda folder, name: os.truncate(folder / name, 22)),
    "cut_to_nothing": ("model.ckpt", "cut", lambda folder, name: os.truncate(folder / name, 3)),
    "empty": ("counter.ckpt", "empty", lambda folder, name: os.truncate(folder / name, 0)),
    "empty_meta": ("CKPT.yaml", "empty", lambda folder, name: os.truncate(folder / name, 0)),
    "zeroed": (
        "model.ckpt",
        "starts with",
        lambda folder, name: (folder / name).write_bytes(bytes((folder / name).stat().st_size)),
    ),
}


@both_writers
@pytest.mark.parametrize("fault", FAULTS)
def test_the_next_best_is_taken_and_the_damaged_one_stays_known(tmp_path, writer, fault):
    name, cause, spoil = FAULTS[fault]
    saves = TwoSaves(tmp_path, writer)
    spoil(saves.new.path, name)
    with pytest.warns(UserWarning, match=f"{name} is damaged: .*{cause}"):
        assert saves.checkpointer().recover_if_possible(min_key="loss") == saves.old
    # The loader must not have kept its place in the damaged one's epoch.
    assert_same(summary(saves.live), saves.old_state)

    restarted = saves.checkpointer()
    assert restarted.find_checkpoints() == [saves.old]
    restarted.delete_checkpoints(num_to_keep=1)
    assert saves.old.path.exists() and saves.new.path.exists()
    with pytest.raises(DamagedCheckpointError, match=name):
        restarted.load_checkpoint(saves.new)


@both_writers
@pytest.mark.parametrize("fault", FAULTS)
def test_never_a_silent_start_from_scratch(tmp_path, writer, fault):
    name, _, spoil = FAULTS[fault]
    saves = TwoSaves(tmp_path, writer)
    for checkpoint in (saves.old, saves.new):
        spoil(checkpoint.path, name)
    for is_restart in (False, True):
        with pytest.raises(DamagedCheckpointError) as raised, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            saves.checkpointer().recover_if_possible()
        assert all(str(c.path / name) in str(raised.value) for c in (saves.old, saves.new))
        assert ("mixed" in str(raised.value)) == ("flipped" in fault and not is_restart)


def test_a_save_of_speechbrains_that_was_cut_off(tmp_path):
    saves = TwoSaves(tmp_path, PlainCheckpointer)
    saves.new.paramfiles["optimizer"].unlink()
    with pytest.raises(DamagedCheckpointError, match="cut off"):
        saves.checkpointer().load_checkpoint(saves.new)
    with pytest.warns(UserWarning, match="optimizer.ckpt is damaged: it is missing"):
        assert saves.checkpointer().recover_if_possible() == saves.old
    # For a load that does not need the file, the checkpoint is as good as any.
    assert saves.checkpointer().recover_if_possible(only="model").path == saves.new.path
    assert saves.checkpointer(allow_partial_load=True).find_checkpoint().path == saves.new.path


@pytest.mark.parametrize("why", ["removed", "new"])
def test_a_file_that_is_missing_otherwise_hides_nothing(tmp_path, why):
    saves = TwoSaves(tmp_path, Checkpointer if why == "removed" else PlainCheckpointer)
    if why == "removed":
        saves.new.paramfiles["optimizer"].unlink()
    else:
        saves.live["new"] = mlp()
    with pytest.raises(CheckpointError, match="To load without it") as raised:
        saves.checkpointer().recover_if_possible()
    assert raised.type is CheckpointError


def test_a_mismatch_or_an_io_error_does_not_fall_back(tmp_path):
    saves = TwoSaves(tmp_path)
    torch.save(mlp(9).state_dict(), saves.new.paramfiles["model"])
    with pytest.raises(CheckpointMismatchError):
        saves.checkpointer().recover_if_possible()

    with (
        failing(errno.EIO, "read", when=is_of_tensors),
        pytest.raises(OSError, match="Input/output"),
    ):
        saves.checkpointer().recover_if_possible()
    assert len(saves.checkpointer().list_checkpoints()) == 2


def test_a_fallback_that_cannot_overwrite_what_has_changed(tmp_path):
    saves = TwoSaves(tmp_path)
    saves.old.paramfiles["optimizer"].unlink()
    flip(saves.new.path, "optimizer.ckpt")
    with pytest.raises(DamagedCheckpointError, match=r"(?s)no file to overwrite.*optimizer.*mixed"):
        saves.checkpointer(allow_partial_load=True).recover_if_possible()


def test_a_mismatch_in_the_fallback_says_what_the_first_load_changed(tmp_path):
    saves = TwoSaves(tmp_path)
    torch.save(mlp(9).state_dict(), saves.old.paramfiles["model"])
    flip(saves.new.path, "model.ckpt")
    with pytest.raises(CheckpointMismatchError, match='mixed: "model"'), pytest.warns(UserWarning):
        saves.checkpointer().recover_if_possible()


def test_only_the_files_that_are_asked_for_need_be_whole(tmp_path):
    saves = TwoSaves(tmp_path)
    os.truncate(saves.new.paramfiles["optimizer"], 900)
    assert saves.checkpointer().recover_if_possible(only="model") == saves.new


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_good_copy_ends_the_damage_even_with_the_same_time(tmp_path):
    saves = TwoSaves(tmp_path / "save")
    path = saves.new.paramfiles["model"]
    backup = shutil.copy2(path, tmp_path)
    flip(saves.new.path, "model.ckpt")
    shutil.copystat(backup, path)
    assert saves.checkpointer().recover_if_possible() == saves.old
    shutil.copy2(backup, path)
    assert saves.checkpointer().recover_if_possible() == saves.new
    assert not (saves.new.path / "DAMAGED.json").exists()


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_damage_in_a_folder_that_cannot_be_written(tmp_path):
    saves = TwoSaves(tmp_path)
    flip(saves.new.path, "model.ckpt")
    before = set(saves.new.path.iterdir())

    checkpointer = saves.checkpointer()
    with failing(errno.EROFS, "write"):
        assert checkpointer.recover_if_possible() == saves.old
        assert checkpointer.list_checkpoints() == [saves.old]
    assert set(saves.new.path.iterdir()) == before


@pytest.mark.parametrize("name", ["counter.ckpt", "CKPT.yaml"])
def test_text_that_decays_without_a_write(tmp_path, name):
    saves = TwoSaves(tmp_path)
    path = saves.new.path / name
    before = path.stat()
    flip_bit(path, 2 if name == "CKPT.yaml" else 1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(UserWarning, match=f"{name} is damaged: it fails its checksum"):
        assert saves.checkpointer().recover_if_possible() == saves.old


def test_a_cut_file_of_a_users_hook(tmp_path):
    values, checkpointer = [], Checkpointer(tmp_path)
    checkpointer.add_recoverable(
        "values",
        values,
        lambda obj, path, _: obj.append(pickle.loads(path.read_bytes())),
        lambda _, path: path.write_bytes(pickle.dumps("saved")),
    )
    old, new = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    os.truncate(new.paramfiles["values"], 15)
    with pytest.warns(UserWarning, match="values.ckpt is damaged"):
        assert checkpointer.recover_if_possible() == old
    assert values == ["saved"]


def test_files_that_were_edited_on_purpose_load_and_are_logged(tmp_path, caplog):
    saves = TwoSaves(tmp_path)
    assert saves.checkpointer().recover_if_possible() == saves.new
    assert "edited" not in caplog.text
    replacement = mlp()
    torch.save(replacement.state_dict(), saves.new.paramfiles["model"])
    saves.new.paramfiles["counter"].write_text("41")
    with open(saves.new.path / "CKPT.yaml", "a") as file:
        file.write("note: after surgery\n")
    assert saves.checkpointer().recover_if_possible().meta["note"] == "after surgery"
    assert_same(saves.live["model"].state_dict(), replacement.state_dict())
    assert saves.live["counter"].current == 40
    logged = [record.args[0].name for record in caplog.records if "edited" in record.message]
    assert sorted(logged) == ["CKPT.yaml", "counter.ckpt", "model.ckpt"]


def test_a_file_of_the_same_size_from_another_checkpoint_is_logged(tmp_path, caplog):
    saves = TwoSaves(tmp_path)
    shutil.copy(saves.old.paramfiles["model"], saves.new.path)
    assert saves.checkpointer().recover_if_possible() == saves.new
    assert "model.ckpt was edited" in caplog.text


@both_writers
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("position", ["None", "1"])
def test_text_as_editors_save_it(tmp_path, writer, encoding, position):
    saves = TwoSaves(tmp_path, writer)
    saves.new.paramfiles["loader"].write_text(position)
    for path in saves.new.path.iterdir():
        if not path.read_bytes().startswith(b"PK"):
            text = path.read_text().rstrip() + "\n"
            path.write_text(text, encoding=encoding, newline="\r\n")
    assert saves.checkpointer().recover_if_possible() == saves.new
    assert (saves.live["counter"].current, saves.live["brain"].step) == (11, 12)
    assert len(list(saves.live["loader"])) == (9 if position == "None" else 8)


@pytest.mark.parametrize("fate", ["removed", "cut", "wrong_digit", "not_a_manifest"])
def test_a_checkpoint_outlives_its_manifest(tmp_path, fate):
    saves = TwoSaves(tmp_path)
    path = saves.new.path / "MANIFEST.json"
    manifest = json.loads(path.read_text())
    manifest["files"]["counter.ckpt"]["crc32"] ^= 1
    contents = {"cut": "{", "wrong_digit": json.dumps(manifest), "not_a_manifest": "[]"}
    path.write_text(contents[fate]) if fate in contents else path.unlink()
    assert saves.checkpointer().recover_if_possible() == saves.new


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    saves = TwoSaves(tmp_path)
    (saves.new.path / "MANIFEST.json").write_text('{"format_version": 99}')
    with pytest.raises(CheckpointError, match=r"format version 99.*Upgrade"):
        saves.checkpointer().recover_if_possible()


@pytest.mark.parametrize("name", [None, "latest"])
def test_hooks_get_their_files_though_the_trainer_has_moved_on(tmp_path, name):
    saved, live = run_state(5), run_state(0)
    checkpoint = Checkpointer(tmp_path, saved).save_checkpoint(name=name)
    trainer = Checkpointer(tmp_path, run_state(6))
    live["model"].register_load_state_dict_pre_hook(
        lambda *_: trainer.save_and_keep_only(name=name)
    )
    assert Checkpointer(tmp_path, live).recover_if_possible() == checkpoint
    assert_same(summary(live), summary(saved))


def test_loading_a_checkpoint_that_is_gone(tmp_path):
    saves = TwoSaves(tmp_path)
    shutil.rmtree(saves.new.path)
    with pytest.raises(CheckpointError, match="was deleted"):
        saves.checkpointer(allow_partial_load=True).load_checkpoint(saves.new)


@pytest.mark.filterwarnings("ignore:.*is damaged")
@both_writers
def test_a_run_with_the_wrong_kind_of_object_condemns_no_checkpoint(tmp_path, writer):
    saves = TwoSaves(tmp_path, writer)
    with pytest.raises(CheckpointError, match=r"loader\.ckpt"):
        Checkpointer(tmp_path, {"loader": LoopedLoader([1], 5)}).recover_if_possible()
    assert saves.checkpointer().recover_if_possible() == saves.new


def test_damage_to_a_file_that_is_not_loaded_costs_no_better_model(tmp_path):
    saves = TwoSaves(tmp_path)
    os.truncate(saves.new.paramfiles["optimizer"], 0)
    assert Checkpointer(tmp_path, {"model": mlp()}).recover_if_possible(min_key="loss") == saves.new


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_torn_checkpoint_stays_torn_when_the_older_ones_are_gone(tmp_path):
    saves = TwoSaves(tmp_path, PlainCheckpointer)
    saves.new.paramfiles["counter"].unlink()
    saves.checkpointer().save_and_keep_only({"loss": 1.5}, min_keys=["loss"])
    assert not saves.old.path.exists()
    assert saves.checkpointer().recover_if_possible(min_key="loss").meta["loss"] == 1.5
    assert saves.checkpointer().recover_if_possible(min_key="loss", only="model").meta["loss"] == 1


@pytest.mark.parametrize("fault", ["zeroed", "cut_to_nothing", "cut", "no_files"])
def test_damage_that_no_load_has_met_yet_evicts_nothing(tmp_path, fault):
    saves = TwoSaves(tmp_path, PlainCheckpointer)
    if fault == "no_files":
        for path in saves.new.paramfiles.values():
            path.unlink()
    else:
        FAULTS[fault][2](saves.new.path, FAULTS[fault][0])
    saves.checkpointer(allow_partial_load=True).delete_checkpoints()
    assert saves.old.path.exists()


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_subclass_that_insists_on_a_damaged_checkpoint(tmp_path):
    saves = TwoSaves(tmp_path)
    flip(saves.new.path, "model.ckpt")
    checkpointer = saves.checkpointer()
    checkpointer.find_checkpoint = lambda *_: saves.new
    with pytest.raises(DamagedCheckpointError):
        checkpointer.recover_if_possible()


def with_files_of_a_hook(folder, loaded):
    def save_files(_, path):
        path.mkdir()
        torch.save(torch.full((99,), 3.0), path / "weights.pt")
        (path / "raw").write_bytes(bytes(range(256)) * 30)
        path.with_suffix(".bin").write_bytes(bytes(range(256)) * 30)
        (path / "link").symlink_to(path.with_suffix(".bin"))

    checkpointer = Checkpointer(folder)
    checkpointer.add_recoverable(
        "hook", None, lambda _, path, __: loaded.append((path / "link").read_bytes()), save_files
    )
    return checkpointer


@pytest.mark.parametrize("name", ["hook.ckpt/weights.pt", "hook.ckpt/raw", "hook.bin"])
def test_further_files_of_a_hook_are_checked_too(tmp_path, name):
    checkpointer = with_files_of_a_hook(tmp_path, loaded := [])
    old, new = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    if name.endswith(".pt"):
        flip_bit(new.path / name, record_start(new.path / name, "data/0"))
    else:
        os.truncate(new.path / name, 5000)
    with pytest.warns(UserWarning, match=f"{name} is damaged"):
        assert checkpointer.recover_if_possible() == old
    assert loaded == [bytes(range(256)) * 30]
    assert with_files_of_a_hook(tmp_path, []).list_checkpoints() == [old]


def test_a_shorter_binary_file_that_is_no_cut_loads(tmp_path):
    checkpointer = with_files_of_a_hook(tmp_path, loaded := [])
    (checkpointer.save_checkpoint().path / "hook.bin").write_bytes(b"\xff" * 99)
    checkpointer.recover_if_possible()
    assert loaded == [b"\xff" * 99]


def test_a_subclass_may_fetch_checkpoints_before_it_lists_them(tmp_path):
    saves = TwoSaves(tmp_path / "remote")

    class Fetching(Checkpointer):
        def list_checkpoints(self):
            shutil.copytree(tmp_path / "remote", self.checkpoints_dir, dirs_exist_ok=True)
            return super().list_checkpoints()

    found = Fetching(tmp_path / "local", {"model": mlp()}).recover_if_possible()
    assert found.path == tmp_path / "local" / saves.new.path.name


def test_a_file_of_the_next_save_is_not_taken_for_a_cut_one(tmp_path):
    sizes = iter([1000, 800])
    hooks = {"blob": lambda _, path: path.write_bytes(bytes(next(sizes)))}
    checkpointer = Checkpointer(tmp_path, {"blob": None}, custom_save_hooks=hooks)
    saved = [checkpointer.save_checkpoint(name="last")]

    def overtake(call, perform):
        if call.path.name == "blob.ckpt" and len(saved) == 1:
            saved.append(checkpointer.save_checkpoint(name="last"))
        return perform()

    with intercepted(tmp_path, overtake):
        assert Checkpointer(tmp_path).list_checkpoints() == saved[1:]
