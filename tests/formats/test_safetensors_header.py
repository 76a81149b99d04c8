"""The parser of safetensors headers, held against the library's."""

import json
import random
import struct
from collections import Counter

import pytest
import torch
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import load_file

from lowmem_ckpt import CheckpointError, DamagedCheckpointError, torch_recovery
from lowmem_ckpt.formats import safetensors_header
from lowmem_ckpt.formats.kinds import Kind, kind_of
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.storage.interface import BytesSource
from lowmem_ckpt.streaming.options import StreamOptions
from tests.support import Buffers, assert_same


def entry(start, end, shape=None, dtype="U8"):
    shape = [end - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def packed(header, data_size):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(n % 2 for n in range(data_size))


def read(path):
    file = TensorFile(path, StreamOptions())
    try:
        return file.load(file.index)
    finally:
        file.close()


REFUSED = {
    "overlap": (packed({"a": entry(0, 4), "b": entry(2, 6)}, 6), "'b' overlaps"),
    "same bytes": (packed({"a": entry(0, 4), "b": entry(0, 4)}, 4), "'b' overlaps"),
    "hole": (packed({"a": entry(0, 4), "b": entry(5, 9)}, 9), "'b' comes after a hole"),
    "hole at the start": (packed({"a": entry(1, 5)}, 5), "'a' comes after a hole"),
    "hole at the end": (packed({"a": entry(0, 4)}, 7), "3 bytes after its last tensor"),
    "data cut": (packed({"a": entry(0, 4)}, 3), "cut short"),
    "header cut": (packed({"a": entry(0, 4)}, 0)[:-3], "cut short"),
    "wrong size": (packed({"a": entry(0, 4, [2], "F32")}, 4), "'a' has 4 bytes, which is wrong"),
    "backwards": (packed({"a": entry(4, 0, [4])}, 4), "'a' has -4 bytes"),
    "half a byte": (packed({"a": entry(0, 1, [1], "F4")}, 1), "'a' has 1 bytes"),
    "overflow": (packed({"a": entry(0, 0, [2**32, 2**32])}, 0), "impossible shape"),
    "negative": (packed({"a": entry(0, 4, [-2, -2])}, 4), "'a' in its header is not well formed"),
    "dtype": (packed({"a": entry(0, 4, dtype="u8")}, 4), "unknown dtype 'u8'"),
    "metadata": (packed({"__metadata__": {"epoch": 3}}, 0), "does not map text to text"),
    "not JSON": (packed(b'{"a": }', 0), "not valid JSON"),
    "not UTF-8": (packed(b'{"__metadata__": {"a": "\xff"}}', 0), "not valid JSON"),
    "deep": (packed(b'{"a":' + b"[" * 100_000, 0), "not valid JSON"),
    "over 100 MB": (struct.pack("<Q", 100_000_001) + b'{"a"', "100,000,001 bytes"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_the_library_refuses_is_refused_with_the_cause(tmp_path, case):
    content, cause = REFUSED[case]
    (path := tmp_path / "model.ckpt").write_bytes(content)
    with pytest.raises(SafetensorError):
        safe_open(path, "pt")
    model = Buffers(a=torch.full([4], 7, dtype=torch.uint8))
    with pytest.raises(DamagedCheckpointError, match=f"model.ckpt.*{cause}"):
        torch_recovery(model, path, True)
    assert model.a.tolist() == [7] * 4


def test_a_header_of_100_mb_is_the_longest_for_both():
    content = packed(b"{}".ljust(100_000_000), 0)
    assert deserialize(content) == []
    text = safetensors_header.read_unparsed(BytesSource(content))
    assert len(text) == 100_000_000


def test_a_repeated_name_is_refused(tmp_path):
    """The library takes the last, so two readers could see two models."""
    one = json.dumps(entry(0, 4))
    (path := tmp_path / "file").write_bytes(packed(f'{{"a":{one},"a":{one}}}'.encode(), 4))
    with pytest.raises(DamagedCheckpointError, match="occurs twice"):
        read(path)


ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 1.0, 0.5, 2**31, 2**61, 2**63, 2**64 - 1, 2**64, 10**400),
    *("", "1", "F32", "F4", "F6_E2M3", "f32", "\ud800", "\U0001f600", float("nan"), float("inf")),
    *([], [0], [0, 0], [0, 0, 0], [0, 2**63], [2**63, 2**63, 0], [[1]], {}, {"a": "b"}, {"a": 1}),
]
ODD_TEXT = [
    *(bytes([byte]) for byte in b' \t\n\r\f\0\x7f\xff"\\,:{}[]-+.0159e'),
    *(b"-0", b"1e999", b"null", b"\\u0061", b"\\ud800", b"\\udc00", b"\xef\xbb\xbf", b"\xc3\xa9"),
]


def random_header(rng):
    header, position = {}, 0
    for name in rng.sample(["a", "b.c", "é", "", "0", "format"], rng.randint(0, 4)):
        dtype = rng.choice(list(safetensors_header.DTYPES))
        shape = [rng.choice([0, 1, 2, 4, 4]) for _ in range(rng.randint(0, 3))]
        size = torch.Size(shape).numel() * safetensors_header.DTYPES[dtype][0] // 8
        header[name] = entry(position, position + size, shape, dtype)
        position += size
    if rng.random() < 0.5:
        header["__metadata__"] = {"note": "text"}
    return dict(rng.sample(list(header.items()), len(header))), position


def change_a_value(rng, node):
    keys = list(node) if isinstance(node, dict) else range(len(node))
    key = rng.choice(keys) if keys else None
    odd = json.loads(json.dumps(rng.choice(ODD_VALUES)))
    if key is None or rng.random() < 0.1:
        node.update(more=odd) if isinstance(node, dict) else node.append(odd)
    elif isinstance(node[key], dict | list) and rng.random() < 0.8:
        change_a_value(rng, node[key])
    elif rng.random() < 0.15:
        del node[key]
    elif type(node[key]) is int and rng.random() < 0.5:
        node[key] += rng.choice([-4, -1, 1, 4])
    else:
        node[key] = odd


def random_file(rng):
    header, size = random_header(rng)
    for _ in range(rng.choice([0, 0, 1, 2])):
        change_a_value(rng, header)
    text = bytearray(json.dumps(header, indent=rng.choice([None, None, 1])).encode())
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.choice([0, len(text), *[rng.randint(0, len(text))] * 6])
        text[at : at + rng.randint(0, 1)] = rng.choice([b"", *ODD_TEXT])
    content = packed(bytes(text), max(0, size + rng.choice([0] * 18 + [-1, 1])))
    length = max(0, len(text) + rng.choice([0] * 27 + [-1, 1, 2**32]))
    return struct.pack("<Q", length) + content[8:]


def as_the_library_parses(content):
    try:
        tensors = deserialize(content)
    except SafetensorError:
        return None
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in tensors}


def as_we_parse(content):
    if kind_of(BytesSource(content), expects_tensors=True) is not Kind.SAFETENSORS:
        return None
    try:
        text = safetensors_header.read_unparsed(BytesSource(content))
        tensors = safetensors_header.parse(text, len(content)).tensors
    except DamagedCheckpointError:
        return None
    data = content[8 + len(text) :]
    return {name: (e.dtype, e.shape, data[e.start : e.end]) for name, e in tensors.items()}


def test_the_parser_agrees_with_the_library_on_random_headers(seed=0, count=10_000):
    rng, accepted = random.Random(seed), Counter()
    for _ in range(count):
        content = random_file(rng)
        expected = as_the_library_parses(content)
        assert as_we_parse(content) == expected, content
        accepted[expected is not None] += 1
    assert min(accepted[True], accepted[False]) > count / 5


def test_a_random_file_gives_the_librarys_tensors_or_an_error_of_ours(tmp_path, seed=1, count=600):
    rng, compared, knows_all_dtypes = random.Random(seed), 0, hasattr(torch, "float8_e8m0fnu")
    for number in range(count):
        (path := tmp_path / str(number)).write_bytes(random_file(rng))
        try:
            expected = load_file(path)
        except AttributeError:  # The library has asked torch for a dtype that it lacks.
            if knows_all_dtypes:
                raise
        except (SafetensorError, RuntimeError, TypeError, ValueError, OverflowError):
            with pytest.raises(CheckpointError):
                read(path)
        else:
            assert_same(read(path), expected)
            compared += bool(expected)
    assert compared > count / (10 if knows_all_dtypes else 20)
