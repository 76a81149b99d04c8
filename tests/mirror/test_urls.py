"""Readers that are given a URL, of a mirror or of files that were copied into a bucket."""

import json
import random
import shutil
import threading
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from speechbrain.utils.epoch_loop import EpochCounter

from lowmem_ckpt import (
    CheckpointError,
    DamagedCheckpointError,
    Pretrainer,
    load_model,
    torch_recovery,
    torch_save,
)
from lowmem_ckpt.storage import ranges
from lowmem_ckpt.storage.interface import Status
from tests.cli.commands import Run, call, contents, fails
from tests.crashes.training import Training
from tests.mirror.support import DENIED, is_part, large
from tests.support import MIB, ROOT, PlainCheckpointer, assert_same, load_plainly, mlp


def put_there(bucket, folder, layout):
    if layout == "files":
        bucket.copy_in(folder, "run")
    else:
        checkpointer = bucket.kind(folder, {})
        checkpointer.recover_if_possible()
        checkpointer.wait()


@pytest.fixture(params=["mirror", "files"])
def layout(request):
    return request.param


@pytest.mark.parametrize("format", ["torch", "safetensors"])
@pytest.mark.filterwarnings("ignore:SpeechBrain's own")
def test_load_model_takes_few_requests_and_no_spare_bytes(bucket, tmp_path, layout, format):
    model, loaded = large(), large(1)
    saved = bucket.kind(tmp_path, {"model": model}, format=format, mirror=None).save_checkpoint()
    put_there(bucket, tmp_path, layout)
    size, threads = saved.paramfiles["model"].stat().st_size, set(threading.enumerate())
    shutil.rmtree(saved.path)
    with bucket.counting() as requests:
        load_model(loaded, f"{bucket.url}/{saved.path.name}", storage_options=bucket.options)
    assert_same(loaded.state_dict(), model.state_dict())
    assert len(requests) <= size / (8 * MIB) + 12
    assert sum(request.received for request in requests) <= 1.02 * size
    assert not [t for t in set(threading.enumerate()) - threads if "lowmem" in t.name]


def test_a_hub_folder_with_shards(bucket, tmp_path):
    state = mlp().state_dict()
    for number, (key, tensor) in enumerate(state.items()):
        bucket.put(f"hub/{number}.safetensors", safetensors.torch.save({key: tensor}))
    index = {"weight_map": {key: f"{number}.safetensors" for number, key in enumerate(state)}}
    bucket.put("hub/model.safetensors.index.json", json.dumps(index).encode())
    load_model(loaded := mlp().to("meta"), f"s3://{bucket.name}/hub/")
    assert_same(loaded.state_dict(), state)
    with pytest.raises(FileNotFoundError, match=f"s3://{bucket.name}/hob"):
        load_model(loaded, f"s3://{bucket.name}/hob")
    with pytest.raises(CheckpointError, match="local path is needed"):
        torch_save(loaded, f"s3://{bucket.name}/model.ckpt")


@pytest.mark.parametrize("by", ["paths", "default_source", "another rank"])
def test_pretrainer(bucket, tmp_path, layout, by):
    run = Run(tmp_path / "save", losses=[1])
    put_there(bucket, run.folder, layout)
    url = f"{bucket.url}/{run.saved[0].path.name}"
    model = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(3))
    loadables = {"model": model, "counter": (counter := EpochCounter(9))}
    paths = {} if by == "default_source" else {name: f"{url}/{name}.ckpt" for name in loadables}
    pretrainer = Pretrainer(
        tmp_path / "collected", loadables, paths, storage_options=bucket.options
    )
    if by != "another rank":
        pretrainer.collect_files(default_source=url)
    pretrainer.load_collected()
    assert_same(model.state_dict(), run.states[0])
    assert counter.current == 1 and not list(tmp_path.glob("collected/*"))
    torch_recovery(
        counter_model := type(model)(mlp(), torch.nn.BatchNorm1d(3)), f"{url}/model.ckpt", True
    )
    assert_same(counter_model.state_dict(), run.states[0])


@pytest.mark.parametrize(
    ("layout", "kind"), [("mirror", "adapted"), ("mirror", "plain"), ("files", "torch")]
)
def test_commands_give_what_they_give_for_the_folder(bucket, tmp_path, layout, kind):
    run = Run(tmp_path / "save", kind, losses=[0.5, 0.1, 0.3])
    put_there(bucket, run.folder, layout)
    name, results = run.saved[1].path.name, []
    for root in (run.folder, bucket.url):
        out = tmp_path / "out"
        texts = [
            call(*arguments, "--json").out.replace(str(root), "ROOT")
            for arguments in [
                ("list", root, "--min-key", "loss"),
                ("show", f"{root}/{name}"),
                ("verify", root),
                ("average", root, "--best", 2, "--min-key", "loss", "-o", out / "mean.ckpt"),
                ("export", f"{root}/{name}/", out / "model.safetensors"),
                ("export", f"{root}/{name}", out / "whole", "--whole"),
                ("prune", root, "--latest", 2, "--strip", "optimizer", "--apply"),
                ("list", root),
                ("verify", root),
            ]
        ]
        files = contents(out)
        mean = torch.load(out / "mean.ckpt")
        del files[Path("mean.ckpt")]
        results.append((texts, files, mean))
        shutil.rmtree(out)
    assert_same(*results)
    if layout == "mirror":
        bucket.assert_tidy()


def test_a_sharded_checkpoint(bucket, tmp_path, layout):
    folder = shutil.copytree(ROOT / "tests/sharded/stored", tmp_path / "save")
    put_there(bucket, folder, layout)
    for number, root in enumerate((folder, bucket.url)):
        call("verify", root)
        call("export", f"{root}/CKPT+stored", tmp_path / f"{number}.safetensors")
    assert (tmp_path / "0.safetensors").read_bytes() == (tmp_path / "1.safetensors").read_bytes()


def test_plain_speechbrain_loads_a_whole_export(bucket, tmp_path):
    bucket.fill(tmp_path / "old", [4], "best")
    arguments = "export", f"{bucket.url}/CKPT+best", tmp_path / "new", "--whole"
    call(*arguments)
    assert Training(tmp_path / "new", kind=PlainCheckpointer).resume() == 4
    assert "--force" in fails(*arguments)
    assert "no option" in fails(*arguments, "--dtype", "half")
    assert "holds checkpoints" in fails("export", bucket.url, tmp_path / "new", "--whole")
    assert "local path" in fails("export", arguments[1], f"{bucket.url}/out")
    call(*arguments, "--force")
    load_plainly(tmp_path / "new", model=torch.nn.Linear(3, 2))


@pytest.mark.parametrize("file", ["model.ckpt", "counter.ckpt"])
def test_verify_finds_damage_and_prune_removes_it(bucket, tmp_path, file):
    bucket.fill(tmp_path, [11, 22])
    key = bucket.part(1, file)
    weights = torch.full((6,), 22.0).numpy().tobytes()
    bucket.flip_bit(key, max(0, bucket.get(key).find(weights)))
    with bucket.answering(DENIED, lambda request: request.method != "GET"):
        assert f"{file} is damaged" in call("verify", bucket.url, status=1).out
    call("list", bucket.url)
    call("verify", bucket.url, status=1)
    with bucket.counting() as requests:
        rows = call("list", bucket.url, "--json", status=1).json
    assert [row["resume"] for row in rows] == [True, False] and file in rows[1]["damage"]
    assert not any(map(is_part, requests))
    if file == "model.ckpt":
        with pytest.raises(DamagedCheckpointError, match=f"{bucket.url}/.*/model.ckpt is dam"):
            load_model(torch.nn.Linear(3, 2), rows[1]["path"])
    call("prune", bucket.url, "--damaged", "--apply")
    assert bucket.steps() == [11]
    bucket.assert_tidy()


def test_errors_of_commands_are_one_line(bucket):
    assert f"{bucket.url} does not exist" in fails("list", bucket.url)
    assert "NoSuchBucket" in fails("list", "s3://mistyped/run", status=1)
    assert "name of a bucket" in fails("list", "s3://")
    with bucket.answering(DENIED):
        assert "SignatureDoesNotMatch" in fails("verify", bucket.url, status=1)


@pytest.mark.parametrize("change", ["a later version", "a path that leads out"])
def test_records_that_must_not_be_followed(bucket, tmp_path, change):
    bucket.fill(tmp_path / "old", [1])
    (key,) = bucket.records()
    record = json.loads(bucket.get(key))
    if change == "a later version":
        record["format_version"] = 2
    else:
        files = record["checkpoint"]["files"]
        files["../../out"] = files["notes.ckpt"]
        record["crc32"] = zlib.crc32(json.dumps(record["checkpoint"]).encode())
    bucket.put(key, json.dumps(record).encode())
    with pytest.raises(CheckpointError, match="Upgrade" if "version" in change else "record"):
        bucket.training(tmp_path / "new").resume()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "old"]


@pytest.mark.parametrize("room", [0, 1, 3])
def test_reads_in_any_order_give_the_files_bytes(monkeypatch, room):
    for name, value in {"PART": 64, "_END": 16, "_GAP": 8}.items():
        monkeypatch.setattr(ranges, name, value)
    rng, slots = random.Random(room), threading.Semaphore(room)
    for _ in range(40):
        data = rng.randbytes(rng.choice([0, 5, 64, 70, 700]))
        # The object may be shorter than was said.
        there = data[: len(data) - rng.choice([0, 0, 3])]

        def fetch(start, end, there=there):
            assert start < end and start // 64 == (end - 1) // 64
            part = memoryview(there)[start:end]
            return (part[at : at + 7] for at in range(0, len(part), 7))

        with ranges.RemoteSource("file", Status("file", len(data)), fetch, slots) as source:
            end = 0
            for _ in range(30):
                offset = rng.choice([end, end, end + 5, rng.randrange(len(data) + 2)])
                views = [memoryview(bytearray(rng.choice([0, 3, 30, 100]))) for _ in range(2)]
                end = offset + sum(map(len, views))
                count = source.read_into(views, offset, end - offset)
                assert b"".join(views)[:count] == there[offset:end]
        assert [slots.acquire(blocking=False) for _ in range(room + 1)] == [True] * room + [False]
        slots = threading.Semaphore(room)
