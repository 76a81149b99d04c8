"""What we write, read by everyone else."""

import errno
import fcntl
import json
import os
import stat
import threading
import zipfile
import zlib

import numpy as np
import pytest
import torch
from speechbrain.nnet.schedulers import NewBobScheduler

import lowmem_ckpt
from lowmem_ckpt.formats import trust
from lowmem_ckpt.streaming import writer
from lowmem_ckpt.supported import torch_is_at_least
from tests.formats.test_files import Holder
from tests.state.test_modules import MODULES
from tests.streaming.test_reading import failing, mixed
from tests.support import (
    MIB,
    Buffers,
    assert_same,
    load,
    load_plainly,
    mlp,
    save,
    save_own,
    trained,
)
from tests.torch_versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore")


def sharing(state):
    tensors = [v for v in state.values() if torch.is_tensor(v) and v.layout == torch.strided]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        (storages.index(storage), tensor.stride(), tensor.storage_offset())
        for storage, tensor in zip(storages, tensors, strict=True)
    ]


@pytest.mark.parametrize("kind", [*MODULES, "mixed"])
def test_torch_zipfile_and_speechbrain_read_it(tmp_path, kind):
    make = MODULES.get(kind, mixed)
    saved, model = make(), make()
    expected = torch.load(save(tmp_path / "plain", model=saved).paramfiles["model"])
    path = save_own(tmp_path, model=saved).paramfiles["model"]
    for mmap in (False, True):
        state = torch.load(str(path), weights_only=torch_is_at_least("2.6"), mmap=mmap)
        assert_same(state, expected)
        assert vars(state) == vars(expected)
    assert sharing(torch.load(path)) == sharing(expected)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    for loader in (load_plainly, load):
        loader(tmp_path, model=(model := make()))
        assert_same(model.state_dict(), saved.state_dict())


def test_state_that_contains_itself(tmp_path):
    holder = Holder()
    holder.value = {}
    holder.value["self"] = holder.value
    with pytest.raises(ValueError, match=r"model\.ckpt contains itself"):
        save_own(tmp_path, model=holder)


def test_descriptors_agree_with_the_directory(tmp_path):
    """Tools that unzip a stream go by them alone."""
    path = save_own(tmp_path, model=mixed()).paramfiles["model"]
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            start = entry.header_offset + 30
            start += sum(np.frombuffer(content, "<u2", 2, start - 4).tolist())
            fields = np.frombuffer(content, "<u4", 3, start + entry.file_size + 4)
            assert list(fields) == [entry.CRC, entry.file_size, entry.file_size]
            assert start % 64 == 0


@needs_torch("2.3", "uint16")
def test_dtypes_without_a_storage_class_and_views_as_another_dtype(tmp_path):
    data = torch.randint(64, (16,), dtype=torch.uint8)
    kinds = (torch.uint8, torch.uint16, torch.float8_e4m3fn, torch.float32, torch.complex64)
    saved = Buffers(**{f"b{n}": data.view(dtype) for n, dtype in enumerate(kinds)})
    assert_same(torch.load(save_own(tmp_path, model=saved).paramfiles["model"]), saved.state_dict())


def test_more_records_than_a_classic_zip_can_count(tmp_path):
    saved = Holder()
    saved.value = [tensor.clone() for tensor in torch.arange(2**16)]
    path = save_own(tmp_path, model=saved).paramfiles["model"]
    assert torch.equal(torch.stack(torch.load(path)["_extra_state"]), torch.arange(2**16))


@pytest.mark.parametrize(
    "system",
    ["portable", "short_writes", "no_direct_io", "no_direct_io_from_this_memory", "no_reserving"],
)
def test_on_other_systems(tmp_path, monkeypatch, system):
    real_open, pwritev = os.open, os.pwritev

    def open_without_direct(path, flags, *args, **kwargs):
        opener = failing(errno.EINVAL) if flags & os.O_DIRECT else real_open
        return opener(path, flags, *args, **kwargs)

    def refuse_direct(file, *args):
        is_direct = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT
        return (failing(errno.EFAULT) if is_direct else pwritev)(file, *args)

    if system == "portable":
        monkeypatch.setattr(writer, "has_huge_pages", lambda: False)
        monkeypatch.delattr(os, "pwritev")
    elif system == "short_writes":
        monkeypatch.setattr(os, "pwritev", lambda f, views, at: pwritev(f, [views[0][:8192]], at))
    elif system == "no_direct_io":
        monkeypatch.setattr(os, "open", open_without_direct)
    elif system == "no_direct_io_from_this_memory":  # As when a GPU's driver has pinned it.
        monkeypatch.setattr(os, "pwritev", refuse_direct)
    else:
        monkeypatch.setattr(os, "posix_fallocate", failing(errno.EOPNOTSUPP))
    saved = mixed()
    path = save_own(tmp_path, model=saved).paramfiles["model"]
    assert_same(torch.load(path), saved.state_dict())
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("buffer_size", ["1MiB", "32MiB"], ids=["cached", "direct"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_write_that_fails_on_a_thread(tmp_path, monkeypatch, buffer_size, code):
    checkpointer = lowmem_ckpt.Checkpointer(tmp_path, {"model": mixed()}, buffer_size=buffer_size)
    earlier, pwritev = checkpointer.save_checkpoint(), os.pwritev
    threads = threading.active_count()

    def fail_midway(file, views, offset):
        return (failing(code) if offset == 8 * MIB else pwritev)(file, views, offset)

    monkeypatch.setattr(os, "pwritev", fail_midway)
    with pytest.raises(OSError, match=r"model\.ckpt") as raised:
        checkpointer.save_and_keep_only()
    assert raised.value.errno == code and threading.active_count() == threads
    assert list(tmp_path.iterdir()) == [earlier.path]


def test_the_manifest_has_each_files_size_and_checksum(tmp_path):
    checkpointer = lowmem_ckpt.Checkpointer(tmp_path, {"model": mixed(), "lr": NewBobScheduler(1)})
    folder = checkpointer.save_checkpoint().path
    manifest = json.loads((folder / "MANIFEST.json").read_text())
    contents = {p.name: p.read_bytes() for p in folder.iterdir() if p.name != "MANIFEST.json"}
    assert manifest["format_version"] == 1
    assert {name: (entry["size"], entry["crc32"]) for name, entry in manifest["files"].items()} == {
        name: (len(data), zlib.crc32(data)) for name, data in contents.items()
    }


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_files_get_the_users_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        folder = save_own(tmp_path, model=mlp()).path
    finally:
        os.umask(before)
    assert stat.S_IMODE(folder.stat().st_mode) & 0o777 == 0o777 & ~umask
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o666 & ~umask}


def with_learning_rate(rate):
    _, optimizer = trained()
    optimizer.param_groups[0]["lr"] = rate
    steps = torch.optim.lr_scheduler.MultiStepLR(optimizer, np.array([2, 4]))
    return {"optimizer": optimizer, "torch": steps, "speechbrain": NewBobScheduler(rate)}


@pytest.mark.parametrize("write", [save, save_own])
@pytest.mark.parametrize("rate", [np.float64(0.1), np.float32(0.3), np.int64(2)], ids=repr)
def test_a_numpy_learning_rate(tmp_path, write, rate):
    saved, live = with_learning_rate(rate), with_learning_rate(0.5)
    write(tmp_path, **saved)
    assert type(saved["optimizer"].param_groups[0]["lr"]) is type(rate)
    allowed = set(trust.trusted_globals())
    load(tmp_path, **live)
    assert live["optimizer"].param_groups[0]["lr"] == rate
    assert live["torch"].base_lrs == [rate] == [live["speechbrain"].hyperparam_value]
    assert set(trust.trusted_globals()) == allowed
    if write is save_own:
        load_plainly(tmp_path, optimizer=live["optimizer"], torch=live["torch"])


@pytest.mark.parametrize("value", [np.str_("a"), np.dtype("f4"), np.array([None]), np.ones(2)])
def test_other_numpy_objects_have_to_be_allowed(tmp_path, value):
    holder = Holder()
    holder.value = value
    save(tmp_path, model=holder)
    with pytest.raises(lowmem_ckpt.UnsafeCheckpointError, match=r"(?s)numpy.*Nothing was changed"):
        load(tmp_path, model=Holder())
