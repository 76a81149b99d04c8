import json
import os
import random
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from lowmem_ckpt.tools import verify
from tests.cli.commands import KINDS, Run, call, contents, cut, fails, flip_weight, last_weight
from tests.support import ROOT, flip_bit, record_start


def findings(path, *options, status=1):
    reports = call("verify", path, "--json", *options, status=status).json
    return {f["path"]: f["status"] for report in reports for f in report["files"] if f["cause"]}


@pytest.mark.parametrize("kind", KINDS)
def test_each_damaged_file_is_named_and_noted_until_it_is_repaired(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(verify, "_RANGE", 1000)
    run = Run(tmp_path / "save", kind)
    backup = run.copy_to(tmp_path / "backup")
    assert "4 of 4 passed" in call("verify", run.folder).out
    flip_weight(run.file(3), last_weight(run.states[3]))
    cut(run.file(3, "optimizer"))
    flip_weight(run.file(2), last_weight(run.states[2]))
    bad = [run.file(3), run.file(3, "optimizer"), run.file(2)]
    before = contents(run.folder)
    assert findings(run.folder, "--read-only") == {str(path): "damaged" for path in bad}
    assert contents(run.folder) == before
    text = call("verify", run.folder, status=1).out
    assert all(f"{path} is damaged" in text for path in bad) and "weight' fails its CRC32" in text
    assert run.checkpointer.find_checkpoint() == run.saved[1]
    call("verify", run.saved[1].path, run.file(0))
    assert findings(run.file(2)) == {str(run.file(2)): "damaged"}
    for path in bad:
        shutil.copy(backup / path.relative_to(run.folder), path)
    call("verify", run.folder)
    assert run.checkpointer.find_checkpoint() == run.saved[3]
    assert not list(run.folder.rglob("DAMAGED.json"))


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_no_flipped_bit_passes_in_silence(tmp_path, kind):
    run, rng = Run(tmp_path, kind, losses=[1]), random.Random(0)
    for path in run.saved[0].path.iterdir():
        before = path.stat()
        for _ in range(12):
            at = rng.randrange(before.st_size)
            for is_flipped in (True, False):
                flip_bit(path, at)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
                if is_flipped:
                    assert str(path) in findings(tmp_path, "--read-only"), at


def test_a_note_on_a_sound_file_is_lifted(tmp_path):
    run = Run(tmp_path, losses=[1])
    status = run.file(0).stat()
    note = {"cause": "bad cable", "file": [status.st_size, status.st_mtime_ns, status.st_ctime_ns]}
    (run.saved[0].path / "DAMAGED.json").write_text(json.dumps({"model.ckpt": note}))
    assert run.checkpointer.list_checkpoints() == []
    call("verify", tmp_path)
    assert run.checkpointer.list_checkpoints() == run.saved


def test_edits_are_no_finding_and_a_lost_file_is_no_damage(tmp_path):
    run = Run(tmp_path, losses=[1])
    torch.save({"w": torch.ones(3)}, run.file(0))
    run.file(0, "counter").write_text("7")
    edited = {str(run.file(0, name)): "edited" for name in ("model", "counter")}
    assert findings(tmp_path, status=0) == edited
    run.file(0, "optimizer").unlink()
    assert findings(tmp_path) == {**edited, str(run.file(0, "optimizer")): "missing"}
    assert len(run.checkpointer.list_checkpoints()) == 1


def test_links_and_rests(tmp_path):
    run = Run(tmp_path / "link", "link", losses=[1, 2])
    run.file(0, "encoder").chmod(0o644)
    torch.save({}, run.file(0, "encoder"))
    assert findings(run.folder) == {str(run.file(n, "encoder")): "damaged" for n in (0, 1)}
    run = Run(tmp_path / "adapted", "adapted", losses=[1])
    rest = run.file(0).with_suffix(".rest")
    flip_weight(rest, run.states[0]["adapted_model.1.running_mean"])
    assert findings(run.folder) == {str(rest): "damaged"}


def test_a_torn_save_and_an_empty_meta(tmp_path, monkeypatch):
    run = Run(tmp_path, "plain")
    run.file(3, "optimizer").unlink()
    (meta := run.saved[1].path / "CKPT.yaml").write_text("")
    assert findings(tmp_path, "--read-only") == {
        str(path): "damaged" for path in (meta, run.file(3, "optimizer"))
    }
    monkeypatch.chdir(run.saved[3].path)
    assert findings(".") == {"optimizer.ckpt": "damaged"}


def test_files_of_other_programs(tmp_path):
    torch.save({"hook": pytest.approx, "w": torch.ones(9)}, untrusted := tmp_path / "a.ckpt")
    torch.save({"w": torch.ones(9)}, tmp_path / "old.ckpt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file({"w": torch.ones(9)}, tmp_path / "b.ckpt")
    np.savez(tmp_path / "c.npz", w=np.ones(9))
    (tmp_path / "empty.ckpt").touch()
    assert "5 files, 3 without a checksum" in call("verify", tmp_path).out
    flip_bit(untrusted, record_start(untrusted, "data/0"))
    cut(tmp_path / "old.ckpt")
    cut(tmp_path / "b.ckpt")
    assert set(findings(tmp_path)) == {str(tmp_path / f"{n}.ckpt") for n in ("a", "old", "b")}
    assert len(os.listdir(tmp_path)) == 5


@pytest.mark.parametrize(("start", "end"), [(0, 512), (26, 27), (40, 41)])
def test_weights_whose_start_is_lost_do_not_pass_for_a_hooks_file(tmp_path, start, end):
    run = Run(tmp_path / "save", "plain", losses=[1])
    data, folder = run.file(0).read_bytes(), run.saved[0].path
    run.file(0).write_bytes(data[:start] + b"U" * (end - start) + data[end:])
    assert findings(folder, "--read-only") == {str(run.file(0)): "damaged"}
    for command in [("export", folder), ("average", folder, "-o")]:
        assert "model.ckpt is damaged" in fails(*command, tmp_path / "out", status=1)


@pytest.mark.parametrize(
    ("name", "text"), [("model.ckpt", ""), ("a.safetensors", ""), ("a.safetensors", "<html>")]
)
def test_a_failed_download(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert findings(tmp_path / name) == {str(tmp_path / name): "damaged"}


def test_stored_formats():
    folders = [path for path in (ROOT / "tests/store/formats").iterdir() if path.is_dir()]
    reports = call("verify", *folders, "--read-only", "--json").json
    assert len(reports) >= len(folders) > 1
