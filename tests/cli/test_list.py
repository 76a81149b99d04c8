import json
import math

import numpy as np
import pytest
import torch

from tests.cli.commands import KINDS, Run, call, contents, cut, fails
from tests.support import ROOT, run_python


def taken(folder, *options, status=0):
    rows = call("list", folder, "--json", *options, status=status).json
    return [row["path"] for row in rows if row["resume"]]


@pytest.mark.parametrize("kind", KINDS)
def test_time_size_meta_and_resume(tmp_path, kind):
    run = Run(tmp_path, kind)
    before = contents(tmp_path)
    rows = call("list", tmp_path, "--json").json
    for row, saved in zip(rows, run.saved, strict=True):
        assert (row["meta"], row["unixtime"]) == (saved.meta, saved.meta["unixtime"])
        assert row["size"] == sum(map(len, contents(saved.path).values()))
        assert row["recoverables"] == sorted(saved.paramfiles)
    assert taken(tmp_path) == [str(run.checkpointer.recover_if_possible().path)]
    assert taken(tmp_path, "--min-key", "loss") == [str(run.saved[1].path)]
    assert taken(tmp_path, "--max-key", "loss") == [str(run.saved[0].path)]
    line = call("list", tmp_path).out.splitlines()[4]
    assert line.startswith(f"*  {run.saved[3].path.name}") and line.endswith("epoch=4, loss=0.4")
    assert contents(tmp_path) == before


FAULTS = {
    "cut": lambda run: cut(run.file(3)),
    "torn": lambda run: run.file(3, "optimizer").unlink(),
    "empty file": lambda run: run.file(3, "counter").write_bytes(b""),
    "zeros": lambda run: run.file(3).write_bytes(bytes(run.file(3).stat().st_size)),
    "empty meta": lambda run: (run.saved[3].path / "CKPT.yaml").write_bytes(b""),
    "endless meta": lambda run: (run.saved[3].path / "CKPT.yaml").write_text(
        "unixtime: 1\nend-of-epoch: true\nx: &a [*a]"
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_damage_is_passed_over_as_a_resume_does(tmp_path, fault):
    run = Run(tmp_path, "plain")
    fault(run)
    assert taken(tmp_path, status=1) == [str(run.saved[2].path)]
    assert f"\n{run.saved[3].path.name}/" in call("list", tmp_path, status=1).out
    assert run.checkpointer.recover_if_possible() == run.saved[2]


def test_a_recipe_that_has_dropped_a_recoverable_is_not_torn(tmp_path):
    run = Run(tmp_path, "plain")
    for number in (2, 3):
        run.file(number, "counter").unlink()
    assert taken(tmp_path) == [str(run.saved[3].path)]
    assert call("list", tmp_path).out.count("no counter") == 2


def test_an_empty_folder_and_wrong_paths(tmp_path):
    assert call("list", tmp_path, "--json").json == []
    assert "holds no checkpoints" in call("list", tmp_path).err
    run = Run(tmp_path)
    assert "is one checkpoint" in fails("list", run.saved[0].path)
    assert "is a file" in fails("list", run.file(0))
    assert "epoch, loss" in fails("list", tmp_path, "--min-key", "Loss")


def test_no_torch_even_for_tensors_in_the_meta(tmp_path):
    grid = torch.arange(12).view(3, 4)
    dtypes = [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    ]
    tensors = {name: grid.to(getattr(torch, name))[1:].T for name in dtypes}
    meta = {
        **tensors,
        "long": grid[2, 1],
        "numpy": np.float32(0.5),
        "nan": math.nan,
        "pair": (1, 2),
    }
    Run(tmp_path, "plain", losses=[]).save(meta)
    script = """if True:
        import sys
        from lowmem_ckpt.cli.main import main
        for folder in sys.argv[2:]:
            assert main(["list", folder]) == 0
        print("JSON")
        assert main(["list", sys.argv[1], "--json"]) == 0
        assert not {"torch", "speechbrain", "libcst"} & set(sys.modules)
    """
    Run(tmp_path / "new", "safetensors")
    output = run_python("-c", script, tmp_path, tmp_path / "new", ROOT / "tests/legacy_recipe/save")
    (row,) = json.loads(output.partition("JSON")[2])
    expected = {name: tensor.tolist() for name, tensor in tensors.items()}
    expected.update(long=9, numpy=0.5, nan="nan", pair=[1, 2])
    assert {key: row["meta"][key] for key in meta} == expected
