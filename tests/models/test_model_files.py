"""`load_model`: which files it reads."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from speechbrain.processing.features import InputNormalization
from torch import nn

from lowmem_ckpt import (
    Checkpointer,
    CheckpointError,
    CheckpointMismatchError,
    DamagedCheckpointError,
    UnsafeCheckpointError,
    load_model,
)
from tests.support import assert_same, mlp, save, trained

INDEX = "model.safetensors.index.json"


def assert_loads(path, source, model=None):
    model = model or mlp().to("meta")
    assert load_model(model, path) == ([], [])
    assert_same(model.state_dict(), source.state_dict())


def assert_refused(path, message, kind=CheckpointError):
    model = mlp().to("meta")
    with pytest.raises(kind, match=message):
        load_model(model, path)
    assert all(parameter.is_meta for parameter in model.parameters())


def shard(folder, source, write=save_file, index=INDEX):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, (key, tensor) in enumerate(source.state_dict().items(), 1):
        weight_map[key] = f"model-{number}-of-4.safetensors"
        write({key: tensor}, folder / weight_map[key])
    write_index(folder, weight_map, index)
    return weight_map


def write_index(folder, weight_map, name=INDEX):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "best.pt"]
)
def test_a_folder_with_one_file(tmp_path, name):
    source = mlp()
    (save_file if "safetensors" in name else torch.save)(source.state_dict(), tmp_path / name)
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    (tmp_path / f"._{name}").write_text("left by macOS")
    assert_loads(tmp_path, source)


@pytest.mark.parametrize(
    "write, index",
    [
        (save_file, INDEX),
        (save_file, "model.safetensors.index.fp16.json"),
        (torch.save, "pytorch_model.bin.index.json"),
    ],
)
def test_shards(tmp_path, write, index):
    source = mlp()
    shard(tmp_path, source, write, index)
    assert_loads(tmp_path, source)
    assert_loads(tmp_path / index, source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_an_editor_on_windows_saves_it(tmp_path, encoding):
    source = mlp()
    weight_map = shard(tmp_path / "größe", source)
    write_index(tmp_path, {key: f".\\größe\\{name}" for key, name in weight_map.items()})
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent="\t", ensure_ascii=False)
    (tmp_path / INDEX).write_text(text, encoding, newline="\r\n")
    assert_loads(tmp_path, source)


def test_a_broken_download_is_named(tmp_path):
    weight_map = shard(tmp_path, mlp())
    last = tmp_path / weight_map["2.bias"]
    last.write_bytes(last.read_bytes()[:-1])
    assert_refused(tmp_path, f"{last.name} is damaged", DamagedCheckpointError)
    last.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert_refused(tmp_path, f"{last.name} is only a Git LFS pointer")
    save_file({"other": torch.ones(1)}, last)
    assert_refused(tmp_path, f"{last.name} lacks '2.bias'")
    last.unlink()
    assert_refused(tmp_path, f"missing: {last.name}")
    (tmp_path / INDEX).write_text('{"weight_map": {')
    assert_refused(tmp_path, "not valid JSON", DamagedCheckpointError)
    for text in ("[]", "{}", '{"weight_map": {"a": 1}}'):
        (tmp_path / INDEX).write_text(text)
        assert_refused(tmp_path, "weight_map")
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, "has shards, but no")


def test_an_index_cannot_leave_its_folder(tmp_path):
    source, folder = mlp(), tmp_path / "model"
    weight_map = shard(folder, source)
    outside = (folder / weight_map["0.bias"]).rename(tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/data").write_bytes(outside.read_bytes())
    (folder / "no-cache").symlink_to(tmp_path / "blobs/data")
    names = ["../outside", "..\\outside", "a/../../outside", "C:outside", "", "a\0"]
    for name in [*names, str(outside), "link", "up/outside", "no-cache"]:
        write_index(folder, weight_map | {"0.bias": name})
        assert_refused(folder, "its folder", UnsafeCheckpointError)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/3f"])
def test_the_links_of_the_hub_cache(tmp_path, store):
    source, folder = mlp(), tmp_path / "models--a--b/snapshots/main"
    shard(folder, source)
    (tmp_path / store).mkdir(parents=True)
    for number, path in enumerate(list(folder.iterdir())):
        blob = path.rename(tmp_path / store / str(number)) if path.name != INDEX else None
        if blob:
            path.symlink_to(f"../../../{store}/{number}")
    assert_loads(folder, source)


def test_a_local_dir_with_links_into_the_hub_cache(tmp_path):
    source, folder = mlp(), tmp_path / "local"
    (tmp_path / "cache/blobs").mkdir(parents=True)
    for number, name in enumerate(shard(folder, source).values()):
        (folder / name).symlink_to((folder / name).rename(tmp_path / f"cache/blobs/{number:064x}"))
    assert_loads(folder, source)


def test_a_link_whose_blob_is_gone_is_named(tmp_path):
    (tmp_path / "model.safetensors").symlink_to("gone")
    assert_refused(tmp_path, "link is missing: .*model.safetensors", FileNotFoundError)


def test_a_folder_of_links_to_another(tmp_path):
    source = mlp()
    shard(tmp_path / "real", source)
    (tmp_path / "links").mkdir()
    for path in (tmp_path / "real").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert_loads(tmp_path / "links", source)


@pytest.mark.filterwarnings("ignore:SpeechBrain's own")
@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_the_recoverable_that_fits_is_chosen(tmp_path, format):
    source, optimizer = trained()
    recoverables = {"encoder": source, "model": mlp(5), "optimizer": optimizer}
    folder = Checkpointer(tmp_path, recoverables, format=format).save_checkpoint().path
    (folder / "counter.ckpt").write_text("3")
    assert_loads(folder, source)
    assert_loads(folder, recoverables["model"], mlp(5))
    assert_refused(tmp_path, r"holds checkpoints: CKPT\+")
    with pytest.raises(CheckpointMismatchError, match=r"model.ckpt does not fit"):
        load_model(mlp(7), folder)


def test_of_equal_recoverables_only_model_is_preferred(tmp_path):
    source = mlp()
    folder = save(tmp_path, ema=mlp(), model=source).path
    assert_loads(folder, source)
    path = (folder / "model.ckpt").rename(folder / "student.ckpt")
    assert_refused(folder, "ema.ckpt, student.ckpt in .* alike")
    with pytest.raises(CheckpointError, match=r"None of ema.ckpt, student.ckpt"):
        load_model(nn.Linear(1, 1), folder)
    # Damage must not decide between them.
    for size in (500, 0):
        path.write_bytes(path.read_bytes()[:size])
        assert_refused(folder, "student.ckpt is damaged", DamagedCheckpointError)


def test_children_that_were_saved_as_recoverables(tmp_path):
    def build():
        return nn.ModuleDict({"encoder": mlp(), "norm": nn.BatchNorm1d(3), "act": nn.ReLU()})

    source = build()
    folder = save(tmp_path, **source, optimizer=trained()[1]).path
    assert_loads(folder, source, build().to("meta"))


def test_a_childs_file_is_never_passed_over_in_silence(tmp_path):
    source = nn.ModuleDict({"encoder": mlp(), "norm": InputNormalization()})
    source.norm(torch.randn(2, 5, 3), torch.ones(2))
    folder = save(tmp_path, **source).path
    with pytest.raises(CheckpointMismatchError, match=r"norm.glob_mean is in the file"):
        load_model(source, folder)
    assert "norm.glob_mean" in load_model(source, folder, strict=False).unexpected_keys


@pytest.mark.filterwarnings("ignore:SpeechBrain's own")
@pytest.mark.parametrize("format", ["torch", "safetensors"])
@pytest.mark.parametrize("name", ["model", "adapted"])
def test_an_adapted_model_gets_its_buffers_too(tmp_path, name, format):
    base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    adapters = pytest.importorskip("speechbrain.nnet.adapters")
    source, model = (
        adapters.AdaptedModel(copy.deepcopy(base), adapters.LoRA, all_linear=True) for _ in range(2)
    )
    source(torch.randn(5, 4))
    checkpointer = Checkpointer(tmp_path, {name: source}, format=format, frozen="skip")
    assert_loads(checkpointer.save_checkpoint().path, source, model)


def test_frozen_weights_that_were_not_saved_must_be_there_already(tmp_path):
    source, model = mlp(), mlp().to("meta")
    source[0].requires_grad_(False)
    with pytest.warns():
        folder = Checkpointer(tmp_path, {"net": source}, frozen="skip").save_checkpoint().path
    assert_refused(folder, "0.weight was not saved", CheckpointMismatchError)
    model[0] = nn.Linear(4, 8)
    with pytest.raises(CheckpointMismatchError, match="was not saved"):
        load_model(model, folder, strict=False)
    model[0].load_state_dict(source[0].state_dict())
    assert_loads(folder, source, model)


def test_a_background_save_is_waited_for(tmp_path):
    source = mlp()
    checkpoint = Checkpointer(tmp_path, {"model": source}, background=True).save_checkpoint()
    assert_loads(checkpoint.path, source)


def test_paths_that_hold_no_model(tmp_path):
    assert_refused("openai/whisper-tiny", "snapshot_download", FileNotFoundError)
    assert_refused(tmp_path, "holds no weights")
    torch.save([1], tmp_path / "a.pt")
    assert_refused(tmp_path, "no state dict")
    torch.save([1], tmp_path / "b.pt")
    assert_refused(tmp_path, "a.pt, b.pt. Pass the path of one")
    with pytest.raises(TypeError, match="not a PosixPath"):
        load_model(tmp_path, mlp())
