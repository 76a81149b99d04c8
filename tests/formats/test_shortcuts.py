"""What makes an index cheap gives the same as the general way, for sound and for mutated files."""

import contextlib
import dataclasses
import io
import itertools
import os
import pickletools
import random
import struct
import tracemalloc
import zipfile
from collections import Counter, OrderedDict

import pytest
import torch

from lowmem_ckpt import (
    CheckpointError,
    DamagedCheckpointError,
    storage,
    torch_recovery,
)
from lowmem_ckpt.cli.main import main
from lowmem_ckpt.formats import (
    pickle_machine,
    tensor_file,
    torch_writer,
    writing,
    zip_reader,
)
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.formats.torch_reader import TorchVocabulary
from lowmem_ckpt.formats.zip_reader import Directory
from lowmem_ckpt.streaming.options import StreamOptions
from lowmem_ckpt.streaming.stored import Record
from tests.formats.test_bad_files import mutate
from tests.formats.test_files import without_checksums
from tests.support import (
    Buffers,
    assert_same,
    flip_bit,
    load,
    mlp,
    rezip,
    save,
    save_own,
    save_state,
)
from tests.torch_versions import add_load_pre_hook

CASES = int(os.environ.get("FUZZ_CASES", "400"))


def random_state(rng, count):
    """Tensors of a few kinds, with views and ties, among other values."""
    shapes = [(), (3,), (0, 2), (300,), (2, 3), (2, 1, 3), (1, 2, 1, 2)]
    state, tensors = OrderedDict(), [torch.ones(2)]
    for number in range(count):
        dtype = rng.choice([torch.float32] * 4 + [torch.int64 if number > 40 else torch.float16])
        new, old = torch.full(rng.choice(shapes), number + 1, dtype=dtype), rng.choice(tensors)
        tensors.append(rng.choice([new] * 12 + [old, old.detach(), old.reshape(-1)[1:]]))
        others = [-1, 2**16, 2**40, 0.5, None, True, "cpu", "né\udc80", str(number), (), [], {}]
        shared = rng.choice([*state.values(), ()])
        nested = rng.sample([tensors[-1], shared, *others], rng.randint(1, 5))
        nested = rng.choice([list, tuple, lambda items: dict(enumerate(items))])(nested)
        state[f"{number}.w"] = nested if rng.random() < 0.2 else tensors[-1]
    state._metadata = OrderedDict({"": {"version": 1}})
    return state


def written(state, path, format="torch"):
    writing.write_file(state, path, StreamOptions(), format)
    return path.read_bytes()


def long_containers():
    counts = (0, 1, 2, 1000, 1001, 1002)
    pairs = [[(number, number) for number in range(count)] for count in counts]
    return [kind(items) for kind in (list, dict, OrderedDict) for items in pairs]


def test_plain_state_is_pickled_as_the_standard_pickler_would(tmp_path, monkeypatch):
    states = [random_state(random.Random(seed), 3 * seed) for seed in range(30)]
    states += [long_containers(), torch.ones(1, requires_grad=True), torch.ones(2**16).view(-1, 1)]
    with monkeypatch.context() as patch:
        patch.delattr(torch_writer, "_dump_any")
        quick = [written(state, tmp_path / f"quick{n}") for n, state in enumerate(states)]

    def refuse(state):
        raise torch_writer.NotPlainError

    monkeypatch.setattr(torch_writer, "dump_plain", refuse)
    for number, state in enumerate(states):
        assert quick[number] == written(state, tmp_path / str(number)), number
        assert_same(torch.load(tmp_path / str(number)), state)


def pickle_of(state):
    file = io.BytesIO()
    torch.save(state, file)
    with zipfile.ZipFile(file) as zipped:
        return zipped.read("archive/data.pkl")


def spelled_out(value, seen):
    """An index as plain data, which also shows what is shared."""
    if isinstance(value, dict | list) or dataclasses.is_dataclass(value):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        parts = [*value, *value.values(), *getattr(value, "__dict__", {}).values()]
    elif isinstance(value, list | tuple):
        parts = value
    else:
        return repr(value)
    return type(value), [spelled_out(part, seen) for part in parts]


def parsed(data, repeats):
    """Return the index or the error, and how many tensors had their instructions run."""
    records, calls = {}, Counter()

    class Counting(TorchVocabulary):
        def storage(self, persistent_id):
            calls["storage"] += 1
            return super().storage(persistent_id)

    def find_record(key, size):
        if records.setdefault(key, Record(key, 0, size)).size != size:
            raise DamagedCheckpointError(f"{key} has another size")
        return records[key]

    vocabulary = Counting(find_record, swapped=False)
    try:
        index, _ = pickle_machine.parse(data, 0, vocabulary, vocabulary.learn if repeats else None)
    except CheckpointError as error:
        return repr(error), calls["storage"]
    return spelled_out(index, {}), calls["storage"]


def on_a_gpu(data):
    """There each tensor spells the name of its device out."""
    ops = list(pickletools.genops(data))
    named = next(n for n, (_, argument, _) in enumerate(ops) if argument == "cpu")
    fetch = b"h" + bytes([ops[named + 1][1]])
    parts = [data[start:end] for (*_, start), (*_, end) in itertools.pairwise(ops)]
    spelled = b"X\x06\0\0\0cuda:0r\0\0\x10\0"
    return b"".join(spelled if part == fetch else part for part in parts) + b"."


@pytest.mark.parametrize("change", [bytes, on_a_gpu])
def test_repeated_tensors_are_those_that_their_instructions_make(change):
    data = change(pickle_of(random_state(random.Random(0), 150)))
    (index, few), (expected, every) = parsed(data, True), parsed(data, False)
    assert index == expected and few < 0.7 * every
    accepted = 0
    for seed in range(CASES // 2):
        mutated = mutate(data, random.Random(seed))
        index = parsed(mutated, True)[0]
        assert index == parsed(mutated, False)[0], seed
        accepted += type(index) is not str
    assert accepted > CASES / 50


def test_a_repeated_tensor_follows_the_memo():
    """Its instructions may fetch what has been replaced, and a part of it may be fetched."""
    data = pickle_of([torch.ones(4) for _ in range(60)])
    ops = [(op.name, argument, at) for op, argument, at in pickletools.genops(data)]
    named = next(n for n, op in enumerate(ops) if op[1] == "torch FloatStorage")
    last = [at for name, _, at in ops if name == "MARK"][-2] - 2
    replacing = b"ctorch\nIntStorage\nq" + bytes([ops[named + 1][1]])
    places = [argument for name, argument, _ in ops if name == "LONG_BINPUT"][-7:]
    for changed in (
        data[:last] + replacing + data[last:],
        *(data[:-2] + b"j" + struct.pack("<I", place) + b"e." for place in places),
    ):
        index = parsed(changed, True)[0]
        assert type(index) is not str and index == parsed(changed, False)[0]


def records_of(path, derive):
    with storage.open_source(path) as source:
        records = zip_reader.read_records(source, derive=derive)
    return [dataclasses.astuple(record) for record in records.values()]


def with_other_padding(path):
    """Records end where torch's would, but start later, as their descriptors have no magic."""
    content = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as zipped:
        for entry in [entry for entry in zipped.infolist()[2:] if entry.file_size]:
            at = entry.header_offset
            named, extra = struct.unpack_from("<2H", content, at + 26)
            struct.pack_into("<H", content, at + 28, extra + 4)
            start, size = at + 30 + named + extra, entry.file_size
            content[start : start + size + 4] = b"ZZZZ" + content[start : start + size]
    path.write_bytes(content)


def with_a_comment(path):
    with zipfile.ZipFile(path, "a") as zipped:
        zipped.comment = b"edited"


@pytest.mark.parametrize("write", [save, save_own])
@pytest.mark.parametrize("change", [None, rezip, with_other_padding, with_a_comment])
def test_derived_offsets_are_those_in_the_headers(tmp_path, write, change):
    saved = Buffers(**{f"b{n}": torch.randn(n % 70) for n in range(200)})
    path = write(tmp_path, model=saved).paramfiles["model"]
    if change:
        change(path)
    assert records_of(path, derive=True) == records_of(path, derive=False)
    with contextlib.closing(TensorFile(path, StreamOptions())) as file:
        assert_same(file.load(file.index), saved.state_dict())


def test_a_mutated_directory_never_gives_other_offsets(tmp_path):
    torch.save([torch.randn(n % 20 + 1) for n in range(100)], path := tmp_path / "file")
    content, outcomes = path.read_bytes(), Counter()
    start = content.index(b"PK\x01\x02")
    for seed in range(CASES):
        path.write_bytes(content[:start] + mutate(content[start:], random.Random(seed)))
        try:
            expected = records_of(path, derive=False)
        except DamagedCheckpointError:
            outcomes["damaged"] += 1
            # Only the header would show that a name has changed. The pickle then misses it.
            with contextlib.suppress(DamagedCheckpointError):
                with contextlib.closing(TensorFile(path, StreamOptions())) as file:
                    loaded = file.load(file.index)
                assert_same(loaded, torch.load(io.BytesIO(content)))
        else:
            outcomes["sound"] += 1
            assert records_of(path, derive=True) == expected, seed
    assert min(outcomes["sound"], outcomes["damaged"]) > CASES / 20


def test_the_directory_is_read_as_zipfile_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 60)
    file, path, compared = io.BytesIO(), tmp_path / "file", 0
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, size in (("a", 0), ("é/b", 20), ("c", 200)):
            zipped.writestr(name, bytes(size))
        zipped.comment = b"a comment"
    for seed in range(2 * CASES):
        content = b"a program" * (seed % 2) + file.getvalue()
        path.write_bytes(mutate(content, random.Random(seed)) if seed > 1 else content)
        with storage.open_source(path) as source:
            try:
                found = [(name, *rest) for name, _, *rest in Directory(source, limited=True)]
            except DamagedCheckpointError:
                found = None
        try:
            with zipfile.ZipFile(path) as zipped:
                entries = zipped.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
            continue  # Its releases differ in what they refuse.
        fields = "orig_filename flag_bits compress_type CRC compress_size file_size header_offset"
        assert found == [tuple(getattr(e, name) for name in fields.split()) for e in entries], seed
        compared += 1
    assert compared > CASES / 2


@pytest.mark.parametrize("unchecked", ["verify=False", "no checksums", "the verify command"])
def test_every_header_is_read_where_no_checksum_stands_in(tmp_path, capsys, unchecked):
    model = Buffers(**{f"b{n}": torch.randn(2) for n in range(100)})
    path = save_state(tmp_path, model.state_dict()).paramfiles["model"]
    if unchecked == "no checksums":
        without_checksums(path)
    flip_bit(path, path.read_bytes().index(b"/data/50"))
    if unchecked == "the verify command":
        assert main(["verify", str(tmp_path)]) != 0
        assert "broken header" in capsys.readouterr().out
    else:
        with pytest.raises(DamagedCheckpointError, match="broken header"):
            load(tmp_path, {"verify": unchecked != "verify=False"}, model=model)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="counts Linux's calls")
@pytest.mark.parametrize("kind", ["speechbrain", "torch", "safetensors", "zipped again"])
def test_an_index_takes_few_system_calls(tmp_path, monkeypatch, kind):
    # Only where they are tiny can the headers of a foreign zip be read together.
    size = 16 if kind == "zipped again" else 5000
    state, path = {str(n): torch.ones(size) for n in range(1000)}, tmp_path / "file"
    if kind in writing.FORMATS:
        written(state, path, kind)
    else:
        torch.save(state, path)
    if kind == "zipped again":
        rezip(path)
    calls = []
    for name in ("pread", "preadv", "posix_fadvise"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, real=real: calls.append(real) or real(*args))
    TensorFile(path, StreamOptions()).close()
    assert 0 < len(calls) < 80


@pytest.mark.parametrize("format", writing.FORMATS)
def test_each_module_has_a_version_entry_of_its_own(tmp_path, format):
    model, seen = mlp(), []
    written(model.state_dict(), tmp_path / "file", format)

    def note(module, state, prefix, metadata, *_):
        seen.append(dict(metadata))
        metadata["noted"] = True

    for layer in model:
        add_load_pre_hook(layer, note)
    torch_recovery(model, tmp_path / "file", end_of_epoch=True)
    assert seen == [{"version": 1}] * len(model)


def peak_of(action, *args):
    tracemalloc.start()
    try:
        action(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", writing.FORMATS)
def test_a_tensor_takes_less_than_a_kibibyte(tmp_path, monkeypatch, format):
    """This counts Python's objects. The benchmark measures the whole process."""
    monkeypatch.setattr(tensor_file, "_COPIES_AT_ONCE", 100)
    peaks = {}
    for count in (200, 1000, 3000):  # The first fills the caches.
        model = torch.nn.Sequential(*(torch.nn.LayerNorm(2) for _ in range(count // 2)))
        path = tmp_path / str(count)
        preparing = peak_of(writing.prepare, model.state_dict(), format)
        written(model.state_dict(), path, format)
        peaks[count] = preparing, peak_of(torch_recovery, model, path, True)
    preparing, loading = ((b - a) / 2000 for a, b in zip(peaks[1000], peaks[3000], strict=True))
    assert 100 < preparing < 1024 and 100 < loading < 1024


@pytest.mark.parametrize("format", writing.FORMATS)
def test_copies_keep_their_order_from_one_share_to_the_next(tmp_path, monkeypatch, format):
    monkeypatch.setattr(tensor_file, "_COPIES_AT_ONCE", 2)
    flat, tied = torch.randn(9), torch.zeros(3)
    saved = dict(zip("abcdefg", [*flat.chunk(3), *torch.randn(4, 3)], strict=True))
    written(saved, tmp_path / "file", format)
    model = Buffers(**{name: tied if name in "af" else torch.zeros(3) for name in saved})
    torch_recovery(model, tmp_path / "file", end_of_epoch=True)
    assert_same(model.state_dict(), {**saved, "a": saved["f"]})
