"""Damage, code, limits and fuzzing."""

import dataclasses
import os
import pickle
import random
import struct
import zipfile

import pytest
import torch

from lowmem_ckpt import (
    Checkpointer,
    CheckpointError,
    DamagedCheckpointError,
    UnsafeCheckpointError,
)
from tests.formats.test_files import CHANGES, Holder
from tests.support import (
    Buffers,
    assert_same,
    flip_bit,
    load,
    mlp,
    record_start,
    replace_record,
    rezip,
    save,
    save_state,
    snapshot,
    trained,
)
from tests.torch_versions import needs_torch, trusting


@pytest.mark.parametrize(
    ("name", "record", "key"),
    [("model", "data/2", "2.weight"), ("optimizer", "data/4", "state.1.exp_avg")],
)
def test_a_flipped_bit_names_file_and_key(tmp_path, name, record, key):
    model, optimizer = trained()
    path = save(tmp_path, model=model, optimizer=optimizer).paramfiles[name]
    flip_bit(path, record_start(path, record) + 5)
    with pytest.raises(DamagedCheckpointError) as raised:
        load(tmp_path, model=model, optimizer=optimizer)
    for part in (str(path), repr(key), "from a copy", "mixed", f'"{name}"'):
        assert part in str(raised.value)


def test_verify_first_changes_nothing_and_false_checks_nothing(tmp_path):
    saved_model, saved = trained()
    checkpoint = save(tmp_path, model=saved_model, optimizer=saved)
    path = checkpoint.paramfiles["optimizer"]
    flip_bit(path, record_start(path, "data/11"))
    model, optimizer = trained(seed=1)
    before = snapshot(model), snapshot(optimizer)
    with pytest.raises(DamagedCheckpointError, match="Nothing was changed"):
        load(tmp_path, {"verify": "first"}, model=model, optimizer=optimizer)
    assert_same((model.state_dict(), optimizer.state_dict()), before)
    Checkpointer(tmp_path, {"optimizer": optimizer}, verify=False).load_checkpoint(checkpoint)
    assert_same(optimizer.state_dict(), torch.load(path))


def test_damage_outside_a_view_or_in_an_overwritten_tensor_is_found(tmp_path):
    saved = Buffers(a=torch.randn(4), b=torch.randn(100)[:4])
    for record, offset in (("data/0", 0), ("data/1", 300)):
        path = save(tmp_path / record, model=saved).paramfiles["model"]
        flip_bit(path, record_start(path, record) + offset)
        tied = torch.zeros(4)
        with pytest.raises(DamagedCheckpointError):
            load(tmp_path / record, model=Buffers(a=tied, b=tied))


@pytest.mark.parametrize("change", [None, "deflated", "before_1_6"])
def test_every_cut_is_found_before_anything_changes(tmp_path, change):
    path = save(tmp_path, model=mlp()).paramfiles["model"]
    if change:
        CHANGES[change](path)
    model = mlp()
    before = snapshot(model)
    checkpointer = Checkpointer(tmp_path, {"model": model})
    checkpoint = checkpointer.find_checkpoint()
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(DamagedCheckpointError, match=r"model\.ckpt"):
            checkpointer.load_checkpoint(checkpoint)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("change", [None, "deflated"])
def test_a_flip_in_any_byte_is_found_or_harmless(tmp_path, change):
    saved = mlp()
    path = save(tmp_path, model=saved).paramfiles["model"]
    if change:
        CHANGES[change](path)
    rng, found = random.Random(0), 0
    checkpoint = Checkpointer(tmp_path).find_checkpoint()
    for offset in range(path.stat().st_size):
        bit, model = rng.randrange(8), mlp()
        flip_bit(path, offset, bit)
        try:
            Checkpointer(tmp_path, {"model": model}).load_checkpoint(checkpoint)
        except DamagedCheckpointError:
            found += 1
        else:
            assert_same(model.state_dict(), saved.state_dict())
        flip_bit(path, offset, bit)
    assert found > sum(parameter.nbytes for parameter in saved.parameters())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs", "starts with b'version"),
        (bytes(99), "starts with zeros"),
    ],
)
def test_not_a_torch_file(tmp_path, content, cause):
    save(tmp_path, model=mlp()).paramfiles["model"].write_bytes(content)
    with pytest.raises(DamagedCheckpointError, match=cause):
        load(tmp_path, model=mlp())


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda path: replace_record(path, "data/1", b"abcd"), "4 bytes instead of 32"),
        (lambda path: rezip(path, compression=zipfile.ZIP_BZIP2), "neither stored nor deflated"),
        (
            lambda path: rezip(path, lambda old: {n: old[n] for n in old if n[-2:] != "/1"}),
            "data/1' is missing",
        ),
    ],
)
def test_a_sound_zip_with_wrong_records(tmp_path, edit, cause):
    edit(save(tmp_path, model=mlp()).paramfiles["model"])
    with pytest.raises(DamagedCheckpointError, match=cause):
        load(tmp_path, model=mlp())


def test_sparse_indices_out_of_range_are_refused(tmp_path):
    path = save(tmp_path, model=Buffers(a=torch.ones(1).to_sparse())).paramfiles["model"]
    replace_record(path, "data/0", struct.pack("<q", 10**9))
    with pytest.raises(DamagedCheckpointError, match="Nothing was changed"):
        load(tmp_path, model=Buffers(a=torch.ones(1).to_sparse()))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("kind", ["module", "optimizer", "scheduler", "speechbrain_hook"])
def test_code_is_never_run(tmp_path, monkeypatch, kind, is_zip):
    from speechbrain.nnet.schedulers import NewBobScheduler

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    model, optimizer = trained()
    objects = {
        "module": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "speechbrain_hook": NewBobScheduler(0.1),
    }
    path = save(tmp_path, **objects).paramfiles[kind]
    torch.save({"a": MakesFolder(tmp_path / "ran")}, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UnsafeCheckpointError) as raised:
        load(tmp_path, **objects)
    for part in (str(path), "mkdir", "add_safe_globals", "Nothing was changed"):
        assert part in str(raised.value)
    assert not (tmp_path / "ran").exists()


@dataclasses.dataclass
class Statistics:
    mean: torch.Tensor


def test_a_trusted_class_can_be_allowed(tmp_path):
    saved, model = Holder(), Holder()
    saved.value = Statistics(torch.randn(3))
    save(tmp_path, model=saved)
    with pytest.raises(UnsafeCheckpointError, match=r"add_safe_globals\(\[.*Statistics\]\)"):
        load(tmp_path, model=model)
    with trusting(Statistics):
        load(tmp_path, model=model)
    assert_same(vars(model.value), vars(saved.value))


@needs_torch("2.5", "torch.serialization.safe_globals")
def test_what_torch_has_been_told_to_trust_counts_too(tmp_path):
    saved, model = Holder(), Holder()
    saved.value = Statistics(torch.randn(3))
    save(tmp_path, model=saved)
    with torch.serialization.safe_globals([Statistics]):
        load(tmp_path, model=model)
    assert_same(vars(model.value), vars(saved.value))


def test_a_dtype_that_this_torch_lacks(tmp_path):
    path = save(tmp_path, model=mlp()).paramfiles["model"]
    replace_record(path, ".pkl", b"(ctorch._utils\n_rebuild_tensor_v3\nctorch\nuint128\nt.")
    with pytest.raises(CheckpointError, match=r"holds torch\.uint128, which torch .* lacks"):
        load(tmp_path, model=mlp())


def doubling(levels):
    """A tuple with 2**levels leaves, in a few bytes for each level."""
    return b")" + b"q\x00h\x00\x86" * levels


BOMBS = {
    "nested_lists": (b"]" * 100_000 + b"a" * 99_999, "levels of nesting"),
    "nested_key": (b"})" + b"\x85" * 500_000 + b"Ns", "levels of nesting"),
    "nested_set": (b"c__builtin__\nset\n)" + b"\x85" * 500_000 + b"R", "levels of nesting"),
    "cycle": (b"]q\x00h\x00a", "levels of nesting"),
    "shared_references": (doubling(80), "values"),
    "shared_key": (b"}" + doubling(80) + b"Ns", "values"),
    "long_index": (b"N" * (64 * 1024 * 1024), "bytes in its index"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_limits(tmp_path, bomb):
    instructions, limit = BOMBS[bomb]
    replace_record(save(tmp_path, model=mlp()).paramfiles["model"], ".pkl", instructions + b".")
    with pytest.raises(UnsafeCheckpointError, match=f"more than .* {limit}"):
        load(tmp_path, model=mlp())


def test_limit_on_tensors(tmp_path):
    path = save(tmp_path, model=mlp()).paramfiles["model"]
    one = b"ctorch._utils\n_rebuild_tensor\nq\x01((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpu"
    one += b"K\x20tQK\x00))tq\x02R"
    replace_record(path, ".pkl", b"(" + one + b"h\x01h\x02R" * 250_000 + b"t.")
    with pytest.raises(UnsafeCheckpointError, match="more than 250,000 tensors"):
        load(tmp_path, model=mlp())


@pytest.mark.parametrize(
    "instructions",
    [
        b"Nr\xff\xff\xff\xff",  # The standard unpickler would size its memo for this number.
        b"c__builtin__\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R",  # bytearray(2**40)
        b"\x96\0\0\0\0\0\x01\0\0",
        b"ctorch.nn.parameter\nParameter\nN}U\x04noteK\x01s\x86b",  # Would change the class.
    ],
)
def test_small_pickles_that_ask_for_much(tmp_path, instructions):
    replace_record(save(tmp_path, model=mlp()).paramfiles["model"], ".pkl", instructions + b".")
    with pytest.raises(CheckpointError):
        load(tmp_path, model=mlp())
    assert not hasattr(torch.nn.Parameter, "note")


def mutate(data, rng):
    data = bytearray(data)
    opcodes = [value for value in vars(pickle).values() if type(value) is bytes and len(value) == 1]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.randrange(len(data)), rng.choice([1, 2, 4, 8, 40])
        match rng.randrange(6):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at] = rng.choice([0, 1, 2, 127, 255])
            case 2:
                data[at : at + 1] = rng.choice(opcodes)
            case 3:
                del data[at : at + length]
            case 4:
                data[at:at] = data[(start := rng.randrange(len(data))) : start + length]
            case 5:
                data[at : at + length] = b"\xff" * length
    return bytes(data)


def varied():
    model = Holder()
    model.value = {"a": [torch.ones(2, 3).t(), {1}], "b": b"x", "c": torch.nn.Parameter()}
    model.norm, model.sparse = torch.nn.BatchNorm1d(2), Buffers(a=torch.eye(2).to_sparse())
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", ["pickle", "zip", "deflated", "before_1_6"])
@pytest.mark.parametrize("kind", ["model", "optimizer"])
def test_fuzzed_files_load_or_raise_a_checkpoint_error(tmp_path, kind, part):
    """With checksums off or made right again, the mutations reach the parser."""
    obj = varied() if kind == "model" else trained()[1]
    checkpoint = save_state(tmp_path, obj.state_dict(), kind)
    path = checkpoint.paramfiles[kind]
    CHANGES.get(part, lambda path: None)(path)
    original, outcomes = path.read_bytes(), set()
    for seed in range(int(os.environ.get("FUZZ_CASES", "400"))):
        rng = random.Random(seed)
        path.write_bytes(original if part == "pickle" else mutate(original, rng))
        if part == "pickle":
            rezip(
                path,
                lambda old, rng=rng: {
                    n: mutate(old[n], rng) if n.endswith(".pkl") else old[n] for n in old
                },
            )
        obj = varied() if kind == "model" else torch.optim.AdamW(mlp().parameters())
        try:
            Checkpointer(tmp_path, {kind: obj}, verify=False).load_checkpoint(checkpoint)
        except CheckpointError as error:
            assert str(path) in str(error), seed
            outcomes.add(type(error))
        else:
            outcomes.add(None)
    assert {None, DamagedCheckpointError} <= outcomes
