"""Epoch, step and learning rate, and why a folder lists no checkpoint."""

import shutil
import zipfile

import numpy as np
import pytest
import speechbrain
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter, EpochCounterWithStopper

from lowmem_ckpt import Checkpointer
from lowmem_ckpt.store.checkpoint import StoredCheckpoint
from lowmem_ckpt.tools.choosing import why_none
from lowmem_ckpt.tools.position import Position, position_of
from tests.cli.commands import Run
from tests.support import ROOT, mlp, train

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain.s own averaging")

SAVERS = {
    "plain": PlainCheckpointer,
    "torch": Checkpointer,
    "safetensors": lambda *arguments: Checkpointer(*arguments, format="safetensors"),
}
USUAL = ("counter", "brain", "optimizer")


def save(folder, saver="plain", names=USUAL, counter=None, rate=0.025, meta=None, more=None):
    model = mlp()
    optimizer = torch.optim.Adam([{"params": [p]} for p in model.parameters()], lr=0.5)
    train(model, optimizer, steps=1)
    optimizer.param_groups[0]["lr"] = rate
    counter, brain = counter or EpochCounter(9), speechbrain.Brain()
    counter.current, brain.step, brain.optimizer_step = 3, 7, 120
    objects = {"model": model, **dict(zip(names, (counter, brain, optimizer), strict=True))}
    if more:
        more(objects)
    return SAVERS[saver](folder, objects).save_checkpoint(meta or {}).path


def position(path):
    return position_of(StoredCheckpoint(path))


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("names", [USUAL, ("epoch_counter", "trainer", "modelopt"), "xyz"])
def test_from_the_files_under_any_name(tmp_path, saver, names):
    assert position(save(tmp_path, saver, names)) == Position(3, 120, 0.025)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("rate", [1, 1e-7, np.float64(0.3), np.float32(0.25), torch.tensor(0.1)])
def test_kinds_of_rates(tmp_path, saver, rate):
    expected = None if torch.is_tensor(rate) else rate
    assert position(save(tmp_path, saver, rate=rate)).learning_rate == expected


@pytest.mark.parametrize("saver", SAVERS)
def test_what_only_looks_like_a_counter_or_a_rate(tmp_path, saver):
    def more(objects):
        objects["a_loader"] = objects["batch_counter"] = EpochCounter(1)
        for state in objects["c"].state.values():
            state["lr"] = 99.0

    stopper = EpochCounterWithStopper(9, 2, 1, "min")
    assert position(save(tmp_path, saver, "abc", stopper, more=more)) == Position(3, 120, 0.025)


def test_the_meta_comes_first_where_it_has_a_number(tmp_path):
    given = {"Epoch": 4, "step": 5.0, "lr": "1e-3"}
    assert position(save(tmp_path, meta=given)) == Position(4, 5, 0.001)
    odd = {"epoch": "last", "step": float("inf"), "lr": [1, 2]}
    assert position(save(tmp_path, meta=odd)) == Position(3, 120, 0.025)


@pytest.mark.parametrize(
    "folder", ["store/formats/speechbrain_0_5/CKPT+kept", "store/formats/brain_record_1/CKPT+kept"]
)
def test_what_earlier_releases_have_stored(folder):
    path = ROOT / "tests" / folder
    rate = torch.load(path / "optimizer.ckpt")["param_groups"][0]["lr"]
    epoch, step = (2, 8) if "0_5" in folder else (1, 3)
    assert position(path) == Position(epoch, step, rate)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_has_saved(tmp_path, encoding):
    path = save(tmp_path)
    for file in (path / "counter.ckpt", path / "brain.ckpt"):
        file.write_bytes(f"{file.read_text()}\n".replace("\n", "\r\n").encode(encoding))
    assert position(path) == Position(3, 120, 0.025)


def test_shards():
    path = ROOT / "tests/sharded/stored/CKPT+stored"
    state = torch.load(path / "optimizer.ckpt/shards.index")["state"]
    assert position(path).learning_rate == state["param_groups"][0]["lr"]


def test_a_file_that_was_zipped_again(tmp_path):
    file = save(tmp_path) / "optimizer.ckpt"
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in reversed(archive.namelist())}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    assert position(file.parent).learning_rate == 0.025


@pytest.mark.parametrize("saver", ["plain", "safetensors"])
def test_damage_gives_no_error_and_no_wrong_rate(tmp_path, saver):
    path = save(tmp_path, saver)
    stored, file = StoredCheckpoint(path), path / "optimizer.ckpt"
    data, found = file.read_bytes(), set()
    for at in range(0, len(data), 17):
        for spoilt in (data[:at], data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :]):
            file.write_bytes(spoilt)
            found.add(position_of(stored))
    assert found == {Position(3, 120, 0.025), Position(3, 120, None)}
    shutil.rmtree(path)
    assert position_of(stored) == Position()


def test_why_a_folder_lists_no_checkpoint(tmp_path):
    folder = tmp_path / "save"
    assert why_none(folder) is None and why_none(tmp_path) is None
    path = Run(folder, losses=[1]).saved[0].path
    assert f"one level down, in {folder}. Use" in why_none(tmp_path)
    assert f"itself a checkpoint. Use the folder that holds it, {folder}." in why_none(path)
    assert why_none(path / "model.ckpt") is None
    path = path.rename(folder / "best")
    assert why_none(folder).endswith("Rename it to CKPT+best.")
    (path / "CKPT.yaml").unlink()
    assert why_none(folder) == why_none(path)
    assert why_none(path).startswith(f"{path} has counter.ckpt but no CKPT.yaml")
    # As a Pretrainer leaves it.
    path = path.rename(tmp_path / "pretrained")
    (folder / "model.ckpt").symlink_to(path / "model.ckpt")
    assert why_none(folder) is None
