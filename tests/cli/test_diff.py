import math
import zipfile

import pytest
import safetensors.torch
import torch

from lowmem_ckpt.tools import distances
from tests.cli.commands import KINDS, Run, call, contents, fails, flip_weight, last_weight
from tests.support import ROOT


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(distances, "_PIECE", 16)
    monkeypatch.setattr(distances, "_GATHER_BYTES", 208)


def diff(*arguments):
    return call("diff", *arguments, "--json").json


def of_states(folder, a, b):
    torch.save(a, folder / "a.pt")
    torch.save(b, folder / "b.pt")
    call("diff", folder / "a.pt", folder / "b.pt")
    return diff(folder / "a.pt", folder / "b.pt")


def assert_moved(rows, a, b):
    """As torch has it, and largest first."""
    a, b = ({k: v.to(torch.complex128) for k, v in s.items() if v.dim()} for s in (a, b))
    assert {row["key"] for row in rows} == {key for key in a if not torch.equal(a[key], b[key])}
    for row in rows:
        before, change = a[row["key"]].abs(), (b[row["key"]] - a[row["key"]]).abs()
        expected = [
            (change.norm() / before.norm()).item(),
            change.norm().item(),
            change.max().item(),
        ]
        assert [row["relative"], row["distance"], row["largest"]] == pytest.approx(
            expected, 1e-5, 0
        )
    assert rows and rows == sorted(rows, key=lambda row: -row["relative"])


@pytest.mark.parametrize("kind", KINDS)
def test_two_checkpoints_of_a_run(tmp_path, kind):
    run = Run(tmp_path, kind, losses=[0.5])
    run.optimizer.param_groups[0].update(weight_decay=0.25, betas=(0.5, 0.75))
    run.save({"loss": 0.25, "note": "new"})
    before, (a, b) = contents(tmp_path), (saved.path for saved in run.saved)
    found = diff(a, b)
    assert_moved(found["moved"], *run.states)
    assert [list(row.values()) for row in found["meta"] if row["key"] != "unixtime"] == [
        *(["epoch", 1, 2], ["loss", 0.5, 0.25], ["note", "new"])
    ]
    assert {row["key"]: (row["a"], row["b"]) for row in found["settings"]} == {
        "param_groups.0.betas": ([0.9, 0.999], [0.5, 0.75]),
        "param_groups.0.weight_decay": (0.01, 0.25),
    }
    assert {"recoverable": "counter", "key": "", "a": "1", "b": "2"} in found["values"]
    assert not (found["added"] or found["removed"] or found["reshaped"] or found["recast"])
    assert [row["recoverable"] for row in found["not_compared"]] == ["optimizer"]
    assert "0.01 -> 0.25" in call("diff", a, tmp_path, "--latest").out
    assert "was found to differ" in call("diff", b, tmp_path, "--min-key", "loss").out
    assert any("exp_avg" in row["key"] for row in diff(a, b, "--only", "optimizer")["moved"])
    assert contents(tmp_path) == before


def test_keys_shapes_and_dtypes(tmp_path):
    one = torch.ones(3)
    a = {"module.kept": one, "module.gone": one, "module.head": one, "module.cast": one}
    b = {"kept": one, "head": torch.ones(2, 2), "cast": one.half(), "new": one, "number": 1}
    found = of_states(tmp_path, a, b)
    listed = {
        k: [list(row.values())[1:] for row in found[k]] for k in list(found)[3:10] if found[k]
    }
    assert listed == {
        "values": [["number", 1]],
        "added": [["new", "float32", [3]]],
        "removed": [["module.gone", "float32", [3]]],
        "reshaped": [["head", [3], [2, 2]]],
        "recast": [["cast", "float32", "float16"]],
    }


def test_layouts_dtypes_and_magnitudes(tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        flat, grid = torch.randn(300), torch.randn(12, 25)
        tensors = {
            "view": flat[7:107],
            "steps": flat[::3],
            "both turned": torch.randn(25, 12).T,
            "one turned": grid.T.contiguous().T if seed else grid,
            "repeated": torch.randn(1).expand(70),
            "tiny": flat * 1e-30,
            "huge": flat * 1e30,
            "empty": torch.ones(0),
            "mixed": flat.to(torch.bfloat16 if seed else torch.float16),
            "complex": torch.randn(50, dtype=torch.complex64),
            "mask": flat > 0,
            "parameter": torch.nn.Parameter(torch.randn(40)),
        }
        dtypes = torch.float64, torch.bfloat16, torch.int8, torch.int64
        # Older releases cannot save it.
        dtypes += (torch.float8_e5m2,) if hasattr(torch, "uint64") else ()
        return tensors | {str(dtype): (flat * 20).to(dtype) for dtype in dtypes}

    a, b = state(0), state(1)
    assert_moved(of_states(tmp_path, a, b)["moved"], a, b)
    with (
        zipfile.ZipFile(tmp_path / "b.pt") as source,
        zipfile.ZipFile(tmp_path / "c.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    assert_moved(diff(tmp_path / "a.pt", tmp_path / "c.pt")["moved"], a, b)


def test_nan_comes_first_and_a_mask_equals_itself(tmp_path):
    mask, tied = torch.tensor([-math.inf, math.nan, 1]), torch.ones(4)
    a = {"mask": mask, "bias": torch.zeros(2), "w": tied, "tied": tied, "bad": torch.ones(3)}
    b = {"mask": mask, "bias": torch.ones(2), "w": (tied := tied * 4), "tied": tied, "bad": mask}
    found = of_states(tmp_path, a, b)
    assert [(row["key"], row["relative"], row["non_finite"]) for row in found["moved"]] == [
        *(("bad", 0, 2), ("w", 3, 0), ("tied", 3, 0), ("bias", None, 0))
    ]
    assert found["totals"][0]["distance"] == pytest.approx(math.sqrt(4 * 9 + 2))


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_streamed_is_compared_too(tmp_path):
    def state(value):
        dense = torch.tensor([0, value, 1.0])
        quantized = torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)
        return {
            "sparse": dense.to_sparse(),
            "quantized": quantized,
            "id": torch.tensor([2**60 + value]),
        }

    found = of_states(tmp_path, state(2), state(3))
    assert {row["key"].split(".")[0] for row in found["moved"]} == {"sparse", "quantized", "id"}
    assert not of_states(tmp_path, state(2), state(2))["moved"]
    (row,) = of_states(tmp_path, range(1), range(2))["values"]
    assert "CRC32" in row["a"] and row["a"] != row["b"]


def test_a_checkpoint_against_files(tmp_path):
    run = Run(tmp_path / "save", losses=[1, 2])
    first, second = (saved.path for saved in run.saved)
    safetensors.torch.save_file(dict(run.states[1]), tmp_path / "weights.safetensors")
    call("export", second, tmp_path / "hub/model.safetensors", "--max-shard-size", 300)
    index = tmp_path / "hub/model.safetensors.index.json"
    for other in (run.file(1), tmp_path / "weights.safetensors", index, index.parent):
        assert_moved(diff(first, other)["moved"], *run.states)
        assert_moved(diff(other, run.file(0))["moved"], *run.states[::-1])
    assert 'no "encoder"' in fails("diff", first, second, "--only", "encoder")
    run.file(0).rename(first / "net.ckpt")
    assert "counter, net, optimizer" in fails("diff", first, index)
    found = diff(first, second)
    assert [found[kind][0]["recoverable"] for kind in ("added", "removed")] == ["model", "net"]


def test_stored_shards_and_frozen_weights(tmp_path):
    sharded = ROOT / "tests/sharded/stored/CKPT+stored"
    totals = diff(sharded, sharded, "--only", "model", "optimizer")["totals"]
    assert [(bool(row["tensors"]), row["moved"]) for row in totals] == [(True, 0)] * 2
    skipped, whole = (Run(tmp_path / kind, kind, [1]).file(0) for kind in ("skip", "torch"))
    found = diff(skipped, whole)
    assert [row["key"] for row in found["not_compared"]] == ["0.0.weight", "0.0.bias"]
    assert not (found["added"] or found["removed"])


@pytest.mark.parametrize("kind", ["plain", "safetensors"])
def test_damage_is_no_movement(tmp_path, kind):
    run = Run(tmp_path, kind, losses=[1, 2])
    flip_weight(run.file(1), last_weight(run.states[1]))
    assert f"{run.file(1)} is damaged" in fails("diff", run.file(0), run.file(1), status=1)


def test_long_lists_are_cut_unless_all_is_asked_for(tmp_path):
    of_states(tmp_path, {}, {f"key{n}": torch.ones(1) for n in range(23)})
    paths = tmp_path / "a.pt", tmp_path / "b.pt"
    assert "and 3 more" in call("diff", *paths).out
    assert call("diff", *paths, "--all").out.count("/key") == 23
