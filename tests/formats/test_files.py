"""Files as people have them."""

import logging
import pickle
import shutil
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch

from lowmem_ckpt import DamagedCheckpointError
from tests.support import (
    Buffers,
    assert_same,
    flip_bit,
    load,
    mlp,
    record_start,
    rezip,
    save,
    save_own,
    save_state,
    trained,
)


def resave(path, **options):
    torch.save(torch.load(path), path, **options)


def without_checksums(path):
    if not hasattr(torch.serialization, "set_crc32_options"):
        pytest.skip("this torch cannot save without checksums")
    torch.serialization.set_crc32_options(False)
    try:
        resave(path)
    finally:
        torch.serialization.set_crc32_options(True)


def as_a_file_manager_zips(records):
    folder = next(iter(records)).partition("/")[0]
    extras = {f"{folder}/": b"", f"{folder}/data/": b"", f"__MACOSX/{folder}/._data.pkl": b"junk"}
    return {**extras, **dict(sorted(records.items()))}


def in_folder(folder):
    return lambda records: {folder + n.partition("/")[2]: data for n, data in records.items()}


def from_a_gpu(records):
    cpu, gpu = b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"
    (index,) = [name for name in records if name.endswith("data.pkl")]
    assert cpu in records[index]
    return {**records, index: records[index].replace(cpu, gpu)}


def big_endian(records):
    def convert(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else data

    return {name: convert(name, data) for name, data in records.items()}


CHANGES = {
    "deflated": lambda path: rezip(path, compression=zipfile.ZIP_DEFLATED),
    "reordered": lambda path: rezip(path, lambda records: dict(reversed(records.items()))),
    "file_manager": lambda path: rezip(path, as_a_file_manager_zips, zipfile.ZIP_DEFLATED),
    "accented_folder": lambda path: rezip(path, in_folder("modèle/")),
    "no_folder": lambda path: rezip(path, in_folder("")),
    "absent_gpu": lambda path: rezip(path, from_a_gpu),
    "big_endian": lambda path: rezip(path, big_endian),
    "no_checksums": without_checksums,
    "before_1_6": lambda path: resave(path, _use_new_zipfile_serialization=False),
    "protocol_3": lambda path: resave(path, pickle_protocol=3),
    "protocol_5": lambda path: resave(path, pickle_protocol=5),
    "before_1_6_protocol_4": lambda path: resave(
        path, pickle_protocol=4, _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize("buffer_size", [100, "32MiB"])
@pytest.mark.parametrize("change", CHANGES)
def test_file_loads(tmp_path, change, buffer_size):
    saved_model, saved = trained()
    for path in save(tmp_path, model=saved_model, optimizer=saved).paramfiles.values():
        CHANGES[change](path)
    model, optimizer = trained(seed=1)
    load(tmp_path, {"buffer_size": buffer_size}, model=model, optimizer=optimizer)
    assert_same(model.state_dict(), saved_model.state_dict())
    assert_same(optimizer.state_dict(), saved.state_dict())


@pytest.mark.parametrize("live", [torch.float32, torch.float64])
def test_large_deflated_records(tmp_path, live):
    saved = Buffers(noise=torch.randn(2_500_000), zeros=torch.zeros(2_500_000), end=torch.ones(3))
    CHANGES["deflated"](save(tmp_path, model=saved).paramfiles["model"])
    model = Buffers(**{k: torch.full_like(v, 5, dtype=live) for k, v in saved.named_buffers()})
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.to(live).state_dict())


def test_old_format_with_a_long_index_says_that_it_has_no_checksums(tmp_path, caplog):
    saved, model = (Buffers(**{f"b{n}": torch.randn(2) for n in range(3000)}) for _ in range(2))
    save_state(tmp_path, saved.state_dict(), _use_new_zipfile_serialization=False)
    with caplog.at_level(logging.INFO):
        load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())
    assert "pre-1.6" in caplog.text


def test_parameters_and_tensors_with_attributes(tmp_path):
    saved, model = mlp(), mlp()
    state = saved.state_dict(keep_vars=True)
    state["0.weight"].note = "on a parameter"
    state["0.bias"] = state["0.bias"].detach()
    state["0.bias"].note = "on a tensor"
    state["2.bias"] = state["2.bias"].detach().requires_grad_()
    save_state(tmp_path, state)
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())


class Holder(torch.nn.Module):
    value = None

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_plain_values_come_back_as_they_were(tmp_path, protocol):
    shared = torch.randn(2)
    value = {
        "numbers": [0, -1, 255, 65535, 2**31, -(2**80), 0.1, float("inf"), 1 + 2j, True, None],
        "text": ["", "né\udc80", "x" * 300, b"\xff\x00", bytearray(b"\x80")],
        (1, ("key",)): ({1, "a"}, Counter({3: 2}), OrderedDict(b=1, a=2), (1, 2, 3), tuple("abcd")),
        "torch": [torch.Size([2, 3]), torch.float16, torch.device("cuda", 3)],
        "tensors": [shared, shared, torch.nn.Parameter(torch.ones(1)), torch.ones(1).expand(5)],
    }
    save_state(tmp_path, {"_extra_state": value}, pickle_protocol=protocol)
    model = Holder()
    load(tmp_path, model=model)
    assert_same(model.value, value)
    first, second, parameter, _ = model.value["tensors"]
    assert first is second and type(parameter) is torch.nn.Parameter


@pytest.mark.parametrize("write", [save, save_own])
def test_a_record_over_4_gib(tmp_path, write):
    size = 2**32 + 4096
    if shutil.disk_usage(tmp_path).free < 2 * size:
        pytest.skip("needs 8 GiB of disk")
    # Pages that are never written take no memory, and only views of the record are loaded.
    data = torch.from_numpy(np.zeros(size, np.uint8))
    data[:50], data[-50:] = torch.arange(50), torch.arange(50, 100)
    saved = Buffers(head=data[:50], tail=data[-50:], after=torch.randn(3))
    path = write(tmp_path, model=saved).paramfiles["model"]
    try:
        if write is save_own:
            assert_same(torch.load(str(path), weights_only=True, mmap=True), saved.state_dict())
            with zipfile.ZipFile(path) as archive:
                assert archive.testzip() is None
        model = Buffers(**{name: torch.zeros_like(view) for name, view in saved.named_buffers()})
        load(tmp_path, model=model)
        assert_same(model.state_dict(), saved.state_dict())
        flip_bit(path, record_start(path, "data/0") + 2**32 + 1)
        with pytest.raises(DamagedCheckpointError, match="CRC32"):
            load(tmp_path, model=model)
    finally:
        path.unlink()
